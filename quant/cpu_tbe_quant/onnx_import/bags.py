"""Finding the values that are a sum or a mean of a table's rows, by their structure.

Such a value sums, along a list, the rows of its ids times factors. A factor may be made of the list's weights, of
comparisons of an id with constants, and of counts of those. So it can change only at those constants, and computing it
there, and for every count, proves what it is for all inputs. Whatever is not matched stays plain lookups.
"""

import contextlib
import enum
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from cpu_tbe.graph.ir.arithmetic import Map, Product
from cpu_tbe.graph.ir.functions import FUNCTIONS
from cpu_tbe.graph.ir.leaves import Constant, Count, Read
from cpu_tbe.graph.ir.lookups import Lookup
from cpu_tbe.graph.ir.sizes import largest
from cpu_tbe.graph.ir.values import FLOAT32, Value, in_order
from cpu_tbe.graph.ir.views import PICKED, View, uniform
from cpu_tbe.graph.tracing.tensor import Tensor
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.onnx_import.source import Source

Pooling: TypeAlias = Literal["sum", "mean"]
_Axes: TypeAlias = tuple[str, ...]  # what each of a value's axes runs along: "list" or "dim"
_ROUNDING = 2e-6  # relative, which leaves room for an epsilon in a mean's divisor
_MOST_VALUES = 100  # that a bag is computed from
_COMPARISONS = ("equal", "differs", "less", "at_most", "to_bool")


@dataclass(frozen=True)
class Bag:
    value: str
    tensor: str
    ids: str  # an input, as are the weights
    weights: str | None
    pooling: Pooling | Literal["max"]  # which the graph takes, as no lookup does
    padding: int | None
    shape: tuple[int, ...]  # of the value, without the batch
    any_length: bool = False  # it is an EmbeddingBag, so the length of an example means nothing

    @property
    def inputs(self) -> list[str]:
        return [self.ids, *filter(None, [self.weights])]


class _Kind(enum.IntEnum):
    """How a term varies between two neighbouring constants. Up to COUNT, a function of terms has their highest kind."""

    CONSTANT = 0
    STEP = 1  # not at all
    COUNT = 2  # only with the counts
    ID = 3  # it is the id, or a constant
    ROUNDED = 4  # it is that as a float
    SHIFTED = 5  # it is a straight line in the id
    LINEAR = 6  # it is a COUNT times each of its `factors`


@dataclass(frozen=True, eq=False)
class _Term:
    kind: _Kind
    function: Any  # a function's name, "id", "count" or "length"; or a constant
    args: tuple["_Term", ...] = ()
    factors: tuple[Value, ...] = ()  # the rows and the weights


class _NoBag(Exception):
    pass


def _applied(name: Any, args: Sequence[_Term]) -> _Term:
    kinds = [arg.kind for arg in args]
    top, others = max(kinds), sorted(kinds)[:-1]
    plain = [kind <= _Kind.COUNT for kind in kinds]
    is_alone = top in (_Kind.ID, _Kind.ROUNDED) and not any(others)
    if top <= _Kind.COUNT:
        kind = top
    elif top == _Kind.LINEAR and all(kind <= _Kind.COUNT or kind == top for kind in kinds):
        zeros = [arg.kind == _Kind.CONSTANT and not arg.args and arg.function == 0 for arg in args[1:]]
        if not (name == "mul" or (name == "div" and plain[1]) or (name == "where" and plain[0] and any(zeros))):
            raise _NoBag
        kind = top
    elif is_alone and name in _COMPARISONS:
        kind = _Kind.STEP
    elif is_alone and name in ("to_float32", "to_float64"):
        kind = _Kind.ROUNDED
    elif (top == _Kind.ID and is_alone and name in ("max", "min", "relu", "to_int64", "to_int32")) or (
        name == "where" and kinds[0] == _Kind.STEP and {*kinds[1:]} <= {_Kind.CONSTANT, _Kind.ID, _Kind.SHIFTED}
    ):
        kind = top
    elif name in ("add", "sub", "mul") and top == _Kind.ID and others[0] <= _Kind.STEP:
        kind = _Kind.SHIFTED
    else:
        raise _NoBag
    return _Term(kind, name, tuple(args), tuple(factor for arg in args for factor in arg.factors))


