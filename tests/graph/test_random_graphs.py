"""The compiler against onnxruntime, on graphs that nobody would write. CPU_TBE_RANDOM_GRAPHS asks for more."""

import os

import numpy as np
import pytest

from tests.graph.random_graphs import RandomGraph
from tests.quant.onnx_models import exact, in_onnxruntime


@pytest.mark.parametrize("seed", range(int(os.environ.get("CPU_TBE_RANDOM_GRAPHS", 12))))
def test_a_random_graph_gives_what_onnxruntime_gives(seed, tmp_path):
    graph = RandomGraph(seed)
    model = exact(path := graph.save(tmp_path, steps=24))
    tensors, shared = graph.tensors(21), ["ids", "item", "numbers"][seed % 3]
    tensors[shared] = tensors[shared][[0] * 21]
    columns = {name: values.reshape(21, -1) for name, values in tensors.items()}
    found, lone = model.predict_all(columns), model.predict_all({name: x[:1] for name, x in columns.items()})
    context = {shared: columns.pop(shared)[0].tolist()}
    for name, expected in in_onnxruntime(path, tensors).items():
        np.testing.assert_array_equal(lone[name], found[name][:1])
        for ours in (found[name], model.predict_all(columns, context)[name]):
            np.testing.assert_allclose(ours, expected.reshape(ours.shape), atol=2e-5 * max(1, np.abs(expected).max()))
