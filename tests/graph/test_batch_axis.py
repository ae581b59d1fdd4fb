"""Random operators along any axis of a whole batch. A trace either gives each row NumPy's answer, or refuses."""

import numpy as np
import pytest

from cpu_tbe.graph.definition import Graph, Input, MixesSamples, Node, Output, Unsupported
from cpu_tbe.graph.tracing.trace import trace
from tests.graph.exports import THOROUGH, interpreted


class Builder:
    """The batch is as large as other axes, so that it could be taken for one."""

    def __init__(self, seed):
        self.rng, self.nodes, self.tensors = np.random.default_rng(seed), [], {}
        self.batch = self.pick([2, 3, 4])
        self.values = {"x": self.rng.integers(1, 99, (self.batch, self.pick([2, 3, 4]), self.pick([2, 4, 6])))}

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def add(self, result, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else f"constant {len(self.nodes)} {at}" for at, x in enumerate(inputs)]
        self.tensors |= {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if not isinstance(x, str)}
        self.nodes.append(Node(op, names, [name := f"value {len(self.nodes)}"], attributes))
        self.values[name] = np.asarray(result)
        return name

    def step(self, name):
        x, rng = self.values[name], self.rng
        axis = int(rng.integers(x.ndim))
        size, other = x.shape[axis], self.pick([key for key, y in self.values.items() if y.shape == x.shape])
        match rng.integers(12):
            case 0 | 1:
                order = rng.permutation(x.ndim).tolist()
                return self.add(x.transpose(order), "Transpose", name, perm=order)
            case 2 | 3:
                shape = [self.pick([n for n in (1, 2, 3, 4, 6, 8) if not x.size % n]), -1]
                shape = [*shape, 2] if not x.size % (2 * shape[0]) and rng.integers(2) else shape[:: self.pick([1, -1])]
                return self.add(x.reshape(shape), "Reshape", name, shape)
            case 4:
                start, by = int(rng.integers(size)), self.pick([1, 1, 2, -1])
                stop = self.pick([start + self.batch, 999]) if by > 0 else -999
                return self.add(x.take(range(size)[start:stop:by], axis), "Slice", name, [start], [stop], [axis], [by])
            case 5:
                index = np.arange(0, size, self.pick([1, 2, max(1, size // self.batch)]))
                index = self.pick([index, index[::-1], index[:, None], (index + 1) % size, index * 0])
                return self.add(x.take(index, axis), "Gather", name, index, axis=axis)
            case 6:
                return self.add(np.concatenate([x, self.values[other]], axis), "Concat", name, other, axis=axis)
            case 7:
                return self.add(x.sum(axis, keepdims=True), "ReduceSum", name, [axis])
            case 8:
                return self.add(
                    x - 2 * self.values[other], "Sub", name, self.add(2 * self.values[other], "Mul", other, 2)
                )
            case 9:
                constant = self.pick([np.arange(size), np.ones(size, int), np.arange(size) % 2, np.arange(size) // 2])
                constant = constant.reshape(-1, *[1] * (x.ndim - 1 - axis))
                return self.add(x + constant, "Add", name, constant)
            case 10:
                index = self.pick([np.indices(x.shape)[axis], np.indices(x.shape).sum(0) % size])
                return self.add(np.take_along_axis(x, index, axis), "GatherElements", name, index, axis=axis)
        result, index = x.copy(), self.pick([np.arange(len(x)), np.arange(len(x))[::-1], np.arange(1)])
        result[index] = part = self.values[other][: len(index)]
        return self.add(result, "ScatterND", name, index[:, None], self.add(part, "Slice", other, [0], [len(index)]))


@pytest.mark.parametrize("first", range(0, 20_000 if THOROUGH else 1000, 1000))
def test_no_row_is_given_anothers_values(first):
    served = 0
    for seed in range(first, first + 1000):
        b, name = Builder(seed), "x"
        for _ in range(b.rng.integers(1, 6)):
            name = b.step(name)
        inputs, expected = [Input("x", "int", "x", list(b.values["x"].shape[1:]))], b.values[name]
        for axis in range(expected.ndim):
            graph = Graph(inputs=inputs, nodes=b.nodes, outputs={"y": Output(name, axis)}, batch=b.batch)
            try:
                traced = trace(graph, b.tensors)
            except (MixesSamples, Unsupported):
                continue
            for row, share in zip(b.values["x"], np.split(expected, b.batch, axis), strict=True):
                (found,) = interpreted(traced, graph, b.tensors, {}, {"x": row})
                np.testing.assert_array_equal(found, share.ravel(), f"seed {seed}")
            served += 1
    assert served > 100
