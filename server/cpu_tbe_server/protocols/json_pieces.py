"""Decoding large JSON a piece at a time. msgspec holds the GIL for a whole call, which would stall small requests.

A native scan cuts an array or an object into runs of members, and msgspec decodes and checks each run.
"""

import re
import types
import typing
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any

import msgspec

from cpu_tbe.errors import shown
from cpu_tbe.system.arrays import Ints
from cpu_tbe_server.errors import TooLarge
from cpu_tbe_server.protocols.json_scan import PIECE_BYTES, SMALL, cut_json
from cpu_tbe_server.service.freeing import free_later

MAX_KEYS = 65_536  # in one object; a larger dict takes long to grow
_OPEN_LIST = ord("[")
_OPENING = re.compile(rb"[ \t\r\n]*+([\[{])")
_BLANK = re.compile(rb"[ \t\r\n]*+")
_FIRST_INDEX, _BYTE = re.compile(r"^\[(\d+)\]"), re.compile(r"(?<=\(byte )\d+")


def decode_in_pieces(text: memoryview, kind: Any, path: str = "$", offset: int = 0) -> Any:
    """As `msgspec.json.decode`, with its errors. `path` and `offset` place the text in the whole, for those."""
    start = _OPENING.match(text) if len(text) > PIECE_BYTES else None
    if not start or (container := _container(kind, opening := start[1][0])) is None:
        return _decode(text, kind, path, offset)
    runs, closing = cut_json(text)
    if not len(runs) or text[closing] != opening + 2 or not _BLANK.fullmatch(text, closing + 1):  # ASCII pairs them so
        raise msgspec.DecodeError(f"JSON is truncated, or its brackets do not match (byte {offset})")
    pieces = _Pieces(text, opening, runs, path, offset)
    if container is msgspec.Raw:
        return pieces.as_raw()
    if origin := typing.get_origin(container):
        member = typing.get_args(container)[-1]
        return pieces.as_list(member) if origin is list else pieces.as_dict(member)
    return pieces.as_struct(container)


@cache
def _container(kind: Any, opening: int) -> Any:
    """The list, dict, struct or `Raw` that `kind` makes of this bracket. None for all else, such as a tuple."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return list[Any] if opening == _OPEN_LIST else dict[str, Any]
    if origin is Annotated:
        has_limits = any(meta.min_length or meta.max_length is not None for meta in arguments[1:])
        return None if has_limits else _container(arguments[0], opening)
    if origin in (typing.Union, types.UnionType):
        return next(filter(None, (_container(arm, opening) for arm in arguments)), None)
    is_object = origin is dict or (isinstance(kind, type) and issubclass(kind, msgspec.Struct))
    return kind if kind is msgspec.Raw or (origin is list if opening == _OPEN_LIST else is_object) else None


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


def _decode(text: Any, kind: Any, path: str, offset: int, first_index: int = 0) -> Any:
    try:
        return _decoder(kind).decode(text)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        place = _FIRST_INDEX.sub(lambda index: f"[{first_index + int(index[1])}]", place.removesuffix("`"))
        raise _invalid(problem, path + place) from None
    except msgspec.DecodeError as error:
        raise msgspec.DecodeError(_BYTE.sub(lambda byte: str(offset + int(byte[0])), str(error))) from None


def _invalid(problem: str, path: str) -> msgspec.ValidationError:
    return msgspec.ValidationError(problem if path == "$" else f"{problem} - at `{path}`")


class _Pieces:
    """One large array or object."""

    def __init__(self, text: memoryview, opening: int, runs: Ints, path: str, offset: int) -> None:
        self._text, self._opening, self._runs, self._path, self._offset = text, opening, runs.tolist(), path, offset

    def _each(self, kind: Any, so_far: typing.Sized = ()) -> Iterator[tuple[Any, tuple[memoryview, int] | None]]:
        """Each run of small members as `kind`; or a large member's key, if any, and its value's text and offset."""
        opening, closing = bytes([self._opening]), bytes([self._opening + 2])
        for start, end, value in self._runs:
            offset, head = self._offset + start - 1, self._text[start : end if value == SMALL else value]
            if len(self._runs) > 1 and value == SMALL and _BLANK.fullmatch(head):
                raise msgspec.DecodeError(f"JSON is malformed: a value is missing (byte {offset + 1})")
            if value == SMALL:
                yield _decode(b"".join([opening, head, closing]), kind, self._path, offset, len(so_far)), None
            elif len(self._runs) == 1 and _BLANK.fullmatch(self._text, start, end):
                return
            else:
                (key,) = _decode(b"".join([opening, head, b"0", closing]), Any, self._path, offset)
                yield key, (self._text[value:end], self._offset + value)

    def as_raw(self) -> msgspec.Raw:
        for _, large in self._each(msgspec.Raw):  # only to check it
            if large:
                decode_in_pieces(large[0], msgspec.Raw, self._path, large[1])
        return msgspec.Raw(self._text[self._runs[0][0] - 1 : self._runs[-1][1] + 1])

    def as_list(self, member: Any) -> list[Any]:
        items: list[Any] = []
        for run, large in self._each(list[member], items):
            if large:
                items.append(decode_in_pieces(large[0], member, f"{self._path}[{len(items)}]", large[1]))
            else:
                items += free_later(run)
        return items

    def as_dict(self, member: Any) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for run, large in self._each(dict[str, member]):
            if large:
                entries[run] = decode_in_pieces(large[0], member, f"{self._path}[...]", large[1])
            else:
                entries |= free_later(run)
            if len(entries) > MAX_KEYS:
                raise TooLarge(
                    f"the object at {self._path} has more than {MAX_KEYS:,} keys, such as {shown(next(iter(entries)))}"
                )
        return entries

    def as_struct(self, kind: Any) -> Any:
        fields, values = {field.encode_name: field for field in msgspec.structs.fields(kind)}, {}
        for run, large in self._each(dict[str, msgspec.Raw]):
            for name, (text, offset) in [(run, large)] if large else [(key, (raw, 0)) for key, raw in run.items()]:
                if name not in fields and kind.__struct_config__.forbid_unknown_fields:
                    raise _invalid(f"Object contains unknown field `{name}`", self._path)
                if field := fields.get(name):
                    values[field.name] = decode_in_pieces(memoryview(text), field.type, f"{self._path}.{name}", offset)
                elif large:  # only to check it
                    decode_in_pieces(text, msgspec.Raw, self._path, offset)
        for name, field in fields.items():
            if field.required and field.name not in values:
                raise _invalid(f"Object missing required field `{name}`", self._path)
        return kind(**values)
