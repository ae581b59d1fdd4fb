"""Output layouts for calls whose features have different numbers of bags."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_tbe.embedding.plan import Plan
from cpu_tbe.embedding.refusals import check_offsets
from cpu_tbe.errors import BadId, BadOffsets, InvalidInput
from cpu_tbe.kernels.driver import BAGS, BAGS_PER_SEGMENT, FEATURE, OUT_AT, OUT_STRIDE
from cpu_tbe.kernels.scatter import expand
from cpu_tbe.system.arrays import UINT8, Array, Floats, Ints, as_integers


def checked_batch_sizes(plan: Plan, batch_sizes: Any, ndim: int, offsets: Array) -> Ints:
    """int64 [features, ranks], adding up to the bags that `offsets` has."""
    sizes = as_integers(batch_sizes, "batch_sizes", ndim, InvalidInput).astype(np.int64)
    if len(sizes) != len(plan.features) or not sizes.size:
        raise InvalidInput(f"batch_sizes must cover each of the {len(plan.features)} features; got shape {sizes.shape}")
    listed = sizes.ravel().tolist()  # Python integers, whose sum cannot wrap
    if min(listed) < 0:
        raise InvalidInput(f"batch_sizes cannot be negative; got {min(listed)}")
    if sum(listed) != len(offsets) - 1:
        raise BadOffsets(
            f"batch_sizes add up to {sum(listed)} bags, so need {sum(listed) + 1} offsets, not {len(offsets)}"
        )
    return sizes.reshape(len(sizes), -1)


def pool_flat(plan: Plan, flags: int, sizes: Ints, ids: Array, offsets: Array, weights: Floats) -> tuple[Array, Ints]:
    """Pool bags ordered feature, rank, sample into a flat array ordered rank, feature, sample, dimension.

    Also returns how many values each rank's features got, in that order.
    """
    segments, offsets, values = _flat_layout(plan, sizes, offsets, len(ids))
    out = plan.new_output(1, int(values.sum()))
    plan.run(segments, BAGS_PER_SEGMENT, ids, offsets, weights, out, flags)
    return out[0], values


def as_sequences(plan: Plan, batch: int, offsets: Array, ids: int) -> tuple[Ints, int, Array]:
    """The segments, batch and offsets that give one output row for each id."""
    if not plan.unpooled.all() or (plan.dims != plan.dims[0]).any():
        raise InvalidInput(
            'features with pooling "none" share one output only if all are unpooled and of one dim; '
            "lookup_variable returns an array for each"
        )
    segments, offsets, _ = _flat_layout(plan, np.full((len(plan.dims), 1), batch), offsets, ids)
    return segments, BAGS_PER_SEGMENT, offsets


def _flat_layout(plan: Plan, sizes: Ints, offsets: Array, ids: int) -> tuple[Ints, Array, Ints]:
    features, ranks = sizes.shape
    segments = np.empty((features, ranks, 4), np.int64)
    segments[:, :, FEATURE] = np.arange(features)[:, None]
    segments[:, :, BAGS] = sizes
    segments[:, :, OUT_STRIDE] = plan.dims[:, None] * plan.dtype.itemsize
    if plan.unpooled.any():
        offsets = _one_bag_per_id(plan, segments.reshape(-1, 4), offsets, ids)
    values = (segments[:, :, BAGS].T * plan.dims).ravel()
    segments[:, :, OUT_AT] = ((values.cumsum() - values) * plan.dtype.itemsize).reshape(ranks, features).T
    return segments.reshape(-1, 4), offsets, values


def _one_bag_per_id(plan: Plan, segments: Ints, offsets: Array, ids: int) -> Ints:
    """New offsets in which each id of an unpooled feature is a bag of its own. Updates the segments to match."""
    offsets = offsets.astype(np.int64)
    check_offsets(plan.runs(segments, BAGS_PER_SEGMENT), offsets, ids)
    firsts, unpooled = np.append(0, segments[:, BAGS].cumsum()), plan.unpooled[segments[:, FEATURE]]
    bounds = offsets[firsts]
    segments[unpooled, BAGS] = np.diff(bounds)[unpooled]
    if unpooled.all():
        return np.arange(ids + 1)
    starts = [
        np.arange(*bounds[n : n + 2]) if each else offsets[slice(*firsts[n : n + 2])] for n, each in enumerate(unpooled)
    ]
    return np.concatenate([*starts, offsets[-1:]])


def split_by_feature(plan: Plan, flat: Array, values: Ints) -> list[Array]:
    arrays, start = [], 0
    for count, dim in zip(values.tolist(), plan.dims.tolist(), strict=True):
        arrays.append(flat[start : start + count].reshape(-1, dim))
        start += count
    return arrays


def checked_inverse(plan: Plan, inverse_indices: Any, sizes: Ints) -> Ints:
    inverse = as_integers(inverse_indices, "inverse_indices", 2).astype(np.int64)
    if len(inverse) != len(plan.features):
        raise InvalidInput(f"inverse_indices must be [{len(plan.features)} features, batch], not {inverse.shape}")
    if (outside := (inverse < 0) | (inverse >= sizes)).any():
        feature, sample = np.argwhere(outside)[0]
        raise BadId(
            f"feature {plan.features[feature].name!r}: inverse index {inverse[feature, sample]} is outside "
            f"its bags, [0, {sizes[feature, 0]})"
        )
    return inverse


def expand_features(plan: Plan, pooled: Sequence[Array], inverse: Ints) -> Array:
    """[batch, total dim], where sample b gets bag `inverse[f, b]` of feature f."""
    out = plan.new_output(inverse.shape[1], int(plan.dims.sum()))
    raw, column = out.view(UINT8), 0
    for bags, picks in zip(pooled, inverse, strict=True):
        expand(bags.view(UINT8), picks, raw, column)
        column += bags.shape[1] * bags.itemsize
    return out
