"""GRU, LSTM and RNN. The inputs of all steps go through one layer, and a scan does the rest."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cpu_tbe.graph.definition import Unsupported
from cpu_tbe.graph.ir.leaves import number
from cpu_tbe.graph.ir.sequences import new_step, scan, state_like
from cpu_tbe.graph.ir.sizes import Size
from cpu_tbe.graph.tracing.operations.base import Call, operation
from cpu_tbe.graph.tracing.tensor import Tensor
from cpu_tbe.graph.tracing.tracer import Tracer

_ACTIVATIONS = {"GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"], "RNN": ["Tanh"]}
_Layer: TypeAlias = Callable[[Tensor, int, int], Tensor]  # a state's share of some gates: the first, and how many


def scanned(t: Tracer, first: Tensor, times: Size, advance: Callable[[Size, Tensor], Tensor]) -> Tensor:
    """[times + 1, ...]: the first state, and the one after each step."""
    step = new_step(times)
    before = first.holding(state_like(first.value, step))
    after, before = t.aligned(advance(step.size, before), before)
    if before.groups != first.groups:  # the first state was made without the batch, or in other factors
        return scanned(t, t.aligned(first, Tensor(after.value, after.groups))[0], times, advance)
    return Tensor(scan(after.value, first.value, step), ((times + 1,), *first.groups))


def _cell(t: Tracer, call: Call, x: Tensor, state: Tensor, layer: _Layer, acts: Sequence[str], peep: Any) -> Tensor:
    hidden = state.shape[-1]

    def part(gates: Tensor, at: int, count: int = 1) -> Tensor:
        return gates.sliced(-1, at * hidden, count * hidden)

    def act(number: int, gate: Tensor) -> Tensor:
        limit = call.get("clip")
        return t(acts[number], gate if limit is None else t("min", t("max", gate, -limit), limit))

    h = state.picked(0, 0)
    if call.node.op == "RNN":
        return act(0, t("add", x, layer(h, 0, 1))).unsqueezed(0)
    if call.node.op == "GRU":
        gates = layer(h, 0, 3 if call.get("linear_before_reset") else 2)
        keep, reset = (act(0, t("add", part(x, at), part(gates, at))) for at in (0, 1))
        rest = t("mul", reset, part(gates, 2)) if call.get("linear_before_reset") else layer(t("mul", reset, h), 2, 1)
        new = act(1, t("add", part(x, 2), rest))
        return t("add", new, t("mul", keep, t("sub", h, new))).unsqueezed(0)
    c, gates = state.picked(0, 1), layer(h, 0, 4)

    def gate(at: int, cell: Tensor | None) -> Tensor:
        total = t("add", part(x, at), part(gates, at))
        return t("add", total, t("mul", cell, part(peep, at))) if peep and cell else total

    enter = act(0, gate(0, c))
    stay = t("sub", 1, enter) if call.get("input_forget") else act(0, gate(2, c))
    c = t("add", t("mul", stay, c), t("mul", enter, act(1, gate(3, None))))
    return t.stack([t("mul", act(0, gate(1, c)), t(acts[2], c)), c], 0)


@operation(*_ACTIVATIONS)
def recurrent(
    t: Tracer, call: Call, x: Tensor, weights: Tensor, own: Tensor, *given: Tensor | None
) -> tuple[Tensor, ...]:
    bias, lengths, first_h, first_c, peepholes = (*given, *[None] * 5)[:5]
    op, ways = (
        call.node.op,
        {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[call.get("direction", "forward")],
    )
    names = [name.lower() for name in call.get("activations") or _ACTIVATIONS[op] * len(ways)]
    if other := set(names) - {"sigmoid", "tanh", "relu"}:
        raise Unsupported(f"its activation is {other.pop()}")
    firsts = [first_h, first_c][: 1 + (op == "LSTM")]
    if call.get("layout"):
        x, firsts = x.moved(0, 1), [y and y.moved(0, 1) for y in firsts]
    times, hidden, gates = x.shape[0], own.shape[2], own.shape[1]
    if lengths:
        lengths = t.within(t.cast(lengths, "i8"), 1, times + 1, "it is a length of 0, or more than the list has")
        lengths = lengths.unsqueezed(-1)
    zero, steps, lasts = t.expanded(t.constant(0, x.dtype), [len(ways), x.shape[1], hidden]), [], []
    for at, way in enumerate(ways):
        biases = bias.picked(0, at) if bias else t.expanded(t.constant(0, x.dtype), [2 * gates])
        inputs = t("add", t.dot(x.unsqueezed(-2), weights.picked(0, at)), biases.sliced(0, 0, gates))
        acts, peep = names[at * len(_ACTIVATIONS[op]) :], peepholes and peepholes.picked(0, at)

        def layer(h: Tensor, gate: int, count: int, at: int = at, biases: Tensor = biases) -> Tensor:
            sums = t.dot(h.unsqueezed(-2), own.picked(0, at).sliced(0, gate * hidden, count * hidden))
            return t("add", sums, biases.sliced(0, gates + gate * hidden, count * hidden))

        def advance(step: Size, state: Tensor) -> Tensor:
            position = step if way > 0 else times - 1 - step  # noqa: B023
            new = _cell(t, call, inputs.picked(0, position), state, layer, acts, peep)  # noqa: B023
            return t("where", t("less", Tensor.of(number(position)), lengths), new, state) if lengths else new

        states = scanned(t, t.stack([(y or zero).picked(0, at) for y in firsts], 0), times, advance)
        seen = states.picked(1, 0).sliced(0, 1 if way > 0 else times, times, way)
        steps.append(t("where", t("less", t.positions(times).unsqueezed(1, 2), lengths), seen, 0) if lengths else seen)
        lasts.append(states.picked(0, times))
    every, last = t.stack(steps, 1), t.stack(lasts, 1)
    results = [every, *(last.picked(0, at) for at in range(len(firsts)))]
    return tuple(y.moved(-2, 0) for y in results) if call.get("layout") else tuple(results)
