"""The live model in a worker: it reads the supervisor's memory, and forwards every write to the supervisor."""

import contextlib
import pickle
import socket
from collections.abc import Callable
from typing import Any

from cpu_tbe.backends.choose import open_store
from cpu_tbe.embedding.change import Change
from cpu_tbe.live.interface import (
    CanarySet,
    Checked,
    Exported,
    LiveModel,
    Refreshed,
    Resumed,
    RolledBack,
    Serving,
    Status,
    Update,
    Updated,
)
from cpu_tbe.live.link import Link
from cpu_tbe.live.loading import LoadedSnapshot, retire
from cpu_tbe.live.messages import CANARY, NO_GENERATION, SharedSnapshot, lock_in
from cpu_tbe.model.files import read_contents
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.delta import Delta
from cpu_tbe.snapshot.tensor_file import read_tensors
from cpu_tbe.system.background import in_background
from cpu_tbe.system.shared_memory import SharedBlock


def _to_send(change: Update) -> Any:
    """A delta's bytes go from their memory straight to the socket."""
    return pickle.PickleBuffer(change) if isinstance(change, Delta) else Change.of(change)


class WorkerModel(Link[LoadedSnapshot]):
    """Implements `LiveModel`."""

    def __init__(
        self, name: str, connection: socket.socket, threads: int | None, why_no_supervisor: Callable[[], str | None]
    ) -> None:
        self._threads = threads
        super().__init__(name, connection, why_no_supervisor)

    def _attach(self, content: SharedSnapshot, blocks: list[SharedBlock]) -> LoadedSnapshot:
        """A model over memory that is already verified. The snapshot's folder is not read, and may be gone."""
        snapshot, memory = content.snapshot, iter(blocks[1 : 1 + content.blocks])
        descriptors = [block.descriptor for block in blocks[1 + content.blocks :]]
        folder, manifest = snapshot.folder, snapshot.manifest
        store = open_store(folder, manifest, content.options, lambda _: next(memory).map(), content.handle, descriptors)
        files = [next(memory).map(populate=store.loads_whole_files) for _ in store.files]
        tensors = {name: tensor for file in files for name, tensor in read_tensors(file).items()}
        model = Model(*read_contents(store, tensors), self._threads, lock_in(blocks[0]), manifest, store.allocator)
        model.warm()
        return LoadedSnapshot(snapshot, model, store, files)

    def _retire(self, loaded: LoadedSnapshot) -> None:
        retire(loaded)

    def _pack_head(self, loaded: LoadedSnapshot) -> None:
        if loaded.model.head_versions:
            with contextlib.suppress(MemoryError):  # a request will try again
                in_background(loaded.model.head_versions.get_ready)

    def current(self) -> Serving:
        return self._active().serving

    def canary(self) -> Serving | None:
        while (generation := self._generation[CANARY]) != NO_GENERATION:
            if loaded := self._loaded.get(generation):  # unless released between the two reads
                return loaded.serving
        return None

    def why_not_ready(self) -> str | None:
        return self._active().store.why_unavailable()

    def update(
        self,
        change: Update,
        *,
        producer: str | None = None,
        sequence: int | None = None,
        if_revision: int | None = None,
    ) -> Updated:
        sent = _to_send(change)
        return self._forward(LiveModel.update, sent, producer=producer, sequence=sequence, if_revision=if_revision)

    def check(self, change: Update) -> Checked:
        return self._forward(LiveModel.check, _to_send(change))

    def refresh(
        self,
        snapshot: int | None = None,
        *,
        discard_updates: bool = False,
        replace_items: bool = False,
        if_revision: int | None = None,
    ) -> Refreshed:
        return self._forward(
            LiveModel.refresh,
            snapshot,
            discard_updates=discard_updates,
            replace_items=replace_items,
            if_revision=if_revision,
        )

    def load_canary(self, snapshot: int | None = None, *, if_revision: int | None = None) -> CanarySet:
        return self._forward(LiveModel.load_canary, snapshot, if_revision=if_revision)

    def promote(
        self, *, discard_updates: bool = False, replace_items: bool = False, if_revision: int | None = None
    ) -> Refreshed:
        return self._forward(
            LiveModel.promote, discard_updates=discard_updates, replace_items=replace_items, if_revision=if_revision
        )

    def drop_canary(self, *, if_revision: int | None = None) -> CanarySet:
        return self._forward(LiveModel.drop_canary, if_revision=if_revision)

    def rollback(self, revision: int, *, if_revision: int | None = None) -> RolledBack:
        return self._forward(LiveModel.rollback, revision, if_revision=if_revision)

    def resume(self, *, if_revision: int | None = None) -> Resumed:
        return self._forward(LiveModel.resume, if_revision=if_revision)

    def export(self, *, if_revision: int | None = None) -> Exported:
        return self._forward(LiveModel.export, if_revision=if_revision)

    def status(self) -> Status:
        return self._forward(LiveModel.status)
