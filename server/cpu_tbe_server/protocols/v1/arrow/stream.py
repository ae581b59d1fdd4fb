"""A stream's messages: a schema, and then dictionaries and record batches, within the limits of one request."""

import functools
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from cpu_tbe.codegen.jit import warm
from cpu_tbe.errors import InvalidInput
from cpu_tbe.inputs.cells import CellColumns, Cells, join
from cpu_tbe.system.arrays import UINT8, Ints, address_of
from cpu_tbe_server.errors import TooLarge, Unsupported
from cpu_tbe_server.protocols.v1.arrow import batches as b
from cpu_tbe_server.protocols.v1.arrow.flatbuffers import Table, number_at
from cpu_tbe_server.protocols.v1.arrow.schema import Schema, read_schema
from cpu_tbe_server.service.settings import Limits
from cpu_tbe_server.service.steps import LONG_STEP, Steps

MARKER = b"\xff" * 4  # starts each message, and is never part of JSON
MAX_MESSAGES = 4096
_END = MARKER + bytes(4)
_VERSION_5 = 4
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3  # kinds of message
_CACHED_SCHEMA_BYTES = 1 << 16
_NANOSECONDS_PER_MESSAGE = 50_000
_NANOSECONDS_PER_HEADER_BYTE = 20
_NANOSECONDS_PER_SLICE = 3000
_NANOSECONDS_PER_VALUE = 10
_PROBLEMS = {
    b.WRONG_SIZE: "the numbers or the sizes of its arrays and buffers do not fit",
    b.BAD_OFFSETS: "an offset is out of range",
    b.BAD_INDEX: "an index is outside its dictionary, or that has not come yet",
    b.NOT_UTF8: "a text is not UTF-8",
}
_read_usual_schema = functools.lru_cache(64)(read_schema)  # callers send the same one again


def _messages(stream: memoryview) -> Iterator[tuple[Table, memoryview, memoryview]]:
    """Each one's header, the bytes of that, and its body."""
    at = 0
    for _ in range(MAX_MESSAGES + 1):
        if at == len(stream) or (at + len(_END) == len(stream) and bytes(stream[at:]) == _END):
            return
        size = number_at("<i", stream, at + 4)
        if bytes(stream[at : at + 4]) != MARKER or not 0 < size <= len(stream) - at - 8:
            raise struct.error("a message is cut short, or something follows the last one")
        header, at = stream[at + 8 : at + 8 + size], at + 8 + size
        message = Table(header)
        if message.number(0, "<h") != _VERSION_5:
            raise Unsupported("the Arrow stream must have metadata version 5, which Arrow 1.0 and later write")
        if not 0 <= (size := message.number(3, "<q")) <= len(stream) - at:
            raise struct.error("a message is cut short")
        yield message, header, stream[at : at + size]
        at += size
    raise TooLarge(f"the Arrow stream has over {MAX_MESSAGES:,} messages; send fewer, larger batches")


def _integers(view: memoryview) -> Ints:
    return np.frombuffer(bytes(view), np.int64)  # a copy is aligned


