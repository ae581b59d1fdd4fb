"""A worker's link to its supervisor, for one model or recommender: generations come over it, and writes go back."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from cpu_tbe.errors import Error
from cpu_tbe.live.errors import Unavailable
from cpu_tbe.live.interface import logger
from cpu_tbe.live.messages import (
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
)
from cpu_tbe.system.channel import Channel, DescriptorsLost
from cpu_tbe.system.descriptors import OutOfDescriptors, naming_lack_of_descriptors
from cpu_tbe.system.shared_memory import SharedBlock

Served = TypeVar("Served")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_DYING_SECONDS = 0.5  # for a killed process to close all its sockets
_CHECK_SECONDS = 0.25
_IN_DOUBT = "; a write may or may not have been kept"


class Link(Generic[Served]):
    """`_Worker._answer` in supervisor.py makes the calls that it forwards."""

    def __init__(self, name: str, connection: socket.socket, why_no_supervisor: Callable[[], str | None]) -> None:
        """Returns once it can serve. While `why_no_supervisor` gives a reason, calls fail instead of waiting."""
        self.name, self._why_no_supervisor = name, why_no_supervisor
        self._control = Channel[ToSupervisor, ToWorker](connection)
        self._loaded: dict[int, Served] = {}
        self._idle_connections: list[Channel[MethodCall, Any]] = []
        self._joined, self._newest = False, 0
        while not self._joined:
            self._handle_message()
        threading.Thread(target=self._listen, name=f"{name}: supervisor's messages", daemon=True).start()

    def _attach(self, content: Any, blocks: list[SharedBlock]) -> Served | None:
        raise NotImplementedError

    def _retire(self, loaded: Served) -> None:
        """Besides forgetting it."""

    def _pack_head(self, loaded: Served) -> None:
        """If it has one."""

    def generation(self, number: int) -> Served | None:
        """Waits until it has come. None if it has gone again."""
        while self._newest < number:
            time.sleep(0.005)
        return self._loaded.get(number)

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
                failure, self._newest = self._load(message, blocks), message.generation
                self._control.send(Loaded(message.generation, failure))
            case Release() if loaded := self._loaded.pop(message.generation, None):
                self._retire(loaded)
            case PackHead():
                if loaded := self._loaded.get(message.generation):
                    self._pack_head(loaded)
                self._control.send(message)
            case Joined():
                self._generation, self._joined = blocks[0].map().data.cast("q"), True

    def _load(self, message: Load, blocks: list[SharedBlock]) -> str | None:
        try:
            with naming_lack_of_descriptors():
                if loaded := self._attach(message.content, blocks):
                    self._loaded[message.generation] = loaded
        except Exception as error:
            if not self._joined:  # nobody is waiting to hear of it
                raise
            return str(error) if isinstance(error, Error) else repr(error)
        return None

    def _active(self) -> Served:
        while (loaded := self._loaded.get(self._generation[STABLE])) is None:  # released between the two reads
            pass
        return loaded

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
        method: Callable[Concatenate[Any, Arguments], Result],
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
