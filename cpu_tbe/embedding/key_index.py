"""An index over a list of keys that never changes: a vocabulary, a pruning map, or the keys of one update."""

import math
import secrets

import numpy as np

from cpu_tbe.embedding.keys import Keys
from cpu_tbe.kernels import hash_map as h
from cpu_tbe.system.arrays import CACHE_LINE, INT64, Array, Bytes, Ints, address_of
from cpu_tbe.system.huge_pages import commit_huge_pages
from cpu_tbe.system.memory import allocate

_KEYS_PER_BUCKET = 8.75  # 7.3 bytes a key, and about one key in a hundred is not in its first bucket


def buckets_for(keys: int) -> int:
    return math.ceil(keys / _KEYS_PER_BUCKET) or 1


def index_bytes(keys: int) -> int:
    return CACHE_LINE * (1 + buckets_for(keys))


def choose_seeds(header: Ints) -> None:
    """They are never stored or shown, and nothing but speed depends on them."""
    header[h.SEED : h.SEED + h.SEED_WORDS] = np.frombuffer(secrets.token_bytes(8 * h.SEED_WORDS), INT64)


def list_row(keys: Keys) -> Ints:
    """The list as native code reads it. The caller keeps `keys` alive."""
    text = (0, 0) if keys.text is None else (address_of(keys.text), len(keys.text))
    form = h.INTEGERS if keys.text is None else h.ENDS
    return np.array([form, address_of(keys.words), keys.words.strides[0], len(keys), *text], np.int64)


def find(map_row: Ints, keys: Keys) -> Ints:
    """Each key's position in a map of the same type, or ABSENT."""
    found = np.empty(len(keys), np.int64)
    h.find_all(map_row, list_row(keys), found)
    return found


class KeyIndex:
    def __init__(self, keys: Keys, memory: Bytes | None = None) -> None:
        """`memory` is `index_bytes` of zeros, or what another process has already built this index in."""
        if memory is None:
            (memory := allocate(index_bytes(len(keys)))).fill(0)
        self.keys, self._memory, header = keys, memory, memory[:CACHE_LINE].view(np.int64)
        self.descriptor: Ints = np.append(list_row(keys), [address_of(memory), 0])
        self.repeats: Ints = np.empty(0, np.int64)  # the positions, descending, of keys that come again later
        if not header[h.SIZE]:
            commit_huge_pages(memory)
            choose_seeds(header)
            header[h.SIZE] = 2 * buckets_for(len(keys))
            self.repeats = h.build(self.descriptor, header[h.SIZE], len(keys), 0, True)

    def find(self, keys: Keys) -> Ints:
        """Each key's last position, or ABSENT."""
        return find(self.descriptor, keys)

    def first_repeated(self) -> tuple[int | str, int]:
        """The key that is repeated soonest, and the position of its second mention. There must be one."""
        later = self.find(self.keys.take(self.repeats))
        positions, groups = np.concatenate([self.repeats, np.unique(later)]), np.concatenate([later, np.unique(later)])
        order = np.lexsort((positions, groups))
        again = int(positions[order][1:][np.diff(groups[order]) == 0].min())
        return self.keys[again], again


def among(values: Ints, others: Ints) -> Array:
    """As `np.isin`, which sorts both, and takes five times as long."""
    if not len(values) or not len(others):
        return np.zeros(len(values), bool)
    return np.not_equal(KeyIndex(Keys(others)).find(Keys(np.ascontiguousarray(values))), h.ABSENT)
