"""Weights that PyTorch saves in parts and computes on every call: pruning masks, weight norm and spectral norm."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from cpu_tbe.errors import shown
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.checkpoints.stored_tensor import FLOAT_TYPES, StoredTensor
from cpu_tbe_quant.errors import CheckpointError

_PARAMETRIZED = re.compile(r"(.*\.)?parametrizations\.([^.]+)\.original0?")
Compute = Callable[..., Iterator[Array]]


def with_computed_weights(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Each such weight under its usual key, in place of its parts."""
    result = dict(tensors)
    for key in sorted(tensors, key=lambda key: not key.endswith("_orig")):  # a part may itself be pruned
        key = key if key in result else key.removesuffix("_orig")
        if key not in result or not (found := _recipe(key, result)):
            continue
        name, compute, keys = found
        parts = tuple(result.pop(part) for part in keys)
        saved_as = parts[0].saved_as.removesuffix(parts[0].key) + name
        read, nbytes = partial(compute, *parts), sum(part.nbytes for part in parts)
        renamed = replace(parts[0], key=name, saved_as=saved_as)
        result[name] = replace(renamed, dtype="float32", nbytes=nbytes, read=read, parts=parts)
    return result


def _recipe(key: str, tensors: Mapping[str, StoredTensor]) -> tuple[str, Compute, list[str]] | None:
    """The weight's key, how it is computed, and from which tensors; the first has its shape."""
    options: list[tuple[Compute, list[str]]]
    if found := _PARAMETRIZED.fullmatch(key):
        name, stem = (found[1] or "") + found[2], key.rpartition(".")[0]
        parts = [other for other in tensors if other.startswith(f"{stem}.")]
        options = [
            (_weight_norm, [f"{stem}.original1", f"{stem}.original0"]),
            (_spectral_norm, [key, f"{stem}.0._u", f"{stem}.0._v"]),
            (_masked, [key, f"{stem}.0.mask"]),
        ]
        options = [(compute, keys) for compute, keys in options if set(keys) == set(parts)] + [(_unknown, parts)]
        options[-1][1].sort(key=lambda part: (".original" not in part, -tensors[part].nbytes))
    elif key.endswith("_orig"):
        name = key.removesuffix("_orig")
        options = [(_masked, [key, f"{name}_mask"]), (_spectral_norm, [key, f"{name}_u", f"{name}_v"])]
    elif key.endswith("weight_g"):
        name = key.removesuffix("_g")
        options = [(_weight_norm, [f"{name}_v", key])]
    else:
        return None
    for compute, keys in options:
        if name not in tensors and tensors.keys() >= set(keys) and _fits(compute, [tensors[part] for part in keys]):
            return name, compute, keys
    return None


def _fits(compute: Compute, parts: list[StoredTensor]) -> bool:
    shape, others = parts[0].shape, tuple(part.shape for part in parts[1:])
    if parts[0].dtype not in FLOAT_TYPES:
        return False
    if compute is _weight_norm:
        return len(shape) == 2 and others[0] in ((), (shape[0], 1), (1, shape[1]))
    if compute is _spectral_norm:
        return len(shape) == 2 and others == (shape[:1], shape[1:])
    return compute is _unknown or others == (shape,)


def _masked(weight: StoredTensor, mask: StoredTensor) -> Iterator[Array]:
    masks, waiting = mask.blocks(), np.empty((0, *mask.shape[1:]), np.float32)
    for block in weight.blocks():
        while len(waiting) < len(block):  # the two may be split into shards at different rows
            waiting = np.concatenate([waiting, next(masks)])
        yield np.multiply(block, waiting[: len(block)], dtype=np.float32)
        waiting = waiting[len(block) :]


def _weight_norm(direction: StoredTensor, length: StoredTensor) -> Iterator[Array]:
    """The shape of `length` tells whether rows, columns or the whole are normalized."""
    lengths, start = length.values(), 0
    by_row = length.shape == (direction.shape[0], 1)
    if not by_row:
        squares = sum(np.square(block, dtype=np.float64).sum(0) for block in direction.blocks())
        norms = np.sqrt(squares if length.shape else np.sum(squares))
    for block in direction.blocks():
        if by_row:
            norms = np.linalg.norm(block.astype(np.float64), axis=1, keepdims=True)
        with np.errstate(all="ignore"):  # a zero norm gives NaN, as in PyTorch, and that is refused by name
            rows = block * ((lengths[start : start + len(block)] if by_row else lengths) / norms)
        yield rows.astype(np.float32)
        start += len(block)


def _spectral_norm(weight: StoredTensor, left: StoredTensor, right: StoredTensor) -> Iterator[Array]:
    """As in evaluation mode, which uses the saved singular vectors as they are."""
    vector = right.values().astype(np.float64)
    largest = left.values() @ np.concatenate([block @ vector for block in weight.blocks()])
    for block in weight.blocks():
        yield (block / largest).astype(np.float32)


def _unknown(original: StoredTensor, *_others: StoredTensor) -> Iterator[Array]:
    raise CheckpointError(
        f"tensor {shown(original.key, 200)} goes through a parametrization, whose code a checkpoint does not hold; "
        "call torch.nn.utils.parametrize.remove_parametrizations on its module before saving"
    )
