"""A list of keys, all int64 or all text, as updates, files and vocabularies hold them. Needs no Numba."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from cpu_tbe.errors import BadId, InvalidInput, shown
from cpu_tbe.system.arrays import INT64, MAX_INT64, UINT8, Array, Bytes, Ints, as_integers

KeyType: TypeAlias = Literal["int64", "text"]
KEY_TYPES: tuple[KeyType, ...] = ("int64", "text")
IdLists: TypeAlias = Sequence[Collection[int | str] | None] | Array  # a list of ids or keys for each query
MAX_KEY_BYTES = 1024
SPACES = b" \t\n\v\f\r"  # what is taken off both ends of a raw value, and so of a key
_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")
_TAKEN_AT_ONCE = 1 << 14


@dataclass(frozen=True, eq=False)
class Keys:
    words: Ints  # the keys, or where each one ends in `text`
    text: Bytes | None = None  # UTF-8

    @classmethod
    def of(cls, values: object, what: str) -> "Keys":
        """From a caller's list or array.

        Integers are spelled in decimal, as a lookup spells them, if they are among texts, or if one needs uint64.
        """
        if isinstance(values, Keys):
            return values
        items = listed(values, what)
        if isinstance(items, np.ndarray) or not (kinds := set(map(type, items))) - {int}:
            try:
                return cls(as_integers(items, what).astype(np.int64))
            except BadId:
                numbers = items.tolist() if isinstance(items, np.ndarray) else items
                if min(numbers) < -MAX_INT64 - 1 or max(numbers) >> 64 > 0:
                    raise
                return cls.of_texts([b"%d" % number for number in numbers])
        if kinds != {str} and all(map(_is_integer, items)):
            return cls.of(list(map(int, items)), what)
        try:
            texts = [item.encode() for item in items] if kinds == {str} else [_spelled(item, what) for item in items]
        except UnicodeError as error:
            raise BadId(f"{what}: {shown(error.args[1])} is not valid Unicode") from None
        return cls.of_texts([text.strip(SPACES) for text in texts]).checked(what)

    @classmethod
    def of_texts(cls, texts: Sequence[bytes]) -> "Keys":
        return cls(np.fromiter(map(len, texts), INT64, len(texts)).cumsum(), np.frombuffer(b"".join(texts), UINT8))

    @classmethod
    def none(cls, key_type: KeyType) -> "Keys":
        return cls.of_texts([]) if key_type == "text" else cls(np.empty(0, INT64))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Array], what: str) -> "Keys":
        """The inverse of `tensors`, without a copy."""
        layout = {name: (tensor.dtype.name, tensor.ndim) for name, tensor in tensors.items()}
        if layout == {"values": ("int64", 1)}:
            return cls(tensors["values"])
        if layout != {"text": ("uint8", 1), "ends": ("int64", 1)}:
            raise InvalidInput(f"{what} cannot be made of the tensors {layout}")
        ends, text = tensors["ends"], tensors["text"]
        if (ends[1:] < ends[:-1]).any() or (ends[:1] < 0).any() or ends[-1:].sum() != len(text):
            raise InvalidInput(f"{what}: the ends do not divide the text")
        return cls(ends, text)

    @classmethod
    def joined(cls, parts: Sequence["Keys"]) -> "Keys":
        """At least one, all of one type."""
        texts = [part.text for part in parts if part.text is not None]
        if not texts:
            return cls(np.concatenate([part.words for part in parts]))
        starts = itertools.accumulate(map(len, texts), initial=0)
        ends = [part.words + start for part, start in zip(parts, starts, strict=False)]
        return cls(np.concatenate(ends), np.concatenate(texts))

    @property
    def type(self) -> KeyType:
        return "int64" if self.text is None else "text"

    @property
    def tensors(self) -> dict[str, Array]:
        return {"values": self.words} if self.text is None else {"text": self.text, "ends": self.words}

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, position: int) -> int | str:
        if self.text is None:
            return int(self.words[position])
        start = self.words[position - 1] if position else 0
        return self.text[start : self.words[position]].tobytes().decode(errors="replace")

    def equals(self, other: "Keys") -> bool:
        return self.type == other.type and all(map(np.array_equal, self.tensors.values(), other.tensors.values()))

    def tolist(self) -> list[int] | list[str]:
        if self.text is None:
            return list[int](self.words.tolist())
        text = self.text.tobytes()
        return [
            text[start:end].decode(errors="replace") for start, end in itertools.pairwise([0, *self.words.tolist()])
        ]

    def take(self, positions: Ints) -> "Keys":
        if self.text is None:
            return Keys(self.words[positions])
        starts = np.where(positions > 0, self.words[positions - 1], 0)
        lengths = self.words[positions] - starts
        ends = lengths.cumsum()
        text = np.empty(ends[-1:].sum(), UINT8)
        for first in range(0, len(positions), _TAKEN_AT_ONCE):  # as the picks take 8 bytes for each one of text
            block = slice(first, first + _TAKEN_AT_ONCE)
            low, high = ends[first] - lengths[first], ends[block][-1]
            shifts = np.repeat(starts[block] + lengths[block] - ends[block], lengths[block])
            text[low:high] = self.text[shifts + np.arange(low, high)]
        return Keys(ends, text)

    def checked(self, what: str) -> "Keys":
        """Itself, unless some text is one that no lookup could name."""
        if self.text is None or not len(self):
            return self
        lengths = np.diff(self.words, prepend=0)
        if (bad := np.flatnonzero((lengths < 1) | (lengths > MAX_KEY_BYTES))).size:
            raise BadId(
                f"{what}: {shown(self[bad[0]])}, at position {bad[0]}, has {lengths[bad[0]]:,} bytes, and a key has 1 "
                f"to {MAX_KEY_BYTES:,}"
            )
        first, last, spaces = self.text[self.words - lengths], self.text[self.words - 1], np.frombuffer(SPACES, UINT8)
        if (bad := np.flatnonzero(np.isin(first, spaces) | np.isin(last, spaces))).size:
            raise BadId(f"{what}: {shown(self[bad[0]])}, at position {bad[0]}, starts or ends with a space")
        try:
            str(self.text.data, "utf-8")
            bad = np.flatnonzero(first >> 6 == 2)  # it starts inside a character
        except UnicodeDecodeError as error:
            bad = np.searchsorted(self.words, [error.start], "right")
        if bad.size:
            raise BadId(f"{what}: {shown(self[bad[0]])}, at position {bad[0]}, is not UTF-8")
        return self

    def as_type(self, key_type: KeyType, what: str) -> "Keys":
        """As a lookup reads them: 7 and "7" are one key."""
        if key_type == self.type:
            return self
        if key_type == "text":
            return Keys.of_texts([b"%d" % key for key in self.words.tolist()])
        for key in (texts := self.tolist()):
            if not _INTEGER.fullmatch(str(key)):
                raise BadId(f"{what} must be integers, and {shown(key)} is not one of 64 bits")
            if not -MAX_INT64 - 1 <= int(key) <= MAX_INT64:
                raise BadId(
                    f'{what}: {key} does not fit a signed 64-bit integer; such keys need a table with key_type "text"'
                )
        return Keys.of(list(map(int, texts)), what)


def listed(values: Any, what: str) -> Array | Sequence[Any]:
    """An array of numbers, or else Python values."""
    if hasattr(values, "detach"):  # a PyTorch tensor
        values = values.detach().numpy()
    if isinstance(values, np.ndarray) and values.dtype.kind in "iufb" and not np.ma.is_masked(values):
        return values
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(values, method):
            values = getattr(values, method)()
    if not isinstance(values, list | tuple | range):
        raise InvalidInput(f"{what} must be a list of integers or of texts, not {shown(values)}")
    return values


def id_lists(given: IdLists, what: str) -> list[Any]:
    """Each query's, or None. Queries that were given the very same one get the same again."""
    if isinstance(given, str) or not isinstance(given, Collection):
        raise InvalidInput(f"{what} must have a list of ids for each query, not {shown(given)}")
    lists = list(listed(given, what))
    of_sets = {id(ids): ids for ids in lists if isinstance(ids, set | frozenset)}
    as_lists = {identity: list(ids) for identity, ids in of_sets.items()}
    return [as_lists.get(id(ids), ids) for ids in lists]


def _is_integer(item: object) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _spelled(item: object, what: str) -> bytes:
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str) and not _is_integer(item):
        raise BadId(f"{what}: {shown(item)} is neither text nor an integer")
    return str(item).encode()
