"""What is known of a tensor before anything runs: shapes, and arithmetic on them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cpu_tbe.graph.definition import MixesSamples, Unsupported
from cpu_tbe.graph.ir import sizes as s
from cpu_tbe.graph.ir.arithmetic import TAKE, Check, Map, fold
from cpu_tbe.graph.ir.functions import FUNCTIONS
from cpu_tbe.graph.ir.leaves import Constant, Count
from cpu_tbe.graph.ir.sequences import Along
from cpu_tbe.graph.ir.values import BOOL, Value, in_order
from cpu_tbe.graph.ir.views import Concat, Reshape, View
from cpu_tbe.graph.tracing.tensor import Tensor, counts_rows
from cpu_tbe.system.arrays import Array

_EVALUATED = Constant | Count | View | Reshape | Concat | Map | Along


def _decided(yes: bool, no: bool, *sizes: s.Size) -> bool:
    if yes or no:
        return yes
    if any(map(counts_rows, sizes)):
        raise MixesSamples("it does something else for batches of another size")
    raise Unsupported("it does something else for lists of another length")


def _at_most(x: s.Size, y: s.Size) -> bool:
    return _decided(s.at_most(x, y), s.at_most(y + 1, x), x, y)


def _equal(x: s.Size, y: s.Size) -> bool:
    return _decided(s.at_most(x, y) and s.at_most(y, x), s.at_most(x + 1, y) or s.at_most(y + 1, x), x, y)


def _divided(x: s.Size, y: s.Size) -> s.Size:
    if (exact := s.divided(x, y)) is None:
        raise Unsupported("it takes a fraction of a length as a size")
    return exact


def _quotient(x: s.Size, y: s.Size) -> s.Size:
    return x // y if _at_most(0, x) == _at_most(0, y) else -(-x // y)


def _remainder(x: s.Size, y: s.Size) -> s.Size:
    """A roll takes that of a small negative number."""
    return x + y if s.at_most(x, -1) and s.at_most(0, x + y) else x - x // y * y


_OF_SIZES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **dict.fromkeys(("floor", "round", "to_int64", "to_int32", "to_float32", "to_float64"), lambda x: x),
    "min": s.least,
    "max": s.most,
    "abs": lambda x: s.most(x, -x),
    "div": _divided,
    "quotient": _quotient,
    "mod": _remainder,
    "fmod": lambda x, y: x - _quotient(x, y) * y,
    "where": lambda truth, x, y: x if truth else y,
    "equal": _equal,
    "differs": lambda x, y: not _equal(x, y),
    "at_most": _at_most,
    "less": lambda x, y: _at_most(x + 1, y),
    "to_bool": lambda x: not _equal(x, 0),
}


def _whole(x: Any) -> Any:
    if isinstance(x, float) and not x.is_integer():
        raise Unsupported("it takes a fraction of a length as a size")
    return x if isinstance(x, s.Formula) else int(x)


def _function(name: str | Check, *operands: Array) -> Array:
    if isinstance(name, Check):
        return operands[0]
    if name == TAKE:
        return np.take_along_axis(operands[0], operands[1].astype(np.int64)[..., None], -1)[..., 0]
    if all(operand.dtype != object for operand in operands):
        return np.asarray(FUNCTIONS[name].numpy(*operands))
    if name not in _OF_SIZES:
        raise Unsupported(f"it takes {name} of a length as a size")
    each = np.frompyfunc(lambda *numbers: _OF_SIZES[name](*map(_whole, numbers)), len(operands), 1)
    found = np.asarray(each(*operands), object)
    return found.astype(bool) if FUNCTIONS[name].result == BOOL else found


def _computed(value: Value, args: list[Array]) -> Array:
    shape, starts = list[Any](value.shape), list[Any](value.starts)
    if not isinstance(value.op, Map):
        return value.op.evaluate(value, args, tuple(shape), starts)
    result = fold(value.op.expression, args.__getitem__, _function)
    if value.op.reduce:
        result, *others = (np.asarray(x, result.dtype) for x in np.moveaxis(result, -1, 0))
        for other in others:
            result = _function(value.op.reduce, result, other)
    return result


def is_known(x: Tensor) -> bool:
    return not x.rows and not x.value.reads_inputs and x.value.is_cheap and not any(map(s.symbols_of, x.shape))


def known(x: Tensor, what: str) -> Array:
    """Its numbers. If any is a formula, they are objects."""
    if not is_known(x):
        raise Unsupported(f"its {what} must not depend on the inputs or the weights")
    done: dict[Value, Array] = {}
    for value in in_order([x.value]):
        sizes = value.loops if isinstance(value.op, Count) else (*value.loops, *value.starts)
        if any(map(s.symbols_of, sizes)) or not isinstance(value.op, _EVALUATED):
            raise Unsupported(f"its {what} is computed from a whole list of positions")
        done[value] = _computed(value, [done[arg] for arg in value.args])
    return done[x.value].reshape(list[Any](x.shape))


def numbers(x: Tensor, what: str) -> list[Any]:
    """Flat, as Python's numbers or as formulas."""
    return list(known(x, what).ravel().tolist())
