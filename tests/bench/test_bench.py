"""That each benchmark option reaches the measurement. Nothing here asserts a speed."""

import json
import os
import platform
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from cpu_tbe.bench import WrongResult, cases, lookup
from cpu_tbe.bench.lab import running
from cpu_tbe.bench.options import Run
from cpu_tbe.bench.serve_load import READY, Request, free_port
from cpu_tbe.snapshot.delta import encode_delta
from tests.bench.commands import SHAPE, bench, quick

pytestmark = pytest.mark.slow


def test_lookup_options(tmp_path):
    plot = tmp_path / "plot.svg"
    report = quick("lookup", *SHAPE, "--bag", "5", "--ragged", "--threads", "2", "--snapshot", "--plot", str(plot))
    (row,) = report["rows"]
    assert row["case"] == "int4 3x500x24 bag ~5 zipf batch 7"
    assert "2 thread(s), a freshly loaded snapshot" in report["title"]
    assert row["GB/s"] == pytest.approx(3 * 7 * 5 * 16 / row["p50 us"] / 1e3)
    assert row["p99 us"] >= row["p50 us"]
    assert "speedup" not in row
    assert row["case"] in [text.text for text in ElementTree.parse(plot).iter("{http://www.w3.org/2000/svg}text")]


def test_drawn_shapes_follow_the_seed():
    assert cases.drawn(3)[0] == cases.Case("fp16", 1, 222009, 24, 9, "zipf", 1024, ragged=True)
    assert all(
        8 <= case.dim <= 512 and case.dim & case.dim - 1 and 1 <= case.tables <= 100 for case in cases.drawn(200)
    )
    seed = min(range(50), key=lambda seed: (case := cases.drawn(1, seed)[0]).tables * case.rows * case.bag)
    assert quick("lookup", "--drawn", "1", "--seed", str(seed))["rows"][0]["case"] == cases.drawn(1, seed)[0].label


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")
def test_the_instruction_set_is_chosen_before_numba_starts():
    assert quick("lookup", *SHAPE, "--isa", "generic")["machine"]["isa"] == "sse"


def test_vbe_update_and_model_options():
    assert quick("vbe", *SHAPE, "--bag", "2", "--no-ragged")["rows"][0]["case"] == "int4 3x500x24 bag 2 zipf batch 7"
    assert quick("update", *SHAPE)["rows"][0]["case"] == "int4 3x500x24, 7 zipf rows each"
    report = quick(
        "model", "--size", "small", "--batch", "2", "--batch", "9", "--rows", "50", "--distribution", "uniform"
    )
    assert [row["case"] for row in report["rows"]] == [f"small, 50 rows a table, batch {batch}" for batch in (2, 9)]
    assert "uniform ids" in report["title"]


def test_search_options():
    report = quick("search", "--rows", "300", "--dim", "12", "--format", "int4", "--cosine")
    assert report["title"].startswith("Top 100 of 300 int4 rows by cosine")
    assert [row["case"] for row in report["rows"]] == ["dim 12, 1 at once", "dim 12, 32 at once"]
    assert all(row["beside updates"] > 0 for row in report["rows"])


needs_load_tools = pytest.mark.skipif(
    not (shutil.which("wrk") and shutil.which("taskset") and len(os.sched_getaffinity(0)) > 1),
    reason="needs wrk, taskset and two cores",
)


@needs_load_tools
def test_serve_options():
    flags = ["--connections", "2", "--seconds", "1", "--rounds", "1", "--overload-seconds", "0", "--json"]
    flags += ["--stress-seconds", "0"]
    report = json.loads(bench("serve", *flags))
    assert "2 connections" in report["title"]
    assert [row["requests/s"] > 0 for row in report["rows"]] == [True] * 7
    assert not report["summary"]


@needs_load_tools
def test_grpc_and_client_options():
    report = json.loads(bench("grpc", "--callers", "2", "--seconds", "0.01", "--rounds", "1", "--json"))
    assert "2 callers" in report["title"] and [row["requests/s"] > 0 for row in report["rows"]] == [True] * 8
    report = json.loads(bench("client", "--candidates", "40", "--seconds", "0.001", "--json"))
    assert report["title"].startswith("40 raw candidates") and len(report["rows"]) == 5


@needs_load_tools
def test_the_baseline_for_durable_updates_keeps_what_it_is_sent(tmp_path):
    port, delta = free_port(), encode_delta({"t0": (np.array([9, 0]), np.ones((2, 68), np.uint8))})
    command = [sys.executable, "-m", "cpu_tbe.bench.live_bare", port, tmp_path / "log", 10, 68]
    with running(command, lambda _: READY.is_answered(port)):
        assert Request("/", delta).send(port).status_code == 200
    assert (tmp_path / "log").read_bytes() == delta


def test_the_table_and_a_refusal():
    assert "| int4 3x500x24 bag 20 zipf batch 7 |" in bench("lookup", *SHAPE, "--no-peer", "--seconds", "0.001")
    assert bench("lookup", "--format", "int3", status=1).startswith("error: unknown format 'int3'")


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr("cpu_tbe.embedding.tbe.TBE.lookup", lambda *_: np.zeros((4, 16), np.float32))
    with pytest.raises(WrongResult, match="us is off by"):
        lookup.lookup(lookup.BagShape("int8", 2, 50, 8, batch=4), Run(peer=False))


def test_headerless_trains_on_the_ratings_that_it_is_given(tmp_path):
    (ratings := tmp_path / "ratings.csv").write_text("user,film\n" + "".join(f"{n % 7},{n}\n" for n in range(99)))
    report = quick("headerless", "--rows", "100", "--ratings", str(ratings))
    assert [row["case"] for row in report["rows"]][:2] == ["int8x dim 64", "int4x dim 128"]
    assert all(0.8 < row["RMS error over min-max's"] < 1.3 for row in report["rows"])
    assert "ratings.csv" in report["notes"][-1]
