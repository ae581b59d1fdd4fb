"""Seeded random graphs over the compiler's operators. Every tensor is [batch, rows, columns], and of modest size."""

import numpy as np

from tests.quant.onnx_models import Graph

ROWS, LENGTH = 40, 5
UNARY = ["Neg", "Abs", "Relu", "Sigmoid", "Tanh", "Erf", "Softplus", "Softsign", "Mish", "HardSwish", "HardSigmoid"]
UNARY += ["Elu", "Selu", "Celu", "LeakyRelu", "Gelu", "Identity", "Dropout"]
COMPARISONS = ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]


class RandomGraph:
    def __init__(self, seed):
        self.g, self.rng = Graph(opset=20), np.random.default_rng(seed)
        g, self.dim = self.g, int(self.rng.choice([3, 4, 16, 19]))
        self.table = g.table("t", ROWS, self.dim)
        g.input("ids", LENGTH), g.input("item"), g.input("numbers", 2, 3, dtype="f4")
        self.values = [
            (g.Gather(self.table, "ids"), LENGTH, self.dim),
            (g.Gather(self.table, g.Unsqueeze("item", [1])), 1, self.dim),
            ("numbers", 2, 3),
        ]
        self.unread = set(self.values)

    def tensors(self, count):
        rng = np.random.default_rng(count)
        numbers = rng.standard_normal((count, 2, 3), np.float32)
        return {
            "ids": rng.integers(ROWS, size=(count, LENGTH)),
            "item": rng.integers(ROWS, size=count),
            "numbers": numbers,
        }

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def weight(self, *shape, low=-1.0):
        return self.g.weight(f"w{len(self.g.tensors)}", self.rng.uniform(low, 1, shape).astype("f4"))

    def value(self):
        self.unread.discard(value := self.pick(self.values[-4:] if self.rng.random() < 0.7 else self.values))
        return value

    def like(self, rows, columns):
        """Something that broadcasts to that shape."""
        kind = self.number(0, 4)
        if kind == 0:
            return self.g.constant(self.rng.uniform(-1, 1, self.pick([(), (columns,), (rows, 1)])))
        if kind == 1:
            return self.weight(*self.pick([(1,), (columns,), (rows, columns)]))
        return self.fitted(rows, columns, broadcast=True)

    def fitted(self, rows, columns, broadcast=False):
        x, has_rows, has_columns = self.value()
        if has_columns != columns and not (broadcast and has_columns == 1):
            x = self.g.MatMul(x, self.weight(has_columns, columns))
        if has_rows != rows and not (broadcast and has_rows == 1):
            x = self.g.Gather(x, self.rng.integers(-has_rows, has_rows, rows), axis=1)
        return x

    def unary(self, g, x, m, n):
        return getattr(g, self.pick(UNARY))(x), m, n

    def positive(self, g, x, m, n):
        above = g.Add(g.Abs(x), 0.5)
        forms = [g.Sqrt, g.Log, g.Reciprocal, lambda y: g.Exp(g.Neg(y)), lambda y: g.Div(self.like(m, n), y)]
        return self.pick([*forms, lambda y: g.Pow(y, self.pick([2.0, 3.0, -1.0, 0.5, -1.5]))])(above), m, n

    def binary(self, g, x, m, n):
        sides = [x, self.like(m, n)][:: self.pick([1, -1])]
        return getattr(g, self.pick(["Add", "Sub", "Mul", "Max", "Min", "Sum"]))(*sides), m, n

    def bounded(self, g, x, m, n):
        return (
            self.pick(
                [lambda: g.Clip(x, -0.3, 0.6), lambda: g.PRelu(x, self.weight(n)), lambda: g.Mean(x, g.Tanh(x))]
            )(),
            m,
            n,
        )

    def rounded(self, g, _x, _m, _n):
        return getattr(g, self.pick(["Floor", "Ceil", "Round", "Sign"]))(g.Mul("numbers", 2.0)), 2, 3

    def choice(self, g, x, m, n):
        ids = g.Unsqueeze(g.Gather("ids", self.rng.integers(LENGTH, size=m), axis=1), [2])
        truths = [getattr(g, self.pick(COMPARISONS))(ids, self.number(0, ROWS)), g.Less(x, 0.123)]
        truth = self.pick([*truths, g.Not(truths[0]), getattr(g, self.pick(["And", "Or", "Xor"]))(*truths)])
        return self.pick([g.Where(truth, x, self.like(m, n)), g.Mul(x, g.CastLike(truth, x))]), m, n

    def computed_ids(self, g, _x, _m, _n):
        other = self.pick([g.Unsqueeze("item", [1]), g.CumSum("ids", 1), g.ReduceMax("ids", [1]), self.number(1, 9)])
        ids = getattr(g, self.pick(["Add", "Sub", "Mul", "Max", "Min", "BitwiseXor", "BitwiseAnd", "BitwiseOr"]))(
            "ids", other
        )
        ids = g.Mod(self.pick([ids, g.Div(ids, 3), g.Abs(g.Mod(ids, 7)), g.Neg(ids)]), ROWS)
        return g.Gather(self.table, self.pick([ids, g.Gather(self.rng.permutation(ROWS), ids)])), LENGTH, self.dim

    def picked(self, g, x, m, n):
        at = g.Mod(g.Reshape("item", [-1, 1, 1]), m)
        batch = g.Reshape(g.Range(0, g.Squeeze(g.Shape(x, end=1)), 1), [-1, 1, 1])
        hot = g.OneHot(g.Squeeze(at, [2]), m, np.array([0.0, 1.0]))
        forms = [
            g.GatherElements(x, g.Expand(at, [1, 1, n]), axis=1),
            g.GatherND(x, g.Concat(batch, at, axis=2)),
        ]
        return self.pick([*forms, g.MatMul(hot, x)]), 1, n

    def extreme(self, g, _x, _m, _n):
        found = getattr(g, self.pick(["ArgMax", "ArgMin"]))(
            g.Floor("numbers"), axis=2, select_last_index=self.number(0, 1)
        )
        return g.GatherElements("numbers", found, axis=2), 2, 1

    def layer(self, g, x, m, n):
        width = self.pick([1, 2, 7, 16, 33, 70])
        x = g.Gemm(
            g.Reshape(x, [-1, n]),
            self.weight(width, n),
            self.weight(width),
            transB=1,
            alpha=n**-0.5,
            beta=self.pick([1.0, 0.5]),
        )
        x = g.Reshape(x, [-1, m, width])
        return self.pick([x, g.Relu(x)]), m, width

    def weights_first(self, g, x, m, n):
        return g.MatMul(self.weight(rows := self.number(1, 6), m), x), rows, n

    def product(self, g, x, m, n):
        other = self.fitted(rows := self.number(1, 5), n)
        forms = [g.MatMul(x, g.Transpose(other, perm=[0, 2, 1])), g.Einsum(x, other, equation="bmn,bkn->bmk")]
        return g.Tanh(g.Div(self.pick(forms), float(n))), m, rows

    def reduction(self, g, x, m, n):
        axes = self.pick([[1], [-1], [1, 2]])
        x = getattr(g, f"Reduce{self.pick(REDUCTIONS)}")(g.Tanh(x), axes)
        return g.Softsign(x), 1 if 1 in axes else m, n if axes == [1] else 1

    def along_an_axis(self, g, x, m, n):
        axis, flags = self.pick([1, -1]), {"reverse": self.number(0, 1), "exclusive": self.number(0, 1)}
        forms = [g.Softmax(x, axis=axis), g.LogSoftmax(x, axis=axis), g.CumSum(g.Mul(x, 0.2), axis, **flags)]
        return self.pick([*forms, g.LpNormalization(g.Add(g.Abs(x), 0.1), axis=axis, p=self.number(1, 2))]), m, n

    def norm(self, g, x, m, n):
        scale, bias, mean, variance = self.weight(m), self.weight(m), self.weight(m), self.weight(m, low=0.3)
        forms = [
            g.BatchNormalization(x, scale, bias, mean, variance),
            g.InstanceNormalization(x, scale, bias, epsilon=0.1),
        ]
        return self.pick([*forms, g.LayerNormalization(x, self.weight(n), self.weight(n), epsilon=0.1)]), m, n

    def windows(self, g, x, m, n):
        size, stride = self.number(1, min(3, n)), self.number(1, 2)
        pads = [self.number(0, size - 1), self.number(0, size - 1)]
        how, width = {"pads": pads, "strides": [stride]}, (n + sum(pads) - size) // stride + 1
        if self.rng.random() < 0.3 and size >= stride:
            how, width = {"auto_pad": self.pick(["SAME_UPPER", "SAME_LOWER"]), "strides": [stride]}, -(-n // stride)
        return self.pick(
            [
                (g.Conv(x, self.weight(3, m, size), self.weight(3), **how), 3, width),
                (g.Conv(x, self.weight(m, 1, size), group=m, **how), m, width),
                (g.MaxPool(x, kernel_shape=[size], **how), m, width),
                (g.AveragePool(x, kernel_shape=[size], count_include_pad=self.number(0, 1), **how), m, width),
                (self.pick([g.GlobalMaxPool, g.GlobalAveragePool])(x), m, 1),
            ]
        )

    def movement(self, g, x, m, n):
        start, step, rows = self.number(-n, n - 1), self.pick([1, 2, -1]), self.number(1, 3)
        pads, mode = [self.number(0, n - 1) % 3, self.number(0, n - 1) % 3], self.pick(["constant", "edge", "reflect"])
        places = np.array([[[self.number(0, n - 1)]] * m])
        return self.pick(
            [
                (g.Transpose(x, perm=[0, 2, 1]), n, m),
                (g.Unsqueeze(g.Flatten(x), [1]), 1, m * n),
                (g.Reshape(x, [0, n, -1]), n, m),
                (g.Slice(x, [start], [999 * step], [2], [step]), m, len(range(n)[start::step])),
                (g.Concat(x, self.fitted(rows, n), axis=1), m + rows, n),
                (g.Split(g.Tile(x, [1, 1, 2]), [n + 1, n - 1], axis=2, outputs=2)[0], m, n + 1),
                (g.Pad(x, pads, 0.5, [2], mode=mode), m, n + sum(pads)),
                (g.Trilu(x, self.number(-1, 1), upper=self.number(0, 1)), m, n),
                (g.ConcatFromSequence(g.SplitToSequence(x, axis=1, keepdims=0), axis=2, new_axis=1), n, m),
                (g.ScatterElements(x, g.Expand(places, g.Shape(sums := g.ReduceSum(x, [2]))), sums, axis=2), m, n),
            ]
        )

    def save(self, folder, steps):
        kinds = [self.unary, self.positive, self.binary, self.binary, self.bounded, self.rounded, self.choice]
        kinds += [
            self.computed_ids,
            self.picked,
            self.extreme,
            self.layer,
            self.layer,
            self.weights_first,
            self.product,
        ]
        kinds += [self.reduction, self.along_an_axis, self.norm, self.windows, self.movement, self.movement]
        while len(self.values) < steps:
            x, rows, columns = self.pick(kinds)(self.g, *self.value())
            if max(rows, columns) <= 80 and rows * columns <= 600:
                self.values.append((x, rows, columns))
                self.unread.add(self.values[-1])
        kept = [value for value in self.values if value in self.unread or value == self.values[0]]
        return self.g.save(folder, **{f"y{number}": x for number, (x, _, _) in enumerate(kept)})
