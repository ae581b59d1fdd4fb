"""Each pass, and then the kernels, against the interpreter. CPU_TBE_RANDOM_GRAPHS asks for more graphs."""

import os

import numpy as np
import pytest

from cpu_tbe.graph import passes
from cpu_tbe.graph.ir.arithmetic import RETRY, Refused
from cpu_tbe.graph.ir.interpreter import Interpreter
from cpu_tbe.graph.ir.sizes import Scope, Symbol
from cpu_tbe.graph.tracing.trace import trace
from tests.graph.sequence_graphs import SequenceGraph

SEEDS = range(int(os.environ.get("CPU_TBE_RANDOM_GRAPHS", 14)))
CONTEXTS = [("history", "user"), (), ("history", "user"), ("item", "price")]


def interpreted(g, values, sample):
    return Interpreter(g.tensors | sample, {"t": g.table}, {"length": len(sample["history"])}).run(values)


def assert_close(found, expected, what):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.ravel(ours), theirs, atol=3e-5 * max(1, np.abs(theirs).max()), err_msg=what)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_no_pass_changes_a_result(seed, plain):
    g, shared = SequenceGraph(seed), CONTEXTS[seed % 4]
    traced, scope = trace(g.graph(), g.tensors), Scope.CONTEXT if "history" in shared else Scope.ROW
    lengths = {x: Symbol(name, "length", x.low, x.high, scope).size for name, x in traced.lengths.items()}
    every = passes.for_every_request(g.graph(), ()) | passes.for_some_outputs(plain)
    every |= passes.for_one_kind(g.graph(), shared, lengths, plain)
    steps = list(passes.run_passes(every, list(traced.outputs.values())))
    for kind in range(5):
        expected = interpreted(g, traced.outputs.values(), sample := g.sample(kind))
        for name, values in steps:
            try:
                assert_close(interpreted(g, values, sample), expected, f"after {name}")
            except Refused as refusal:  # only for a query that has no key
                assert refusal.args == (RETRY,) and not plain and not sample["history"].all()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_kernels_give_the_interpreters_result_whatever_the_batch(seed):
    g, shared = SequenceGraph(seed), CONTEXTS[seed % 4]
    model, values = g.model(threads=1 + seed % 2), trace(g.graph(), g.tensors).outputs.values()
    for kind in range(5) if "history" in shared else [0]:
        samples = [g.sample(row) for row in range(21)]
        context = {name: g.sample(kind)[name] for name in shared}
        columns = {name: [x[name].tolist() for x in samples] for name in samples[0] if name not in shared}
        found = model.predict_all(columns, context)
        for row in range(0, 21, 4):
            assert_close([x[row] for x in found.values()], interpreted(g, values, samples[row] | context), f"row {row}")
            alone = model.predict_all({name: column[row : row + 1] for name, column in columns.items()}, context)
            for name, array in alone.items():
                np.testing.assert_array_equal(array[0], found[name][row])
