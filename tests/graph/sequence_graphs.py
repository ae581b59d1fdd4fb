"""Seeded random models of a history, a user and a candidate, with attention in many spellings."""

import numpy as np

import cpu_tbe
from cpu_tbe.graph.definition import LOOKUP, Graph, Input, Node, Output
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads.imported import Imported, imported_head
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig

ROWS = 90


class SequenceGraph:
    """`g.Add(x, 1.0)` adds a node and gives its output's name."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.nodes, self.tensors, self.weights = [], {}, []
        self.heads = self.pick(1, 2, 3)
        self.dim = self.heads * self.pick(4, 7, 16, 24)
        self.length = self.pick(5, 30, 70, "length", "length")
        self.table = (rng.standard_normal((ROWS, self.dim)) / 2).astype("f4")
        self.with_candidate = self.pick(False, True)
        self.ids = self.Concat("history", self.Unsqueeze("item", [1]), axis=1) if self.with_candidate else "history"
        x = self.rows(self.ids)
        for _ in range(self.pick(1, 2, 3)):
            x = self.pick(self.attend, self.attend, self.attend, self.feed_forward, self.recur, self.drift)(x)
        parts = [self.summary(x), self.rows("user"), self.rows("item"), self.Unsqueeze("price", [1])]
        order = rng.permutation(4)
        self.width = self.pick(5, 40, 136)
        hidden = self.Relu(self.layer(self.Concat(*(parts[at] for at in order), axis=1), 3 * self.dim + 1, self.width))
        self.outputs = {"score": self.layer(hidden, self.width, self.pick(1, 3, 72))}
        if self.pick(False, True):
            self.outputs["best"] = self.TopK(parts[2], [3], outputs=2)[1]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            made = [f"{op} {len(self.nodes)} {number}" for number in range(outputs)]
            self.nodes.append(Node(op, names, made, attributes))
            return made[0] if outputs == 1 else made

        return add

    def constant(self, value):
        value = np.asarray(value)
        self.tensors[name := f"tensor {len(self.tensors)}"] = value.astype("f4") if value.dtype == "f8" else value
        return name

    def weight(self, *shape, scale=None):
        self.weights.append(self.constant(self.rng.standard_normal(shape) * (scale or shape[0] ** -0.5)))
        return self.weights[-1]

    def rows(self, ids):
        return getattr(self, LOOKUP)(ids, table="t", shape=[self.dim])

    def layer(self, x, inputs, outputs):
        return self.Add(self.MatMul(x, self.weight(inputs, outputs)), self.weight(outputs, scale=0.2))

    def norm(self, x):
        return self.LayerNormalization(x, self.weight(self.dim, scale=1), self.weight(self.dim, scale=0.2))

    def is_real(self):
        return self.Not(self.Equal(self.ids, 0))

    def steps(self):
        return self.Range(0, self.Gather(self.Shape(self.ids), 1), 1)

    def apart(self, x):
        return self.Transpose(self.Reshape(x, [0, 0, self.heads, -1]), perm=[0, 2, 1, 3])

    def attend(self, x):
        q, k, v = map(self.apart, self.Split(self.layer(self.norm(x), self.dim, 3 * self.dim), axis=2, outputs=3))
        scores = self.Mul(self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2])), 0.3)
        seen, queries = self.Unsqueeze(self.is_real(), [1, 2]), self.Unsqueeze(self.steps(), [1])
        if self.pick(False, True, True):
            seen = self.And(seen, self.LessOrEqual(self.steps(), queries))
        if self.pick(False, True):
            seen = self.Or(seen, self.Equal(self.steps(), queries))
        weights = self.pick(
            lambda: self.Softmax(self.Where(seen, scores, -1e9)),
            lambda: self.Softmax(self.Add(scores, self.Mul(self.Sub(1.0, self.Cast(seen, to=1)), -1e4))),
            lambda: self.Where(self.IsNaN(p := self.Softmax(self.Add(scores, self.Where(seen, 0.0, -np.inf)))), 0.0, p),
            lambda: self.Mul(self.Mul(self.Mul(scores, self.Sigmoid(scores)), self.Cast(seen, to=1)), 0.05),
        )()
        mixed = self.Reshape(self.Transpose(self.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, -1])
        return self.Add(x, self.layer(mixed, self.dim, self.dim))

    def feed_forward(self, x):
        hidden = self.pick(self.Relu, self.Gelu)(self.layer(x, self.dim, 2 * self.dim))
        return self.norm(self.Add(x, self.layer(hidden, 2 * self.dim, self.dim)))

    def recur(self, x):
        op, gates = self.pick(("GRU", 3), ("LSTM", 4), ("RNN", 1))
        weights = [self.weight(1, gates * self.dim, self.dim, scale=self.dim**-0.5 / 2) for _ in range(2)]
        more = {"direction": self.pick("forward", "reverse")} | ({"linear_before_reset": 1} if op == "GRU" else {})
        every = getattr(self, op)(self.Transpose(x, perm=[1, 0, 2]), *weights, hidden_size=self.dim, **more)
        return self.Transpose(self.Squeeze(every, [1]), perm=[1, 0, 2])

    def drift(self, x):
        other = self.pick(lambda: self.Mul(self.CumSum(x, 1), 0.1), lambda: self.Unsqueeze(self.rows("user"), [1]))()
        return self.Add(x, self.Tanh(other))

    def summary(self, x):
        mask = self.Unsqueeze(self.Cast(self.is_real(), to=1), [2])
        last = self.Max(self.Sub(self.ReduceSum(self.Cast(self.is_real(), to=7), [1]), 1), 0)
        query = self.Unsqueeze(self.layer(self.rows("item"), self.dim, self.dim), [1])

        def attended():
            keys, values = (self.apart(self.layer(x, self.dim, self.dim)) for _ in range(2))
            scores = self.MatMul(self.apart(query), self.Transpose(keys, perm=[0, 1, 3, 2]))
            weights = self.Softmax(self.Where(self.Unsqueeze(self.is_real(), [1, 2]), scores, -1e9))
            return self.Flatten(self.MatMul(weights, values))

        return self.pick(
            lambda: self.Gather(x, -1, axis=1),
            lambda: self.ReduceMax(self.Slice(x, [-4], [2**62], [1]), [1], keepdims=0),
            lambda: self.Mul(self.ReduceSum(self.Mul(x, mask), [1], keepdims=0), 0.1),
            lambda: self.Flatten(
                self.GatherElements(x, self.Expand(self.Unsqueeze(last, [2]), [1, 1, self.dim]), axis=1)
            ),
            attended,
            attended,
        )()

    def graph(self):
        inputs = [Input("history", "int", "history", [self.length]), *(Input(n, "int", n) for n in ("user", "item"))]
        return Graph(
            inputs=[*inputs, Input("price", "float", "price")],
            nodes=self.nodes,
            outputs={name: Output(value) for name, value in self.outputs.items()},
            weights=self.weights,
            lengths={"length": 8} if self.length == "length" else {},
            batch=0,
        )

    def model(self, threads=1):
        features = {name: FeatureConfig(table="t", pooling="none", length=1) for name in ("user", "item")}
        features["history"] = FeatureConfig(
            table="t", pooling="none", length=None if self.length == "length" else self.length
        )
        features["price"] = FeatureConfig(ids="number", pooling="none", length=1)
        head = imported_head(self.graph(), self.tensors, Imported(outputs={}))
        definition = Definition(InputConfig(features=features), head=head)
        return cpu_tbe.Model([cpu_tbe.Table.from_float("t", self.table, "fp32")], definition, threads)

    def history(self, kind):
        """Padded on the left, on the right, in the middle, nowhere or everywhere."""
        length = self.pick(1, 3, 33, 75) if self.length == "length" else self.length
        at, cut = np.arange(length), self.rng.integers(length)
        kept = [at >= cut, at <= cut, (at < cut // 2) | (at >= cut), at >= 0, at < 0][kind % 5]
        return self.rng.integers(1, ROWS, length) * kept

    def sample(self, kind):
        ids = self.rng.integers(1, ROWS, 2)
        return {"history": self.history(kind), "user": ids[0], "item": ids[1], "price": np.float32(self.rng.random())}
