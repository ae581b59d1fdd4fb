"""The supervisor's side of several workers: it lends them its weights, and makes the writes that they forward."""

import contextlib
import itertools
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from cpu_tbe.arrays import Bytes
from cpu_tbe.errors import Error
from cpu_tbe.model.root import Snapshot
from cpu_tbe.server.live.channel import Channel
from cpu_tbe.server.live.errors import NotEnoughMemory, Unavailable
from cpu_tbe.server.live.interface import LiveModel, logger
from cpu_tbe.server.live.shared_memory import SharedBlock, lock_in, new_lock_block
from cpu_tbe.server.live.weights import Host, Weights, load_weights

_STAGING_SECONDS = 300.0  # enough to compile every kernel on a busy machine


class _Link:
    """One worker, as the supervisor sees it."""

    def __init__(self, channel: Channel, live: LiveModel, kill: Callable[[], None]) -> None:
        self.alive, self._channel, self._live, self._kill = True, channel, live, kill
        self._answered = threading.Condition()
        self._answers: dict[int, str | None] = {}  # by generation: why staging failed
        threading.Thread(target=self._listen, name="worker link", daemon=True).start()

    def tell(self, *message: Any, blocks: tuple[SharedBlock, ...] = ()) -> None:
        with contextlib.suppress(OSError):  # it has died, and its successor is told afresh
            self._channel.send(message, [block.descriptor for block in blocks])

    def wait_until_staged(self, generation: int) -> str | None:
        with self._answered:
            if not self._answered.wait_for(lambda: generation in self._answers or not self.alive, _STAGING_SECONDS):
                logger.error("a worker has not taken the new snapshot in %d seconds; replacing it", _STAGING_SECONDS)
                self._kill()
                self._answered.wait_for(lambda: not self.alive)
            return self._answers.pop(generation, None)

    def _listen(self) -> None:
        with contextlib.closing(self._channel), contextlib.suppress(OSError, EOFError):
            while True:
                (kind, *details), descriptors = self._channel.receive()
                if kind == "staged":
                    with self._answered:
                        self._answers[details[0]] = details[1]
                        self._answered.notify_all()
                for descriptor in descriptors:  # a new line for calls
                    line = Channel(socket.socket(fileno=descriptor))
                    threading.Thread(target=self._answer_calls, args=(line,), name="worker calls", daemon=True).start()
        with self._answered:
            self.alive = False
            self._answered.notify_all()

    def _answer_calls(self, line: Channel) -> None:
        with contextlib.closing(line), contextlib.suppress(OSError, EOFError):
            while True:
                line.send(self._call(*line.receive()[0]))

    def _call(self, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        try:
            return getattr(self._live, method)(*arguments, **options)
        except Error as error:
            return type(error)(*error.args)  # without the traceback, which would keep weights alive
        except Exception as error:
            logger.exception("%s: %s failed", self._live.name, method)
            return RuntimeError(f"{method} failed in the supervisor: {error!r}")


class SharedHost(Host):
    """Each load is a generation. Every worker maps it first; then one shared word says which generation serves."""

    def __init__(self, workers: int = 1) -> None:
        super().__init__(1, workers)
        self._word = SharedBlock.new(8)
        self._active = self._word.map().view(np.int64)
        self._numbers = itertools.count(1)
        self._generations: dict[Weights, tuple[int, tuple[SharedBlock, ...]]] = {}
        self._links: list[_Link] = []
        self._telling = threading.Lock()  # so that a worker that joins hears of each generation exactly once

    def join(self, connection: socket.socket, live: LiveModel, kill: Callable[[], None]) -> None:
        """Take on the worker whose `Follower` has the other end of `connection`."""
        link = _Link(Channel(connection), live, kill)
        with self._telling:
            self._links = [*(other for other in self._links if other.alive), link]
            link.tell("word", blocks=(self._word,))
            for weights in self._generations:
                self._offer(link, weights)
            link.tell("joined")

    def stage(self, snapshot: Snapshot) -> Weights:
        def new_memory(size: int) -> Bytes:
            blocks.append(SharedBlock.new(size))
            return blocks[-1].map()

        try:
            blocks = [new_lock_block()]
        except OSError as error:
            raise NotEnoughMemory(f"cannot create shared memory: {error.strerror}") from None
        weights = load_weights(snapshot, self._threads, self._tier, new_memory, lock_in(blocks[0]))
        blocks += [SharedBlock(os.dup(descriptor)) for descriptor in (weights.ssd.descriptors if weights.ssd else ())]
        generation = next(self._numbers)
        with self._telling:
            self._generations[weights], links = (generation, tuple(blocks)), self._links
            for link in links:
                self._offer(link, weights)
        # One that joins later serves nothing until it has staged all that it was offered.
        if failures := list(filter(None, [link.wait_until_staged(generation) for link in links])):
            self.release(weights)
            raise Unavailable(f"a worker could not take snapshot {snapshot.number}: {failures[0]}")
        return weights

    def activate(self, weights: Weights) -> None:
        self._active[0] = self._generations[weights][0]

    def release(self, weights: Weights) -> None:
        with self._telling:
            generation, _ = self._generations.pop(weights)
            for link in self._links:
                link.tell("release", generation)
        super().release(weights)

    def _offer(self, link: _Link, weights: Weights) -> None:
        generation, blocks = self._generations[weights]
        elsewhere = weights.ssd and weights.ssd.placements, weights.shards and weights.shards.shards.whereabouts
        link.tell("stage", generation, weights.snapshot, *elsewhere, blocks=blocks)
