"""Small models written directly as graphs."""

import numpy as np

import cpu_tbe
from cpu_tbe.graph.definition import Graph, Input, Node, Output
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads.imported import Imported, imported_head
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig

TABLE = np.random.default_rng(0).standard_normal((50, 4)).astype("f4")


def model_of(
    nodes, inputs, features, tensors=None, outputs=("y",), int8=(), int16=(), threads=1, table=TABLE, **settings
):
    """A node is (operator, inputs, output), and then its attributes if it has any."""
    tensors = tensors or {}
    graph = Graph(
        inputs=inputs,
        nodes=[Node(op, reads.split(), [made], *rest) for op, reads, made, *rest in nodes],
        outputs={name: Output(name) for name in outputs},
        weights=[name for name, tensor in tensors.items() if tensor.dtype == np.float32],
        **settings,
    )
    head = imported_head(graph, tensors, Imported(outputs={})).with_integer_layers(int8, int16)
    definition = Definition(InputConfig(features=features), head=head)
    return cpu_tbe.Model([cpu_tbe.Table.from_float("t", table, "fp32")], definition, threads)


def of_numbers(width, nodes, tensors=None, **settings):
    """A model of one column, `x`, that holds a list of numbers."""
    feature = FeatureConfig(ids="number", pooling="none", length=width)
    return model_of(nodes, [Input("x", "float", "x", [width])], {"x": feature}, tensors, **settings)
