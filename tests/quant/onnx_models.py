"""Small ONNX models, written node by node, and what onnxruntime makes of them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import cpu_tbe
from tests.quant.commands import converted, normal

ROWS, DIM = 60, 8


class Graph:
    """`g.Add(x, 1.0, axis=1)` adds a node and gives its output's name. Anything but a name becomes a constant."""

    def __init__(self, opset=18, prefix=""):
        self.nodes, self.inputs, self.tensors, self.opset, self._prefix = [], [], [], opset, prefix

    def input(self, name, *shape, dtype="i8", batch="batch"):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, [batch, *shape] if batch else shape))
        return name

    def weight(self, name, values):
        self.tensors.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def table(self, name, rows=ROWS, dim=DIM):
        return self.weight(f"{name}.weight", normal(rows, dim, seed=len(self.tensors)) / 2)

    def layer(self, x, inputs, outputs, name=None):
        name = name or f"fc{len(self.tensors)}"
        weight = self.weight(
            f"{name}.weight", normal(outputs, inputs, seed=len(self.tensors)) / np.float32(inputs**0.5)
        )
        return self.Gemm(x, weight, self.weight(f"{name}.bias", normal(outputs, seed=1) / 4), transB=1)

    def on(self, engine, x):
        """The same tensor, which for "onnxruntime" has gone through an operator that the compiler lacks."""
        return x if engine == "native" else self.Det(self.Unsqueeze(x, [-1, -2]))

    def constant(self, value):
        value = np.asarray(value, "f4" if np.asarray(value).dtype == "f8" else None)
        return self.Constant(value=numpy_helper.from_array(value))

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            made = [f"/{self._prefix}{op}_{len(self.nodes)}_{number}" for number in range(outputs)]
            self.nodes.append(helper.make_node(op, names, made, **attributes))
            return made[0] if outputs == 1 else made

        return add

    def graph(self, **outputs):
        nodes = [*self.nodes, *(helper.make_node("Identity", [value], [name]) for name, value in outputs.items())]
        return helper.make_graph(nodes, "g", self.inputs, [onnx.ValueInfoProto(name=n) for n in outputs], self.tensors)

    def model(self, **outputs):
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(self.graph(**outputs), opset_imports=opsets, ir_version=10, producer_name="test")

    def save(self, folder, **outputs):
        onnx.save(self.model(**outputs), folder / "model.onnx")
        return folder / "model.onnx"


def in_onnxruntime(path, tensors):
    session = onnxruntime.InferenceSession(path)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, tensors), strict=True))


def exact(path, config=None, engine="native") -> cpu_tbe.Model:
    model = converted(path, "--format", "fp32", config=config)
    assert model.describe().engine == engine, model.describe().engine_reason
    return model


def assert_same(model, path, tensors, columns=None):
    """Every output of the model, for `columns`, is the file's for `tensors`."""
    expected = in_onnxruntime(path, tensors)
    for name, found in model.predict_all(tensors if columns is None else columns).items():
        np.testing.assert_allclose(found, expected[name].reshape(found.shape), rtol=2e-5, atol=2e-5)


def ids(*shape, rows=ROWS, seed=0):
    return np.random.default_rng([seed, *shape]).integers(rows, size=shape)


def histories(count, length, rows=ROWS, padding=0):
    """Of every length from 1 up, padded on the right."""
    return np.where(
        np.arange(length) <= np.arange(count)[:, None] % length, 1 + ids(count, length, rows=rows - 1), padding
    )


def ranker(g=None, width=16):
    """Two ids and a number, through two layers. Gives the graph and its logit."""
    g = g or Graph()
    user, item = (g.Gather(g.table(f"{name}s"), g.input(name)) for name in ("user", "item"))
    joined = g.Concat(user, item, g.Unsqueeze(g.input("price", dtype="f4"), [1]), axis=1)
    return g, g.layer(g.Relu(g.layer(joined, 2 * DIM + 1, width, "hidden")), width, 1, "out")


def ranker_rows(count=40):
    return {"user": ids(count), "item": ids(count, seed=1), "price": normal(count)}
