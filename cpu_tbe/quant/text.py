"""Small text files that people write by hand, however their editor saved them."""

import json
from pathlib import Path

from cpu_tbe.errors import ConfigError

MAX_BYTES = 1 << 30


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """UTF-8, UTF-16 or UTF-32, with any line ending. Other bytes become surrogates, so a comment may hold them."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise ConfigError(f"{path} is over the limit of {limit >> 20} MiB for such a file")
    encoding = json.detect_encoding(data)  # by the byte order mark, or else by where the zero bytes are
    try:
        text = data.decode(encoding, "surrogateescape")
    except UnicodeError as error:
        raise ConfigError(f"{path} is not text: {error}") from None
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def is_unicode(text: str) -> bool:
    """False if `read_text` met bytes in it that were not UTF-8."""
    try:
        text.encode()
    except UnicodeError:
        return False
    return True
