"""The errors that only HTTP has, and the status of every error."""

from functools import cache

from cpu_tbe.errors import Error, SnapshotError, StaleVectors, StorageError, TableFull, UnknownItem
from cpu_tbe.live import errors as live
from cpu_tbe.model.id_rules import IdRuleChanged
from cpu_tbe_server import errors as server


class HttpError(Error):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


# The first match wins, so 409 comes last: it takes every `LiveError` not named above it.
_STATUSES: dict[int, tuple[type[Error], ...]] = {
    401: (server.Unauthorized,),
    403: (server.Forbidden, live.ReadOnly),
    404: (server.UnknownModel, server.UnknownService, server.UnknownVersion, live.UnknownSnapshot, UnknownItem),
    413: (server.TooLarge,),
    500: (server.Internal,),
    503: (server.Overloaded, server.Unhealthy, live.Unavailable, StorageError),
    507: (live.StorageFailed, live.NotEnoughMemory),
    409: (live.LiveError, IdRuleChanged, SnapshotError, StaleVectors, TableFull),
}


def status_of(error: Error) -> int:
    kind: type = type(error)
    return error.status if isinstance(error, HttpError) else _status_of_kind(kind)


@cache
def _status_of_kind(kind: type) -> int:
    return next((status for status, kinds in _STATUSES.items() if issubclass(kind, kinds)), 400)
