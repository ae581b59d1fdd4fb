"""The size of a table's cache, and the one place where it is validated."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.system.arrays import as_count
from cpu_tbe.system.cgroups import available_bytes
from cpu_tbe.system.sizes import parse_size

TAGS_AT_ONCE = 8  # a set's tags are padded to a multiple of this, and compared that many at a time
_BYTES_PER_TAG = 8  # the tag, and the time of its last use
_MAX_SETS, _MAX_WAYS = 2**32, 1024


@dataclass(frozen=True)
class Geometry:
    sets: int
    ways: int
    row_bytes: int

    @property
    def padded_ways(self) -> int:
        return self.ways + -self.ways % TAGS_AT_ONCE

    @property
    def nbytes(self) -> int:
        return self.sets * (self.ways * self.row_bytes + self.padded_ways * _BYTES_PER_TAG)


@dataclass(frozen=True)
class SSD:
    """Keeps a table on disk, behind a cache. Give either `cache_bytes`, or `cache_sets` of `ways` rows each."""

    cache_sets: int | None = None
    ways: int = 32
    cache_bytes: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if (self.cache_sets is None) == (self.cache_bytes is None):
            raise InvalidInput("an SSD cache needs either cache_sets or cache_bytes")
        for name, most in (("cache_sets", _MAX_SETS), ("ways", _MAX_WAYS), ("cache_bytes", 2**62)):
            if name == "ways" or getattr(self, name) is not None:
                object.__setattr__(self, name, as_count(getattr(self, name), name, 1, most))


def geometries(storage: Mapping[str, SSD], row_bytes: Mapping[str, int], workers: int) -> dict[str, Geometry]:
    """Each worker's equal share of each table's cache. All of them together must fit in free memory."""
    found = {}
    for table, ssd in storage.items():
        one_set = Geometry(1, ssd.ways, row_bytes[table]).nbytes
        sets = ssd.cache_sets or min((ssd.cache_bytes or 0) // one_set, _MAX_SETS)
        if sets < workers:
            raise InvalidInput(
                f"table {table!r}: its cache has {sets} sets of {one_set:,} bytes, and needs one for each of "
                f"{workers} worker(s)"
            )
        found[table] = Geometry(sets // workers, ssd.ways, row_bytes[table])
    if (needed := workers * sum(geometry.nbytes for geometry in found.values())) > (free := available_bytes()):
        raise InvalidInput(
            f"the SSD caches of {', '.join(map(repr, found))} need {needed / 1e6:,.0f} MB of memory, and "
            f"{free / 1e6:,.0f} MB are free; lower cache_sets, ways or cache_bytes"
        )
    return found


def parse_storage(flags: Iterable[str] | None) -> dict[str, SSD]:
    """From command-line values such as "items=2GB", or "items=4096x32" for sets and ways."""
    storage = {}
    for flag in flags or ():
        table, _, size = flag.rpartition("=")
        if not table or table in storage:
            raise InvalidInput(f"--ssd takes each table once, as TABLE=2GB or TABLE=SETSxWAYS, not {shown(flag)}")
        shape = re.fullmatch(r"([0-9]{1,20})x([0-9]{1,20})", size)
        storage[table] = SSD(int(shape[1]), int(shape[2])) if shape else SSD(cache_bytes=parse_size(size, "--ssd"))
    return storage
