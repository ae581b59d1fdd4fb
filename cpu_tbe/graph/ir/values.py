"""A value: one tensor of one row. Values are never changed, and equal ones are the same object."""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from cpu_tbe.graph.ir.sizes import Scope, Size, Symbol, substituted, symbols_of
from cpu_tbe.system.arrays import Array

DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[Size, ...]
Box: TypeAlias = tuple[tuple[Size, Size], ...]  # a start and a stop for each axis
BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))


@dataclass(frozen=True)
class Op:
    """What makes a value from its `args`.

    An operation runs over its **loops**: the axes of its result, and then the one that it reduces, if any. Unless it
    says otherwise, axis n of each operand follows loop n, and any later axes are read whole. `covers`, `reads` and
    `within` are that map, and every pass that narrows, splits or tiles a graph goes through them.
    """

    least_scope: ClassVar[Scope] = Scope.WEIGHTS
    is_cheap: ClassVar[bool] = True  # it involves no weights and no rows of tables, so it may be part of a mask

    def evaluate(self, value: "Value", args: Sequence[Array], shape: tuple[int, ...], starts: Sequence[int]) -> Array:
        """In plain NumPy."""
        raise NotImplementedError

    def whole_loops(self, value: "Value") -> Iterable[int]:
        """Those that it cannot run over in part."""
        return ()

    def covers(self, value: "Value", box: Box) -> Box:
        """The least part of the loops, around `box`, that it can compute alone."""
        whole = set(self.whole_loops(value))
        return tuple((0, value.loops[axis]) if axis in whole else each for axis, each in enumerate(box))

    def reads(self, value: "Value", box: Box) -> list[Box]:
        """The part of each operand that such a part of the loops reads."""
        return [(*box[: len(arg.shape)], *arg.box[len(box) :]) for arg in value.args]

    def within(self, value: "Value", box: Box, parts: Sequence["Value"]) -> "Value":
        """That part of the value, from those parts of its operands."""
        return value.rebuilt(parts, tuple(stop - start for start, stop in box))

    def shortcut(self, args: Sequence["Value"], shape: Shape, starts: Shape) -> "Value | None":
        """As `simplified`, where that is so common that the value is not worth making first."""
        return None

    def simplified(self, value: "Value") -> "Value":
        """The same tensor, in its usual form."""
        return value

    def scope(self) -> Scope:
        return self.least_scope

    def closes(self, value: "Value") -> frozenset[Symbol]:
        """The counters of the loops that it runs."""
        return frozenset()


_known: weakref.WeakValueDictionary[Any, "Value"] = weakref.WeakValueDictionary()
_interning = threading.Lock()


class _Sized(NamedTuple):
    """What follows from a value's sizes alone."""

    box: Box
    symbols: frozenset[Symbol]
    sources: tuple["Value", ...]
    scope: Scope
    steps: frozenset[Symbol]


@functools.lru_cache(1024)
def _sized(loops: Shape, rank: int, starts: Shape) -> _Sized:
    symbols = frozenset[Symbol]().union(*map(symbols_of, (*loops, *starts)))
    sources = tuple(x.source for x in sorted(symbols, key=lambda symbol: symbol.serial) if x.source)
    scope = max([Scope.WEIGHTS, *(x.scope for x in symbols), *(x.scope for x in sources)])
    steps = frozenset(x for x in symbols if x.kind == "step").union(*(x.steps for x in sources))
    return _Sized(tuple((0, size) for size in loops[:rank]), symbols, sources, scope, steps)


