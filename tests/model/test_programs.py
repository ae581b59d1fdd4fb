"""What is planned, compiled and packed, and when. All of it is counted, not timed."""

import csv
import gc
import itertools
import json
import math
import weakref
from collections import Counter

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe.embedding.change import Change
from cpu_tbe.graph import network, program, weights
from cpu_tbe.graph.definition import Input
from cpu_tbe.graph.ir.leaves import Weight
from cpu_tbe.graph.ir.values import in_order
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from tests.graph.graphs import model_of
from tests.live.models import opened
from tests.model.test_sequences import attention_model, expected
from tests.quant.commands import refusal, run, write_csv

NAMES, DIM, HIDDEN = list("abcdefgh"), 64, 256
COLUMNS = {name: np.arange(20) % (3 + n) for n, name in enumerate(NAMES)}
SPLITS = [split for size in range(1, 5) for split in itertools.combinations(NAMES, size)][:140]


def wide_model(seed=0):
    """And the scores that it must give, with any other `weights`."""
    rng, tensors = np.random.default_rng(seed), {}
    for layer, (inputs, outputs) in enumerate(itertools.pairwise([len(NAMES) * DIM, HIDDEN, HIDDEN, 1])):
        tensors[f"mlp.{layer}.weight"] = rng.standard_normal((outputs, inputs), "f4") / inputs**0.5
        tensors[f"mlp.{layer}.bias"] = rng.standard_normal(outputs, "f4")
    rows = rng.standard_normal((10, DIM), "f4")

    def scores(columns, weights=()):
        x, given = np.hstack([rows[np.broadcast_to(columns[name], 20)] for name in NAMES]), tensors | dict(weights)
        for layer in range(3):
            x = (np.maximum(x, 0) if layer else x.astype("f8")) @ given[f"mlp.{layer}.weight"].T
            x += given[f"mlp.{layer}.bias"]
        return pytest.approx(x[:, 0], abs=2e-5)

    inputs = InputConfig(features={name: FeatureConfig(table="t") for name in NAMES})
    head = Head("mlp", tensors, {"activation": "none", "inputs": NAMES})
    return cpu_tbe.Model([cpu_tbe.Table.from_float("t", rows, "fp32")], Definition(inputs, head=head), 1), scores


def split(shared):
    return {name: x for name, x in COLUMNS.items() if name not in shared}, dict.fromkeys(shared, 1)


@pytest.fixture
def work(monkeypatch):
    """How often a graph was traced, planned and lowered; and how many bytes of each large weight were packed."""
    gc.collect()  # or another test's programs may still be there
    counts, pack = Counter(), weights._pack

    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *arguments: counts.update([name]) or function(*arguments))

    def counted_pack(packing, array, out):
        for value in in_order([packing.value]):
            if isinstance(value.op, Weight) and value.op.name in ("mlp.0.weight", "mlp.1.weight"):
                counts[value.op.name] += out.nbytes
        pack(packing, array, out)

    for module, name in ((network, "traced"), (network, "Program"), (program, "build_code")):
        count(module, name)
    monkeypatch.setattr(weights, "_pack", counted_pack)
    return counts


def test_a_refresh_to_the_same_graph_keeps_its_programs(tmp_path, work):
    wide_model(1)[0].save(tmp_path / "1")
    with opened(tmp_path) as live:
        columns, context = split("ab")
        live.current().model.predict(columns, context)
        assert (work["traced"], work["Program"], work["build_code"]) == (1, 2, 2)
        newer, scores = wide_model(2)
        newer.save(tmp_path / "2")
        work.clear()
        live.refresh(2)
        model = live.current().model
        assert model.nanoseconds(model.encode(columns, context, ["score"]), ["score"]) < math.inf
        assert model.predict(columns, context) == scores(columns | context)
        assert model.predict(COLUMNS) == scores(COLUMNS)
    assert work.keys() == {"mlp.0.weight", "mlp.1.weight"}


def test_a_head_update_packs_only_the_weights_that_changed(work):
    model, scores = wide_model(3)
    model.predict(COLUMNS)
    work.clear()
    new = {"mlp.1.weight": np.eye(HIDDEN, dtype="f4")}
    model.update(head=new)
    assert model.predict(COLUMNS) == scores(COLUMNS, new)
    assert work == {"mlp.1.weight": 4 * HIDDEN * HIDDEN}


def test_every_split_of_the_context_shares_one_packed_copy(work):
    model, scores = wide_model(4)
    for columns, context in map(split, SPLITS):
        assert model.predict(columns, context) == scores(columns | context)
    assert work["Program"] == 140
    assert (work["mlp.0.weight"], work["mlp.1.weight"]) == (4 * len(NAMES) * DIM * HIDDEN, 4 * HIDDEN * HIDDEN)


