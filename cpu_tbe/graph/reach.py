"""The tables and weights that one output of a graph depends on."""

from collections.abc import Mapping

from cpu_tbe.graph.ir.foreign import Foreign
from cpu_tbe.graph.ir.leaves import Pooled, Weight
from cpu_tbe.graph.ir.lookups import Lookup
from cpu_tbe.graph.ir.values import Op, in_order
from cpu_tbe.graph.network import Network
from cpu_tbe.graph.passes.need import keep_needed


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
