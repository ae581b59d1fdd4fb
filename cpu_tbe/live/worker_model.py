"""The live model in a worker: it reads the supervisor's memory, and forwards every write to the supervisor."""

import contextlib
import os
import pickle
import socket
import threading
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from cpu_tbe.backends.choose import open_store
from cpu_tbe.embedding.change import Change
from cpu_tbe.errors import Error
from cpu_tbe.live.errors import Unavailable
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
    logger,
)
from cpu_tbe.live.loading import LoadedSnapshot, retire
from cpu_tbe.live.messages import (
    CANARY,
    NO_GENERATION,
    STABLE,
    Connect,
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
from cpu_tbe.model.files import read_contents
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.delta import Delta
from cpu_tbe.snapshot.tensor_file import read_tensors
from cpu_tbe.system.background import in_background
from cpu_tbe.system.channel import Channel, DescriptorsLost
from cpu_tbe.system.descriptors import OutOfDescriptors, naming_lack_of_descriptors
from cpu_tbe.system.shared_memory import SharedBlock

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_DYING_SECONDS = 0.5  # for a killed process to close all its sockets
_CHECK_SECONDS = 0.25
_IN_DOUBT = "; a write may or may not have been kept"


def _attach(message: Load, blocks: list[SharedBlock], threads: int | None) -> LoadedSnapshot:
    """A model over memory that is already verified. The snapshot's folder is not read, and may be gone."""
    snapshot, memory = message.snapshot, iter(blocks[1 : 1 + message.blocks])
    descriptors = [block.descriptor for block in blocks[1 + message.blocks :]]
    folder, manifest = snapshot.folder, snapshot.manifest
    store = open_store(folder, manifest, message.options, lambda _: next(memory).map(), message.handle, descriptors)
    files = [next(memory).map(populate=store.loads_whole_files) for _ in store.files]
    tensors = {name: tensor for file in files for name, tensor in read_tensors(file).items()}
    model = Model(*read_contents(store, tensors), threads, lock_in(blocks[0]), manifest, store.allocator)
    model.warm()
    return LoadedSnapshot(snapshot, model, store, files)


def _to_send(change: Update) -> Any:
    """A delta's bytes go from their memory straight to the socket."""
    return pickle.PickleBuffer(change) if isinstance(change, Delta) else Change.of(change)


class WorkerModel:
    """Implements `LiveModel`. `_Worker._answer` in supervisor.py makes the same calls on the `Writer`."""

    def __init__(
        self, name: str, connection: socket.socket, threads: int | None, why_no_supervisor: Callable[[], str | None]
    ) -> None:
        """Returns once it can serve. While `why_no_supervisor` gives a reason, calls fail instead of waiting."""
        self.name, self._threads, self._why_no_supervisor = name, threads, why_no_supervisor
        self._control = Channel[ToSupervisor, ToWorker](connection)
        self._loaded: dict[int, LoadedSnapshot] = {}
        self._idle_connections: list[Channel[MethodCall, Any]] = []
        self._joined = False
        while not self._joined:
            self._handle_message()
        threading.Thread(target=self._listen, name=f"{name}: supervisor's messages", daemon=True).start()

    def _listen(self) -> None:
        try:
            while True:
                self._handle_message()
        except (OSError, EOFError):  # the supervisor has gone
            pass
        except Exception:
            logger.exception("%s: a worker lost track of the supervisor", self.name)
        os._exit(1)  # serving on would give stale answers

    def _handle_message(self) -> None:
        try:
            message, descriptors = self._control.receive()
        except DescriptorsLost as lost:
            if not (self._joined and isinstance(lost.message, Load)):
                raise
            self._control.send(Loaded(lost.message.generation, str(OutOfDescriptors.of(f"process {os.getpid()}"))))
            return
        blocks = list(map(SharedBlock, descriptors))
        match message:
            case Load():
                self._control.send(Loaded(message.generation, self._load(message, blocks)))
            case Release() if loaded := self._loaded.pop(message.generation, None):
                retire(loaded)
            case PackHead():
                if (loaded := self._loaded.get(message.generation)) and loaded.model.head_versions:
                    with contextlib.suppress(MemoryError):  # a request will try again
                        in_background(loaded.model.head_versions.get_ready)
                self._control.send(message)
            case Joined():
                self._generation, self._joined = blocks[0].map().data.cast("q"), True

    def _load(self, message: Load, blocks: list[SharedBlock]) -> str | None:
        try:
            with naming_lack_of_descriptors():
                self._loaded[message.generation] = _attach(message, blocks, self._threads)
        except Exception as error:
            if not self._joined:  # nobody is waiting to hear of it
                raise
            return str(error) if isinstance(error, Error) else repr(error)
        return None

    def _active(self) -> LoadedSnapshot:
        while (loaded := self._loaded.get(self._generation[STABLE])) is None:  # released between the two reads
            pass
        return loaded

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

    def close(self) -> None:
        while self._idle_connections:
            self._idle_connections.pop().close()

    def _connection(self) -> Channel[MethodCall, Any]:
        """One for each concurrent call, so that updates can share a sync and none waits behind a refresh."""
        with contextlib.suppress(IndexError):
            return self._idle_connections.pop()
        with naming_lack_of_descriptors():
            ours, theirs = socket.socketpair()
        connection = Channel[MethodCall, Any](ours)
        with theirs:
            self._control.send(Connect(), [theirs.fileno()])
        try:
            self._receive(connection, "")
        except EOFError:
            connection.close()
            if self._control.closes_within(_DYING_SECONDS):
                raise
            raise OutOfDescriptors.of("the supervisor") from None
        return connection

    def _receive(self, connection: Channel[MethodCall, Any], consequence: str) -> Any:
        while not connection.wait(_CHECK_SECONDS):
            if why := self._why_no_supervisor():
                connection.close()
                raise Unavailable(why + consequence)
        return connection.receive()[0]

    def _forward(
        self,
        method: Callable[Concatenate[LiveModel, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        if why := self._why_no_supervisor():
            raise Unavailable(why)
        try:
            connection = self._connection()
            connection.send(MethodCall(method.__name__, arguments, keywords))
            # In a list, so that a raised error is not kept by its traceback.
            answer = [self._receive(connection, _IN_DOUBT)]
        except (OSError, EOFError):
            raise Unavailable("the server is stopping" + _IN_DOUBT) from None
        self._idle_connections.append(connection)
        if isinstance(answer[0], Exception):
            raise answer.pop()
        return cast(Result, answer[0])
