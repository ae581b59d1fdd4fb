"""The tables and weights that one output of a graph depends on."""

from collections.abc import Mapping

from cpu_tbe.graph.network import Network
from cpu_tbe.graph.rewrites import prune
from cpu_tbe.graph.steps import Rows
from cpu_tbe.graph.trace import names_read, nodes_for, trace


def tables_read(network: Network, output: str, table_of: Mapping[str, str]) -> list[str]:
    """`table_of` is by feature. With onnxruntime, any output may read any table."""
    graph = network.graph
    traced = trace(graph, network.tensors, graph.lengths, list(graph.outputs) if network.onnx else [output])
    steps = [step for elements in traced.outputs.values() for step in prune(traced.tracer, elements)]
    pooled = [str(input.feature) for input in network.inputs_for([output]) if input.kind == "pooled"]
    return sorted({step.table for step in steps if isinstance(step, Rows)} | {table_of[name] for name in pooled})


def tensors_read(network: Network, output: str) -> list[str]:
    """Weights and constants. Some may be read only for their shapes, or for values that the output leaves out."""
    if network.onnx:
        return sorted(network.tensors)
    value = network.graph.outputs[output].value
    names = {value, *(name for node in nodes_for(network.graph.nodes, [value]) for name in names_read(node))}
    return sorted(names & network.tensors.keys())
