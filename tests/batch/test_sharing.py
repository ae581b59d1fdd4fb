"""Neighbouring rows that repeat a user share the user's work, and nothing else changes."""

import json

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe.datafiles import lines
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.snapshot.config import DenseConfig, FeatureConfig, InputConfig
from tests.batch.scoring import scores
from tests.graph.sequence_graphs import SequenceGraph

USER = (0, 1, ~0)  # its features and its dense column


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    """The user's tower is wide, and reads a text key, a weighted bag and a number."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("towers") / "1"
    rows = rng.standard_normal((50, 4), "f4")
    keyed = cpu_tbe.Table.from_float("users", rows, "fp32", keys=[None, *(f"u{n:02}" for n in range(49))], fallback=0)
    features = {
        "user": FeatureConfig(table="users", ids="key", unknown=0),
        "seen": FeatureConfig(table="t", weights="w"),
    }
    features |= {name: FeatureConfig(table="t") for name in ("item", "colour")}
    weights = {}
    for name, shape in {"query.0": (1500, 9), "query.1": (1500, 1500), "query.2": (4, 1500), "item.0": (4, 8)}.items():
        weights |= {f"{name}.weight": rng.standard_normal(shape, "f4") / 9, f"{name}.bias": np.zeros(shape[0], "f4")}
    settings = {"activation": "none", "normalize": False, "scale": 1.0}
    settings |= {"query": {"inputs": ["user", "seen", 0], "relu_last": False}}
    settings |= {"item": {"inputs": ["item", "colour"], "relu_last": False}}
    inputs = InputConfig(features=features, dense=DenseConfig(columns=["age"]))
    tables = [keyed, cpu_tbe.Table.from_float("t", rows, "fp32")]
    cpu_tbe.Model(tables, Definition(inputs, head=Head("two_tower", weights, settings))).save(path)
    return path


@pytest.fixture
def calls(monkeypatch):
    """The context and the number of rows of each batch that is run."""
    seen, run = [], cpu_tbe.Model.run

    def noted(self, batch, *arguments, **options):
        seen.append((frozenset(batch.shared), batch.size))
        return run(self, batch, *arguments, **options)

    monkeypatch.setattr(cpu_tbe.Model, "run", noted)
    return seen


def rows_of(lengths):
    """Each user differs from the last in one small thing."""
    rng, rows = np.random.default_rng(1), []
    user = {"user": "u01", "seen": [3, 4], "w": [1, 2], "age": 0.5}
    changes = [
        {"user": "u02"},
        {"w": [1, 3]},
        {"seen": [3, 5]},
        {"age": 0.25},
        {"seen": [3], "w": [1]},
        {"user": "new"},
    ]
    for number, length in enumerate(lengths):
        user |= changes[number] if number < len(changes) else {"user": f"u{number % 49:02}", "age": number}
        rows += [user | {"item": int(rng.integers(50)), "colour": int(rng.integers(2))} for _ in range(length)]
    return rows


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_runs_share_their_user_and_lone_rows_go_together(towers, score_text, calls):
    rows = rows_of([40, 50, 60, 40, 50, 60, 1, 1, 1, 70])
    run = score_text(jsonl(rows), model=towers)
    assert calls == [*((frozenset(USER), size) for size in (40, 50, 60, 40, 50, 60, 70)), (frozenset(), 3)]
    np.testing.assert_array_equal(scores(run.out), cpu_tbe.Model.load(towers).predict(rows))
    assert "60 values" in run.err


def test_chunks_change_nothing_and_lead_to_few_programs(towers, score_text, calls, monkeypatch):
    text = jsonl(rows_of([45, 1, 70, 2] * 12))
    whole = score_text(text, "--emit", "both", model=towers)
    monkeypatch.setattr(lines, "CHUNK_BYTES", 3000)
    assert score_text(text, "--emit", "both", model=towers).out == whole.out and not whole.status
    assert 2 <= len({shared for shared, _ in calls}) <= 9


def test_rows_without_repeats_take_one_call(towers, score_text, calls):
    assert not score_text(jsonl(rows_of([1] * 300)), model=towers).status
    assert calls == [(frozenset(), 300)]


def test_bad_rows_are_rejected_one_by_one(score_text, calls, tmp_path, monkeypatch):
    g = next(g for g in map(SequenceGraph, range(99)) if g.length == 70 and g.dim >= 32 and not g.with_candidate)
    g.model().save(tmp_path / "1")
    rows = []
    for user in map(g.sample, range(4)):
        rows += [
            {n: x.tolist() for n, x in (g.sample(0) | {n: user[n] for n in ("user", "history")}).items()}
            for _ in range(30)
        ]
    for row in rows[60:90]:
        row["history"][5] = 10**6
    rows[3]["item"], rows[30]["price"], rows[119]["item"] = 10**6, "dear", -5
    options = "--output-format", "jsonl", "--model-output", "score", "--rejects"
    shared = score_text(jsonl(rows), *options, "shared.jsonl", model=tmp_path / "1")
    assert sum(size for context, size in calls if context) >= 90
    monkeypatch.setattr(lines, "CHUNK_BYTES", 1)
    alone = score_text(jsonl(rows), *options, "alone.jsonl", model=tmp_path / "1")
    rejects = (tmp_path / "shared.jsonl").read_text()
    assert rejects == (tmp_path / "alone.jsonl").read_text()
    assert [json.loads(line)["line"] - 1 for line in rejects.splitlines()] == [3, 30, *range(60, 90), 119]
    found, expected = ([json.loads(line)["score"] for line in run.out.splitlines()] for run in (shared, alone))
    np.testing.assert_allclose(found, expected, atol=1e-4)
