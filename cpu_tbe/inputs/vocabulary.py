"""A vocabulary: the list of texts, or of integers, whose positions are a table's row numbers."""

from collections.abc import Mapping, Sequence

import numpy as np
import xxhash

from cpu_tbe.codegen.intrinsics import address
from cpu_tbe.codegen.jit import native, readonly
from cpu_tbe.embedding.key_index import KeyIndex
from cpu_tbe.embedding.keys import SPACES, Keys
from cpu_tbe.errors import ConfigError, InvalidInput, shown
from cpu_tbe.inputs.text import xxh64
from cpu_tbe.kernels.hash_map import key_at, list_at
from cpu_tbe.system.arrays import Array, Bytes, Ints

_DIGESTS_KEPT = 64
_DIGESTED_AT_ONCE = 1 << 16


@native(readonly("int64"), readonly("int64"))
def _text_hashes(key_list: Ints, positions: Ints) -> Ints:
    keys, hashes = list_at(address(key_list)), np.empty(len(positions), np.int64)
    for at in range(len(positions)):
        text, length = key_at(keys, positions[at])
        hashes[at] = np.int64(xxh64(text, length))
    return hashes


class Vocabulary:
    """Kept in a snapshot as `tensors`: int64 `values`, or UTF-8 `text` with int64 `ends`. They are not copied."""

    def __init__(self, tensors: Mapping[str, Array], memory: Bytes | None = None) -> None:
        """Its index goes into `memory`, if that is given."""
        try:
            self.keys = Keys.from_tensors(tensors, "a vocabulary")
        except InvalidInput as error:
            raise ConfigError(str(error)) from None
        self.tensors, self.index, self._digests = self.keys.tensors, KeyIndex(self.keys, memory), dict[int, str]()
        if len(self.index.repeats):
            entry, again = self.index.first_repeated()
            raise ConfigError(f"the vocabulary holds {shown(entry)} twice, the second time at position {again}")

    @classmethod
    def of(cls, values: Sequence[str] | Sequence[int]) -> "Vocabulary":
        if all(isinstance(value, str) for value in values):
            return cls(Keys.of_texts([str(value).encode().strip(SPACES) for value in values]).tensors)
        if all(type(value) is int and -(2**63) <= value < 2**63 for value in values):
            return cls({"values": np.array(values, np.int64)})
        raise ConfigError("a vocabulary must be all texts, or all integers that fit int64")

    def __len__(self) -> int:
        return len(self.keys)

    def digest(self, entries: int | Ints) -> str:
        """Of so many first entries, or of those at the given positions."""
        if not isinstance(entries, int):
            return xxhash.xxh3_64_hexdigest(self._words(entries).data)
        if entries not in self._digests:  # updates repeat a few sizes
            if len(self._digests) >= _DIGESTS_KEPT:
                self._digests = {}
            digest = xxhash.xxh3_64()
            for first in range(0, entries, _DIGESTED_AT_ONCE):
                digest.update(self._words(np.arange(first, min(entries, first + _DIGESTED_AT_ONCE))).data)
            self._digests[entries] = digest.hexdigest()
        return self._digests[entries]

    def _words(self, positions: Ints) -> Ints:
        """What stands for each entry in a digest. Digests are stored, so this can never change."""
        return self.keys.words[positions] if self.keys.text is None else _text_hashes(self.index.descriptor, positions)

    def __reduce__(self) -> tuple[type["Vocabulary"], tuple[Mapping[str, Array]]]:
        return Vocabulary, (self.tensors,)

    def __setstate__(self, state: Mapping[str, Mapping[str, Array]]) -> None:
        """Pickles of format version 1 hold every attribute."""
        Vocabulary.__init__(self, state["tensors"])