def test_a_new_length_compiles_nothing(work):
    model = attention_model(length=None, outputs=["score"])
    model.warm()
    work.clear()
    histories = [[n % 50 for n in range(length)] for length in [*range(1, 400), 8192]]
    found = model.predict({"history": histories, "item": [7] * len(histories)})
    np.testing.assert_allclose(found, [expected(history, 7)["score"] for history in histories], atol=2e-5)
    assert not work


def test_the_cache_is_bounded_in_bytes_and_keeps_the_usual_program_and_those_in_use(monkeypatch, work):
    (model, _), made = wide_model(5), weakref.WeakSet()
    model.warm()
    head = model.head_versions.network
    limit = 6 * head.program(head.usual).nbytes
    monkeypatch.setattr(network, "MAX_PROGRAM_BYTES", limit)
    for shared in SPLITS[:30]:
        made.add(head.program(model.warm_for(("score",), shared)))
        model.predict(*split(SPLITS[0]))
    assert work["Program"] == 31 and 2 < len(made) < 10
    assert sum(sorted(each.nbytes for each in made)[:-1]) <= limit  # the newest grows as it is compiled
    model.predict(COLUMNS)
    assert work["Program"] == 31
    model.predict(*split(SPLITS[1]))
    assert work["Program"] == 32


def self_attention():
    nodes = [
        ("Lookup", "history", "steps", {"table": "t", "shape": [4]}),
        ("Einsum", "steps steps", "likeness", {"equation": "bid,bjd->bij"}),
        ("Softmax", "likeness", "attention", {"axis": 2}),
        ("Einsum", "attention steps", "y", {"equation": "bij,bjd->bd"}),
    ]
    features = {"history": FeatureConfig(table="t", pooling="none")}
    return model_of(nodes, [Input("history", "int", "history", ["steps"])], features, lengths={"steps": 3})


def test_a_length_past_the_stated_limit_is_refused_at_once(tmp_path, work):
    model = self_attention()
    model.warm()
    column = model.describe().columns["history"]
    assert (column.shortest, column.longest) == (1, 16_384)
    work.clear()
    # The last could not be computed before the tests' time limit.
    for length in (column.longest + 1, 1 << 22):
        with pytest.raises(cpu_tbe.InvalidInput, match=rf"'history', row 1: it has {length:,} values.* at most 16,384"):
            model.predict({"history": [[1], [0] * length]})
    assert not work
    model.save(tmp_path / "1")
    assert "list of integer: 1 to 16,384" in run("inspect", tmp_path / "1")
    assert json.loads(run("inspect", tmp_path / "1", "--json"))["interface"]["columns"]["history"]["longest"] == 16_384


def test_a_row_that_fails_a_check_of_the_model_is_one_reject(tmp_path):
    features = dict.fromkeys("ab", FeatureConfig(ids="integer", pooling="none", length=1))
    model = model_of([("Div", "a b", "y")], [Input(name, "int", name) for name in "ab"], features)
    model.save(tmp_path / "1")
    divisors = [1, 2, 0, *range(3, 40)]
    rows, out, bad = (
        write_csv(tmp_path / "rows.csv", {"a": [1000] * 40, "b": divisors}),
        tmp_path / "o.csv",
        tmp_path / "b.csv",
    )
    assert "divides an integer by zero" in refusal("score", tmp_path / "1", rows, out)
    run("score", tmp_path / "1", rows, out, "--rejects", bad)
    assert [int(row["y"]) for row in csv.DictReader(out.read_text().splitlines())] == [1000 // n for n in divisors if n]
    (reject,) = bad.read_text().splitlines()[1:]
    assert "divides an integer by zero" in reject


def test_replaced_models_and_weights_are_freed_without_the_collector(tmp_path):
    for number in (1, 2):
        wide_model(5 + number)[0].save(tmp_path / str(number))
    with opened(tmp_path) as live:

        def used():
            model = live.current().model
            model.predict(*split("a"))
            with pytest.raises(cpu_tbe.BadId):
                model.predict(COLUMNS | {"a": [99] * 20})
            current = model.head_versions.current().weights
            packed = [array for bound in current.bound.values() for array in bound.packed[1:]]
            return weakref.ref(model), weakref.ref(current), [weakref.ref(array) for array in packed]

        used()  # compiling makes some cycles, once
        gc.collect()
        gc.disable()
        try:
            _, first, packed = used()
            live.update(Change.of({}, {"mlp.1.weight": np.eye(HIDDEN)}))
            model, second, newer = used()
            assert first() is None and any(array() is None for array in packed)
            live.refresh(1, discard_updates=True)
            assert model() is None and second() is None and newer and all(array() is None for array in newer)
        finally:
            gc.enable()
