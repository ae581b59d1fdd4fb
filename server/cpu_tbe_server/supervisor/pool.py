"""Keeping so many workers running: replacing those that die or stay stopped, with pauses if they keep dying."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from cpu_tbe.live.errors import Unavailable
from cpu_tbe.live.interface import logger

_EXIT_SECONDS = 10.0  # for a worker that is already on its way out
# A worker that gets SIGSTOP hangs its callers, any refresh, and every update if it holds the readers' lock.
# Checks are counted, not seconds, so that no worker is killed after the whole server has been paused.
_CHECK_SECONDS, _ABSENT_CHECKS, _STOPPED_CHECKS = 1.0, 3, 30
_STABLE_SECONDS = 10.0  # of serving, after which a worker's death is no longer one of a series
_CRASH_LOOP = 3  # deaths in a series
_LONGEST_PAUSE_SECONDS = 30


@dataclass(eq=False)
class Worker:
    process: BaseProcess
    report: socket.socket  # the worker sends one byte on it when ready, and it closes when the worker ends
    ready_at: float | None = None
    stopped_checks: int = 0

    @property
    def is_serving(self) -> bool:
        return self.ready_at is not None and self.stopped_checks < _ABSENT_CHECKS

    def kill_if_left_stopped(self) -> None:
        assert self.process.pid
        with contextlib.suppress(ChildProcessError):  # it has ended
            stopped = os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            self.stopped_checks = self.stopped_checks + 1 if stopped or self.stopped_checks >= _STOPPED_CHECKS else 0
        if self.stopped_checks == _STOPPED_CHECKS:
            logger.error("worker %s has been stopped for %d seconds; killing it", self.process.pid, _STOPPED_CHECKS)
            self.process.kill()


@dataclass
class _Slot:
    """A worker and its successors."""

    number: int
    worker: Worker | None = None
    deaths: int = 0  # in the present series
    next_start: float = 0.0

    def back_off(self, what_happened: str) -> None:
        self.worker, self.deaths = None, self.deaths + 1
        pause = min(2 ** (self.deaths - _CRASH_LOOP), _LONGEST_PAUSE_SECONDS) if self.deaths >= _CRASH_LOOP else 0
        self.next_start = time.monotonic() + pause
        logger.warning("%s; starting another%s", what_happened, f" in {pause} s, as they keep dying" if pause else "")


class Pool:
    def __init__(
        self,
        size: int,
        spawn: Callable[[int], Worker],
        start_refusing: Callable[[], Callable[[], None]],
        report_crashing: Callable[[int], None],
    ) -> None:
        """`start_refusing` is called when no worker serves, and what it returns once one does."""
        self._slots = list(map(_Slot, range(size)))
        self._spawn, self._start_refusing, self._report_crashing = spawn, start_refusing, report_crashing
        self._stop_refusing: Callable[[], None] | None = None
        self._started = False

    def run(self, stop: socket.socket, on_ready: Callable[[], object]) -> None:
        """Until `stop` is readable."""
        while True:
            for slot in self._slots:
                if not slot.worker and time.monotonic() >= slot.next_start:
                    self._start(slot)
            readable = wait([stop, *(worker.report for worker in self._workers())], _CHECK_SECONDS)
            if stop in readable:
                return
            for slot in self._slots:
                if worker := slot.worker:
                    if worker.ready_at is not None and time.monotonic() > worker.ready_at + _STABLE_SECONDS:
                        slot.deaths = 0
                    if worker.report in readable:
                        self._hear_from(slot, worker)
                    elif not readable:
                        worker.kill_if_left_stopped()
            self._report_crashing(sum(slot.deaths >= _CRASH_LOOP for slot in self._slots))
            serving = sum(worker.is_serving for worker in self._workers())
            if self._started:
                self._set_refusing(not serving)
            elif serving == len(self._slots):
                self._started = True
                on_ready()

    def close(self, seconds: float) -> None:
        """Give the workers this long to finish their requests."""
        self._set_refusing(False)
        _end(self._workers(), seconds)

    def _workers(self) -> list[Worker]:
        return [slot.worker for slot in self._slots if slot.worker]

    def _start(self, slot: _Slot) -> None:
        try:
            slot.worker = self._spawn(slot.number)
        except (OSError, MemoryError) as error:
            if not self._started:
                raise Unavailable(f"cannot start a worker: {error}") from None
            slot.back_off(f"cannot start a worker: {error}")

    def _hear_from(self, slot: _Slot, worker: Worker) -> None:
        if worker.report.recv(1):
            worker.ready_at = time.monotonic()
            return
        _end([worker], _EXIT_SECONDS, terminate=False)
        pid, status = worker.process.pid, worker.process.exitcode
        if not self._started and worker.ready_at is None and status == 1:
            raise Unavailable(f"worker {pid} failed as it started; its error is above")
        slot.back_off(f"worker {pid} ended with status {status}")

    def _set_refusing(self, refusing: bool) -> None:
        if refusing and not self._stop_refusing:
            with contextlib.suppress(OSError):  # out of descriptors; the next check tries again
                self._stop_refusing = self._start_refusing()
        elif self._stop_refusing and not refusing:
            self._stop_refusing()
            self._stop_refusing = None


def _end(workers: Sequence[Worker], seconds: float, terminate: bool = True) -> None:
    for worker in workers if terminate else ():
        worker.process.terminate()
    deadline = time.monotonic() + seconds
    for worker in workers:
        worker.process.join(max(0.0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join()
        worker.report.close()
