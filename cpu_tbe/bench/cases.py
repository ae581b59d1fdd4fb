"""The shapes that are measured, seeded synthetic tables and traffic for them, and the right answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np

from cpu_tbe.bench import SEED
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.table import Table
from cpu_tbe.formats import format_named
from cpu_tbe.system.arrays import Array
from cpu_tbe.system.memory import allocate

Bags: TypeAlias = tuple[Array, Array]  # int32 ids and offsets

ZIPF_EXPONENT = 1.15
_DISTINCT_ROWS = 8191  # a table repeats this many random rows; a prime, so that a misplaced read shows
_DRAWN_BYTES = 1 << 30


@dataclass(frozen=True)
class Case:
    format: str
    tables: int
    rows: int
    dim: int
    bag: int  # ids in a bag; for ragged bags, their mean
    distribution: str = "uniform"  # of ids; or "zipf"
    batch: int = 512
    ragged: bool = False

    @property
    def label(self) -> str:
        bag = f"~{self.bag}" if self.ragged else self.bag
        return f"{self.format} {self.tables}x{self.rows}x{self.dim} bag {bag} {self.distribution} batch {self.batch}"

    @property
    def row_bytes(self) -> int:
        return format_named(self.format).row_bytes(self.dim)


LOOKUPS = [
    Case("int8", 8, 2**20, 128, 20),
    Case("int8", 8, 2**20, 64, 20, "zipf"),
    Case("int8", 8, 2048, 64, 20),
    Case("int8", 26, 2**18, 64, 1, "zipf"),
    Case("int8", 26, 2**18, 64, 1, "zipf", batch=1),
    Case("fp16", 8, 2**19, 128, 20),
    Case("fp16", 8, 2048, 64, 20),
    Case("int4", 8, 2**20, 128, 20),
]
VARIABLE_LOOKUPS = [
    Case("fp16", 16, 2**18, 64, 20, "zipf", ragged=True),
    Case("fp32", 16, 2**18, 64, 20, "zipf", ragged=True),
    Case("int8", 16, 2**18, 64, 20, "zipf", ragged=True),
    Case("fp16", 16, 2**18, 64, 20, "uniform", ragged=True),
    Case("fp16", 26, 2**18, 64, 1, "zipf", batch=200),
]
UPDATES = [
    Case("int8", 1, 2**22, 64, 1, batch=10_000),
    Case("int8", 1, 2**22, 64, 1, batch=100),
    Case("int8", 8, 2**19, 64, 1, batch=1000),
    Case("int4", 1, 2**22, 64, 1, batch=10_000),
]


def drawn(count: int, seed: int = SEED) -> list[Case]:
    """Shapes nobody chose: dims from 8 to 512 that are not powers of two, ragged bags, 1 to 100 tables."""
    rng = np.random.default_rng(seed)

    def log_uniform(low: int, high: int) -> int:
        return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))

    cases: list[Case] = []
    while len(cases) < count:
        format = str(rng.choice(["int8", "fp16", "int4"]))
        dim = log_uniform(8, 512) // 4 * 4  # FBGEMM's CPU kernels take no odd int4 dim
        tables, rows, bag = log_uniform(1, 100), log_uniform(1000, 4_000_000), log_uniform(2, 60)
        distribution = "zipf" if rng.random() < 0.5 else "uniform"
        batch = int(rng.choice([64, 256, 512, 1024]))
        if dim & dim - 1:
            rows = min(rows, _DRAWN_BYTES // (tables * format_named(format).row_bytes(dim)))
            cases.append(Case(format, tables, rows, dim, bag, distribution, batch, ragged=True))
    return cases


def make_table(name: str, rows: int, dim: int, format: str, rng: np.random.Generator) -> Table:
    codec = RowCodec(name, dim, format)
    distinct = np.empty((min(rows, _DISTINCT_ROWS), codec.row_bytes), np.uint8)
    codec.encode(rng.standard_normal((len(distinct), dim), np.float32), distinct)
    data = allocate(rows * codec.row_bytes).reshape(rows, -1)
    for start in range(0, rows, len(distinct)):
        data[start : start + len(distinct)] = distinct[: rows - start]
    return Table(codec, data)


def make_tables(case: Case, rng: np.random.Generator) -> list[Table]:
    return [make_table(f"t{number}", case.rows, case.dim, case.format, rng) for number in range(case.tables)]


@cache
def _zipf(rows: int) -> tuple[Array, Array]:
    """The cumulative share of each popularity rank, and the scattered id that has that rank."""
    shares = np.cumsum(np.arange(1, rows + 1) ** -ZIPF_EXPONENT)
    return shares / shares[-1], np.random.default_rng(SEED).permutation(rows).astype(np.int32)


def make_ids(rows: int, distribution: str, count: int, rng: np.random.Generator) -> Array:
    if distribution == "uniform":
        return rng.integers(0, rows, count, np.int32)
    shares, ids = _zipf(rows)
    return np.take(ids, np.searchsorted(shares, rng.random(count)))


def make_batch(case: Case, rng: np.random.Generator, bags: int | None = None) -> Bags:
    """Fresh ids for one call. Ragged lengths are uniform from 0 to twice the mean."""
    bags = case.tables * case.batch if bags is None else bags
    lengths = rng.integers(0, 2 * case.bag + 1, bags) if case.ragged else np.full(bags, case.bag)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    return make_ids(case.rows, case.distribution, int(offsets[-1]), rng), offsets


def pooled_in_float64(tables: Sequence[Table], ids: Array, offsets: Array, sizes: Sequence[int] = ()) -> list[Array]:
    """Each table's summed bags, by plain NumPy. The tables have equal numbers of bags, unless there are `sizes`."""
    pooled, first = [], 0
    for table, bags in zip(tables, sizes or [(len(offsets) - 1) // len(tables)] * len(tables), strict=True):
        bounds = offsets[first : first + bags + 1]
        rows = table.codec.format.decode(table.data[ids[bounds[0] : bounds[-1]]], table.dim)
        running = np.concatenate([np.zeros((1, table.dim)), rows.cumsum(axis=0, dtype=np.float64)])
        pooled.append(np.diff(running[bounds - bounds[0]], axis=0))
        first += bags
    return pooled
