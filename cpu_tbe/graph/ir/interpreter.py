"""Running values in plain NumPy, for one row. It computes what depends on weights alone, and is the tests' answer."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from cpu_tbe.graph.ir.leaves import Read, Weight
from cpu_tbe.graph.ir.lookups import NO_ROW, Lookup
from cpu_tbe.graph.ir.sequences import Loop, Scan, State, Tiles, step_of
from cpu_tbe.graph.ir.sizes import Size, Symbol, ceiling, substituted
from cpu_tbe.graph.ir.values import Value, in_order
from cpu_tbe.system.arrays import Array


class Interpreter:
    """`tensors` has the weights and the row's inputs, `tables` the float rows, and `lengths` the named lengths."""

    def __init__(
        self, tensors: Mapping[str, Array], tables: Mapping[str, Array] = {}, lengths: Mapping[str, int] = {}
    ) -> None:
        self._tensors, self._tables, self._lengths = tensors, tables, lengths
        self._done: dict[Value, Array] = {}
        self._steps: dict[Symbol, int] = {}
        self._states: dict[Symbol, Array] = {}

    def run(self, roots: Iterable[Value]) -> list[Array]:
        """Raises `Refused` if a check fails."""
        roots = list(roots)
        for value in in_order(roots, self._done.__contains__):
            if value not in self._done and value.steps <= self._steps.keys():
                self._done[value] = self.compute(value, lambda: [self._done[arg] for arg in value.args])  # noqa: B023
        return [self._done[root] for root in roots]

    def sizes(self, value: Value, sizes: Sequence[Size]) -> tuple[int, ...]:
        numbers: dict[Symbol, Size] = {
            symbol: int(self._done[symbol.source])
            if symbol.source
            else self._steps.get(symbol, 0)
            if symbol.kind == "step"
            else self._lengths[symbol.name]
            for symbol in value.symbols
        }
        return tuple(int(substituted(size, numbers)) for size in sizes)  # type: ignore[arg-type]

    def compute(self, value: Value, args: Callable[[], Sequence[Array]]) -> Array:
        op, shape = value.op, self.sizes(value, value.shape)
        if isinstance(op, Read | Weight):
            return np.asarray(self._tensors[op.name], value.dtype).reshape(shape)
        if isinstance(op, State):
            return self._states[step_of(value)]
        if isinstance(op, Loop):
            return self._loop(value, shape)
        if isinstance(op, Lookup):
            (ids,) = args()
            is_none = (ids == NO_ROW) | (op.skips & (ids == -1))
            rows = np.where(is_none[..., None], 0, self._tables[op.table][np.where(is_none, 0, ids)])
            return np.asarray(rows.sum(-2) if op.sums else rows, np.float32)
        return op.evaluate(value, args(), shape, self.sizes(value, value.starts))

    def _loop(self, value: Value, shape: tuple[int, ...]) -> Array:
        step, op = step_of(value), value.op
        results = [self._done[value.args[1]]] if isinstance(op, Scan) else []
        times = ceiling(shape[op.axis], op.size) if isinstance(op, Tiles) else shape[0] - 1
        for self._steps[step] in range(int(times)):  # type: ignore[arg-type]
            if isinstance(op, Scan):
                self._states[step] = results[-1]
            results += self.run(value.args[:1])
            self._done = {other: array for other, array in self._done.items() if step not in other.steps}
        self._steps.pop(step, None)
        if 0 in shape:
            return np.empty(shape, value.dtype)
        return np.concatenate(results, op.axis) if isinstance(op, Tiles) else np.stack(results)
