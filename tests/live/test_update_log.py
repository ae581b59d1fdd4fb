"""The log's bytes: a torn end is dropped, and damage anywhere else is never passed over."""

import json
import struct

import numpy as np
import pytest
import xxhash

from cpu_tbe.embedding.change import Change, TableChange
from cpu_tbe.live.errors import StateError
from cpu_tbe.live.update_log import LogError, LogFile, Record, RecordInfo
from tests.live.models import SMALL_LOG, column, files_in, fill, opened


def record(revision):
    packed = np.full((1, 5), revision, np.uint8)
    return Record(
        RecordInfo(kind="update", revision=revision), Change({"t": TableChange(np.array([7]), packed, "int8", 1)})
    )


def written(path, *groups):
    log = LogFile.draft(path).publish()
    for group in groups:
        log.append([record(revision) for revision in group])
    log.close()
    return log, path.read_bytes()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]


def test_the_bytes_are_as_documented(tmp_path):
    _, data = written(tmp_path / "log", [1])
    magic, version, salt, checksum = struct.unpack_from("<8sIIQ", data)
    assert (magic, version, checksum) == (b"CPUTBLOG", 1, xxhash.xxh3_64_intdigest(data[:16]))
    magic, text, rows, group, content, header = struct.unpack_from("<4sIQQQQ", data, 24)
    assert (magic, rows, group, len(data)) == (b"TBER", 16, 24, 64 + text + rows)
    assert (content, header) == (xxhash.xxh3_64_intdigest(data[64:]), xxhash.xxh3_64_intdigest(data[24:56], salt))
    described = {"entry": {"kind": "update", "revision": 1}, "tables": [["t", "int8", 1, 1, 5]], "state": None}
    assert json.loads(data[64 : 64 + text]) == described
    assert data[64 + text :] == struct.pack("<q", 7) + b"\1" * 5 + b"\0" * 3


def test_every_flipped_byte_is_noticed(tmp_path):
    log, data = written(path := tmp_path / "log", [1], [2], [3])
    for at in range(len(data)):
        path.write_bytes(flipped(data, at))
        if at < log.locations[-1].offset:
            with pytest.raises(LogError, match="damaged"):
                LogFile.scan(path, may_be_torn=True)
        else:
            assert len(LogFile.scan(path, may_be_torn=True).locations) == 2


def test_an_unsynced_group_may_reach_the_disk_out_of_order(tmp_path):
    log, data = written(path := tmp_path / "log", [1], [2, 3])
    lost = log.locations[1]
    path.write_bytes(data[: lost.offset] + bytes(lost.size) + data[lost.offset + lost.size :])
    assert [location.info.revision for location in LogFile.scan(path, may_be_torn=True).locations] == [1]


def test_a_sound_record_of_an_unknown_kind_is_not_taken_for_a_torn_one(tmp_path):
    LogFile.draft(tmp_path / "log", [Record(RecordInfo(kind="unheard of", revision=1))]).publish()
    with pytest.raises(LogError, match="cannot be understood"):
        LogFile.scan(tmp_path / "log", may_be_torn=True)


def test_a_newer_format_is_refused(tmp_path):
    header = struct.pack("<8sII", b"CPUTBLOG", 4, 0)
    (tmp_path / "log").write_bytes(header + struct.pack("<Q", xxhash.xxh3_64_intdigest(header)))
    with pytest.raises(LogError, match="format version 4"):
        LogFile.scan(tmp_path / "log")


def test_a_restart_with_the_last_record_cut_at_every_byte(root):
    with opened(root) as live:
        live.update(fill([0], 5))
        (log,) = (root / ".state").glob("log-*")
        whole = log.stat().st_size
        live.update(fill([0], 6))
    data = log.read_bytes()
    for size in range(whole, len(data)):
        log.write_bytes(data[:size])
        with opened(root) as live:
            assert (live.status().revision, column(live, "a")[0], column(live, "b")[0]) == (1, 5, 5)
        assert log.read_bytes() == data[:whole]
    with opened(root) as live:
        live.update(fill([0], 7))
    with opened(root) as live:
        assert (live.status().revision, column(live)[0]) == (2, 7)


@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
@pytest.mark.parametrize("victim", ["checkpoint", "first segment"])
def test_damage_stops_the_start_and_changes_nothing(root, victim, harm):
    with opened(root, log_bytes=SMALL_LOG) as live:
        for value in range(3):
            live.update(fill([0], value))
    state = root / ".state"
    path = state / "checkpoint" if victim == "checkpoint" else min(state.glob("log-*"))
    data = path.read_bytes()
    path.unlink() if harm == "delete" else path.write_bytes(data[:-1] if harm == "cut" else flipped(data, 90))
    before = files_in(state)
    with pytest.raises(StateError, match="move it away"):
        opened(root)
    assert files_in(state) == before
