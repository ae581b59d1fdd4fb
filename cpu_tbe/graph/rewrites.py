"""What turns traced steps into the least work: pruning, folding into layers, hoisting out of samples, and fusing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from cpu_tbe.graph.definition import MixesSamples
from cpu_tbe.graph.functions import FUNCTIONS
from cpu_tbe.graph.steps import (
    INT8_BLOCK,
    BatchMates,
    Column,
    Elements,
    Expression,
    Flags,
    FromBits,
    Linear,
    Map,
    Product,
    Rows,
    Step,
    evaluate,
    flags_of,
    separate,
)
from cpu_tbe.graph.tracer import Traced, Tracer

_FEWEST_HOISTED_INPUTS = 4
_MOST_OPERANDS, _MOST_FUNCTIONS = 12, 96  # of a fused expression, counted as a tree


def prune(t: Tracer, outputs: Elements) -> list[Step]:
    """Only what the outputs need, element by element. Of a transformer's last layer, that may be one position."""
    needed, kept = np.zeros(t.count, bool), []
    needed[np.maximum(outputs, 0)] = True
    for step in reversed(t.steps):
        if not (wanted := needed[step.out]).any():
            continue
        if isinstance(step, BatchMates):
            raise MixesSamples(f"a row's result depends on the {step.input.name!r} of other rows in its batch")
        kept.append(step if wanted.all() else step.only(wanted))
        for elements in kept[-1].reads():
            needed[np.maximum(elements, 0)] = True
    return kept[::-1]


class _Uses:
    """Which step makes each element and where, and which steps read each step's."""

    def __init__(self, t: Tracer, steps: Sequence[Step], outputs: Elements) -> None:
        self.steps = steps
        self.maker, self.place = np.full(t.count, -1, np.int32), np.zeros(t.count, np.int32)
        for number, step in enumerate(steps):
            self.maker[step.out], self.place[step.out.ravel()] = number, np.arange(step.out.size)
        self.maker[0] = -1
        self.readers: dict[int, set[int]] = defaultdict(set)
        for number, read in enumerate([*(step.reads() for step in steps), [outputs]]):
            for elements in read:
                for maker in self.makers(elements):
                    self.readers[maker].add(number)

    def makers(self, elements: Elements) -> list[int]:
        """-1 stands for fixed elements."""
        return (np.flatnonzero(np.bincount(self.maker[np.maximum(elements, 0)].ravel() + 1)) - 1).tolist()


def _absorb(t: Tracer, layer: Linear, step: Map, place: Elements) -> Linear | None:
    """The layer that also does `step`, if that is a ReLU, or a shift or a factor that is fixed for each output."""
    name, sides = step.expression[0] if isinstance(step.expression, tuple) else "", [x[:, 0] for x in step.operands]
    if name in ("add", "mul") and sides[0].max() < 0:
        sides.reverse()
    if step.reduce or layer.relu or not np.array_equal(np.sort(sides[0]), np.sort(layer.out.ravel())):
        return None
    order = np.argsort(place[sides[0]]).reshape(layer.out.shape)
    if name == "relu":
        return replace(layer, out=step.out[order], relu=True)
    if name not in ("add", "sub", "mul", "div") or sides[1].max() >= 0 or (sides[1][order] != sides[1][order[0]]).any():
        return None

    def combined(elements: Elements) -> Elements:
        return t.floats(t(name, Traced(elements, fixed=True), Traced(sides[1][order[0]], fixed=True)))

    scale = layer.scale
    if name in ("mul", "div"):
        scale = combined(t.floats(np.ones(())) if scale is None else scale)
    initial = np.broadcast_to(combined(layer.initial[0]), layer.out.shape)
    return replace(layer, out=step.out[order], initial=initial, scale=scale)


def fold_into_layers(t: Tracer, steps: list[Step], outputs: Elements) -> list[Step]:
    """Biases, BatchNorm and ReLU become part of the layer before them."""
    uses, steps, absorbed = _Uses(t, steps, outputs), list(steps), set()
    for number, layer in enumerate(steps):
        last = number
        while isinstance(layer, Linear) and len(uses.readers[last]) == 1:
            (last,) = uses.readers[last]
            reader = steps[last] if last < len(steps) else None
            uses.place[layer.out.ravel()] = np.arange(layer.out.size)
            if not isinstance(reader, Map) or not (larger := _absorb(t, layer, reader, uses.place)):
                break
            steps[number] = layer = larger
            absorbed.add(last)
    return [step for number, step in enumerate(steps) if number not in absorbed]


