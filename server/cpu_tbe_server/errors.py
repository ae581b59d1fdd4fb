"""The server's own refusals, and the status of every error."""

from cpu_tbe.errors import Error, SnapshotError, StorageError
from cpu_tbe.live import errors as live
from cpu_tbe.model.id_rules import IdRuleChanged


class HttpError(Error):
    status = 400


class BadJson(HttpError):
    code = "bad_json"


class BadEncoding(HttpError):
    code = "bad_encoding"


class Unsupported(HttpError):
    code = "unsupported"


class Unauthorized(HttpError):
    code, status = "unauthorized", 401


class Forbidden(HttpError):
    code, status = "forbidden", 403


class NoSuchRoute(HttpError):
    code, status = "unknown_route", 404


class NoSuchModel(HttpError):
    code, status = "unknown_model", 404


class NoSuchVersion(HttpError):
    code, status = "unknown_version", 404


class WrongMethod(HttpError):
    code, status = "wrong_method", 405


class TooSlow(HttpError):
    code, status = "too_slow", 408


class TooLarge(HttpError):
    code, status = "too_large", 413

    @classmethod
    def beyond(cls, what: str, limit: int, flag: str) -> "TooLarge":
        return cls(f"{what}; the limit is {limit:,} (--{flag})")


class HeadersTooLarge(HttpError):
    code, status = "headers_too_large", 431


class Internal(HttpError):
    code, status = "internal", 500


class Overloaded(HttpError):
    """The request was turned away before it had any effect."""

    code, status = "overloaded", 503


_STATUSES: dict[type[Error], int] = {
    live.UnknownSnapshot: 404,
    live.ReadOnly: 403,
    live.StorageFailed: 507,
    live.NotEnoughMemory: 507,
    live.Unavailable: 503,
    live.LiveError: 409,
    IdRuleChanged: 409,
    SnapshotError: 409,
    StorageError: 503,
}


def status_of(error: Error) -> int:
    if isinstance(error, HttpError):
        return error.status
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 400)
