"""What only a client raises."""

from cpu_tbe.errors import Error


class ServerError(Error):
    """A refusal that the library has no class for. `code` is the server's."""

    def __init__(self, message: str, code: str = "http_error", status: int | None = None) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class Unreachable(Error, ConnectionError):
    """No answer came, and nothing was changed."""

    code = "unreachable"


class OutcomeUnknown(Error):
    """A write was sent and no verdict came back: it may have been applied, or not."""

    code = "outcome_unknown"