class Value:
    """Make one with `make`. `starts` are further sizes, whose meaning is the operation's."""

    __slots__ = (
        *("__weakref__", "args", "box", "dtype", "is_cheap", "loops", "needs", "op", "reads_inputs", "scope", "shape"),
        *("starts", "steps", "symbols"),
    )

    def __init__(self, op: Op, args: tuple["Value", ...], loops: Shape, rank: int, dtype: DType, starts: Shape) -> None:
        self.op, self.args, self.loops, self.dtype, self.starts = op, args, loops, dtype, starts
        self.shape: Shape = loops[:rank]
        sized, own = _sized(loops, rank, starts), op.scope()
        self.box, self.symbols, self.needs = sized.box, sized.symbols, sized.sources + args
        scope, steps, is_cheap, reads_inputs = max(own, sized.scope), sized.steps, op.is_cheap, own > op.least_scope
        for arg in args:
            scope, steps = arg.scope if arg.scope > scope else scope, steps | arg.steps if arg.steps else steps
            is_cheap, reads_inputs = is_cheap and arg.is_cheap, reads_inputs or arg.reads_inputs
        self.scope: Scope = scope
        self.steps: frozenset[Symbol] = steps and steps - op.closes(self)  # of the loops that it is inside
        self.is_cheap: bool = is_cheap
        self.reads_inputs: bool = reads_inputs

    @property
    def loop_box(self) -> Box:
        return tuple((0, size) for size in self.loops)

    def rebuilt(
        self, args: Sequence["Value"], loops: Shape | None = None, starts: Shape | None = None, op: Op | None = None
    ) -> "Value":
        loops, starts = self.loops if loops is None else loops, self.starts if starts is None else starts
        if op is None and tuple(args) == self.args and loops == self.loops and starts == self.starts:
            return self
        return make(op or self.op, args, loops[: len(self.shape)], self.dtype, loops[len(self.shape) :], starts)

    def __repr__(self) -> str:
        return f"{self.op} {self.dtype}{list(self.shape)}"


def make(op: Op, args: Sequence[Value], shape: Shape, dtype: DType, reduced: Shape = (), starts: Shape = ()) -> Value:
    if shorter := op.shortcut(args, shape, starts):
        return shorter
    key = op, tuple(args), (*shape, *reduced), len(shape), dtype, starts
    if (value := _known.get(key)) is None:
        with _interning:
            value = _known.setdefault(key, Value(*key))
    return op.simplified(value)


def in_order(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """Each value after all that it needs. What only values that `stop` need is left out."""
    order, seen, path, left = list[Value](), set[Value](), list[Value](), [iter(roots)]
    while left:
        for value in left[-1]:
            if value not in seen:
                seen.add(value)
                if value.needs and not stop(value):
                    path.append(value)
                    left.append(iter(value.needs))
                    break
                order.append(value)
        else:
            left.pop()
            if path:
                order.append(path.pop())
    return order


def is_fixed(value: Value) -> bool:
    return value.scope is Scope.WEIGHTS


def readers(roots: Sequence[Value]) -> dict[Value, list[Value]]:
    """Who reads each value that is computed at run time, once for each time. A root also reads itself."""
    found: dict[Value, list[Value]] = {value: [] for value in in_order(roots, is_fixed)}
    for value in found:
        for other in () if is_fixed(value) else value.needs:
            found[other].append(value)
    for root, times in Counter(roots).items():
        found[root] += [root] * times
    return found


_measures: weakref.WeakValueDictionary[tuple[Value, Size], Symbol] = weakref.WeakValueDictionary()


def measured(source: Value, high: Size) -> Symbol:
    """The size that an int64 scalar holds, which is from 0 to `high`."""
    new = Symbol("measured", "measured", 0, high, max(source.scope, Scope.CONTEXT), source)
    with _interning:
        return _measures.setdefault((source, high), new)


def rewrite(
    roots: Sequence[Value],
    rule: Callable[[Value, Value], Value] = lambda _, new: new,
    sizes: Mapping[Symbol, Size] = {},
    stop: Callable[[Value], bool] = is_fixed,
) -> list[Value]:
    """Builds the graph anew. `rule` gets each value as it was and as it is now, and may replace it."""
    done, sizes, seen = dict[Value, Value](), dict(sizes), set(sizes)
    renamed = functools.cache(functools.partial(substituted, values=sizes))
    for old in in_order(roots, stop):
        if stop(old):
            done[old] = old
            continue
        for symbol in sorted(old.symbols - seen, key=lambda symbol: symbol.serial) if old.symbols else ():
            seen.add(symbol)
            high = substituted(symbol.high, sizes)
            if symbol.source and (done[symbol.source], high) != (symbol.source, symbol.high):
                sizes[symbol] = measured(done[symbol.source], high).size
            elif high != symbol.high:
                sizes[symbol] = Symbol(symbol.name, symbol.kind, symbol.low, high, symbol.scope).size
        args = [done[arg] for arg in old.args]
        if old.symbols.isdisjoint(sizes):
            done[old] = rule(old, old.rebuilt(args))
        else:
            loops, starts = (tuple(map(renamed, each)) for each in (old.loops, old.starts))
            done[old] = rule(old, old.rebuilt(args, loops, starts))
    return [done[root] for root in roots]
