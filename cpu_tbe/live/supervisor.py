"""The supervisor's side of several workers: it shares its tables with them, and makes the writes that they forward."""

import contextlib
import dataclasses
import functools
import itertools
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cpu_tbe.embedding.sequence_lock import COUNTERS
from cpu_tbe.errors import Error
from cpu_tbe.live.errors import NotEnoughMemory, Unavailable
from cpu_tbe.live.interface import LiveModel, logger
from cpu_tbe.live.loading import LoadedSnapshot, Loader
from cpu_tbe.live.messages import (
    CANARY,
    NO_GENERATION,
    STABLE,
    Joined,
    Load,
    Loaded,
    MethodCall,
    PackHead,
    Release,
    ToSupervisor,
    ToWorker,
    lock_in,
)
from cpu_tbe.snapshot.root import Snapshot
from cpu_tbe.system.arrays import Bytes
from cpu_tbe.system.channel import Channel, DescriptorsLost
from cpu_tbe.system.shared_memory import SharedBlock

_LOADING_SECONDS = 300.0  # enough to compile every kernel on a busy machine
_PACKING_SECONDS = 5.0  # after that, a worker packs new head weights when a request needs them


class _Worker:
    """One worker, as the supervisor sees it."""

    def __init__(self, channel: Channel[ToWorker, ToSupervisor], live: LiveModel, kill: Callable[[], None]) -> None:
        self.alive, self._channel, self._live, self._kill = True, channel, live, kill
        self._answered = threading.Condition()
        self._answers: dict[int, str | None] = {}  # by generation: why loading failed
        self._packed = 0  # the last ticket that it has sent back
        threading.Thread(target=self._listen, name="worker link", daemon=True).start()

    def send(self, message: ToWorker, blocks: Sequence[SharedBlock] = ()) -> None:
        with contextlib.suppress(OSError):  # it has died, and its successor is sent everything again
            self._channel.send(message, [block.descriptor for block in blocks])

    def wait_until_loaded(self, generation: int) -> str | None:
        with self._answered:
            if not self._answered.wait_for(lambda: generation in self._answers or not self.alive, _LOADING_SECONDS):
                logger.error("a worker has not taken the new snapshot in %d seconds; replacing it", _LOADING_SECONDS)
                self._kill()
                self._answered.wait_for(lambda: not self.alive)
            return self._answers.pop(generation, None)

    def wait_until_packed(self, ticket: int, deadline: float) -> None:
        with self._answered:
            self._answered.wait_for(lambda: self._packed >= ticket or not self.alive, deadline - time.monotonic())

    def _listen(self) -> None:
        with contextlib.closing(self._channel), contextlib.suppress(OSError, EOFError):
            while True:
                try:
                    message, descriptors = self._channel.receive()
                except DescriptorsLost:  # of a `Connect`; the worker sees its socket close
                    continue
                with self._answered:
                    if isinstance(message, Loaded):
                        self._answers[message.generation] = message.failure
                    elif isinstance(message, PackHead):
                        self._packed = message.ticket
                    self._answered.notify_all()
                for descriptor in descriptors:  # of a `Connect`
                    calls = Channel[Any, MethodCall](socket.socket(fileno=descriptor))
                    threading.Thread(target=self._answer_calls, args=(calls,), name="worker calls", daemon=True).start()
        with self._answered:
            self.alive = False
            self._answered.notify_all()

    def _answer_calls(self, calls: Channel[Any, MethodCall]) -> None:
        with contextlib.closing(calls), contextlib.suppress(OSError, EOFError):
            calls.send(None)
            while True:
                calls.send(self._answer(calls.receive()[0]))

    def _answer(self, call: MethodCall) -> Any:
        try:
            return getattr(self._live, call.method)(*call.arguments, **call.keywords)
        except Error as error:
            return type(error)(*error.args)  # without the traceback, which would keep weights alive
        except Exception as error:
            logger.exception("%s: %s failed", self._live.name, call.method)
            return RuntimeError(f"{call.method} failed in the supervisor: {error!r}")


class SharedLoader(Loader):
    """Each load is a generation. Every worker maps it first; then one shared number says which generation serves."""

    def __init__(self, workers: int = 1) -> None:
        super().__init__(1, workers)
        self._generation_memory = SharedBlock.new(16)
        self._active = self._generation_memory.map().view(np.int64)
        self._numbers, self._tickets = itertools.count(1), itertools.count(1)
        self._generations: dict[LoadedSnapshot, tuple[Load, list[SharedBlock]]] = {}
        self._workers: list[_Worker] = []
        self._sending = threading.Lock()  # so that a worker that joins hears of each generation exactly once

    def join(self, connection: socket.socket, live: LiveModel, kill: Callable[[], None]) -> None:
        """Take on the worker whose `WorkerModel` has the other end of `connection`."""
        worker = _Worker(Channel(connection), live, kill)
        with self._sending:
            self._workers = [*(other for other in self._workers if other.alive), worker]
            for message, blocks in self._generations.values():
                worker.send(message, blocks)
            worker.send(Joined(), [self._generation_memory])

    def load(self, snapshot: Snapshot) -> LoadedSnapshot:
        def new_memory(size: int) -> Bytes:
            blocks.append(SharedBlock.new(size))
            return blocks[-1].map()

        try:
            blocks = [SharedBlock.new(8 * COUNTERS)]
        except OSError as error:
            raise NotEnoughMemory(f"cannot create shared memory: {error.strerror}") from None
        loaded = self._copy_and_warm(snapshot, new_memory, lock_in(blocks[0]))
        generation = next(self._numbers)
        loaded = dataclasses.replace(loaded, pack_head=functools.partial(self._pack_head, generation))
        message = Load(generation, snapshot, self.options, loaded.store.handle, len(blocks) - 1)
        blocks += [SharedBlock(os.dup(descriptor)) for descriptor in loaded.store.descriptors]
        with self._sending:
            self._generations[loaded], workers = (message, blocks), self._workers
            for worker in workers:
                worker.send(message, blocks)
        # One that joins later serves nothing until it has loaded all that it was offered.
        if failures := list(filter(None, [worker.wait_until_loaded(generation) for worker in workers])):
            self.release(loaded)
            raise Unavailable(f"a worker could not take snapshot {snapshot.number}: {failures[0]}")
        return loaded

    def _pack_head(self, generation: int) -> None:
        with self._sending:
            message, workers = PackHead(generation, next(self._tickets)), self._workers
            for worker in workers:
                worker.send(message)
        deadline = time.monotonic() + _PACKING_SECONDS
        for worker in workers:
            worker.wait_until_packed(message.ticket, deadline)

    def activate(self, loaded: LoadedSnapshot, canary: LoadedSnapshot | None = None) -> None:
        self._active[STABLE] = self._generations[loaded][0].generation
        self._active[CANARY] = self._generations[canary][0].generation if canary else NO_GENERATION

    def release(self, loaded: LoadedSnapshot) -> None:
        with self._sending:
            message, _ = self._generations.pop(loaded)
            for worker in self._workers:
                worker.send(Release(message.generation))
        super().release(loaded)
