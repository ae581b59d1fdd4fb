"""Several worker processes over one copy of the tables.

The supervisor holds the state and is the only writer, so a worker can die at any moment without leaving half an
update. Workers are spawned, never forked, as threading layers do not survive a fork.
"""

import contextlib
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import TypeAlias

from cpu_tbe.errors import InvalidInput
from cpu_tbe.live.errors import Unavailable
from cpu_tbe.live.interface import LiveModel, LiveSettings, logger
from cpu_tbe.live.supervisor import SharedLoader
from cpu_tbe.live.worker_model import WorkerModel
from cpu_tbe.live.writer import Writer
from cpu_tbe.system.cgroups import usable_cpus

Serve: TypeAlias = Callable[[Mapping[str, LiveModel], socket.socket], None]

_EXIT_SECONDS = 10.0  # for a worker that is already on its way out
_RESPAWN_PAUSE_SECONDS = 1.0  # after a worker that never became ready
# A stopped worker's callers hang, as does a refresh, and every update if it was stopped while holding the gate.
# Looks are counted, not time, so that pausing the whole server costs no worker.
_LOOK_SECONDS, _STOPPED_LOOKS = 1.0, 30


def _exit_with_supervisor() -> None:
    """An orphan would hold the port, and answer from weights that a new server has since changed."""
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    supervisor.join()
    os._exit(1)


def _work(
    serve: Serve, listener: socket.socket, links: Mapping[str, tuple[socket.socket, int]], report: socket.socket
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the supervisor too, which stops us in order
    threading.Thread(target=_exit_with_supervisor, name="supervisor watch", daemon=True).start()
    models = {name: WorkerModel(name, connection, threads) for name, (connection, threads) in links.items()}
    report.send(b"+")
    serve(models, listener)


@dataclass(eq=False)
class _Worker:
    process: BaseProcess
    report: socket.socket  # gives one byte when the worker is ready, and closes when it ends
    ready: bool = False
    stopped_looks: int = 0

    def kill_if_left_stopped(self) -> None:
        assert self.process.pid
        with contextlib.suppress(ChildProcessError):  # it has ended
            stopped = os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            self.stopped_looks = self.stopped_looks + 1 if stopped else 0
        if self.stopped_looks == _STOPPED_LOOKS:
            logger.error("worker %s has been stopped for %d seconds; killing it", self.process.pid, _STOPPED_LOOKS)
            self.process.kill()


@contextlib.contextmanager
def _stop_signals() -> Iterator[socket.socket]:
    """A socket that becomes readable on SIGTERM or SIGINT."""
    readable, writable = socket.socketpair()
    kinds = (signal.SIGTERM, signal.SIGINT)
    previous = [signal.signal(kind, lambda *_: writable.send(b"!")) for kind in kinds]
    with readable, writable:
        try:
            yield readable
        finally:
            for kind, handler in zip(kinds, previous, strict=True):
                signal.signal(kind, handler)


def _stop(workers: Sequence[_Worker], seconds: float) -> None:
    for worker in workers:
        worker.process.terminate()
    deadline = time.monotonic() + seconds
    for worker in workers:
        worker.process.join(max(0.0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join()
        worker.report.close()


def _supervise(
    workers: list[_Worker], spawn: Callable[[], _Worker], count: int, stop: socket.socket, on_ready: Callable[[], None]
) -> None:
    """Keep `count` of them in `workers`, until `stop` is readable."""
    started = False
    while True:
        while len(workers) < count:
            workers.append(spawn())
        heard = wait([stop, *(worker.report for worker in workers)], _LOOK_SECONDS)
        if stop in heard:
            return
        for worker in () if heard else workers:
            worker.kill_if_left_stopped()
        for worker in [worker for worker in workers if worker.report in heard]:
            if worker.report.recv(1):
                worker.ready = True
                continue
            workers.remove(worker)
            _stop([worker], _EXIT_SECONDS)
            pid, status = worker.process.pid, worker.process.exitcode
            if not started and not worker.ready and status == 1:
                raise Unavailable(f"worker {pid} failed as it started; its error is above")
            if wait([stop], 0 if worker.ready else _RESPAWN_PAUSE_SECONDS):
                return
            logger.warning("worker %s ended with status %s; starting another", pid, status)
        if not started and sum(worker.ready for worker in workers) == count:
            started = True
            on_ready()


def run_workers(
    models: Sequence[LiveSettings],
    count: int,
    listener: socket.socket,
    serve: Serve,
    on_ready: Callable[[], None] = lambda: None,
    drain_seconds: float = 60.0,
) -> None:
    """Run `serve`, which must be picklable, in `count` processes until SIGTERM or SIGINT. Call on the main thread.

    A worker that has not ended `drain_seconds` after that is killed.
    """
    if not hasattr(os, "memfd_create"):
        raise InvalidInput("several workers share memory in a way that needs Linux; serve with one worker")
    context, share = multiprocessing.get_context("spawn"), max(1, usable_cpus() // count)
    hosts = {settings.name: SharedLoader(count) for settings in models}

    def spawn() -> _Worker:
        pairs, (report, reporting) = {name: socket.socketpair() for name in hosts}, socket.socketpair()
        links = {settings.name: (pairs[settings.name][1], settings.threads or share) for settings in models}
        process = context.Process(target=_work, args=(serve, listener, links, reporting), name="cpu-tbe worker")
        process.start()
        reporting.close()
        for _, theirs in pairs.values():
            theirs.close()
        for name, (ours, _) in pairs.items():
            hosts[name].join(ours, keepers[name], process.kill)
        return _Worker(process, report)

    with contextlib.ExitStack() as cleanup:
        keepers = {own.name: cleanup.enter_context(contextlib.closing(Writer(own, hosts[own.name]))) for own in models}
        stop, workers = cleanup.enter_context(_stop_signals()), list[_Worker]()
        try:
            _supervise(workers, spawn, count, stop, on_ready)
        finally:
            listener.close()  # else new connections would queue with nobody to take them
            _stop(workers, drain_seconds)
