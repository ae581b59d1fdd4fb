"""A real server that runs out of file descriptors says so, and works again once it has some."""

import contextlib
import itertools
import os
import socket
import sys

import psutil
import pytest

from cpu_tbe.system.channel import Channel
from tests.live.faults import workers_of
from tests.live.models import save
from tests.serving import serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can change another process's limit")
MODEL = "/v1/models/m"


@contextlib.contextmanager
def spare_descriptors(processes, count):
    limits = [process.rlimit(psutil.RLIMIT_NOFILE) for process in processes]
    for process, (_, hard) in zip(processes, limits, strict=True):
        used = set(map(int, os.listdir(f"/proc/{process.pid}/fd")))
        free = (number for number in itertools.count() if number not in used)
        process.rlimit(psutil.RLIMIT_NOFILE, (next(itertools.islice(free, count, None)), hard))
    try:
        yield
    finally:
        for process, limit in zip(processes, limits, strict=True):
            process.rlimit(psutil.RLIMIT_NOFILE, limit)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_refresh_names_the_lack_wherever_it_strikes(tmp_path, workers):
    def update(value):
        return server.http.post(f"{MODEL}:update", json={"tables": {"a": {"ids": [1], "rows": [[value] * 3]}}})

    def look():
        return server.http.post(f"{MODEL}:lookup", json={"instances": [{"a": 0}, {"a": 1}]}).json()["embeddings"]["a"]

    save(tmp_path / "m/1", 1)
    with serving(tmp_path / "m", "--workers", workers) as server:
        groups = filter(None, [[psutil.Process(server.process.pid)], workers_of(server)])
        for number, processes in enumerate(groups, 2):
            save(tmp_path / f"m/{number}", number)
            for spare in range(100):
                before = look()  # which also opens the connection
                with spare_descriptors(processes, spare):
                    reply = server.http.post(f"{MODEL}:refresh")
                if reply.is_success:
                    break
                assert reply.status_code == 503 and "out of file descriptors" in reply.text, (spare, reply.text)
                assert look() == before
                assert update(spare).is_success
            assert spare > 0 and reply.json()["snapshot"] == number and update(8).is_success
            with spare_descriptors(processes, 0):
                assert update(9).is_success
                assert look() == [[number] * 3, [9] * 3]
        assert "Traceback" not in server.log()


def test_a_message_carries_more_descriptors_than_one_system_call_does():
    sender, receiver = map(Channel, socket.socketpair())
    with contextlib.closing(sender), contextlib.closing(receiver), open(__file__) as file:
        sender.send("many", [file.fileno()] * 600)
        message, descriptors = receiver.receive()
        inodes = [os.fstat(descriptor).st_ino for descriptor in descriptors]
        for descriptor in descriptors:
            os.close(descriptor)
    assert (message, inodes) == ("many", [os.stat(__file__).st_ino] * 600)


def test_a_peer_that_has_gone_is_told_from_one_that_is_talking():
    ours, theirs = map(Channel, socket.socketpair())
    with contextlib.closing(ours):
        theirs.send("still here")
        assert not ours.closes_within(0.01)
        theirs.close()
        assert ours.closes_within(60)
