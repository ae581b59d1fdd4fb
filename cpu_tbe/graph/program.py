"""A graph planned for one kind of request. It serves any number of rows, of any lengths, with any weights."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Protocol, cast

import msgspec
import numpy as np

from cpu_tbe.codegen.jit import warm
from cpu_tbe.embedding.plan import Plan
from cpu_tbe.graph import runtime
from cpu_tbe.graph.callbacks import Job
from cpu_tbe.graph.costs import Cost, cost_of
from cpu_tbe.graph.definition import OnnxPart
from cpu_tbe.graph.ir.arithmetic import RETRY, Map, fold
from cpu_tbe.graph.ir.foreign import Foreign
from cpu_tbe.graph.ir.sizes import UNBOUNDED, count, symbols_of
from cpu_tbe.graph.ir.values import Value, in_order, is_fixed
from cpu_tbe.graph.kernels.base import FAULT_BYTES
from cpu_tbe.graph.lowering.code import Code, Given, build_code
from cpu_tbe.graph.onnx_runtime import session_of
from cpu_tbe.graph.weights import Bound, Weights
from cpu_tbe.system.arrays import Array, Floats, Ints, address_of
from cpu_tbe.system.stages import LOOKUP, current_clock

_BYTES_PER_VALUE = 1000  # that a plan keeps in Python, roughly
_BYTE = np.dtype(np.uint8)


class Inputs(Protocol):
    ids: Ints
    offsets: Ints
    weights: Floats
    dense: Floats


class Ran(msgspec.Struct):
    outputs: dict[str, Array]  # each [rows], or [rows, k] where k > 1
    revision: int  # or TORN
    is_finite: bool
    faults: dict[int, tuple[object, int | str]]  # a row, or the number of rows for the context: a problem and its value


class Program:
    """Safe to run from any thread. `plan` gives the outputs' values: the plain ones, or the fast ones."""

    def __init__(
        self,
        names: Sequence[str],
        plan: Callable[[bool], list[Value]],
        given: Sequence[Given],
        features: Mapping[tuple[bool, str], int],
        shared_bags: int,
    ) -> None:
        self.shared_bags = shared_bags  # how many of the batch's features are in its context
        self._plan, self.given, self._features = plan, given, features
        self._plans, self._codes, self._compiling = (
            {False: plan(False)},
            dict[tuple[bool, bool], Code](),
            threading.Lock(),
        )
        self.values, self.last_use = self._plans[False], 0
        # The widest types go first, so that every output is aligned.
        self._order = sorted(range(len(names)), key=lambda at: -self.values[at].dtype.itemsize)
        starts, self._row_bytes = {}, 0
        for at in self._order:
            starts[at] = self._row_bytes
            self._row_bytes += count(self.values[at].shape) * self.values[at].dtype.itemsize
        self._outputs = [(names[at], x.dtype, count(x.shape), starts[at]) for at, x in enumerate(self.values)]
        self.cost: Cost = cost_of(self.values)
        self.fixed_cost = None if any(map(symbols_of, self.cost)) else self.cost.nanoseconds({})

    @property
    def nbytes(self) -> int:
        codes = list(self._codes.values())
        return sum(x.tables.nbytes + x.arguments.nbytes + x.small_bytes for x in codes) + self._value_bytes

    @cached_property
    def _value_bytes(self) -> int:
        return _BYTES_PER_VALUE * len(in_order(self.values, is_fixed))

    @cached_property
    def may_retry(self) -> bool:
        maps = (value.op for value in in_order(self.values, is_fixed) if isinstance(value.op, Map))
        return any(
            fold(op.expression, lambda _: False, lambda name, *parts: name == RETRY or any(parts)) for op in maps
        )

    def _code(self, rows: int, plain: bool) -> Code | None:
        """A few rows need no blocks, and so are spared compiling their kernels."""
        return self._codes.get((True, plain)) or self._codes.get((rows > runtime.MOST_LONE_ROWS, plain))

    def _compile(self, rows: int, plain: bool) -> Code:
        with self._compiling:
            if not (code := self._code(rows, plain)):
                values = self._plans[plain] = self._plans.get(plain) or self._plan(plain)
                with_blocks = rows > runtime.MOST_LONE_ROWS
                code = build_code([values[at] for at in self._order], self.given, self._features, with_blocks)
                self._codes[with_blocks, plain] = code
            return code

    def _ready(self, weights: Weights, rows: int, plain: bool) -> tuple[Code, Bound]:
        code = self._code(rows, plain) or self._compile(rows, plain)
        if (bound := weights.bound.get(code)) is None:
            packed = [weights.pack_together(code.small, code.small_bytes), *map(weights.pack, code.large)]
            frame = np.zeros(code.slots, np.int64)
            frame[[runtime.SMALL_WEIGHTS, *code.large.values()]] = list(map(address_of, packed))
            bound = weights.bound.setdefault(code, Bound(frame, packed))
        return code, bound

    def prepare(self, weights: Weights, threads: int, plain: bool = False, rows: int = UNBOUNDED) -> None:
        """Compile and pack now all that `run` will need for up to that many rows."""
        warm(runtime.run.function)
        for value in self._ready(weights, rows, plain)[0].foreign:
            session_of(cast(Foreign, value.op).part, weights, threads)

    def pack(self, weights: Weights) -> None:
        """For all that it has compiled."""
        for plain in {plain for _, plain in list(self._codes)}:
            self._ready(weights, 1, plain)

    def is_prepared(self, weights: Weights, rows: int) -> bool:
        """Whether `run` would neither compile nor pack."""
        return (code := self._code(rows, False)) is not None and code in weights.bound

    def run(
        self,
        weights: Weights,
        batch: Inputs,
        tables: Plan,
        sequence: int,
        workers: tuple[int, int],
        threads: int,
        plain: bool = False,
    ) -> Ran:
        """`workers` are for the context and for the rows. `sequence` is the lock's, from before any read."""
        rows = len(batch.dense)
        (code, bound), size = self._ready(weights, rows, plain), rows * self._row_bytes + 7 & -8
        out = np.empty(size + FAULT_BYTES * (rows + 1), _BYTE)
        of_context, of_rows = workers
        most = max(of_context, of_rows)
        run = runtime.run.function if most == 1 else runtime.run
        lookups = runtime.IN_PYTHON
        if type(tables) is Plan:
            lookups = runtime.NATIVE if tables.tuner.can_skip_notice() else runtime.WATCHED
        while True:
            job = Job(tables, code.foreign, weights, 1 if of_rows > 1 else threads) if lookups or code.foreign else None
            revision, flags, fetching = run(
                most, of_context, of_rows, code.tables, bound.frame, batch.ids, batch.offsets, batch.weights,
                batch.dense, out, tables.descriptors, tables.lock.address, sequence, id(job), lookups,
            )  # fmt: skip
            if job and job.error:
                try:
                    raise job.error
                finally:
                    job.error = None  # or this frame would be in a cycle with the traceback
            if revision != runtime.GAVE_UP:
                break
            lookups = runtime.IN_PYTHON  # which names what is wrong
        if clock := current_clock.get():
            clock.move(fetching * 1e-9, LOOKUP)
        outputs = {}
        for name, dtype, width, start in self._outputs:
            outputs[name] = np.ndarray(rows if width == 1 else (rows, width), dtype, out, rows * start)
        faults: dict[int, tuple[object, int | str]] = {}
        if flags & runtime.HAS_FAULTS:
            found = out[size:].view(np.int64).reshape(-1, 2)
            for row in np.flatnonzero(found[:, 0]).tolist():
                problem, value = code.problems[found[row, 0] - 1], int(found[row, 1])
                faults[row] = problem, job.failures[value] if job and isinstance(problem, OnnxPart) else value
                for array in outputs.values():
                    array[row if row < rows else slice(None)] = 0
        return Ran(outputs, revision, not flags & runtime.NOT_FINITE, faults)
