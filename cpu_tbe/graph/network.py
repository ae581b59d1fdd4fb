"""A dense network as a list of kernels, run in one native call on blocks of samples that stay in cache.

Each sample has one row of scratch, and each value in the network is a span of that row's columns. Spans that
are handed out next to each other are thereby concatenated.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address, call, copy_bytes, fetch_add
from cpu_tbe.codegen.jit import compile_kernel, native, readonly, writable
from cpu_tbe.codegen.target import current_target
from cpu_tbe.codegen.vectors import I64, Emitter, Value
from cpu_tbe.graph.dense import DOTS_AT_ONCE, TILE_ROWS, Copy, Linear, PairwiseDots
from cpu_tbe.graph.sparse_layer import SparseLinear
from cpu_tbe.kernels.threads import Threaded, new_cursor, workers_for
from cpu_tbe.system.arrays import CACHE_LINE, Floats, Ints, address_of

_KERNEL, _OUT, _X, _Y, _DATA = range(5)  # a step; its spans are byte offsets in a row of scratch
_STRIDE, _DENSE, _POOLED, _SCORE, _SIGMOID = range(5)  # the layout, likewise
_BLOCK_ROWS = 8 * TILE_ROWS
_LINE = CACHE_LINE // 4  # in columns
_MULTIPLY_ADDS_PER_NANOSECOND = 40


class Operation(Protocol):
    """A hashable description of a kernel. `out`, `x` and `y` are the first sample's spans; `data`, its weights."""

    def __hash__(self) -> int: ...

    def emit(self, e: Emitter, rows: Value, stride: Value, out: Value, x: Value, y: Value, data: Value, /) -> None: ...


@cache
def _kernel(operation: Operation, stride: int) -> int:
    """With a constant stride, all the samples of a tile are reached from one register."""

    def emit(e: Emitter, rows: Value, out: Value, x: Value, y: Value, data: Value) -> None:
        operation.emit(e, rows, I64(stride), out, x, y, data)

    return compile_kernel(emit)


@dataclass(frozen=True)
class Span:
    start: int
    width: int

    def part(self, start: int, width: int) -> "Span":
        return Span(self.start + start, width)


