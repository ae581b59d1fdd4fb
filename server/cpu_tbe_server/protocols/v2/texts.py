"""BYTES tensors, which hold the keys of a table whose keys are text."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address, load_int32
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.embedding.keys import MAX_KEY_BYTES
from cpu_tbe.errors import BadValue, InvalidInput
from cpu_tbe.inputs.batch import INTEGER_KEY, NOT_A_KEY, TEXT_KEY, BatchKeys
from cpu_tbe.inputs.text import trim
from cpu_tbe.kernels.hash_map import SPAN_BITS
from cpu_tbe.system.arrays import UINT8, Bytes, Ints
from cpu_tbe_server.protocols.json_pieces import decode_in_pieces
from cpu_tbe_server.protocols.v2.messages import InputTensor
from cpu_tbe_server.service.request import Body

_LENGTH = struct.Struct("<I")  # comes before each value
_NO_MISSING = -2


class TextInput(NamedTuple):
    number: int  # in the request
    name: str
    shape: tuple[int, ...]
    binary: slice | None  # its bytes, unless it is JSON
    first_id: int  # in the batch
    missing: int | None  # the row that empty text reads


@native(readonly("uint8"), numba.int64, numba.int64, numba.int64, writable("int64"), writable("int64"))
def find_spans(text: Bytes, at: int, stop: int, missing: int, ids: Ints, kinds: Ints) -> int:
    """Returns the position of a value that is empty and may not be; else -1 if the values end at `stop`, or -2."""
    for position in range(len(ids)):
        length = load_int32(address(text) + at) & 0xFFFFFFFF if stop - at >= 4 else 0
        if length > stop - at - 4:
            return -2
        start, size = trim(address(text) + at + 4, length)
        if not size and missing == _NO_MISSING:
            return position
        ids[position] = start - address(text) << SPAN_BITS | min(size, MAX_KEY_BYTES + 1) if size else missing
        kinds[position], at = TEXT_KEY if size else NOT_A_KEY, at + 4 + length
    return -1 if at == stop else -2


def json_values(name: str, shape: tuple[int, ...], data: msgspec.Raw) -> list[Any]:
    """Those of any tensor, in order."""
    try:
        values: Any = decode_in_pieces(memoryview(data), Any)
    except (msgspec.DecodeError, UnicodeError):
        values = None
    is_nested = isinstance(values, list) and bool(values) and isinstance(values[0], list)
    found = [values]
    for size in shape if is_nested else [math.prod(shape)]:
        if not all(isinstance(part, list) and len(part) == size for part in found):
            raise InvalidInput(f"input {name!r}: `data` must be an array that fits shape {list(shape)}, flat or nested")
        found = [value for part in found for value in part]
    return found


def _from_json(described: TextInput, data: msgspec.Raw) -> bytes:
    values = json_values(described.name, described.shape, data)
    if not all(isinstance(value, str) for value in values):
        raise InvalidInput(f"input {described.name!r} is BYTES, so each of its values must be text")
    return b"".join([_LENGTH.pack(len(text)) + text for text in map(str.encode, values)])


def _not_texts(name: str, shape: tuple[int, ...], size: int) -> InvalidInput:
    return InvalidInput(
        f"input {name!r}: its {size:,} bytes are not the values of shape {list(shape)}, each after its 4-byte length"
    )


def split_texts(name: str, shape: tuple[int, ...], data: Body) -> list[bytes]:
    """The values of a binary tensor, whole and untrimmed, where `read_texts` finds keys."""
    texts, at, count = list[bytes](), 0, math.prod(shape)
    while len(texts) < count and at + _LENGTH.size <= len(data):
        start, at = at + _LENGTH.size, at + _LENGTH.size + _LENGTH.unpack_from(data, at)[0]
        texts.append(bytes(data[start:at]))
    if (len(texts), at) != (count, len(data)):
        raise _not_texts(name, shape, len(data))
    return texts


def read_texts(described: Sequence[TextInput], inputs: Sequence[InputTensor], binary: Body, ids: Ints) -> BatchKeys:
    """Fill in their part of the batch's `ids`."""
    parts = [binary[each.binary] if each.binary else _from_json(each, inputs[each.number].data) for each in described]
    text, kinds, at = np.frombuffer(b"".join(parts), UINT8), np.full(len(ids), INTEGER_KEY), 0
    for each, part in zip(described, parts, strict=True):
        span, missing = slice(each.first_id, each.first_id + math.prod(each.shape)), each.missing
        bad = find_spans(text, at, at + len(part), _NO_MISSING if missing is None else missing, ids[span], kinds[span])
        if bad >= 0:
            raise BadValue(
                f"input {each.name!r}: the key at position {bad} is empty, and the config gives no `missing`"
            )
        if bad != -1:
            raise _not_texts(each.name, each.shape, len(part))
        at += len(part)
    return BatchKeys(kinds, text)