class _Matcher:
    def __init__(self, lookup: Value, ids: Value, rows: int) -> None:
        self._lookup, self._ids, self._rows, (self._length,) = lookup, ids, rows, ids.shape
        self.term = functools.cache(self._term)
        self._numbers: set[int] = {-1, 0, rows - 1}

    def _term(self, value: Value, axes: _Axes) -> _Term:
        op = value.op
        if any(axis == "list" and size != self._length for axis, size in zip(axes, value.shape, strict=True)):
            raise _NoBag
        if isinstance(op, View):
            (inner,) = value.args
            sizes = tuple(1 if axis == PICKED else value.shape[axis] for axis in op.axes)
            if sizes == inner.shape and {*op.steps} <= {1} and not any(value.starts):
                return self.term(inner, tuple("dim" if axis == PICKED else axes[axis] for axis in op.axes))
        elif isinstance(op, Constant) and not axes:
            if abs(op.array.item()) < 2**62:
                self._numbers.add(int(op.array))
            return _Term(_Kind.CONSTANT, op.array)
        elif isinstance(op, Count) and not axes and value.starts == (self._length,):
            return _Term(_Kind.COUNT, "length")
        elif value is self._ids and axes == ("list",):
            return _Term(_Kind.ID, "id")
        elif value is self._lookup and axes == ("list", "dim"):
            return _Term(_Kind.LINEAR, np.float32(1), factors=(value,))
        elif axes == ("list",) and value.dtype == FLOAT32 and (weights := _as_read(value)) and weights is not self._ids:
            return _Term(_Kind.LINEAR, np.float32(1), factors=(weights,))
        elif isinstance(op, Map) and op.function in FUNCTIONS:
            return _applied(op.function, [self.term(arg, axes) for arg in value.args])
        elif "list" not in axes and isinstance(op, Map) and op.reduce == "add":
            return self._summed(self.term(value.args[0], (*axes, "list")))
        elif "list" not in axes and isinstance(op, Product) and uniform(value.args[2]) == 0:
            return self._summed(_applied("mul", [self.term(arg, (*axes, "list")) for arg in value.args[:2]]))
        raise _NoBag

    def _summed(self, term: _Term) -> _Term:
        """The sum of the rows keeps their factor, but may not be summed again, as by a product with a mask."""
        if term.kind <= _Kind.STEP:
            return _Term(_Kind.COUNT, "count", (term,))
        if self._lookup not in term.factors or self._ids in term.factors:
            raise _NoBag
        return replace(term, factors=(*term.factors, self._ids))

    def _at(self, root: _Term, ids: Sequence[int], counts: Array) -> Array:
        """[ids, counts], for a list that has the first of the ids that many times, and otherwise any of the others."""

        @functools.cache
        def at(term: _Term) -> Array:
            args = [at(arg) for arg in term.args]
            if not isinstance(term.function, str):
                return np.asarray(term.function)
            if term.function == "id":
                return np.array(ids)[:, None]
            if term.function not in ("count", "length"):
                return np.asarray(FUNCTIONS[term.function].numpy(*args))
            kept, *others = np.broadcast_to(args[0] if args else 1, (len(ids), 1)).ravel()
            if {kept, *others} - {0, 1} or len({*others}) > 1 or (any(others) and not isinstance(self._length, int)):
                raise _NoBag
            found = counts * int(kept) + (largest(self._length) - counts) * any(others)
            return np.asarray(found, args[0].dtype if args else np.int64)

        with np.errstate(all="ignore"):
            return np.broadcast_to(at(root), (len(ids), len(counts)))

    def _padding(self, root: _Term, index: _Term) -> tuple[int, list[list[int]]]:
        """An id that stands for all that are kept; and those that may be left out, with -1 and without it."""
        points = np.array(sorted({number + step for number in self._numbers for step in (-2, -1, 0, 1, 2)}))
        valid, terms = points[(points >= 0) & (points < self._rows)], {root}
        for term in (todo := [root]):
            todo += {*term.args} - terms
            terms.update(term.args)
        steps = [self._at(x, valid.tolist(), points[:1])[:, 0] for x in terms if x.kind == _Kind.STEP]
        _, groups, sizes = np.unique([valid * 0, *steps], return_inverse=True, return_counts=True, axis=1)
        is_kept = groups.ravel() == max(groups.ravel()[::-1], key=sizes.__getitem__)
        read = dict(zip(points.tolist(), self._at(index, points.tolist(), points[:1])[:, 0].tolist(), strict=True))
        # A model that takes ids beyond its table clips them, which a bag would not.
        if any(read[id] != id for id in (*valid[is_kept], *points[points >= self._rows])) or (~is_kept).sum() > 1:
            raise _NoBag
        takes_negative = any(0 <= row != id + self._rows for id, row in read.items() if id < 0)
        return int(valid[is_kept][0]), [[*valid[~is_kept].tolist(), -1], valid[~is_kept].tolist()][: 2 - takes_negative]

    def bag(self, value: Value, allows_nan: bool) -> tuple[Pooling, int | None, Value | None]:
        """Its pooling, its padding and its weights."""
        root, index = self.term(value, ("dim",) * len(value.shape)), self.term(self._lookup.args[0], ("list",))
        weights = [factor for factor in root.factors if factor not in (self._lookup, self._ids)]
        is_once = root.factors.count(self._lookup) == root.factors.count(self._ids) == 1
        if not is_once or weights[1:] or index.kind not in (_Kind.ID, _Kind.SHIFTED):
            raise _NoBag
        kept, choices = self._padding(root, index)
        for left_out in choices:
            with contextlib.suppress(_NoBag):
                pooling = self._pooling(root, kept, left_out, allows_nan)
                if pooling == "sum" or not weights:
                    return pooling, next(iter(left_out), None), next(iter(weights), None)
        raise _NoBag

    def _pooling(self, root: _Term, kept: int, left_out: Sequence[int], allows_nan: bool) -> Pooling:
        most = largest(self._length)
        counts = np.arange(0 if left_out else most if isinstance(self._length, int) else 1, most + 1)
        factors, is_some = self._at(root, [kept, *left_out], counts), counts > 0
        is_nan = np.isnan(factors[1:]) & ~is_some & allows_nan  # an empty mean may be 0 / 0
        if ((factors[1:] == 0) | is_nan).all():
            poolings: dict[Pooling, Any] = {"sum": 1, "mean": counts[is_some]}
            for pooling, divisors in poolings.items():
                if (np.abs(factors[0, is_some] * divisors - 1) <= _ROUNDING).all():
                    return pooling
        raise _NoBag


