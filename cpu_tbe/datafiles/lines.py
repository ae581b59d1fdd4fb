"""Cutting a text stream into pieces at the ends of records."""

from collections.abc import Iterator
from dataclasses import dataclass

from cpu_tbe.datafiles.rows import BadFile
from cpu_tbe.datafiles.sources import OpenFile
from cpu_tbe.datafiles.tokenizer import Dialect, count_lines, whole_records

PIECE_BYTES = 2 << 20  # large, so that the Python that holds the GIL for each piece costs little
MAX_ROW_BYTES = 64 << 20


@dataclass(frozen=True)
class Text:
    """Whole records."""

    content: bytes
    first_line: int
    fraction_read: float


def next_records(file: OpenFile, line: int, dialect: Dialect | None, size: int | None = None) -> bytes:
    """About `size` bytes of whole records, left in the stream. Empty only at its end."""
    size = size or PIECE_BYTES
    while len(text := file.stream.peek(size)) == size:
        if whole := whole_records(text, dialect):
            return text[:whole]
        if size >= MAX_ROW_BYTES:
            advice = "; if a quote there is an ordinary character, pass --no-quoting" * bool(
                dialect and dialect.quoting
            )
            raise BadFile(f"{file.source.name}, line {line}: a row is longer than {MAX_ROW_BYTES >> 20} MiB{advice}")
        size = min(2 * size, MAX_ROW_BYTES)
    return text


def cut(file: OpenFile, line: int, dialect: Dialect | None, most_rows: int) -> Iterator[Text]:
    """The rest of the file, in at least one piece. The same bytes are always cut the same way, as resuming needs."""
    size, first = PIECE_BYTES, True
    while (text := next_records(file, line, dialect, size)) or first:
        lines = count_lines(text)
        if lines > 2 * most_rows and (smaller := max(1, len(text) * most_rows // lines)) < size:
            size = smaller
            continue
        file.stream.skip(len(text))
        yield Text(text, line, file.fraction_read)
        size = max(1, min(PIECE_BYTES, len(text) * most_rows // max(1, lines)))
        line, first = line + lines, False


def skip_lines(file: OpenFile, count: int) -> None:
    while count and (text := next_records(file, 1, None)):
        lines = text.splitlines(keepends=True)[:count]
        file.stream.skip(sum(map(len, lines)))
        count -= len(lines)
