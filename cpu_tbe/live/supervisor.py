"""The supervisor's side of several workers: it shares its tables with them, and makes the writes that they forward."""

import contextlib
import dataclasses
import functools
import itertools
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from cpu_tbe.embedding.sequence_lock import COUNTERS
from cpu_tbe.errors import Error
from cpu_tbe.live.errors import NotEnoughMemory, Unavailable
from cpu_tbe.live.interface import logger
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
    SharedSnapshot,
    ToSupervisor,
    ToWorker,
    lock_in,
)
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.root import Snapshot
from cpu_tbe.system.arrays import Bytes
from cpu_tbe.system.channel import Channel, DescriptorsLost
from cpu_tbe.system.shared_memory import SharedBlock

_LOADING_SECONDS = 300.0  # enough to compile every kernel on a busy machine
_PACKING_SECONDS = 5.0  # after that, a worker packs new head weights when a request needs them


class Named(Protocol):
    name: str


class _Worker:
    """One worker, as the supervisor sees it."""

    def __init__(self, channel: Channel[ToWorker, ToSupervisor], live: Named, kill: Callable[[], None]) -> None:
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


class Generations:
    """What the workers serve. Every worker maps a generation first; then one shared number says which one serves."""

    def __init__(self) -> None:
        self._generation_memory = SharedBlock.new(16)
        self._active = self._generation_memory.map().view(np.int64)
        self._numbers, self._tickets = itertools.count(1), itertools.count(1)
        self._generations: dict[object, tuple[Load, Sequence[SharedBlock]]] = {}
        self._workers: list[_Worker] = []
        self._sending = threading.Lock()  # so that a worker that joins hears of each generation exactly once

    def join(self, connection: socket.socket, live: Named, kill: Callable[[], None]) -> None:
        """Take on the worker whose `Link` has the other end of `connection`. Its calls go to `live`."""
        worker = _Worker(Channel(connection), live, kill)
        with self._sending:
            self._workers = [*(other for other in self._workers if other.alive), worker]
            for message, blocks in self._generations.values():
                worker.send(message, blocks)
            worker.send(Joined(), [self._generation_memory])

    def new_number(self) -> int:
        return next(self._numbers)

    def number_of(self, served: object) -> int:
        return self._generations[served][0].generation

    def offer(self, served: object, message: Load, blocks: Sequence[SharedBlock]) -> str | None:
        """Returns why some worker could not take it."""
        with self._sending:
            self._generations[served], workers = (message, blocks), self._workers
            for worker in workers:
                worker.send(message, blocks)
        # One that joins later serves nothing until it has loaded all that it was offered.
        return next(filter(None, [worker.wait_until_loaded(message.generation) for worker in workers]), None)

    def pack_head(self, generation: int) -> None:
        with self._sending:
            message, workers = PackHead(generation, next(self._tickets)), self._workers
            for worker in workers:
                worker.send(message)
        deadline = time.monotonic() + _PACKING_SECONDS
        for worker in workers:
            worker.wait_until_packed(message.ticket, deadline)

    def activate(self, served: object, canary: object = None) -> None:
        self._active[STABLE] = self.number_of(served)
        self._active[CANARY] = self.number_of(canary) if canary else NO_GENERATION

    def release(self, served: object) -> None:
        with self._sending:
            message, _ = self._generations.pop(served)
            for worker in self._workers:
                worker.send(Release(message.generation))


def new_lock_block() -> SharedBlock:
    try:
        return SharedBlock.new(8 * COUNTERS)
    except OSError as error:
        raise NotEnoughMemory(f"cannot create shared memory: {error.strerror}") from None


class SharedLoader(Loader):
    """Each snapshot that it loads is a generation."""

    def __init__(self, workers: int = 1) -> None:
        super().__init__(1, workers)
        self.generations = Generations()
        self._numbers = weakref.WeakKeyDictionary[Model, int]()

    def generation_of(self, model: Model) -> int:
        return self._numbers[model]

    def load(self, snapshot: Snapshot) -> LoadedSnapshot:
        def new_memory(size: int) -> Bytes:
            blocks.append(SharedBlock.new(size))
            return blocks[-1].map()

        blocks = [new_lock_block()]
        loaded = self._copy_and_warm(snapshot, new_memory, lock_in(blocks[0]))
        generation = self._numbers[loaded.model] = self.generations.new_number()
        loaded = dataclasses.replace(loaded, pack_head=functools.partial(self.generations.pack_head, generation))
        message = Load(generation, SharedSnapshot(snapshot, self.options, loaded.store.handle, len(blocks) - 1))
        blocks += [SharedBlock(os.dup(descriptor)) for descriptor in loaded.store.descriptors]
        if failure := self.generations.offer(loaded, message, blocks):
            self.release(loaded)
            raise Unavailable(f"a worker could not take snapshot {snapshot.number}: {failure}")
        return loaded

    def activate(self, loaded: LoadedSnapshot, canary: LoadedSnapshot | None = None) -> None:
        self.generations.activate(loaded, canary)

    def release(self, loaded: LoadedSnapshot) -> None:
        self.generations.release(loaded)
        super().release(loaded)
