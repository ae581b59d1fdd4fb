"""The live model in a worker: it reads the supervisor's memory, and forwards every write to the supervisor."""

import contextlib
import os
import pickle
import socket
import threading
from collections.abc import Sequence
from typing import Any, cast

from cpu_tbe.model.model import Model
from cpu_tbe.model.root import Snapshot
from cpu_tbe.model.storage import read_parts, read_tables
from cpu_tbe.server.live.channel import Channel
from cpu_tbe.server.live.errors import Unavailable
from cpu_tbe.server.live.interface import Change, Exported, Refreshed, RolledBack, Serving, Status, Updated, logger
from cpu_tbe.server.live.shared_memory import SharedBlock, lock_in
from cpu_tbe.server.live.weights import Weights, retire
from cpu_tbe.sharding.actors import RayShards, without_shards
from cpu_tbe.sharding.shard import Whereabouts
from cpu_tbe.sharding.store import ShardedStore
from cpu_tbe.ssd.disk_table import Placement
from cpu_tbe.ssd.store import SsdStore
from cpu_tbe.store.delta import Delta
from cpu_tbe.store.tensor_file import read_tensors


def _attach(
    snapshot: Snapshot,
    placements: Sequence[Placement] | None,
    actors: Whereabouts | None,
    blocks: list[SharedBlock],
    threads: int | None,
) -> Weights:
    """A model over memory that is already verified. The snapshot's folder is not read, and may be gone.

    The blocks are the lock, then each file; with SSD tables, their changes come between and their files last.
    With shards on Ray, their state comes between.
    """
    manifest, ssd, memory = snapshot.manifest, None, blocks[1:]
    shards = None
    if actors:
        shards = ShardedStore(manifest, RayShards.find(actors), lambda _: memory.pop(0).map())
        manifest = without_shards(manifest)
    if placements:
        changes, memory, disk = memory[0], memory[1 : 1 + len(manifest.files)], memory[1 + len(manifest.files) :]
        ssd = SsdStore(placements, [block.descriptor for block in disk], changes.map())
    files = {name: block.map(populate=not ssd) for name, block in zip(manifest.files, memory, strict=True)}
    tensors = {name: tensor for file in files.values() for name, tensor in read_tensors(file).items()}
    model = Model(
        read_tables(manifest, tensors, ssd or shards),
        read_parts(manifest, tensors),
        threads,
        lock_in(blocks[0]),
        manifest,
    )
    model._warm()
    return Weights(snapshot, Serving(model, snapshot.number), files, ssd)


class Follower:
    """A `LiveModel`, where the methods are described."""

    def __init__(self, name: str, connection: socket.socket, threads: int | None) -> None:
        """Returns once it can serve."""
        self.name, self._threads, self._control = name, threads, Channel(connection)
        self._staged: dict[int, Weights] = {}
        self._idle_lines: list[Channel] = []
        self._active = SharedBlock(self._control.receive()[1][0]).map().data.cast("q")
        while self._obey(joining=True) != "joined":
            pass
        threading.Thread(target=self._follow, name=f"{name}: following", daemon=True).start()

    def _follow(self) -> None:
        try:
            while True:
                self._obey()
        except (OSError, EOFError):  # the supervisor has gone
            pass
        except Exception:
            logger.exception("%s: a worker lost track of the supervisor", self.name)
        os._exit(1)  # serving on would give stale answers

    def _obey(self, joining: bool = False) -> str:
        (kind, *details), descriptors = self._control.receive()
        if kind == "stage":
            (generation, snapshot, placements, actors), failure = details, None
            try:
                self._staged[generation] = _attach(
                    snapshot, placements, actors, list(map(SharedBlock, descriptors)), self._threads
                )
            except Exception as error:
                if joining:  # nobody is waiting to hear of it
                    raise
                failure = repr(error)
            self._control.send(("staged", generation, failure))
        elif kind == "release" and (weights := self._staged.pop(details[0], None)):
            retire(weights)
        return str(kind)

    def current(self) -> Serving:
        while (weights := self._staged.get(self._active[0])) is None:  # released between the two reads
            pass
        return weights.serving

    def update(
        self,
        change: Change,
        *,
        producer: str | None = None,
        sequence: int | None = None,
        if_revision: int | None = None,
    ) -> Updated:
        binary = isinstance(change, bytes | bytearray | memoryview)
        sent = pickle.PickleBuffer(change) if binary else Delta.of(change).tables  # type: ignore[arg-type]
        return cast(Updated, self._call("update", sent, producer=producer, sequence=sequence, if_revision=if_revision))

    def refresh(
        self, snapshot: int | None = None, *, discard_updates: bool = False, if_revision: int | None = None
    ) -> Refreshed:
        return cast(
            Refreshed, self._call("refresh", snapshot, discard_updates=discard_updates, if_revision=if_revision)
        )

    def rollback(self, revision: int, *, if_revision: int | None = None) -> RolledBack:
        return cast(RolledBack, self._call("rollback", revision, if_revision=if_revision))

    def export(self, *, if_revision: int | None = None) -> Exported:
        return cast(Exported, self._call("export", if_revision=if_revision))

    def status(self) -> Status:
        return cast(Status, self._call("status"))

    def close(self) -> None:
        while self._idle_lines:
            self._idle_lines.pop().close()

    def _line(self) -> Channel:
        """Each concurrent call has its own, so updates can share a sync and none waits behind a refresh."""
        with contextlib.suppress(IndexError):
            return self._idle_lines.pop()
        ours, theirs = socket.socketpair()
        with theirs:
            self._control.send(("line",), [theirs.fileno()])
        return Channel(ours)

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            line = self._line()
            line.send((method, arguments, options))
            answer = [line.receive()[0]]  # in a list, so that a raised error is not kept by its own traceback
        except (OSError, EOFError):
            raise Unavailable("the server is stopping; a write may or may not have been kept") from None
        self._idle_lines.append(line)
        if isinstance(answer[0], Exception):
            raise answer.pop()
        return answer[0]