@native(borrows=True)
def _run_block(steps: Ints, layout: Ints, scratch: Floats, dense: Floats, pooled: Floats, scores: Floats) -> None:
    base, stride = address(scratch) + CACHE_LINE - 1 & -CACHE_LINE, layout[_STRIDE]
    for row in range(len(scores)):
        copy_bytes(base + row * stride + layout[_DENSE], address(dense[row]), 4 * dense.shape[1])
        copy_bytes(base + row * stride + layout[_POOLED], address(pooled[row]), 4 * pooled.shape[1])
    for step in steps:
        call(step[_KERNEL], (len(scores), base + step[_OUT], base + step[_X], base + step[_Y], step[_DATA]))
    for row in range(len(scores)):
        score = np.float64(scratch[(base - address(scratch) + row * stride + layout[_SCORE]) // 4])
        if not math.isfinite(score):
            scores[row] = np.nan
        else:
            scores[row] = 1 / (1 + math.exp(-score)) if layout[_SIGMOID] else score


@native()
def _work(steps: Ints, layout: Ints, cursor: Ints, block: int, dense: Floats, pooled: Floats, scores: Floats) -> None:
    scratch = np.zeros(block * layout[_STRIDE] // 4 + _LINE, np.float32)  # zeros, as kernels may read their slack
    while True:
        start = fetch_add(address(cursor), block)
        if start >= len(scores):
            return
        stop = start + block
        _run_block(steps, layout, scratch, dense[start:stop], pooled[start:stop], scores[start:stop])


def _forward(workers: int, steps: Ints, layout: Ints, dense: Floats, pooled: Floats, scores: Floats) -> None:
    cursor, block = new_cursor(), max(1, min(_BLOCK_ROWS, -(-len(scores) // workers)))
    for _ in numba.prange(workers):
        _work(steps, layout, cursor, block, dense, pooled, scores)


_MATRIX = readonly("float32", 2)
_threaded_forward = Threaded(_forward, readonly("int64", 2), readonly("int64"), _MATRIX, _MATRIX, writable("float32"))


class NetworkBuilder:
    """Lays out spans and records steps. The caller has checked that widths and weights agree."""

    def __init__(self) -> None:
        self._columns = 0
        self._steps: list[tuple[Operation, int, int, int, int]] = []
        self._weights: list[Floats] = []
        self._rectified: set[Span] = set()
        self._multiply_adds = 0

    def span(self, width: int, slack: int = 0) -> Span:
        """New columns, starting on a cache line, with `slack` more after them that nothing else uses."""
        start, self._columns = self._columns, self._columns + math.ceil((width + slack) / _LINE) * _LINE
        return Span(start, width)

    def step(self, operation: Operation, out: Span, x: Span, y: Span | None = None, data: Floats | None = None) -> Span:
        self._weights += [] if data is None else [data]
        spans = (4 * out.start, 4 * x.start, 4 * (y or x).start)
        self._steps.append((operation, *spans, 0 if data is None else address_of(data)))
        return out

    def linear(self, x: Span, weight: Floats, bias: Floats, relu: bool, out: Span | None = None) -> Span:
        target, layer, masks = current_target(), Linear(x.width, len(weight), relu), None
        if x in self._rectified and (sparse := SparseLinear(x.width, len(weight), relu)).pays(target):
            layer, masks = sparse, self.span(sparse.mask_columns(target))
        self._multiply_adds += weight.size
        out = self.step(layer, out or self.span(len(weight)), x, masks, layer.pack(weight, bias, target))
        if relu:
            self._rectified.add(out)
        return out

    def copy(self, x: Span, out: Span) -> Span:
        return self.step(Copy(x.width), out, x)

    def vectors(self, count: int, dim: int) -> Span:
        """Room for the input of `pairwise_dots`."""
        return self.span(count * dim, slack=DOTS_AT_ONCE * (dim + 1))

    def pairwise_dots(self, vectors: Span, dim: int, lead: int = 0) -> Span:
        """A span of `lead` columns for the caller to fill, then the dot products."""
        count = vectors.width // dim
        out = self.span(lead + count * (count - 1) // 2, slack=DOTS_AT_ONCE)
        self._multiply_adds += 2 * (out.width - lead) * dim  # counted twice: they run at half the speed of a layer
        self.step(PairwiseDots(count, dim), out.part(lead, out.width - lead), vectors)
        return out

    def finish(self, dense: Span, pooled: Span, score: Span, sigmoid: bool) -> "Network":
        """The network that copies its inputs to `dense` and `pooled`, runs the steps and reads `score`."""
        stride = (self._columns // _LINE | 1) * CACHE_LINE  # an odd number of lines spreads rows over cache sets
        layout = np.array([stride, 4 * dense.start, 4 * pooled.start, 4 * score.start, sigmoid], np.int64)
        compiled = [(_kernel(operation, stride), *rest) for operation, *rest in self._steps]
        steps = np.array(compiled, np.int64).reshape(-1, 5)
        return Network(steps, layout, (dense.width, pooled.width), self._multiply_adds, self._weights)


@dataclass(frozen=True, eq=False)
class Network:
    _steps: Ints
    _layout: Ints
    _widths: tuple[int, int]
    _multiply_adds: int
    _weights: list[Floats]  # the steps point into these

    def warm(self, threads: int) -> None:
        _threaded_forward.warm(threads)

    def __call__(self, dense: Floats, pooled: Floats, threads: int) -> Floats:
        """A score for each row of two contiguous float32 matrices; NaN where the arithmetic overflowed."""
        rows = len(pooled)
        if (dense.shape, pooled.shape) != ((rows, self._widths[0]), (rows, self._widths[1])):
            raise ValueError(f"a network of widths {self._widths} cannot take {dense.shape} and {pooled.shape}")
        scores = np.empty(rows, np.float32)
        workers = workers_for(rows * self._multiply_adds / _MULTIPLY_ADDS_PER_NANOSECOND, min(threads, rows))
        _threaded_forward(workers, self._steps, self._layout, dense, pooled, scores)
        return scores