def _as_read(value: Value) -> Value | None:
    """The input of numbers that it is."""
    if isinstance(value.op, Map) and value.op.function == "to_float32":
        value = value.args[0]
    return value if type(value.op) is Read else None


def _small(values: Sequence[Value]) -> set[Value]:
    """Those that are made of few others."""
    parts: dict[Value, set[Value]] = {}
    for value in in_order(values):
        own = {value}.union(*(parts.get(arg, ()) for arg in value.args))
        if len(own) <= _MOST_VALUES and all(arg in parts for arg in value.args):
            parts[value] = own
    return set(parts)


def find_bags(source: Source, named: Mapping[str, Tensor], batch: int | None) -> Iterator[Bag]:
    """Among the tensors of a trace whose tables and features have the names of their tensors and inputs."""
    small = _small([x.value for x in named.values()])
    allows_nan = not any(node.op_type == "IsNaN" for node in source.nodes)
    for name, x in named.items():
        has_one_row = x.groups[:1] == ((x.rows,) if batch != 1 else (),) and len(x.value.shape) < 2
        values = in_order([x.value]) if has_one_row and x.value in small and x.dtype == FLOAT32 else []
        tables = {value: value.op.table for value in values if isinstance(value.op, Lookup)}
        inputs = {value: str(value.op.feature) for value in values if isinstance(value.op, Read)}
        lists = [value for value in in_order(tables) if value in inputs]
        if len(tables) != 1 or [(len(ids.shape), ids.dtype.kind) for ids in lists] != [(1, "i")]:
            continue
        ((lookup, tensor),), shape = tables.items(), tuple(map(largest, x.shape[1:]))
        with contextlib.suppress(_NoBag):
            matcher = _Matcher(lookup, lists[0], source.tensors[tensor].shape[0])
            pooling, padding, weights = matcher.bag(x.value, allows_nan)
            if lookup.shape[1:] == (math.prod(shape),):
                yield Bag(name, tensor, inputs[lists[0]], inputs[weights] if weights else None, pooling, padding, shape)
