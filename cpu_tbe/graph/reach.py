"""The tables and weights that one output of a graph depends on."""

from collections.abc import Hashable, Mapping
from typing import Any

from cpu_tbe.graph.ir.elements import follow, members, sets_of
from cpu_tbe.graph.ir.foreign import Foreign
from cpu_tbe.graph.ir.leaves import Pooled, Read, Weight
from cpu_tbe.graph.ir.lookups import Lookup
from cpu_tbe.graph.ir.values import DType, Op, Value, in_order
from cpu_tbe.graph.network import Network
from cpu_tbe.graph.passes.need import keep_needed
from cpu_tbe.system.arrays import Array


def _operations(network: Network, output: str) -> list[Op]:
    return [value.op for value in in_order(keep_needed([network.trace.outputs[output]], trims=False))]


def tables_read(network: Network, output: str, table_of: Mapping[str, str]) -> list[str]:
    """`table_of` is by feature."""
    ops = _operations(network, output)
    pooled = {table_of[str(op.feature)] for op in ops if isinstance(op, Pooled)}
    return sorted(pooled | {op.table for op in ops if isinstance(op, Lookup)})


def tensors_read(network: Network, output: str) -> list[str]:
    """Those that an update may replace."""
    ops = _operations(network, output)
    foreign = {name for op in ops if isinstance(op, Foreign) for name in (op.part.model, *op.part.weights)}
    return sorted(foreign | {op.name for op in ops if isinstance(op, Weight)})


def features_naming_rows(
    network: Network, output: str, table_of: Mapping[str, str]
) -> dict[str, set[tuple[str, int]] | None]:
    """For each table, the (feature, shift) whose ids plus that shift are the rows read; None if others may be too."""

    def of_input(value: Value) -> Array:
        assert isinstance(value.op, Read)
        is_id = value.dtype.kind in "iu" and isinstance(value.op.feature, str)
        return sets_of([[(value.op.feature, 0) if is_id else None]], (1,) * len(value.shape))

    def rule(name: str, _: DType, x: Any, y: Any = None, z: Any = None) -> list[Hashable]:
        if name == "add" and {type(x), type(y)} == {tuple, int}:
            (feature, shift), more = (x, y) if isinstance(y, int) else (y, x)
            return [(feature, shift + more)]
        return [x] if name == "to_int64" else [None]

    found: dict[str, set[Any]] = {}
    sets = follow(keep_needed([network.trace.outputs[output]], trims=False), of_input, rule)
    for value in sets:
        if isinstance(value.op, Pooled):
            found.setdefault(table_of[str(value.op.feature)], set()).add((value.op.feature, 0))
        elif isinstance(value.op, Lookup):
            found.setdefault(value.op.table, set()).update(members(sets[value.args[0]]))
    return {table: ids if all(isinstance(id, tuple) for id in ids) else None for table, ids in found.items()}
