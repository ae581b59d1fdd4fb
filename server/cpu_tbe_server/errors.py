"""The errors that the server adds to the library's, whatever the transport."""

from cpu_tbe.errors import Error


class BadJson(Error):
    code = "bad_json"


class Unsupported(Error):
    code = "unsupported"


class Unauthorized(Error):
    code = "unauthorized"


class Forbidden(Error):
    code = "forbidden"


class UnknownModel(Error):
    code = "unknown_model"


class UnknownService(Error):
    code = "unknown_service"


class UnknownVersion(Error):
    code = "unknown_version"


class TooLarge(Error):
    code = "too_large"

    @classmethod
    def beyond(cls, what: str, limit: int, flag: str) -> "TooLarge":
        return cls(f"{what}; the limit is {limit:,} (--{flag})")


class Internal(Error):
    code = "internal"


class Unhealthy(Error):
    """The answer to a health check that fails."""

    code = "unhealthy"


class Overloaded(Error):
    """The request was turned away before it had any effect."""

    code = "overloaded"
