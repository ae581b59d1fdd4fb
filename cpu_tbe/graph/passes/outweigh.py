"""A mask that is added hides a key only if it outweighs that key's own score, which the fast plan never computes.

So the outputs are made to wait for a bound on such scores. A row for which it is too large runs by the plain plan.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from cpu_tbe.graph.ir.arithmetic import RETRY, TAKE, Check, Refused, apply, function_of
from cpu_tbe.graph.ir.functions import FUNCTIONS
from cpu_tbe.graph.ir.leaves import Constant, Read
from cpu_tbe.graph.ir.values import BOOL, Value, in_order, is_fixed
from cpu_tbe.graph.ir.views import Concat, Reshape, View, under, uniform, view
from cpu_tbe.graph.passes.magnitude import Magnitudes, scalar
from cpu_tbe.graph.passes.need import keep_needed
from cpu_tbe.graph.passes.softmax import LARGEST_TOP, MASKED, Mask, masks_taken
from cpu_tbe.system.arrays import Array

_MOST_COMBINATIONS = 1 << 20  # of the numbers that a function's operands can be


class _Ceilings:
    def __init__(self) -> None:
        self._magnitudes = Magnitudes()
        self._known: dict[Value, Array | None] = {}

    def _numbers(self, value: Value) -> Array | None:
        if value not in self._known:
            self._known[value] = self._find_numbers(value)
        return self._known[value]

    def _find_numbers(self, value: Value) -> Array | None:
        """All that a value which is made of truths and constants can hold."""
        op, name = value.op, function_of(value)
        if isinstance(op, Constant):
            return np.unique(op.array)
        if value.dtype == BOOL:
            return np.array([False, True])
        if name == TAKE or isinstance(name, Check):
            return self._numbers(value.args[0])
        if not value.is_cheap or not (name or isinstance(op, View | Reshape | Concat)):
            return None
        parts = [x for x in map(self._numbers, value.args) if x is not None]
        if len(parts) < len(value.args) or (name and math.prod(map(len, parts)) > _MOST_COMBINATIONS):
            return None
        with np.errstate(all="ignore"):
            return np.unique(FUNCTIONS[name].numpy(*np.meshgrid(*parts)) if name else np.concatenate(parts))

    def _of(self, value: Value) -> Value:
        """A scalar that no element is above. Other masks must not count by their size."""
        inner = under(value)
        name, args = function_of(inner), inner.args
        if (numbers := self._numbers(inner)) is not None:
            return scalar(numbers.max(initial=-math.inf))
        if isinstance(inner.op, Reshape):
            return self._of(args[0])
        if name in ("add", "where"):
            return apply("add" if name == "add" else "max", self._of(args[-2]), self._of(args[-1]))
        if name == "sub" and args[1].is_cheap:
            return apply("add", self._of(args[0]), self._of(apply("neg", args[1])))
        if name in ("mul", "div") and 0 < (uniform(args[1]) or 0) < math.inf:
            return apply(name, self._of(args[0]), uniform(args[1]))
        return self._magnitudes.of(inner)

    def hides(self, mask: Mask) -> Value:
        """Whether the keys that it marks end up so far below any best score that they get no weight."""
        numbers = self._numbers(mask.value)
        level = mask.floor if numbers is None else numbers[~(numbers > mask.floor)].max(initial=-math.inf)
        if level <= np.finfo(mask.value.dtype).min:  # which no finite score makes up for
            return apply("less", scalar(0), 1)
        total = scalar(max(float(level) * MASKED / mask.floor, float(np.finfo(np.float32).min)))
        for other, floor in mask.added:
            total = apply("add", total, apply("mul", self._of(other), MASKED / floor))
        return apply("less", total, -2 * LARGEST_TOP)


def _given(roots: Sequence[Value]) -> set[object]:
    """The inputs and the lengths that a request for these must bring."""
    order = in_order(keep_needed(roots, trims=False), is_fixed)
    return {x for x in order if isinstance(x.op, Read)} | {s for x in order for s in x.symbols if s.kind == "length"}


def check_that_masks_outweigh(roots: Sequence[Value], masks: bool) -> list[Value]:
    truths = list(map(_Ceilings().hides, masks_taken(roots))) if masks else []
    if not truths or uniform(truth := functools.reduce(functools.partial(apply, "min"), truths)):
        return list(roots)
    if truth.steps or (not is_fixed(truth) and not _given([truth]) <= _given(roots)):
        raise Refused(RETRY)
    return [apply(RETRY, root, view(truth, root.shape, ())) for root in roots]