class _Reader:
    def __init__(self, schema: Schema, limits: Limits) -> None:
        self._schema, self._limits = schema, limits
        self.rows: list[int] = []
        self.batches: list[Cells] = []
        self.values, self.text_bytes = 0, 0
        self._entries: dict[int, Ints] = {}  # the cells of each dictionary, by its id
        self._dictionaries = np.full((len(schema.names), 2), b.NO_DICTIONARY)  # their address and number, by column
        for columns in schema.readers.values():
            self._dictionaries[columns] = 0

    def read_dictionary(self, header: Table, body: memoryview) -> Steps[None]:
        id, batch = header.number(0, "<q"), header.table(1)
        if id not in self._schema.dictionaries or not batch:
            raise struct.error("a dictionary belongs to no column")
        if header.number(2, "B"):
            raise Unsupported("the Arrow stream adds to a dictionary; send each one whole")
        columns, none = self._schema.readers[id], np.full((1, 2), b.NO_DICTIONARY)
        names = [self._schema.names[columns[0]]]
        entries, _ = yield from self._read(batch, body, names, self._schema.dictionaries[id], none)
        self._entries[id] = entries
        self._dictionaries[columns] = address_of(entries), len(entries)

    def read_batch(self, header: Table, body: memoryview) -> Steps[None]:
        self.rows.append(header.number(0, "<q"))
        self._limits.check_batch(sum(self.rows), 0)
        cells, bounds = yield from self._read(
            header, body, self._schema.names, self._schema.columns, self._dictionaries
        )
        self.batches.append(Cells(cells, bounds, None))

    def _read(
        self, header: Table, body: memoryview, names: Sequence[str], columns: Ints, dictionaries: Ints
    ) -> Steps[tuple[Ints, Ints]]:
        if header.table(3):
            raise Unsupported("the Arrow stream's buffers are compressed; compress the whole body with gzip instead")
        rows, limits = header.number(0, "<q"), self._limits
        nodes, buffers = (_integers(header.view(field, 16)).reshape(-1, 2) for field in (1, 2))
        lengths = nodes[:, 0].tolist()  # summed in Python, where they cannot wrap around
        if min([rows, *lengths]) < 0 or rows * len(columns) > (values := sum(lengths)):
            raise struct.error("a batch's arrays are shorter than its rows")
        self.values += values
        if self.values > limits.max_json_values:
            what = f"the Arrow stream has at least {self.values:,} values"
            raise TooLarge.beyond(what, limits.max_json_values, "max-json-values")
        counts, room = _integers(header.view(4, 8)), limits.max_body_bytes - self.text_bytes
        yield _NANOSECONDS_PER_VALUE * values + len(body)
        # Texts that are shared may take far longer to check than the body's size suggests, so that is tried second.
        for allowed in (min(room, 2 * len(body) + 16 * values), room):
            cells, bounds, error, column, left = b.read_batch(
                columns, dictionaries, nodes, buffers, counts, np.frombuffer(body, UINT8), rows, allowed
            )
            if error != b.TOO_MUCH_TEXT:
                break
            yield LONG_STEP
        else:
            what = "the Arrow stream's texts take too many bytes, counting each time that one is used"
            raise TooLarge.beyond(what, limits.max_body_bytes, "max-body-bytes")
        if error != b.OK:
            raise struct.error(_PROBLEMS[error] + (f", in column {names[column]!r}" if column >= 0 else ""))
        self.text_bytes += allowed - left
        return cells, bounds

    def joined(self) -> Cells:
        """Each column's slots from every batch, and then the next column's."""
        if len(self.batches) == 1:
            return self.batches[0]
        parts = [Cells(np.empty((0, 2), np.int64), np.zeros(1, np.int64), None)]
        for column in range(len(self._schema.names)):
            for rows, (cells, bounds, _) in zip(self.rows, self.batches, strict=True):
                ends = bounds[column * rows : (column + 1) * rows + 1]
                parts.append(Cells(cells[ends[0] : ends[-1]], ends - ends[0], None))
        return join(parts)


def read_stream(stream: memoryview, known: frozenset[str], limits: Limits) -> Steps[tuple[CellColumns, int]]:
    """Its columns, whose names must be `known`; and the bytes of their texts."""
    if not b.read_batch.overloads:  # type: ignore[attr-defined]
        yield LONG_STEP
        warm(b.read_batch)  # only now, as most servers get no Arrow, and would start later for it
    try:
        messages = _messages(stream)
        message, header, _ = next(messages, (None, stream, stream))
        if not message or message.number(1, "B") != _SCHEMA:
            raise struct.error("it does not start with a schema")
        yield _NANOSECONDS_PER_HEADER_BYTE * len(header)
        schema = (_read_usual_schema if len(header) <= _CACHED_SCHEMA_BYTES else read_schema)(bytes(header), known)
        reader = _Reader(schema, limits)
        for message, header, body in messages:
            yield _NANOSECONDS_PER_MESSAGE + _NANOSECONDS_PER_HEADER_BYTE * len(header)
            kind, content = message.number(1, "B"), message.table(2)
            if not content or kind not in (_DICTIONARY, _BATCH):
                raise struct.error("a message is neither a dictionary nor a record batch")
            yield from (reader.read_batch if kind == _BATCH else reader.read_dictionary)(content, body)
    except struct.error as error:
        raise InvalidInput(f"the body is not a sound Arrow stream: {error}") from None
    yield _NANOSECONDS_PER_SLICE * len(reader.batches[1:]) * len(schema.names)
    columns = CellColumns(reader.joined()._replace(owners=stream), schema.names, sum(reader.rows), by_row=False)
    return columns, reader.text_bytes
