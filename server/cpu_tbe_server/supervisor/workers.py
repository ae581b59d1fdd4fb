"""Several worker processes over one copy of the tables.

The supervisor holds the state and is the only writer, so a worker can die at any moment without leaving half an
update. Workers are spawned, never forked, as threading layers do not survive a fork.
"""

import contextlib
import multiprocessing
import os
import signal
import socket
import tempfile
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
from cpu_tbe_server.service.metrics import FOLDER_VARIABLE
from cpu_tbe_server.service.settings import Settings
from cpu_tbe_server.supervisor.watch import SupervisorWatch

OnReady: TypeAlias = Callable[[], None]
Serve: TypeAlias = Callable[[Mapping[str, LiveModel], socket.socket], None]

_EXIT_SECONDS = 10.0  # for a worker that is already on its way out
_DRAINED_SECONDS = 5  # past --drain-timeout, before a worker is killed
_RESPAWN_PAUSE_SECONDS = 1.0  # after a worker that never became ready
# A worker that gets SIGSTOP hangs its callers, any refresh, and every update if it holds the readers' lock.
# Checks are counted, not seconds, so that no worker is killed after the whole server has been paused.
_CHECK_SECONDS, _STOPPED_CHECKS = 1.0, 30


def _worker_main(
    serve: Serve, listener: socket.socket, links: Mapping[str, tuple[socket.socket, int]], report: socket.socket
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the supervisor too, which stops us in order
    watch = SupervisorWatch()
    models = {name: WorkerModel(name, *link, watch.why_stopped) for name, link in links.items()}
    report.send(b"+")
    serve(models, listener)


@dataclass(eq=False)
class _Worker:
    process: BaseProcess
    report: socket.socket  # the worker sends one byte on it when ready, and it closes when the worker ends
    ready: bool = False
    stopped_checks: int = 0

    def kill_if_left_stopped(self) -> None:
        assert self.process.pid
        with contextlib.suppress(ChildProcessError):  # it has ended
            stopped = os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            self.stopped_checks = self.stopped_checks + 1 if stopped else 0
        if self.stopped_checks == _STOPPED_CHECKS:
            logger.error("worker %s has been stopped for %d seconds; killing it", self.process.pid, _STOPPED_CHECKS)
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
    workers: list[_Worker], spawn: Callable[[], _Worker], count: int, stop: socket.socket, on_ready: OnReady
) -> None:
    """Keep `count` live processes in `workers`, until `stop` is readable."""
    started = False
    while True:
        while len(workers) < count:
            workers.append(spawn())
        readable = wait([stop, *(worker.report for worker in workers)], _CHECK_SECONDS)
        if stop in readable:
            return
        for worker in () if readable else workers:
            worker.kill_if_left_stopped()
        for worker in [worker for worker in workers if worker.report in readable]:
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
    models: Sequence[LiveSettings], settings: Settings, listener: socket.socket, serve: Serve, on_ready: OnReady
) -> None:
    """Run `serve`, which must be picklable, in each worker until SIGTERM or SIGINT. Call on the main thread."""
    if not hasattr(os, "memfd_create"):
        raise InvalidInput("several workers share memory in a way that needs Linux; serve with one worker")
    context, threads = multiprocessing.get_context("spawn"), max(1, usable_cpus() // settings.workers)
    loaders = {model.name: SharedLoader(settings.workers) for model in models}

    def spawn() -> _Worker:
        pairs, (report, reporting) = {name: socket.socketpair() for name in loaders}, socket.socketpair()
        links = {model.name: (pairs[model.name][1], model.threads or threads) for model in models}
        process = context.Process(target=_worker_main, args=(serve, listener, links, reporting), name="cpu-tbe worker")
        process.start()
        reporting.close()
        for _, theirs in pairs.values():
            theirs.close()
        for name, (ours, _) in pairs.items():
            loaders[name].join(ours, writers[name], process.kill)
        return _Worker(process, report)

    with contextlib.ExitStack() as cleanup:
        os.environ[FOLDER_VARIABLE] = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="cpu-tbe-metrics-"))
        writers = {m.name: cleanup.enter_context(contextlib.closing(Writer(m, loaders[m.name]))) for m in models}
        stop, workers = cleanup.enter_context(_stop_signals()), list[_Worker]()
        try:
            _supervise(workers, spawn, settings.workers, stop, on_ready)
        finally:
            listener.close()  # else new connections would queue with nobody to take them
            _stop(workers, settings.drain_timeout + _DRAINED_SECONDS)
