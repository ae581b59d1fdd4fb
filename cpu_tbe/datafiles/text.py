"""Turning bytes into text, for data files, configs and vocabularies alike."""

import io
import json
import re
from pathlib import Path

from cpu_tbe.errors import ConfigError

MAX_BYTES = 1 << 30
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_SURROGATE = re.compile("[\ud800-\udfff]")


def open_text(file: io.BufferedReader, encoding: str | None = None, newline: str | None = None) -> io.TextIOWrapper:
    """A binary file that can `peek`, as UTF-8, UTF-16 or UTF-32. A byte order mark beats `encoding`.

    Other bytes become surrogates, so a comment or a column that is not read may hold them.
    """
    found = json.detect_encoding(file.peek(4))
    return io.TextIOWrapper(file, found if found in _MARKED else encoding or found, "surrogateescape", newline)


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """A file that people write by hand, with any line ending."""
    try:
        with path.open("rb") as file:
            text = open_text(file).read(limit + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise ConfigError(f"{path} is not text: {error}") from None
    if len(text) > limit:
        raise ConfigError(f"{path} is over the limit of {limit >> 20} MiB for such a file")
    return text.lstrip("\ufeff").rstrip("\x1a")


def is_unicode(text: str) -> bool:
    """False if `read_text` met bytes in it that were not UTF-8."""
    return text.isascii() or not _SURROGATE.search(text)
