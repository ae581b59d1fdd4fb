"""What masks let a plan skip. One that is added hides a key only where it outweighs that key's score."""

import numpy as np
import pytest

from cpu_tbe.graph import passes
from cpu_tbe.graph.ir.arithmetic import is_layer
from cpu_tbe.graph.ir.interpreter import Interpreter
from cpu_tbe.graph.ir.sizes import Scope
from cpu_tbe.graph.ir.values import in_order, is_fixed
from cpu_tbe.graph.passes.magnitude import Magnitudes
from cpu_tbe.graph.program import Program
from cpu_tbe.graph.tracing.trace import trace
from tests.graph.sequence_graphs import ROWS, SequenceGraph

LENGTH, DIM = 30, 8


@pytest.mark.parametrize("seed", range(12))
def test_no_value_is_larger_than_its_bound(seed):
    g, magnitudes = SequenceGraph(seed), Magnitudes()
    sample = g.sample(3)
    interpreter = Interpreter(g.tensors | sample, {"t": g.table}, {"length": len(sample["history"])})
    for value in in_order(trace(g.graph(), g.tensors).outputs.values(), is_fixed):
        for axis in (None, *range(len(value.shape))) if value.dtype.kind == "f" and not value.steps else ():
            array, bound = interpreter.run([value, magnitudes.of(value, axis)])
            size = np.abs(array) if axis is None else np.linalg.norm(array.astype(float), axis=axis)
            assert not size.max() > bound * 1.0001 + 1e-6, (value, axis)


def attention(mask, spelling):
    """The candidate attends to the history. Only the padding's row has a first element."""
    g = SequenceGraph(0)
    g.nodes, g.weights, g.ids, g.length, g.dim = [], [], "history", LENGTH, DIM
    g.table = g.rng.standard_normal((ROWS, DIM)).astype("f4") * (np.arange(DIM) > 0)
    g.table[0] = np.eye(DIM)[0]
    rows = g.rows("history")
    query = g.Unsqueeze(g.Add(g.rows("item"), g.Mul(g.Unsqueeze("price", [1]), np.eye(DIM)[0])), [2])
    scores = g.Squeeze(g.MatMul(rows, query), [2])
    is_padding = g.Equal("history", 0)
    masked = {
        "added": lambda: g.Add(scores, g.Mul(g.Cast(is_padding, to=1), mask)),
        "subtracted": lambda: g.Sub(scores, g.Where(is_padding, -mask, 0.0)),
        "scaled": lambda: g.Div(g.Add(g.Where(is_padding, 4 * mask, 0.0), g.Mul(scores, 4.0)), 4.0),
        "set, and then added to": lambda: g.Add(g.Where(is_padding, mask, g.Mul(scores, 0.0)), scores),
    }[spelling]()
    g.outputs = {"y": g.Squeeze(g.MatMul(g.Unsqueeze(g.Softmax(masked), [1]), rows), [1])}
    return g


@pytest.mark.parametrize(
    ("mask", "spelling"),
    [(-1e4, "added"), (-1e9, "added"), (-1e4, "subtracted"), (-1e4, "scaled"), (-1e4, "set, and then added to")],
)
def test_a_masked_key_whose_score_makes_up_for_its_mask(mask, spelling, monkeypatch):
    g, plain = attention(mask, spelling), []
    model, run = g.model(), Program.run
    monkeypatch.setattr(Program, "run", lambda *args: plain.append(args[2].size * args[-1]) or run(*args))
    history, prices = g.rng.integers(1, ROWS, LENGTH) * (np.arange(LENGTH) >= 10), [0, 100, -mask, -2 * mask]
    rows = g.table[history]
    scores = (g.table[5] + np.outer(prices, np.eye(DIM)[0])) @ rows.T + mask * (history == 0)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    expected = weights / weights.sum(1, keepdims=True) @ rows
    assert expected[1, 0] == 0 and expected[3, 0] == pytest.approx(1)

    columns = {"item": [5] * 4, "price": prices}
    np.testing.assert_allclose(model.predict(columns, {"history": history.tolist()}), expected, atol=1e-5)
    np.testing.assert_allclose(model.predict(columns | {"history": [history.tolist()] * 4}), expected, atol=1e-5)
    assert plain == [0, 2, 0, 2]  # the ordinary rows keep the fast plan


def root_mean_square(g, x):
    return g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), [2]), 1e-12))


NORMS = {
    "layer": lambda g, x: g.norm(x),
    "spelled out": lambda g, x: g.Div(centred := g.Sub(x, g.ReduceMean(x, [2])), root_mean_square(g, centred)),
    "rms": lambda g, x: g.Mul(g.weight(g.dim, scale=1), g.Mul(x, g.Reciprocal(root_mean_square(g, x)))),
    "unit": lambda g, x: g.Div(x, g.Max(g.ReduceL2(x, [2]), 1e-12)),
}


@pytest.mark.parametrize("norm", NORMS)
def test_behind_a_norm_the_weights_alone_give_a_small_bound(norm):
    g = SequenceGraph(0)
    g.nodes, g.weights, g.length, g.heads, g.dim = [], [], LENGTH, 2, 128
    q, k = map(g.apart, g.Split(g.layer(NORMS[norm](g, g.rows("history")), 128, 256), axis=2, outputs=2))
    g.outputs = {"y": g.Div(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 8.0)}
    bound = Magnitudes().of(scores := trace(g.graph(), g.tensors).outputs["y"])
    given = g.tensors | {"history": np.arange(LENGTH)}
    found, most = Interpreter(given, {"t": g.rng.standard_normal((ROWS, 128)).astype("f4")}).run([scores, bound])
    assert is_fixed(bound) and np.abs(found).max() < most < 2000  # with gains of up to 3


def test_no_layer_runs_over_a_shared_historys_padding():
    g = SequenceGraph(0)
    g.nodes, g.weights, g.length, g.heads, g.dim = [], [], 100, 1, DIM
    g.ids = g.Concat("history", g.Unsqueeze("item", [1]), axis=1)
    x = g.rows(g.ids)
    seen = g.Mul(g.Unsqueeze(g.Cast(g.is_real(), to=1), [1]), np.tri(101))
    for _ in range(3):
        q, k, v = g.Split(g.Tanh(g.layer(g.norm(x), DIM, 3 * DIM)), axis=2, outputs=3)
        x = g.Add(x, g.MatMul(g.Mul(g.Sigmoid(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1]))), seen), v))
    g.outputs = {"y": g.Gather(x, -1, axis=1)}
    every = passes.for_every_request(g.graph(), ()) | passes.for_one_kind(g.graph(), ["history"], {}, plain=False)
    *_, (_, roots) = passes.run_passes(every, list(trace(g.graph(), g.tensors).outputs.values()))
    layers = [x for x in in_order(roots, is_fixed) if is_layer(x) and x.scope is Scope.CONTEXT]
    given = g.tensors | {"history": np.arange(-70, 30).clip(-1) + 1, "item": 5}
    assert {len(x) for x in Interpreter(given, {"t": np.ones((ROWS, DIM), "f4")}).run(layers)} == {30}
