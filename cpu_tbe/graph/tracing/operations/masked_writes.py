"""`x[mask] = number`, which `torch.export` writes as a scatter to the coordinates of the mask's true elements."""

from dataclasses import dataclass

from cpu_tbe.graph.definition import Unsupported
from cpu_tbe.graph.ir import arithmetic, views
from cpu_tbe.graph.ir.leaves import number
from cpu_tbe.graph.ir.sizes import Symbol
from cpu_tbe.graph.ir.values import BOOL, Value
from cpu_tbe.graph.tracing.tensor import Tensor
from cpu_tbe.graph.tracing.tracer import Tracer


@dataclass(frozen=True)
class Coordinates:
    """Stands for what NonZero gives. Only a Transpose and then a ScatterND may read it."""

    mask: Tensor
    is_transposed: bool = False


def _truths(value: Value) -> Value:
    """What a mask is made of, whatever its shape and type."""
    while True:
        is_cast = str(arithmetic.function_of(value)).startswith("to_") and value.args[0].dtype == BOOL
        if not is_cast and not isinstance(value.op, views.Reshape | views.View):
            return value
        if isinstance(value.op, views.View) and not views.is_whole(value):
            return value
        value = value.args[0]


def coordinates_of(t: Tracer, mask: Tensor) -> Coordinates:
    t.counts.setdefault(_truths(mask.value), Symbol("true elements", "batch").size)
    return Coordinates(t.cast(mask, BOOL))


def count_of(t: Tracer, x: Tensor) -> Tensor | None:
    """The sum of a mask that a NonZero has read, over the whole batch. It may serve as a size, and as nothing else."""
    truths = _truths(x.value)
    kept = (rows.size for (of, present), rows in t.subsets.items() if of is x.rows and present is truths)
    size = t.counts.get(truths) if x.value.shape else next(kept, None)
    return t.cast(Tensor(number(size), ()), x.dtype) if size and x.rows and truths.dtype == BOOL else None


def written(t: Tracer, x: Tensor, places: Coordinates, values: Tensor, reduction: str) -> Tensor:
    is_list = values.rows or any(axis < values.first(1) for axis in views.varying_axes(values.value))
    if is_list or not places.is_transposed or reduction == "mean":
        raise Unsupported("it writes a list of values to the places that a mask has")
    same = Tensor(views.arranged(values.value, range(values.first(1), len(values.value.shape))), values.groups[1:])
    mask = places.mask.unsqueezed(*range(places.mask.ndim, x.ndim))
    return t("where", mask, same if reduction == "none" else t(reduction, x, same), x)
