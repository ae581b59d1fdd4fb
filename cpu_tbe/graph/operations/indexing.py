"""Taking and placing values by index, and the lookup of a table's rows."""

import math
from typing import Any, cast

import numpy as np

from cpu_tbe.graph.batch_mates import depend_on_mates
from cpu_tbe.graph.definition import LOOKUP, Unsupported
from cpu_tbe.graph.operations.base import Call, operation
from cpu_tbe.graph.operations.movement import zero_like
from cpu_tbe.graph.steps import Take, flags_of
from cpu_tbe.graph.tracer import Tensor, Traced, Tracer, check_size, kind_of, known
from cpu_tbe.system.arrays import Array

_MAX_CHOICES = 1024  # for an index that each sample brings, as every choice is read


@operation(LOOKUP)
def lookup(t: Tracer, call: Call, ids: Tensor) -> Tensor:
    return t.rows(call["table"], ids, call["shape"])


def _from_start(t: Tracer, index: Tensor, count: int) -> Tensor:
    return t("where", t("less", index, 0), t("add", index, count), index)


def _choose(t: Tracer, choices: Tensor, index: Traced) -> Tensor:
    """choices[..., index], for an index that is not known yet. One that is out of range is refused, or gives NaN.

    So is one that leads into another sample, as exporters index the whole batch to pick a step of each sequence.
    """
    count, places = choices.shape[-1], np.arange(choices.shape[-1])
    if isinstance(choices, Traced) and not choices.fixed:
        foreign = flags_of(depend_on_mates(t.steps, t.count), choices.elements).reshape(-1, count).any(axis=0)
        places = places if foreign.all() else places[~foreign]
        choices = t.move(lambda x: x[..., places], choices)
    if len(places) > _MAX_CHOICES or not (kind_of(choices) == "f" or index.exact):
        raise Unsupported(
            f"it picks among over {_MAX_CHOICES:,} values by a computed index, or among integers by floats"
        )
    matches = t("equal", t.move(lambda x: x[..., None], _from_start(t, index, count)), places)
    found = t.reduce("add", t("where", matches, choices, zero_like(choices)), [-1], keep=False)
    is_valid = t.reduce("max", matches, [-1], keep=False)
    is_valid = t("checked", is_valid, is_valid) if index.exact else is_valid
    return t("where", is_valid, found, math.nan if kind_of(choices) == "f" else zero_like(choices))


def _take(t: Tracer, values: Array, index: Traced) -> Traced:
    """values[index], for constant integers, so that the result can be an id."""
    columns, made = values.reshape(len(values), -1).T, []
    for column in np.ascontiguousarray(columns, np.int64):
        step = Take(t.new([index.size]), ("take", 0), [index.elements.reshape(-1, 1)], exact=True, values=column)
        made.append(t.record(step))
    return Traced(np.stack(made, 1).reshape((*index.shape, *values.shape[1:])), kind_of(values), exact=True)


def _gathered(t: Tracer, x: Tensor, index: Tensor, axis: int) -> Any:
    check_size([*x.shape[:axis], index.size, *x.shape[axis + 1 :]])
    if not isinstance(index, Traced):
        return t.move(lambda x: np.take(x, index, axis), x)
    if not axis and index.exact and not isinstance(x, Traced) and kind_of(x) != "f":
        return _take(t, x, index)
    shape = (*x.shape[:axis], *[1] * index.ndim, *x.shape[axis + 1 :], x.shape[axis])
    choices = t.move(lambda x: np.moveaxis(x, axis, -1).reshape(shape), x)
    return _choose(t, choices, t.move(lambda at: at.reshape((*at.shape, *[1] * (x.ndim - axis - 1))), index))


@operation("Gather")
def gather(t: Tracer, call: Call, x: Tensor, index: Tensor) -> Any:
    return _gathered(t, x, index, call.get("axis", 0) % x.ndim)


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
    if isinstance(index, Traced) and not call.get("batch_dims"):
        sizes, position = x.shape[: index.shape[-1]], cast(Tensor, np.array(0))
        for part, size in zip(t.move(lambda at: list(np.moveaxis(at, -1, 0)), index), sizes, strict=True):
            if len(sizes) > 1:  # one that is out of range must not land in the next row
                part = _from_start(t, part, size)
                part = t("where", t("min", t("at_most", 0, part), t("less", part, size)), part, math.prod(sizes))
            position = part if len(sizes) == 1 else t("add", t("mul", position, size), part)
        return _gathered(t, t.move(lambda x: x.reshape(-1, *x.shape[len(sizes) :]), x), position, 0)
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
    position = t.move(lambda x: x[..., None], _from_start(t, index, count))
    hot = t("where", t("equal", position, np.arange(count)), np.asarray(on), np.asarray(off))
    return t.move(lambda x: np.moveaxis(x, -1, call.get("axis", -1)), hot)
