"""Taking and placing values by index, and the lookup of a table's rows."""

import math
from typing import Any

import numpy as np

from cpu_tbe.graph.definition import LOOKUP, Unsupported
from cpu_tbe.graph.operations.base import Call, operation
from cpu_tbe.graph.tracer import Tensor, Traced, Tracer, check_size, kind_of, known
from cpu_tbe.system.arrays import Array

_MAX_CHOICES = 1024  # for an index that each sample brings, as every choice is read


@operation(LOOKUP)
def lookup(t: Tracer, call: Call, ids: Tensor) -> Tensor:
    return t.rows(call["table"], ids, call["shape"])


def _choose(t: Tracer, choices: Tensor, index: Traced) -> Tensor:
    """choices[..., index], for an index that is not known yet. One that is out of range gives NaN."""
    count = choices.shape[-1]
    if count > _MAX_CHOICES or kind_of(choices) != "f":
        raise Unsupported(f"it picks by a computed index among {count:,} values, or among integers")
    position = t.move(lambda x: x[..., None], t("where", t("less", index, 0), t("add", index, count), index))
    matches = t("equal", position, np.arange(count))
    found = t.reduce("add", t("where", matches, choices, 0.0), [-1], keep=False)
    return t("where", t.reduce("max", matches, [-1], keep=False), found, math.nan)


@operation("Gather")
def gather(t: Tracer, call: Call, x: Tensor, index: Tensor) -> Any:
    axis = call.get("axis", 0) % x.ndim
    check_size([*x.shape[:axis], index.size, *x.shape[axis + 1 :]])
    if not isinstance(index, Traced):
        return t.move(lambda x: np.take(x, index, axis), x)
    shape = (*x.shape[:axis], *[1] * index.ndim, *x.shape[axis + 1 :], x.shape[axis])
    choices = t.move(lambda x: np.moveaxis(x, axis, -1).reshape(shape), x)
    return _choose(t, choices, t.move(lambda at: at.reshape(*at.shape, *[1] * (x.ndim - axis - 1)), index))


def _grid(index: Tensor, axis: int) -> list[Any]:
    """Each position's own coordinates, with all of `axis` in place of its own."""
    return [slice(None) if number == axis else slice(size) for number, size in enumerate(index.shape)]


@operation("GatherElements")
def gather_elements(t: Tracer, call: Call, x: Tensor, index: Tensor) -> Any:
    axis = call.get("axis", 0) % x.ndim
    covered = t.move(lambda x: x[tuple(_grid(index, axis))], x)
    if not isinstance(index, Traced):
        return t.move(lambda x: np.take_along_axis(x, index, axis), covered)
    return _choose(t, t.move(lambda x: x[..., None].swapaxes(axis, -1), covered), index)


@operation("GatherND")
def gather_nd(t: Tracer, call: Call, x: Tensor, index: Tensor) -> Any:
    points, leading = known(index, "index"), call.get("batch_dims", 0)
    check_size([*points.shape[:-1], *x.shape[leading + points.shape[-1] :]])
    batch = np.indices(points.shape[:-1], sparse=True)[:leading]
    return t.move(lambda x: x[(*batch, *np.moveaxis(points, -1, 0))], x)


@operation("ScatterND", "ScatterElements")
def scatter(t: Tracer, call: Call, x: Tensor, index: Tensor, values: Tensor) -> Any:
    if call.get("reduction", "none") != "none":
        raise Unsupported("it scatters with a reduction")
    points = known(index, "index")
    if call.node.op == "ScatterND":
        places = list(np.moveaxis(points, -1, 0))
    else:
        places = list(np.indices(points.shape, sparse=True))
        places[call.get("axis", 0)] = points

    def placed(x: Array, values: Array) -> Array:
        result = x.copy()
        result[tuple(places)] = values
        return result

    return t.move(placed, x, values)


@operation("OneHot")
def one_hot(t: Tracer, call: Call, index: Tensor, depth: Tensor, values: Tensor) -> Any:
    count, (off, on) = int(known(depth, "depth").item()), known(values, "values")
    check_size([index.size, count])
    position = t.move(lambda x: x[..., None], t("where", t("less", index, 0), t("add", index, count), index))
    hot = t("where", t("equal", position, np.arange(count)), np.asarray(on), np.asarray(off))
    return t.move(lambda x: np.moveaxis(x, -1, call.get("axis", -1)), hot)
