"""The limit on connections. At the limit, a new one takes the place of the one that has been of no use for longest."""

import asyncio
import itertools
from collections import OrderedDict
from time import perf_counter

from cpu_tbe_server.protocols.http.connection import Connection

_PATIENCE_SECONDS = 1.0


class OpenConnections:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._last_used = OrderedDict[Connection, float]()  # the least recent first
        self._opening: dict[Connection, asyncio.Task[None]] = {}  # as during a TLS handshake

    def add(self, connection: Connection, opening: asyncio.Task[None]) -> None:
        self._last_used[connection], self._opening[connection] = perf_counter(), opening
        opening.add_done_callback(lambda _: self._opened(connection))

    def _opened(self, connection: Connection) -> None:
        del self._opening[connection]
        if connection.transport is None:  # the caller left, or failed the handshake
            self.remove(connection)

    def touch(self, connection: Connection) -> None:
        if connection in self._last_used:
            self._last_used[connection] = perf_counter()
            self._last_used.move_to_end(connection)

    def remove(self, connection: Connection) -> None:
        self._last_used.pop(connection, None)

    def make_room(self, patience: float = _PATIENCE_SECONDS) -> bool:
        """Whether another may open. Only one that has waited so many seconds for its caller is closed for it."""
        if len(self._last_used) < self._limit:
            return True
        latest = perf_counter() - patience
        for connection, last_used in self._last_used.items():
            if last_used > latest:
                break
            if connection.transport is None or connection.waits_for_caller():
                self.remove(connection)
                if connection.transport is None:
                    self._opening[connection].cancel()
                else:
                    connection.transport.abort()
                return True
        return False

    def close_idle(self, seconds: float) -> None:
        latest = perf_counter() - seconds
        for connection, _ in [*itertools.takewhile(lambda entry: entry[1] < latest, self._last_used.items())]:
            connection.close_if_idle()