class _Hoister:
    """Divides steps into those that are computed once for a request and those that vary from sample to sample."""

    def __init__(self, t: Tracer, is_shared: Callable[[Column], bool], keep_order: bool) -> None:
        self._t, self._is_shared, self._keep_order = t, is_shared, keep_order
        self.steps: list[Step] = []
        self.varies = np.zeros(t.count, bool)
        self._places = np.zeros(t.count, np.int64)  # as they will lie in memory, with each step's far from the next

    def _varying(self, elements: Elements) -> Flags:
        return flags_of(self.varies, elements)

    def _keep(self, step: Step, varies: bool) -> Elements:
        if len(self.varies) < self._t.count:
            self.varies, self._places = (np.pad(x, (0, self._t.count)) for x in (self.varies, self._places))
        self.steps.append(step)
        made = step.out[step.out != 0]
        self.varies[made], self._places[made] = varies, (len(self.steps) << 32) + np.arange(len(made))
        return step.out

    def _copy(self, elements: Elements, varies: bool) -> Elements:
        return self._keep(Map(self._t.new([elements.size]), 0, [elements.reshape(-1, 1)]), varies).reshape(
            elements.shape
        )

    def spread(self, elements: Elements, only_if_mixed: bool = False) -> Elements:
        """With a copy for each sample of what they share, since a kernel reads an operand in one way."""
        varying = self._varying(elements)
        if varying.all() or (only_if_mixed and not varying.any()):
            return elements
        distinct, places = np.unique(elements[~varying], return_inverse=True)
        result = elements.copy()
        result[~varying] = self._copy(distinct, True)[places]
        return result

    def add(self, step: Step) -> None:
        if isinstance(step, Column):
            self._keep(step, not self._is_shared(step))
        elif isinstance(step, Linear):
            self._add_layer(step)
        elif isinstance(step, Product):
            self._add_product(step)
        elif isinstance(step, Map | Rows | FromBits):
            for part, varies in self._parts(step):
                if varies and isinstance(part, Map) and not part.exact:
                    part = replace(part, operands=[self.spread(x, only_if_mixed=True) for x in part.operands])
                self._keep(part, varies)
        else:
            self._keep(step, False)

    def _parts(self, step: Step) -> Iterator[tuple[Step, bool]]:
        """Split by the first axis of its result."""
        varying = np.any([self._varying(x).reshape(len(x), -1).any(axis=1) for x in step.reads()], axis=0)
        for varies, rows in ((False, ~varying), (True, varying)):
            if rows.any():
                wanted = np.broadcast_to(rows.reshape(-1, *[1] * (step.out.ndim - 1)), step.out.shape)
                yield step if rows.all() else step.only(wanted), varies

    def _add_product(self, step: Product) -> None:
        varies, sides = any(self._varying(side).any() for side in step.reads()), []
        for side in step.reads():
            # Its kernel needs an address for each row and a step for each term.
            side = self.spread(side, only_if_mixed=True)
            regular = side.min() > 0 and separate(self._places[side.reshape(-1, side.shape[-1])])
            sides.append(side if regular else self._copy(side, bool(self._varying(side).any())))
        self._keep(Product(step.out, *sides), varies)

    def _add_layer(self, step: Linear) -> None:
        for layer, varies in self._parts(step):
            assert isinstance(layer, Linear)
            layer = replace(layer, initial=np.broadcast_to(self._t.copy(layer.initial[0], fixed=True), layer.out.shape))
            if varies:
                layer = self._hoist_inputs(layer)
                layer = replace(layer, x=self.spread(layer.x))
            self._keep(layer, varies)

    def _hoist_inputs(self, layer: Linear) -> Linear:
        """Sum first, and once, the inputs that all samples share, and those that all of a sample's rows share."""
        shared: Flags = ~np.any(self._varying(layer.x), axis=0)
        repeated = (layer.x == layer.x[0]).all(axis=0) & ~shared & (len(layer.x) > 1)
        if layer.int8:  # only whole blocks, so that each keeps its scale
            whole = np.logical_and.reduceat(shared, np.arange(0, len(shared), INT8_BLOCK))
            shared, repeated = whole.repeat(INT8_BLOCK)[: len(shared)], np.zeros_like(repeated)
        if self._keep_order:
            shared, repeated = np.logical_and.accumulate(shared), np.zeros_like(repeated)
        initial, rest = layer.initial, np.ones_like(shared)
        if shared.sum() >= _FEWEST_HOISTED_INPUTS:
            initial, rest = self._partial(layer, shared, initial, False), ~shared
        if repeated.sum() >= _FEWEST_HOISTED_INPUTS and (rest & ~repeated).any():
            if (initial == initial[0]).all():
                initial = self._partial(layer, repeated, initial, True)
            else:
                zeros = self._t.copy(self._t.floats(np.zeros((1, initial.shape[1]))), fixed=True)
                operands = [x.reshape(-1, 1) for x in (initial, self._partial(layer, repeated, zeros, True))]
                initial = self._keep(Map(self._t.new([initial.size]), ("add", 0, 1), operands), True).reshape(
                    layer.out.shape
                )
            rest = rest & ~repeated
        return replace(layer, x=layer.x[:, rest], weight_rows=layer.weight_rows[rest], initial=initial)

    def _partial(self, layer: Linear, inputs: Flags, initial: Elements, varies: bool) -> Elements:
        x = layer.x[:, inputs]
        x = x[:1] if (x == x[0]).all() else x
        out, rows = self._t.new((len(x), layer.out.shape[1])), layer.weight_rows[inputs]
        part = replace(layer, out=out, x=x, weight_rows=rows, initial=initial[: len(x)], relu=False)
        return np.broadcast_to(self._keep(part, varies), layer.out.shape)


