"""Which of a model's tensors become tables: those whose rows an output reads by ids that depend on the inputs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from cpu_tbe.errors import ConfigError, shown
from cpu_tbe.formats import MAX_DIM
from cpu_tbe.graph.ir.leaves import Read
from cpu_tbe.graph.ir.lookups import Lookup
from cpu_tbe.graph.ir.sizes import largest
from cpu_tbe.graph.ir.values import Value, in_order
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.config.model_config import ModelConfig
from cpu_tbe_quant.onnx_import.source import Source, bodies, needed, reads, walk
from cpu_tbe_quant.tables.original_table import OriginalTable, open_table

_LARGEST_EXACT = 1 << 24  # of the integers that float32 holds
_LARGEST_ROUNDED = 16  # up to which float32 is off by less than a millionth
_SMALL, _LONG = 1 << 16, 8  # values of a tensor, and of an axis


def _fits_float32(source: Source, name: str) -> bool:
    """Exactly; or else it is like an embedding, in a model that was trained in float64 throughout."""
    tensor = source.tensors[name]
    if source.dtype(name) == np.float32:
        return True
    if not source.is_float(name):
        return all(block.min() >= -_LARGEST_EXACT and block.max() <= _LARGEST_EXACT for block in tensor.blocks())
    is_all_double = all(source.dtype(other) == np.float64 for other in source.parameters)
    if is_all_double and all(np.abs(block).max() <= _LARGEST_ROUNDED for block in tensor.blocks()):
        return True
    with np.errstate(over="ignore"):
        return all((block.astype(np.float32) == block).all() for block in tensor.blocks())


def possible_tables(source: Source) -> list[str]:
    """The tensors that a gather reads by the inputs' values, and the floats of which what it reads is made."""
    varying, gathered = {value.name for value in source.inputs}, list[str]()
    for node in source.nodes:
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(reads(node)):
            varying.update(name for inner in walk([node]) for name in inner.output)
            varying.update(value.name for inner in walk([node]) for body in bodies(inner) for value in body.input)
    for node in walk(source.nodes):
        if node.op_type in ("Gather", "GatherND") and [name in varying for name in node.input] == [False, True]:
            gathered.append(node.input[0])
    parts = [name for node in needed(source.nodes, gathered) for name in reads(node) if source.is_float(name)]
    shapes = {name: source.tensors[name].shape for name in (*gathered, *parts) if name in source.tensors}
    return [
        name
        for name, shape in shapes.items()
        if shape and shape[0] > (name not in gathered) and 0 < math.prod(shape[1:]) <= MAX_DIM
        if _fits_float32(source, name)
    ]


def _is_by_pairs(ids: Value) -> bool:
    """Whether it has an id for each pair of positions, as the buckets of attention's bias by time do."""

    def long_axes(value: Value) -> int:
        return sum(largest(size) >= _LONG for size in value.shape)

    return long_axes(ids) > 1 and all(long_axes(x) < 2 for x in in_order([ids]) if isinstance(x.op, Read))


def lookups_by_inputs(source: Source, outputs: Sequence[Value]) -> dict[Value, str]:
    """Each with its tensor. A small tensor that is read by pairs is better kept in the head."""
    return {
        value: value.op.table
        for value in in_order(outputs)
        if isinstance(value.op, Lookup) and value.args[0].reads_inputs
        if math.prod(source.tensors[value.op.table].shape) > _SMALL or not _is_by_pairs(value.args[0])
    }


def as_floats(source: Source, tensor: str) -> StoredTensor:
    """As a matrix, which is read when it is needed."""
    stored = source.tensors[tensor].as_matrix()
    if source.is_float(tensor):
        return stored
    return replace(stored, dtype="float32", read=lambda: (x.astype(np.float32) for x in stored.read()), take=None)


def original_table(source: Source, tensor: str, name: str, config: ModelConfig) -> OriginalTable:
    settings = config.table(name)
    if not source.is_float(tensor):
        if name in config.tables and config.tables[name].format not in (None, "fp32"):
            raise ConfigError(f'tables.{name}.format: {shown(tensor)} holds integers, which only "fp32" keeps exactly')
        settings = msgspec.structs.replace(settings, format="fp32")
    return open_table(name, as_floats(source, tensor), {}, settings)
