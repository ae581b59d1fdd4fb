"""Every refusal, each with the stable code that the HTTP API reports."""

import difflib
from collections.abc import Iterable

MAX_NAME_LENGTH = 256


class Error(Exception):
    """Base of everything that cpu-tbe refuses."""

    code = "error"
    request_id: str | None = None  # from a `Client`: the id of the request that a server refused


class InvalidInput(Error, ValueError):
    """An argument of the wrong type, shape or size."""

    code = "invalid_input"


class BadId(InvalidInput, IndexError):
    """An id that is outside its table, or that cannot be read as an id."""

    code = "bad_id"


class BadOffsets(InvalidInput):
    """Offsets that do not divide the ids into bags."""

    code = "bad_offsets"


class BadValue(InvalidInput):
    """A number that is not finite, or that its destination cannot hold."""

    code = "bad_value"


class UnknownName(InvalidInput):
    """A table, feature, column, format or option that does not exist."""

    code = "unknown_name"


class UnknownItem(InvalidInput):
    """A key that a catalogue does not have."""

    code = "unknown_item"


class TableFull(Error):
    """An update with more new keys than its table has room for."""

    code = "table_full"


class StaleVectors(Error):
    """An update that would leave item vectors stale, without `allow_stale`."""

    code = "stale_vectors"


class ConfigError(Error, ValueError):
    """A model description that is malformed or does not fit the weights."""

    code = "bad_config"


class SnapshotError(Error):
    """A snapshot that is missing, incomplete, damaged or too new."""

    code = "bad_snapshot"


class StorageError(Error):
    """Rows that are not in this process's memory could not be reached. The same call may work later."""

    code = "storage_unavailable"


def shown(value: object, limit: int = 80) -> str:
    """A caller's value for a message: quoted, escaped and short."""
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(name: str) -> str:
    """A name for a terminal: as it is, unless it holds control characters."""
    return name if name.isprintable() else repr(name)


def unknown(kind: str, name: object, known: Iterable[str]) -> UnknownName:
    """The error for a name that is not among `known`, with the likeliest fix."""
    names = list(known)
    close = difflib.get_close_matches(name[:200], names, n=1) if isinstance(name, str) else []
    if close:
        return UnknownName(f"unknown {kind} {shown(name)}; did you mean {shown(close[0])}?")
    listed = ", ".join(map(shown, names[:12])) + (", ..." if len(names) > 12 else "")
    return UnknownName(f"unknown {kind} {shown(name)}; the choices are {listed or 'none'}")


def check_name(kind: str, name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise InvalidInput(f"a {kind}'s name must be 1 to {MAX_NAME_LENGTH} printable characters, not {shown(name)}")
    return name
