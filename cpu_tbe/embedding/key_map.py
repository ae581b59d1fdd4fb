"""Which key each row of a keyed table holds, in memory that all readers share and one writer changes.

Each row has a key or none, and a stamp that rises with every write. Everything else follows from those: a new key takes
the lowest free row, and the lowest stamp is evicted first. So equal tables stay equal, whatever their seeds.

The memory is laid out for the whole capacity and never moves, but only what is in use is touched.
"""

import functools
import itertools
import math

import numpy as np

from cpu_tbe.codegen.jit import warm
from cpu_tbe.embedding.change import Placement
from cpu_tbe.embedding.key_index import buckets_for, choose_seeds, find, index_bytes, list_row
from cpu_tbe.embedding.keys import MAX_KEY_BYTES, Keys
from cpu_tbe.embedding.stored_keys import KeySettings, StoredKeys, ranks_in_order
from cpu_tbe.errors import BadId, shown
from cpu_tbe.kernels import hash_map as h
from cpu_tbe.kernels import key_writes as w
from cpu_tbe.system.arrays import CACHE_LINE, Array, Bytes, Ints, address_of
from cpu_tbe.system.huge_pages import HUGE_PAGE, commit_huge_pages
from cpu_tbe.system.memory import allocate_zeros, release_pages

_GROWTH = 1.3  # how many times fuller an index may get before a larger one is built
_FEWEST_KEYS = 1 << 14  # that an index is built for
_QUEUED_SHARE = 16  # one row in so many is queued for eviction by each pass over the stamps
_SAMPLED_STAMPS, _STAMPS_AT_ONCE = 4096, 1 << 16
_NO_ROWS: Ints = np.empty(0, np.int64)


