"""The formats that a conversion chooses for a head's layers, and what they cost."""

import csv
import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import cpu_tbe
import cpu_tbe.torch
from tests.quant.commands import converted, normal, refusal, refused, run
from tests.quant.onnx_models import ROWS, Graph, ids, in_onnxruntime

COLUMNS = {"x": ids(300, 2)}


def ranker(folder, **more):
    g = Graph()
    x = g.Flatten(g.Gather(g.table("t", dim=64), g.input("x", 2)))
    hidden = g.Relu(g.layer(g.Relu(g.layer(x, 128, 96, "first")), 96, 64, "second"))
    return g.save(folder, y=g.layer(hidden, 64, 1), **{name: make(g) for name, make in more.items()})


def rms(x):
    return np.sqrt(np.square(x, dtype="f8").mean())


def test_quantized_tables_bring_int16_layers(tmp_path):
    path, snapshot = ranker(tmp_path), tmp_path / "1"
    assert "int16 layers: first.weight, second.weight; on 128 generated rows" in run("convert", path, snapshot)
    assert "int16 layers: first.weight, second.weight" in run("inspect", snapshot)
    assert json.loads((snapshot / "manifest.json").read_text())["format_version"] == 3
    found, floats = cpu_tbe.Model.load(snapshot).predict(COLUMNS), converted(path, "--dense-format", "fp32")
    of_tables = rms(floats.predict(COLUMNS) - in_onnxruntime(path, COLUMNS)["y"][:, 0])
    assert 0 < rms(found - floats.predict(COLUMNS)) < of_tables / 4


@pytest.mark.parametrize(
    ("flags", "int16", "int8"),
    [
        ("--format fp32", 0, 0),
        ("--format fp16", 0, 0),
        ("--format fp32 --dense-format int16", 2, 0),
        ("--dense-format int8", 0, 2),
    ],
)
def test_other_formats(flags, int16, int8, tmp_path):
    described = converted(ranker(tmp_path), *flags.split()).describe()
    assert (len(described.int16_layers), len(described.int8_layers)) == (int16, int8)


def test_a_delta_may_leave_a_layer_in_floats_but_not_in_integers(tmp_path):
    path, floats, integers = ranker(tmp_path), tmp_path / "1", tmp_path / "2"
    run("convert", path, floats, "--dense-format", "fp32")
    run("convert", path, integers)
    run("diff", floats, integers, tmp_path / "delta")
    assert "'first.weight' is no longer in int16" in refusal("diff", integers, floats, tmp_path / "back")


def test_an_unknown_format_is_refused(tmp_path):
    assert "int16" in refused(ranker(tmp_path), "--dense-format", "int61")


def test_an_output_that_no_table_blurs_stays_exact(tmp_path):
    path = ranker(tmp_path, z=lambda g: g.layer(g.Tanh(g.input("n", 64, dtype="f4")), 64, 64, "own"))
    printed = run("convert", path, tmp_path / "1")
    assert "int16 layers: first.weight, second.weight;" in printed and "own.weight stays float" in printed


def test_a_mean_that_a_later_layer_cancels_is_found_by_measuring(tmp_path):
    g, years = Graph(), normal(ROWS, 64)
    years[:, 0] += 2000
    x = g.Concat(g.Gather(g.weight("years.weight", years), g.input("x")), g.Gather(g.table("t", dim=64), "x"), axis=1)
    w = normal(128, 64)
    hidden = g.Sub(g.Max(g.MatMul(x, g.weight("w", w)), -1e9), g.weight("mean", 2000 * w[0]))
    path = g.save(tmp_path, y=g.layer(g.Relu(hidden), 64, 64, "second"))
    model = converted(path, config='[tables.years]\nformat = "fp32"')
    assert model.describe().int16_layers == ("second.weight",)


def test_beside_counts_years_and_unix_times(tmp_path):
    g, rng = Graph(), np.random.default_rng(0)
    n = np.float32([rng.lognormal(5, 3, 500), rng.integers(1990, 2025, 500), rng.uniform(1.7e9, 1.72e9, 500)]).T
    columns, mean, variance = {"x": ids(500), "n": n}, np.zeros(131, "f4"), np.ones(131, "f4")
    mean[:3], variance[:3] = n.mean(0), n.var(0)
    x = g.Concat(g.input("n", 3, dtype="f4"), g.Gather(g.table("t", dim=128), g.input("x")), axis=1)
    w = normal(131, 96) / np.sqrt(131 * variance[:, None])  # with a BatchNorm folded in
    hidden = g.Relu(g.Gemm(x, g.weight("w", w), g.weight("b", -mean @ w)))
    path, rows = g.save(tmp_path, y=g.layer(hidden, 96, 1)), tmp_path / "rows.jsonl"
    rows.write_text("\n".join(json.dumps({name: x[at].tolist() for name, x in columns.items()}) for at in range(500)))
    run("convert", path, tmp_path / "1")
    facts = json.loads(run("report", tmp_path / "1", path, rows, "--json"))
    assert facts["int16_layers"] == ["w"] and 0 < facts["layer_drift"]["rms"] < facts["drift"]["rms"] / 4


