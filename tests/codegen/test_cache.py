"""The folder of machine code, and the keys of what goes into it."""

import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

from cpu_tbe.codegen.cache import CodeCache
from cpu_tbe.codegen.jit import kernel_key
from cpu_tbe.formats import BY_NAME
from cpu_tbe.kernels.pooling import Pooling, Variant

CODE = bytes(range(256)) * 4


def stored(folder, key, content=CODE):
    cache = CodeCache([folder])
    cache.put(key, content)
    (path,) = cache.used
    return path


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:10],
        lambda content: content[:-1],
        lambda content: content + b"\0",
        lambda content: content[:500] + bytes([content[500] ^ 1]) + content[501:],
    ],
)
def test_a_damaged_file_is_not_read_and_is_then_replaced(tmp_path, damage):
    path, cache = stored(tmp_path, "a"), CodeCache([tmp_path])
    assert cache.get("a") == CODE
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("a") is None
    cache.put("a", CODE)
    assert cache.get("a") == CODE


def test_a_file_that_was_made_for_another_key_is_not_read(tmp_path):
    stored(tmp_path, "another cpu", b"other").replace(stored(tmp_path, "a"))
    assert CodeCache([tmp_path]).get("a") is None


def test_only_ordinary_files_that_no_stranger_can_write_are_read(tmp_path):
    path, cache = stored(tmp_path, "a"), CodeCache([tmp_path])
    path.chmod(0o666)
    assert cache.get("a") is None
    path.chmod(0o444)
    assert cache.get("a") == CODE
    if os.geteuid() == 0:
        os.chown(path, 54321, 54321)
        assert cache.get("a") is None
    path.unlink()
    os.mkfifo(path)
    assert cache.get("a") is None


def test_every_folder_is_read_and_the_first_that_can_be_is_written(tmp_path):
    (tmp_path / "file").touch()
    stored(tmp_path / "last", "old")
    cache = CodeCache([tmp_path / "file" / "below", tmp_path / "new", tmp_path / "last"])
    cache.put("new", b"new")
    assert (cache.get("old"), cache.get("new"), cache.failure) == (CODE, b"new", None)
    assert {path.parent.name for path in cache.used} == {"last", "new"}


def test_a_full_disk_leaves_nothing_behind(tmp_path):
    cache, limits = CodeCache([tmp_path]), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        cache.put("a", CODE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert isinstance(cache.failure, OSError) and cache.get("a") is None and not list(tmp_path.iterdir())


def test_the_folder_keeps_to_its_size_by_dropping_what_was_used_longest_ago(tmp_path):
    (tmp_path / "notes.txt").write_bytes(CODE)
    os.utime(tmp_path / "notes.txt", (0, 0))
    for number in range(30):
        os.utime(stored(tmp_path, f"old {number}"), (number, number))
    cache = CodeCache([tmp_path], max_bytes=40 * len(CODE))
    assert cache.get("old 0") == CODE
    for number in range(30):
        cache.put(f"new {number}", CODE)
        assert sum(path.stat().st_size for path in tmp_path.glob("*.code")) <= 40 * len(CODE)
    assert [cache.get(key) for key in ("old 0", "old 1", "old 29", "new 0")] == [CODE, None, CODE, CODE]
    assert (tmp_path / "notes.txt").exists()


def test_a_file_that_is_being_rewritten_is_always_read_whole(tmp_path):
    def work(_):
        cache = CodeCache([tmp_path])
        cache.put("a", CODE * 100)
        return cache.get("a") == CODE * 100 and cache.failure is None

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(100)))
    assert len(list(tmp_path.iterdir())) == 1


@dataclass(frozen=True)
class Holds:
    value: object


def test_kernels_that_differ_in_any_way_have_different_keys():
    int8 = BY_NAME["int8"]
    formats = [*BY_NAME.values(), replace(int8, emit_load=BY_NAME["int4"].emit_load)]
    kernels = [Pooling(format, dim, "fp32", variant) for format in formats for dim in (64, 128) for variant in Variant]
    values = [0, 0.0, -0.0, False, "0", None, (), (0,), ((0,),), ("0,0",), ("0", "0"), stored, partial(stored, 1)]
    keys = [kernel_key(kernel) for kernel in (*kernels, *map(Holds, values))]
    assert None not in keys and len(set(keys)) == len(keys)


def test_a_kernel_that_could_be_taken_for_another_has_no_key():
    assert [kernel_key(Holds(value)) for value in (object(), np.zeros(2000), lambda: 0)] == [None] * 3


def test_a_claim_keeps_another_process_from_the_same_key_until_it_ends(tmp_path):
    def is_free_elsewhere(key):
        if (child := os.fork()) == 0:
            with CodeCache([tmp_path]).claim(key, wait=False) as is_free:
                os._exit(int(is_free))
        return bool(os.waitpid(child, 0)[1])

    with CodeCache([tmp_path]).claim("a"):
        assert (is_free_elsewhere("a"), is_free_elsewhere("b")) == (False, True)
    assert is_free_elsewhere("a")