def _part_sizes(settings: KeySettings) -> list[int]:
    """Of the state, the bitmap, the tails, the words, the stamps, the index and the text."""
    rows, is_text = settings.capacity, settings.type == "text"
    pages = rows // (w.TEXT_PAGE // MAX_KEY_BYTES - 1) + min(rows, MAX_KEY_BYTES) + 1
    sizes = [CACHE_LINE, rows // 8 + 8, 8 * (MAX_KEY_BYTES + 1) * is_text, 8 * rows, 8 * rows * bool(settings.evict)]
    sizes += [2 * index_bytes(rows), pages * w.TEXT_PAGE * is_text]
    return [size + -size % CACHE_LINE for size in sizes]


def reserved_bytes(settings: KeySettings) -> int:
    """The address space that a map takes."""
    return sum(_part_sizes(settings))


def resident_bytes(settings: KeySettings, rows: int, keys: int, text_bytes: int) -> int:
    """The memory that it takes while so many rows are stored."""
    return rows // 8 + 8 * rows * (1 + bool(settings.evict)) + index_bytes(keys) + text_bytes


def commit_growth(array: Array, used: int, more: int) -> None:
    """Put the memory that `more` entries will newly touch on huge pages, now rather than inside the lock."""
    start, size = address_of(array), array.strides[0]
    low, high = (max(0, at + -(start + at) % HUGE_PAGE) for at in (used * size, (used + more) * size))
    if high > low:
        commit_huge_pages(array.reshape(-1).view(np.uint8)[low:high])


class KeyMap:
    """Readers may call `find`, `keys_at` and `holds` inside the sequence lock. The rest is for the one writer."""

    def __init__(self, table: str, settings: KeySettings, memory: Bytes | None = None) -> None:
        """`memory` is `reserved_bytes` of zeros, which `fill` must fill, or what another process has filled."""
        self.table, self.settings, sizes = table, settings, _part_sizes(settings)
        self.memory = memory = allocate_zeros(sum(sizes)) if memory is None else memory
        parts = [memory[start:stop] for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        state, self.held, tails, words, stamps, index, self._text = parts  # `held` has a bit for each row
        self._state, self._words, self._stamps, self._tails = (x.view(np.int64) for x in (state, words, stamps, tails))
        self._header, area = index[:CACHE_LINE].view(np.int64), CACHE_LINE * buckets_for(settings.capacity)
        self._areas = index[CACHE_LINE : CACHE_LINE + 2 * area].reshape(2, area)
        form = h.SPANS if settings.type == "text" else h.INTEGERS
        key_list = form, address_of(words), 8, settings.capacity, address_of(self._text), len(self._text)
        others = (
            address_of(state),
            address_of(self.held),
            address_of(stamps) if settings.evict else 0,
            address_of(tails),
        )
        self.descriptor: Ints = np.array([*key_list, address_of(index), area, *others], np.int64)
        self.reserved: Ints = np.array(settings.reserved, np.int64)
        self.was_filled_here = False
        self._next_size = self._last_size = 0
        self._oldest: tuple[Array, int] = _NO_ROWS, 0  # every row whose stamp is at most this one, oldest first

    @classmethod
    def of(cls, table: str, stored: StoredKeys) -> "KeyMap":
        key_map = cls(table, stored.settings)
        key_map.fill(stored, may_repeat=True)
        return key_map

    @property
    def is_filled(self) -> bool:
        return bool(self._header[h.SIZE])

    def fill(self, stored: StoredKeys, may_repeat: bool) -> None:
        """`stored` has been checked. The keys of a verified snapshot cannot repeat, and looking takes time."""
        keys, rows, self.was_filled_here = stored.keys, len(stored.ranks), True
        self._commit(rows, keys)
        if (bad := w.fill(self.descriptor, list_row(keys), stored.ranks, MAX_KEY_BYTES)) >= 0:
            raise BadId(f"table {self.table!r}: key {shown(keys[bad])} does not have 1 to {MAX_KEY_BYTES:,} bytes")
        choose_seeds(self._header)
        self._header[h.SIZE], repeats = self._build_index(len(keys), 0, may_repeat)
        if len(repeats):
            key = self.keys_at(repeats[-1:])
            raise BadId(
                f"table {self.table!r}: rows {repeats[-1]} and {self.find(key)[0]} have one key, {shown(key[0])}"
            )

    def warm(self) -> None:
        warm(h.find_all, h.build, w.write_keys, w.free_rows, w.gather_texts)

    @property
    def count(self) -> int:
        return int(self._state[w.KEYS_HELD])

    @property
    def end(self) -> int:
        """No row from this one on holds a key."""
        return int(self._state[w.END])

    @property
    def clock(self) -> int:
        """No stamp has been higher."""
        return int(self._state[w.CLOCK])

    @functools.cached_property
    def keyless_rows(self) -> Ints:
        """The reserved rows that no key owns, or ever will."""
        rows: Ints = self.reserved[~self.holds(self.reserved)]
        return rows

    @property
    def room(self) -> int:
        """How many keys it can hold."""
        return self.settings.capacity - len(self.keyless_rows)

    @property
    def queue_bytes(self) -> int:
        """What the writer holds besides `memory`."""
        return self._oldest[0].nbytes

    def text_lengths(self) -> Ints:
        """In bytes, each that some key has."""
        return np.flatnonzero(self._tails)

    def find(self, keys: Keys) -> Ints:
        """Each key's row, or ABSENT."""
        return find(self.descriptor, keys)

    def holds(self, rows: Ints) -> Array:
        """Whether each row has a key."""
        held: Array = self.held[rows >> 3] >> (rows & 7).astype(np.uint8) & 1 == 1
        return held

    def keys_at(self, rows: Ints) -> Keys:
        """The keys of rows that hold one."""
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.settings.capacity:
            raise BadId(f"table {self.table!r}: some rows are outside [0, {self.settings.capacity})")
        return (
            Keys(self._words[rows]) if self.settings.type == "int64" else Keys(*w.gather_texts(self.descriptor, rows))
        )

    def example(self) -> int | str:
        """For documentation: a key that it holds, if one of its first rows does."""
        rows = np.flatnonzero(np.unpackbits(self.held[:CACHE_LINE], bitorder="little"))[-1:]
        return self.keys_at(rows)[0] if len(rows) else "example" if self.settings.type == "text" else 0

    def in_use(self, rows: range) -> Array:
        """Whether each of these consecutive rows holds a key or is reserved."""
        bits = np.unpackbits(self.held[rows.start >> 3 : rows.stop + 7 >> 3], bitorder="little").view(bool)
        used = bits[rows.start & 7 :][: len(rows)]
        used[self.reserved[(self.reserved >= rows.start) & (self.reserved < rows.stop)] - rows.start] = True
        return used

    def rows_in_use(self) -> int:
        """One more than the last row that holds a key or is reserved. The caller keeps writers out."""
        held = self.held[: self.end + 7 >> 3].tobytes().rstrip(b"\0")
        last = 8 * len(held) - 8 + held[-1].bit_length() if held else 0
        return max(last, int(self.reserved.max(initial=-1)) + 1)

    def stored(self) -> StoredKeys:
        """The caller keeps writers out."""
        held = np.unpackbits(self.held, count=self.rows_in_use(), bitorder="little").view(bool)
        rows, ranks = np.flatnonzero(held), ranks_in_order(held, self.settings)
        if self.settings.evict:
            ranks[rows[np.argsort(self._stamps[rows])]] = np.arange(1, len(rows) + 1)
        return StoredKeys(self.settings, self.keys_at(rows), ranks)

    def free_rows(self, count: int) -> Ints:
        """The lowest that a new key may take: so many, or all."""
        found = np.empty(min(count, self.room - self.count), np.int64)
        w.free_rows(self.descriptor, self.reserved, found)
        return found

    def oldest(self, count: int) -> Ints:
        """The rows that may be evicted, least recently written first: so many, or all."""
        window, is_fresh = count, False
        while True:
            queue, newest = self._oldest
            stamps = self._stamps[head := queue[:window].astype(np.int64)]
            waiting = np.flatnonzero((stamps > 0) & (stamps <= newest))  # the others have been written or freed since
            if len(waiting) >= count or is_fresh:
                self._oldest = queue[waiting[0] if len(waiting) else window :], newest
                return head[waiting[:count]]
            if window < len(queue):
                window *= 2
            else:
                self._oldest, is_fresh = self._queue_oldest(max(count, self.count // _QUEUED_SHARE)), True

    def _queue_oldest(self, count: int) -> tuple[Array, int]:
        """At least so many, or all. A sample only chooses how many more, so the order does not depend on it."""
        stamps = self._stamps[: self.end]
        sample = stamps[:: len(stamps) // _SAMPLED_STAMPS | 1]
        sample, place = np.sort(sample[sample > 0]), math.ceil(count / max(1, self.count) * np.count_nonzero(sample))
        while True:
            newest, found = int(sample[place]) if place < len(sample) else self.clock, [_NO_ROWS]
            for first in range(0, len(stamps), _STAMPS_AT_ONCE):
                block = stamps[first : first + _STAMPS_AT_ONCE]
                found.append(first + np.flatnonzero((block <= newest) & (block > 0)))
            rows = np.concatenate(found)
            rows = rows[~np.isin(rows, self.reserved)] if len(self.reserved) else rows
            if len(rows) >= count or newest == self.clock:
                return rows[np.argsort(stamps[rows])].astype(np.uint32), newest
            place += place // 2 + 1

    def make_room(self, keys: Keys, placement: Placement) -> None:
        """Before `write`, outside the sequence lock. If the index must grow, a larger one is built beside it."""
        self._commit(int(placement.rows.max(initial=-1)) + 1, keys)
        if (queued := self._oldest[1]) and placement.stamps.min(initial=queued + 1) <= queued:  # as in a roll-back
            self._oldest = _NO_ROWS, 0
        self._next_size = self._last_size = size = int(self._header[h.SIZE])
        if size >> 1 < buckets_for(self.settings.capacity):
            gained = np.count_nonzero(~self.holds(placement.rows)) - np.count_nonzero(self.holds(placement.freed))
            count = self.count + int(gained)
            if buckets_for(count) > _GROWTH * (size >> 1) or count == self.room:
                self._next_size = self._build_index(self.settings.capacity if count == self.room else count, ~size & 1)[
                    0
                ]

    def write(self, keys: Keys, placement: Placement) -> None:
        """Inside the sequence lock."""
        w.write_keys(self.descriptor, self._next_size, list_row(keys), *placement)

    def release_old_index(self) -> None:
        """After `write` and the lock. A reader that is still in the old index will now read again, so it can go."""
        if self._next_size != self._last_size:
            release_pages(self._areas[self._last_size & 1])

    def _build_index(self, keys: int, area: int, may_repeat: bool = False) -> tuple[int, Ints]:
        """Index the keys now held, with room for so many. Returns its size word, and the rows of repeated keys."""
        buckets = buckets_for(min(max(keys, self.count, _FEWEST_KEYS), self.settings.capacity))
        commit_huge_pages(memory := self._areas[area, : CACHE_LINE * buckets])
        if self.is_filled:
            memory.fill(0)
        return 2 * buckets + area, h.build(
            self.descriptor, 2 * buckets + area, self.end, address_of(self.held), may_repeat
        )

    def _commit(self, end: int, keys: Keys) -> None:
        if end > self.end:
            for array in (self._words, self._stamps) if self.settings.evict else (self._words,):
                commit_growth(array, self.end, end - self.end)
            if keys.text is not None:
                commit_growth(self._text, int(self._state[w.TEXT_END]), len(keys.text))
