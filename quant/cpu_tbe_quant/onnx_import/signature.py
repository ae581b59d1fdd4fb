"""A model's inputs, and how the values of single samples become the tensors that it takes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from onnx import ValueInfoProto

from cpu_tbe.errors import check_name, shown
from cpu_tbe.graph.tracing.trace import MAX_SAMPLE_VALUES
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.onnx_import.files import DTYPES
from cpu_tbe_quant.onnx_import.source import Source, computed_as

MAX_BATCH_VALUES = 1 << 27  # in all the inputs, where the batch size is fixed
# By input, each [samples, *a sample's shape]. Bags that come with offsets are filled up to one length, and their
# offsets' entry holds each bag's count.
Samples: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class SourceInput:
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]  # without the batch; a name stands for a length that varies
    batch_axis: int | None = 0  # None: the whole batch shares one value
    offsets: str | None = None  # the input that divides this one into bags


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, SourceInput]
    batch: int | None  # if it takes no other size
    offsets: dict[str, bool]  # the inputs that hold offsets, and whether each ends with the number of ids
    lengths: dict[str, int]  # a number that works for each length that varies

    @property
    def shared(self) -> list[str]:
        return [name for name, input in self.inputs.items() if input.batch_axis is None]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.lengths[size] if isinstance(size, str) else size for size in self.inputs[name].shape)

    def with_sizes(self, sizes: Mapping[str, int | str]) -> "Signature":
        """With some lengths fixed, or given another's name."""
        inputs = {
            name: replace(input, shape=tuple(sizes.get(str(size), size) for size in input.shape))
            for name, input in self.inputs.items()
        }
        left = {size for input in inputs.values() for size in input.shape}
        return replace(self, inputs=inputs, lengths={name: n for name, n in self.lengths.items() if name in left})

    def filled(self, count: int, value: int = 1) -> Samples:
        return {
            name: np.full((count, *self.shape(name)), 1 if name in self.offsets else value, input.dtype)
            for name, input in self.inputs.items()
        }

    def tensors(self, samples: Samples) -> dict[str, Array]:
        found = {}
        for name, input in self.inputs.items():
            values = samples[name]
            if name in self.offsets:
                values = np.concatenate([[0], values.cumsum()])[: len(values) + self.offsets[name]]
            elif input.offsets:
                values = values[np.arange(values.shape[1]) < samples[input.offsets][:, None]]
            else:
                values = values[0] if input.batch_axis is None else np.moveaxis(values, 0, input.batch_axis)
            found[name] = np.array(values, input.dtype, order="C")
        return found

    def samples(self, tensors: Mapping[str, Array]) -> Samples:
        """The reverse of `tensors`."""
        found = {}
        for name, input in self.inputs.items():
            if input.offsets:
                starts = tensors[input.offsets][: len(tensors[input.offsets]) - self.offsets[input.offsets]]
                found[input.offsets] = counts = np.diff(starts, append=len(tensors[name]))
                found[name] = np.zeros((len(counts), max(1, counts.max())), input.dtype)
                found[name][np.arange(found[name].shape[1]) < counts[:, None]] = tensors[name]
            elif input.batch_axis is not None and name not in self.offsets:
                found[name] = np.moveaxis(tensors[name], input.batch_axis, 0).astype(input.dtype)
        count = count_of(found)
        return {name: found.get(name, np.repeat(tensors[name][None], count, 0)) for name in self.inputs}


def count_of(samples: Samples) -> int:
    return len(next(iter(samples.values())))


def taken(samples: Samples, rows: Array | slice) -> Samples:
    return {name: values[rows] for name, values in samples.items()}


def _sizes(value: ValueInfoProto) -> list[int | str]:
    kind = value.type.tensor_type
    if kind.elem_type not in DTYPES or not kind.HasField("shape"):
        raise CheckpointError(f"input {shown(value.name)} must be a tensor of numbers, with a known number of axes")
    return [
        size.dim_value if size.dim_value > 0 else str(size.dim_param or f"axis {axis} of {value.name}")
        for axis, size in enumerate(kind.shape.dim)
    ]


def _batch_axes(shapes: Mapping[str, list[int | str]], likely: int) -> tuple[dict[str, int | None], int | None]:
    """Each input's, and the batch size if that is fixed."""
    axes: dict[str, int | None] = {}
    for name, shape in shapes.items():
        free = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
        named = [axis for axis in free if "batch" in str(shape[axis]).lower()]
        axes[name] = next(iter(named or free), None)
    leading = [shape[0] for shape in shapes.values() if shape and isinstance(shape[0], int)]
    batches = {shapes[name][axis] for name, axis in axes.items() if axis is not None and axis == 0}
    if batches or any("batch" in str(size).lower() for shape in shapes.values() for size in shape):
        for name, axis in axes.items():  # a user's [1, length] beside many candidates
            if axis and shapes[name][0] == 1 and shapes[name][axis] not in batches and batches:
                axes[name] = None
        return axes, None
    common = [size for size in (likely, *leading) if all(size in shape for shape in shapes.values() if shape)]
    size = next(iter(common), likely if likely in leading else max(leading, default=1))
    return {name: shape.index(size) if size in shape else None for name, shape in shapes.items()}, size


def read_signature(source: Source, without: Collection[str] = ()) -> Signature:
    """The batch axis is the one that is named so, or else the first that varies, or else the first.

    Where no size varies, the first output's tells which is the batch.
    """
    values = [value for value in source.inputs if value.name not in without]
    shapes = {check_name("input", value.name): _sizes(value) for value in values}
    (axes, batch), inputs = _batch_axes(shapes, source.output_rows), {}
    for value in values:
        dtype = computed_as(DTYPES[value.type.tensor_type.elem_type])
        shape = tuple(size for axis, size in enumerate(shapes[value.name]) if axis != axes[value.name])
        inputs[value.name] = SourceInput(dtype, shape, axes[value.name])
    return Signature(inputs, batch, {}, {})


def check_sizes(signature: Signature) -> None:
    sizes = {
        name: math.prod(size for size in input.shape if isinstance(size, int))
        for name, input in signature.inputs.items()
    }
    for name, input in signature.inputs.items():
        if sizes[name] > MAX_SAMPLE_VALUES:
            raise CheckpointError(
                f"input {shown(name)} has {sizes[name]:,} values for each sample; the limit is {MAX_SAMPLE_VALUES:,}"
            )
        if sum(isinstance(size, str) for size in input.shape) > 1:
            raise CheckpointError(
                f"input {shown(name)} has several lengths that vary, {list(input.shape)}, which one list cannot "
                "tell apart; export it with all but one fixed"
            )
    if (total := sum(sizes.values()) * (signature.batch or 1)) > MAX_BATCH_VALUES:
        raise CheckpointError(f"the model takes {total:,} values at once; the limit is {MAX_BATCH_VALUES:,}")
