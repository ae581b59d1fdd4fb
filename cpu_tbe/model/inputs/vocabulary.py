"""A vocabulary: the list of texts, or of integers, whose positions are a table's row numbers."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import xxhash

from cpu_tbe.errors import ConfigError, shown
from cpu_tbe.kernels.hash_map import build_hash_map
from cpu_tbe.system.arrays import Array, Ints, address_of

_SPACES = b" \t\n\v\f\r"  # what `text.trim` takes off a raw value
_DIGESTS_KEPT = 64


class Vocabulary:
    """Kept in a snapshot as `tensors`: int64 `values`, or UTF-8 `text` with int64 `ends`."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self.tensors = {name: np.array(tensor) for name, tensor in tensors.items()}  # a mapped file could change
        layout = {name: (tensor.dtype.name, tensor.ndim) for name, tensor in self.tensors.items()}
        if layout == {"values": ("int64", 1)}:
            entries: Sequence[object] | Array = self.tensors["values"]
            keys, self._bounds = self.tensors["values"], np.empty(0, np.int64)
        elif layout == {"text": ("uint8", 1), "ends": ("int64", 1)}:
            text, self._bounds = self.tensors["text"].tobytes(), np.concatenate([[0], self.tensors["ends"]])
            if (np.diff(self._bounds) < 0).any() or self._bounds[-1] != len(text):
                raise ConfigError("a vocabulary's ends do not divide its text")
            entries = texts = [text[start:end] for start, end in itertools.pairwise(self._bounds.tolist())]
            keys = np.fromiter(map(xxhash.xxh64_intdigest, texts), np.uint64, len(texts)).view(np.int64)
        else:
            raise ConfigError(f"a vocabulary cannot be made of the tensors {layout}")
        order = np.argsort(keys, kind="stable")
        if (repeats := order[1:][keys[order[1:]] == keys[order[:-1]]]).size:
            entry = entries[repeats[0]]
            found = entry.decode(errors="replace") if isinstance(entry, bytes) else np.asarray(entry).item()
            raise ConfigError(f"the vocabulary holds {shown(found)} twice, the second time at position {repeats[0]}")
        self._size, self._keys, self._digests = len(keys), keys, dict[int, str]()
        self._slots: Ints = build_hash_map(keys, np.arange(len(keys)))

    @classmethod
    def of(cls, values: Sequence[str] | Sequence[int]) -> "Vocabulary":
        if all(isinstance(value, str) for value in values):
            texts = [str(value).encode().strip(_SPACES) for value in values]
            ends = np.cumsum([len(text) for text in texts], dtype=np.int64)
            return cls({"text": np.frombuffer(b"".join(texts), np.uint8), "ends": ends})
        if all(type(value) is int and -(2**63) <= value < 2**63 for value in values):
            return cls({"values": np.array(values, np.int64)})
        raise ConfigError("a vocabulary must be all texts, or all integers that fit int64")

    def __len__(self) -> int:
        return self._size

    def digest(self, entries: int | Ints) -> str:
        """Of so many first entries, or of those at the given positions."""
        if not isinstance(entries, int):
            return xxhash.xxh3_64_hexdigest(self._keys[entries].data)
        if entries not in self._digests:  # updates repeat a few sizes
            if len(self._digests) >= _DIGESTS_KEPT:
                self._digests = {}
            self._digests[entries] = xxhash.xxh3_64_hexdigest(self._keys[:entries].data)
        return self._digests[entries]

    def __reduce__(self) -> tuple[type["Vocabulary"], tuple[Mapping[str, Array]]]:
        return Vocabulary, (self.tensors,)

    def __setstate__(self, state: Mapping[str, Mapping[str, Array]]) -> None:
        """Pickles of format version 1 hold every attribute."""
        Vocabulary.__init__(self, state["tensors"])

    def descriptor(self) -> tuple[int, int, int, int]:
        """The hash map's address and slots; then, for texts, the addresses of their bounds and their bytes."""
        text = (address_of(self._bounds), address_of(self.tensors["text"])) if len(self._bounds) else (0, 0)
        return address_of(self._slots), len(self._slots), *text
