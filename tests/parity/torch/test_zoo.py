"""The benchmark's large models, whole and at their real sizes, against PyTorch; and the work that each is spared."""

import functools
import math
from collections import Counter

import numpy as np
import pytest
import torch

from cpu_tbe.bench.zoo import ZooModel, export, with_context
from cpu_tbe.bench.zoo_modern import MODERN, split_columns, split_hstu
from cpu_tbe.bench.zoo_untuned import UNTUNED
from cpu_tbe.graph.ir.arithmetic import Product
from cpu_tbe.graph.ir.interpreter import Interpreter
from cpu_tbe.graph.ir.sizes import Scope
from cpu_tbe.model.executor import kind_of
from tests.graph.exports import THOROUGH
from tests.quant.commands import converted

MODELS = MODERN | UNTUNED
ATTENDING = ["sasrec", "hstu", "long_history", "bert4rec", "rotary_decoder", "prefix_ranker", "target_attention"]
RECURRENT = ["gru4rec", "lstm", "plain_dien"]
BY_BOTH_EXPORTERS = MODELS if THOROUGH else ["sasrec", "hstu", "bert4rec"]  # the newer one is slow


def exports(names):
    return [(name, exporter) for name in names for exporter in ["script", "dynamo"][: 1 + (name in BY_BOTH_EXPORTERS)]]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    @functools.cache
    def source_and_model(name, exporter, threads=1):
        source, path = ZooModel(MODELS[name], rows=500), tmp_path_factory.mktemp("zoo") / "model.onnx"
        export(source.module, source.sample(3, 3, np.random.default_rng(0)), path, exporter == "dynamo")
        return source, converted(path, "--format", "fp32", threads=threads)

    return source_and_model


def histories(length):
    """Padded on the left, on the right, in the middle, here and there, nowhere, but for one item, and everywhere."""
    at, rng = np.arange(length), np.random.default_rng(length)
    kept = [at > 0.6 * length, at < 0.3 * length, abs(at - length / 2) > length / 4, rng.random(length) < 0.5]
    return rng.integers(1, 500, (8, length)) * [*kept, at >= 0, at == 0, at == length - 1, at < 0]


@pytest.mark.parametrize(("name", "exporter"), exports(MODELS))
def test_scores_are_pytorchs_with_any_padding_and_with_a_context(zoo, name, exporter):
    source, model = zoo(name, exporter)
    columns = source.sample(8, 8, rng := np.random.default_rng(1))
    if "uhistory" in columns:
        columns["uhistory"] = histories(columns["uhistory"].shape[1])
    expected = source.scores(columns)
    tolerance = {"rtol": 0, "atol": 2e-7 + 2e-4 * expected.std()}
    np.testing.assert_allclose(model.predict(columns), expected, **tolerance)
    for user in range(8):
        np.testing.assert_allclose(
            model.predict({n: x[[user]] for n, x in columns.items()}), expected[user], **tolerance
        )
        context = {name: x[user] for name, x in columns.items() if name[0] == "u"}
        candidates, _ = with_context(source.sample(19, 1, rng))
        whole = {n: np.stack([context[n]] * 3) if n in context else candidates[n][::9] for n in columns}
        np.testing.assert_allclose(model.predict(candidates, context)[::9], source.scores(whole), **tolerance)


class Counting(Interpreter):
    """Counts multiply-adds by scope, with the sizes that the row's padding leads to."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.counts = Counter()

    def compute(self, value, args):
        if isinstance(value.op, Product):
            self.counts[value.scope] += math.prod(self.sizes(value, value.loops))
        return super().compute(value, args)


def multiply_adds(source, model, real_share, context=(), planned=True):
    """Of row scope, for a history that has this share of real items, padded at the model's usual end."""
    row = {name: x[0] for name, x in source.sample(1, 1, np.random.default_rng(2)).items()}
    _, (length,), padding = source.columns["uhistory"]
    row["uhistory"] = (7 * (np.arange(length) < real_share * length))[:: 1 if padding == "right" else -1]
    network = model.head_versions.network
    batch = model.encode(
        {n: x[None] for n, x in row.items() if n not in context}, {n: row[n] for n in context}, ["score"]
    )
    program = network.program(kind_of(batch, ("score",)))
    tables = {name: x.codec.format.decode(x.data, x.dim) for name, x in model.tbe.tables.items()}
    counting = Counting({**network.tensors, **{x.name: row[x.feature] for x in model.graph_inputs}}, tables)
    counting.run(program.values if planned else network.trace.outputs.values())
    return counting.counts[Scope.ROW]


@pytest.mark.parametrize(("name", "exporter"), exports(ATTENDING + RECURRENT))
def test_a_shared_history_is_not_worked_on_for_each_candidate(zoo, name, exporter):
    """DIEN's second pass over the history depends on the candidate."""
    as_written = multiply_adds(*zoo(name, exporter), 1, planned=False)
    for real_share in (1, 0.5):
        own = multiply_adds(*zoo(name, exporter), real_share, ["uhistory"])
        assert own < (0.3 if name == "plain_dien" else 0.05) * as_written


@pytest.mark.parametrize(("name", "exporter"), exports(ATTENDING))
def test_padding_is_not_worked_on(zoo, name, exporter):
    assert multiply_adds(*zoo(name, exporter), 0.1) < 0.3 * multiply_adds(*zoo(name, exporter), 1)


@pytest.mark.parametrize("name", ["rankmixer", "sasrec", "hstu", "bert4rec", "rotary_decoder", "lstm"])
def test_threads_that_share_a_row_or_a_context_give_the_same_bits(zoo, name):
    source, model = zoo(name, "script")
    threaded = zoo(name, "script", 3)[1]
    for rows, users in (1, 1), (2, 2), (7, 7), (21, 1):
        columns = source.sample(rows, users, np.random.default_rng(rows))
        given = with_context(columns) if rows > users else (columns,)
        np.testing.assert_array_equal(threaded.predict(*given), model.predict(*given))


def test_the_peers_split_hstu_is_the_same_model():
    source = ZooModel(MODERN["hstu"], rows=500)
    columns = source.sample(5, 1, np.random.default_rng(3))
    given = {name: torch.from_numpy(x) for name, x in split_columns(columns).items()}
    np.testing.assert_allclose(split_hstu(source.module)(given).detach(), source.scores(columns), atol=1e-6)