def test_the_criteo_model(data, tmp_path):
    checkpoint, config, rows = (data / "dlrm" / name for name in ("model.safetensors", "model.toml", "holdout.tsv"))
    run("convert", checkpoint, tmp_path / "1", "--config", config)
    facts = json.loads(run("report", tmp_path / "1", checkpoint, rows, "--json"))
    assert facts["auc"]["model"] == pytest.approx(facts["auc"]["original"], abs=2e-5)
    assert facts["int16_layers"] == ["top.0.weight"] and 0 < facts["layer_drift"]["rms"] < facts["drift"]["rms"] / 4


class NextFilm(nn.Module):
    """One transformer block over the last films, whose newest position scores each candidate."""

    def __init__(self, films, length, dim=64):
        super().__init__()
        self.films, self.places = nn.Embedding(films, dim), nn.Parameter(torch.randn(length, dim) / 50)
        self.films.weight.data /= 20
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim))
        self.first, self.last = nn.LayerNorm(dim), nn.LayerNorm(dim)

    def states(self, history):
        x = self.films(history) + self.places
        q, k, v = self.qkv(self.first(x))[:, None].chunk(3, -1)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0])
        return self.last(x + self.mlp(x))

    def forward(self, history, candidates):
        return (self.states(history)[:, -1:] * self.films(candidates)).sum(-1)


def watched(data, films):
    """Each user's ratings of the most rated films, in order of time, with the films numbered from 0."""
    with (data / "movielens_ratings.csv").open() as file:
        users, rated, times = np.array(
            [(x["userId"], x["movieId"], x["timestamp"]) for x in csv.DictReader(file)], int
        ).T
    numbers = {film: at for at, film in enumerate(np.argsort(-np.bincount(rated), kind="stable")[:films])}
    order = np.lexsort((times, users))
    each = np.split(rated[order], np.flatnonzero(np.diff(users[order])) + 1)
    return [np.array([numbers[film] for film in own if film in numbers]) for own in each]


def ndcg_at_10(scores, wanted):
    ranks = (scores > scores[np.arange(len(wanted)), wanted, None]).sum(1)
    return np.mean((ranks < 10) / np.log2(ranks + 2))


@pytest.mark.slow
def test_a_sequence_model_trained_on_movielens(data, tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # the trained weights depend on it
    films, length = 1000, 16
    users = [own for own in watched(data, films) if len(own) > length + 1]
    windows = torch.tensor(np.vstack([np.lib.stride_tricks.sliding_window_view(x[:-1], length + 1) for x in users]))
    torch.manual_seed(0)
    module = NextFilm(films, length)
    optimizer = torch.optim.Adam(module.parameters(), 5e-3)
    for batch in windows[torch.randint(len(windows), (300, 48))]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            (module.states(batch[:, :-1]) @ module.films.weight.T).flatten(0, 1), batch[:, 1:].flatten()
        ).backward()
        optimizer.step()
    last = np.array([own[-length - 1 :] for own in users])
    columns = {"history": last[:, :-1], "candidates": np.tile(np.arange(films), (len(users), 1))}
    with torch.no_grad():
        scores = {"torch": module(*map(torch.tensor, columns.values())).numpy()}
    for format in ("fp32", None):
        example = tuple(torch.tensor(x[:3]) for x in columns.values())
        cpu_tbe.torch.convert(module, tmp_path / str(format), example, dense_format=format)
        scores[format] = (model := cpu_tbe.Model.load(tmp_path / str(format))).predict(columns)
    quality = {name: ndcg_at_10(x, last[:, -1]) for name, x in scores.items()}
    of_tables, of_layers = rms(scores["fp32"] - scores["torch"]), rms(scores[None] - scores["fp32"])
    assert len(model.describe().int16_layers) == 4 and 0 < of_layers < of_tables / 4
    assert quality["torch"] > 0.02 and quality[None] == pytest.approx(quality["fp32"], abs=1e-3)  # chance gives 0.005
