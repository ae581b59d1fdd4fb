"""Several processes over one copy of the tables."""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import DupFd

import psutil
import pytest

import cpu_tbe
from cpu_tbe.embedding.sequence_lock import COUNTERS
from cpu_tbe.live.messages import lock_in
from cpu_tbe.system.huge_pages import HUGE_PAGE
from cpu_tbe.system.shared_memory import SharedBlock
from cpu_tbe_server.supervisor import pool
from tests.live.faults import has_ended, wait_until, workers_of
from tests.live.models import fill, save
from tests.serving import serving
from tests.system.test_huge_pages import can_collapse, shared_huge_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="several workers need Linux")


class Passed:
    """A descriptor for a process that is being spawned."""

    def __init__(self, block):
        self.block = block

    def __reduce__(self):
        return received, (DupFd(self.block.descriptor),)


def received(descriptor):
    return SharedBlock(descriptor.detach())


def die_while_writing(lock_block, rows_block):
    def half():
        rows_block.map()[0] = 7
        os.kill(os.getpid(), signal.SIGKILL)

    lock_in(lock_block).write(half)


def test_readers_wait_for_the_replay_of_a_writer_that_died():
    blocks = SharedBlock.new(8 * COUNTERS), SharedBlock.new(2)
    writer = multiprocessing.get_context("spawn").Process(target=die_while_writing, args=tuple(map(Passed, blocks)))
    writer.start()
    writer.join()
    lock, rows = lock_in(blocks[0]), blocks[1].map()
    assert rows.tolist() == [7, 0]
    with ThreadPoolExecutor(1) as threads:
        reader = threads.submit(lock.read, rows.tolist)
        threading.Event().wait(0.2)
        lock.write(lambda: rows.fill(7))
        assert reader.result() == ([7, 7], 1)


def report_and_stop(report):
    report.send(b"+")
    os.kill(os.getpid(), signal.SIGSTOP)


def test_a_worker_that_stays_stopped_is_replaced(monkeypatch):
    monkeypatch.setattr(pool, "_CHECK_SECONDS", 0.001)
    (stop, stopping), spawned, refusing = socket.socketpair(), [], []

    def spawn(_number):
        report, reporting = socket.socketpair()
        process = multiprocessing.get_context("spawn").Process(target=report_and_stop, args=(reporting,))
        with reporting:
            process.start()
        spawned.append(pool.Worker(process, report))
        if len(spawned) == 2:
            stopping.send(b"!")
        return spawned[-1]

    def start_refusing():
        refusing.append(spawned[0].process.exitcode)
        return lambda: None

    workers = pool.Pool(1, spawn, start_refusing, lambda _: None)
    try:
        workers.run(stop, lambda: None)
        assert spawned[0].ready_at and spawned[0].process.exitcode == -signal.SIGKILL
        assert refusing == [None]  # from well before it was killed
    finally:
        workers.close(0)


def shared_tables(process):
    """The inodes of the large shared mappings."""
    with open(f"/proc/{process.pid}/maps") as maps:
        lines = [line.split() for line in maps if "memfd:cpu-tbe" in line]
    return {line[4] for line in lines if int(line[0].split("-")[1], 16) - int(line[0].split("-")[0], 16) > 1 << 20}


def ask_only(worker, server, request):
    """With the other workers stopped, a new connection can reach only this one."""
    others = [other for other in workers_of(server) if other != worker]
    try:
        for other in others:
            other.suspend()
        wait_until(lambda: all(other.status() == psutil.STATUS_STOPPED for other in others))
        with cpu_tbe.Client(server.url, "m", retries=20) as client:  # requests are refused while it starts
            return request(client)
    finally:
        for other in others:
            other.resume()


def command(*arguments):
    line = [sys.executable, "-m", "cpu_tbe", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False)


def test_a_server_with_two_workers(tmp_path):
    def look(client):
        found = client.lookup({"a": [0]})
        return found.snapshot, found.revision, found.embeddings["a"][0, 0]

    root, size = tmp_path / "m", {"rows": 100_000}
    save(root / "1", 1, **size)
    with serving(root, "--workers", 2) as server, cpu_tbe.Client(server.url, "m") as client:
        first, second = workers_of(server)
        ask_only(first, server, lambda client: client.update(fill([0], 5)))
        assert ask_only(second, server, look) == (1, 1, 5)

        for number in range(2, 7):
            save(root / str(number), number, **size)
            client.refresh()
        assert [ask_only(worker, server, look) for worker in (first, second)] == [(6, 6, 6)] * 2
        processes = [psutil.Process(server.process.pid), first, second]
        wait_until(lambda: len(set.union(*map(shared_tables, processes))) == 1)
        status, stored = client.status(), (root / "6/weights.safetensors").stat().st_size
        assert stored <= status["resident_bytes"] < stored + HUGE_PAGE
        assert status["huge_page_bytes"] == shared_huge_bytes(first.pid) == shared_huge_bytes(second.pid)
        assert status["huge_page_bytes"] >= stored // HUGE_PAGE * HUGE_PAGE * can_collapse()

        delta, push = tmp_path / "delta", ("--url", server.url, "--model", "m")
        assert "200,000 rows" in command("diff", root / "6", root / "2", delta).stdout
        assert json.loads(command("push", delta, *push, "--json").stdout)["revision"] == 7
        refused = command("push", delta, *push)
        assert refused.returncode == 1 and "already equals" in refused.stderr

        shutil.rmtree(root / "6")  # a replacement needs only the supervisor's memory
        first.kill()
        wait_until(lambda: len(set(workers_of(server)) - {first, second}) == 1)
        (third,) = set(workers_of(server)) - {first, second}
        assert ask_only(third, server, look) == (6, 7, 2)

        assert server.stop() == 0 and has_ended(second) and has_ended(third)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", server.port))