def hoist(
    t: Tracer, steps: list[Step], outputs: Elements, is_shared: Callable[[Column], bool], keep_order: bool
) -> tuple[list[Step], Elements, Flags]:
    """Steps that each vary or do not; the outputs, which all vary; and which elements do."""
    hoister = _Hoister(t, is_shared, keep_order)
    for step in steps:
        hoister.add(step)
    outputs = hoister.spread(outputs)
    return hoister.steps, outputs, hoister.varies


def _functions_in(expression: Expression) -> Counter[str]:
    counted: Counter[str] = evaluate(expression, lambda _: Counter(), lambda name, *parts: sum(parts, Counter([name])))
    return counted


def _inlined(reader: Map, maker: Map, number: int, uses: _Uses) -> Map | None:
    """`reader`, computing on the spot what it read from step `number`, unless that would repeat much work."""
    operands: list[Elements] = []
    read = 0

    def operand(elements: Elements) -> int:
        for at, other in enumerate(operands):
            if np.array_equal(elements, other):
                return at
        operands.append(elements)
        return len(operands) - 1

    replacements: list[Expression] = []
    for elements in reader.operands:
        if number not in (makers := uses.makers(elements)):
            replacements.append(operand(elements))
            continue
        if len(makers) > 1:
            return None
        inner = [operand(x[uses.place[elements], 0]) for x in maker.operands]
        expression = evaluate(maker.expression, inner.__getitem__, lambda *part: part)
        read += 0 if expression in replacements else elements.size
        replacements.append(expression)
    expression = evaluate(reader.expression, replacements.__getitem__, lambda *part: part)
    functions = _functions_in(maker.expression)
    repeats = 2 if functions.total() <= 1 and all(FUNCTIONS[name].cheap for name in functions) else 1
    if read > repeats * maker.out.size or len(operands) > _MOST_OPERANDS:
        return None
    return (
        replace(reader, expression=expression, operands=operands)
        if _functions_in(expression).total() <= _MOST_FUNCTIONS
        else None
    )


def fuse(t: Tracer, steps: list[Step], outputs: Elements, varies: Flags) -> list[Step]:
    """Chains of elementwise steps become one, also inside the reduction that ends them."""
    uses, steps, inlined = _Uses(t, steps, outputs), list(steps), set()
    for number in reversed(range(len(steps))):
        maker, readers = steps[number], uses.readers[number]
        if not isinstance(maker, Map) or maker.reduce or maker.exact or len(readers) != 1 or len(steps) in readers:
            continue
        (at,) = readers
        reader = steps[at]
        if not isinstance(reader, Map) or varies[reader.out[0]] != varies[maker.out[0]]:
            continue
        if fused := _inlined(reader, maker, number, uses):
            steps[at] = fused
            inlined.add(number)
            for source in {source for elements in maker.operands for source in uses.makers(elements)}:
                uses.readers[source] = uses.readers[source] - {number} | {at}
    return [step for number, step in enumerate(steps) if number not in inlined]
