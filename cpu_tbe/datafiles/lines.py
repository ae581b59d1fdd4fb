"""Cutting a text stream into chunks at the ends of records."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from cpu_tbe.datafiles.rows import BadFile, Chunk
from cpu_tbe.datafiles.sources import OpenFile
from cpu_tbe.datafiles.tokenizer import Dialect, count_lines, whole_records

CHUNK_BYTES = 2 << 20  # large, so that the Python that holds the GIL for each chunk costs little
MAX_ROW_BYTES = 64 << 20


@dataclass(frozen=True)
class TextChunk(Chunk):
    content: bytes  # whole records
    first_line: int


Text = TypeVar("Text", bound=TextChunk)


def next_records(file: OpenFile, line: int, dialect: Dialect | None, size: int | None = None) -> bytes:
    """About `size` bytes of whole records, left in the stream. Empty only at its end."""
    size = size or CHUNK_BYTES
    while len(text := file.stream.peek(size)) == size:
        if whole := whole_records(text, dialect):
            return text[:whole]
        if size >= MAX_ROW_BYTES:
            quoting = dialect and dialect.quoting
            advice = "; if a quote there is an ordinary character, pass --no-quoting" if quoting else ""
            raise BadFile(f"{file.source.name}, line {line}: a row is longer than {MAX_ROW_BYTES >> 20} MiB{advice}")
        size = min(2 * size, MAX_ROW_BYTES)
    return text


def cut(file: OpenFile, like: Text, dialect: Dialect | None) -> Iterator[Text]:
    """The rest of the file, in one or more chunks `like` this. Cuts depend only on the bytes, as resuming needs."""
    size, first, line, most_rows = CHUNK_BYTES, True, like.first_line, like.wanted.rows_per_chunk
    while (text := next_records(file, line, dialect, size)) or first:
        lines = count_lines(text)
        if lines > 2 * most_rows and (smaller := max(1, len(text) * most_rows // lines)) < size:
            size = smaller
            continue
        file.stream.skip(len(text))
        yield replace(like, content=text, first_line=line, fraction_read=file.fraction_read)
        size = max(1, min(CHUNK_BYTES, len(text) * most_rows // max(1, lines)))
        line, first = line + lines, False


def skip_lines(file: OpenFile, count: int) -> None:
    while count and (text := next_records(file, 1, None)):
        lines = text.splitlines(keepends=True)[:count]
        file.stream.skip(sum(map(len, lines)))
        count -= len(lines)
