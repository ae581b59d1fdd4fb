"""Ray Data on a real two-node cluster, and the callable for users' own pipelines."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import cpu_tbe
from cpu_tbe.batch import BatchScorer, on_ray
from cpu_tbe.batch.job import Job, JobOptions
from cpu_tbe.batch.local import run_locally
from cpu_tbe.batch.recommending import TopK
from tests.batch import two_towers
from tests.batch.scoring import NAMES, ROWS, many_rows, predicted, scores, text_of
from tests.recommender import shop
from tests.server.models import as_records, imported_sample
from tests.system.ray_cluster import ray_cluster  # noqa: F401

TYPED = pa.table(
    {"id": [7, 8, 9], "i1": [260, 1.5, 17668], "I2": [None, -2, 0.25]}
    | {name: [row[NAMES.index(name)] or None for row in ROWS] for name in ("C1", "C2")}
)


@pytest.mark.parametrize(
    "batch",
    [
        TYPED,
        TYPED.to_batches()[0],
        TYPED.to_pandas(),
        pl.from_arrow(TYPED),
        {name: TYPED[name].to_numpy() for name in TYPED.column_names},
    ],
    ids=type,
)
def test_the_callable_returns_what_it_is_given(ctr, batch):
    result = BatchScorer(ctr, emit="both", features=["C2"])(batch)
    assert type(result) is type(batch)
    np.testing.assert_array_equal(result["score"], predicted(ctr, ROWS))
    assert list(np.asarray(result["id"])) == [7, 8, 9]
    assert np.stack(np.asarray(result["C2_embedding"])).shape == (3, 4)


def test_the_callable_raises_on_a_bad_row(ctr):
    with pytest.raises(cpu_tbe.Error, match="row 1 of a batch, column 'C1': 'x'"):
        BatchScorer(ctr)(pd.DataFrame({"I1": [1, 2], "I2": [1, 2], "C1": ["a", "x"], "C2": ["a", "b"]}))


@pytest.mark.slow
def test_recommendations_are_those_of_one_machine(ray_cluster, tmp_path):  # noqa: F811
    model, rows = two_towers.indexed(tmp_path, tmp_path / "1"), np.arange(3000)
    (tmp_path / "in.csv").write_text(two_towers.csv_of({"user": rows % 20, "seen": 1000 + rows % 60}))
    engines = {
        "local": partial(run_locally, threads=1),
        "ray": partial(on_ray.run_on_ray, address=ray_cluster.address, actors=1),
    }
    for name, engine in engines.items():
        options = {"keep": ["user"], "model_outputs": ["query"], "search": TopK("films", 200, exclude="seen")}
        Job(JobOptions(model, str(tmp_path / "in.csv"), str(tmp_path / f"{name}.csv"), **options)).run(engine)
    written = (tmp_path / "ray.csv").read_bytes()
    assert written == (tmp_path / "local.csv").read_bytes() and written.count(b"\n") == 1 + 3000 * 59


@pytest.mark.slow
def test_a_recommender_answers_as_on_one_machine(ray_cluster, tmp_path):  # noqa: F811
    (tmp_path / "in.csv").write_text(two_towers.csv_of({"user": np.arange(1200) % 20}))
    path, on_cluster = shop.write(tmp_path), partial(on_ray.run_on_ray, address=ray_cluster.address, actors=1)
    for name, engine in {"local": partial(run_locally, threads=2), "ray": on_cluster}.items():
        Job(JobOptions(path, str(tmp_path / "in.csv"), str(tmp_path / f"{name}.csv"))).run(engine)
    written = (tmp_path / "ray.csv").read_bytes()
    assert written == (tmp_path / "local.csv").read_bytes() and written.count(b"\n") == 1 + 1200 * 10


@pytest.mark.slow
def test_killing_an_actor_changes_nothing(ray_cluster, ctr, tmp_path, monkeypatch):  # noqa: F811
    for name in ("in", "nodes"):
        (tmp_path / name).mkdir()
    (tmp_path / "in/1.csv").write_text(text_of(many_rows(10_000)) * 20 + "cut short\n")
    (tmp_path / "in/2.csv").write_text("")
    (tmp_path / "in/3.csv").write_text(text_of([NAMES, *ROWS]))

    class Mortal(on_ray.ScoreActor):
        """The real actor, killed once with a scored chunk in hand, after both nodes have joined in."""

        def __init__(self, *arguments):
            import ray

            super().__init__(*arguments)
            (tmp_path / "nodes" / ray.get_runtime_context().get_node_id()).touch()

        def __call__(self, block):
            result = super().__call__(block)
            if 5 in block["position"].to_pylist() and not (tmp_path / "killed").exists():
                while len(os.listdir(tmp_path / "nodes")) < 2:
                    time.sleep(0.1)
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return result

    def run(name, engine):
        places = str(tmp_path / "in"), str(tmp_path / f"{name}.csv")
        return Job(JobOptions(ctr, *places, keep=["C1"], rejects=str(tmp_path / f"{name}.jsonl"))).run(engine)

    monkeypatch.setattr(on_ray, "ScoreActor", Mortal)
    monkeypatch.setattr(on_ray, "_BLOCK_BYTES", 1 << 18)
    local = run("local", partial(run_locally, threads=2))
    assert run("ray", partial(on_ray.run_on_ray, address=ray_cluster.address, actors=None)) == local
    assert (tmp_path / "killed").exists()
    assert (local.counts.scored, local.counts.rejected) == (200_003, 1)
    for suffix in (".csv", ".jsonl"):
        assert (tmp_path / f"ray{suffix}").read_bytes() == (tmp_path / f"local{suffix}").read_bytes()


# The command, on a machine so busy that Ray's background threads lag. It prints those that outlast the job.
LAGGING = """
import sys, threading, time, ray
from cpu_tbe.cli import main

def lagging_get(*arguments, get=ray.get, **options):
    time.sleep(0 if threading.current_thread() is threading.main_thread() else 0.5)
    return get(*arguments, **options)

def watched_init(*arguments, init=ray.init, **options):
    global connected_threads
    init(*arguments, **options)
    connected_threads = set(threading.enumerate())

def watched_shutdown(shutdown=ray.shutdown):
    print("left running:", [thread.name for thread in set(threading.enumerate()) - connected_threads], file=sys.stderr)
    shutdown()

ray.get, ray.init, ray.shutdown = lagging_get, watched_init, watched_shutdown
main()
"""


@pytest.mark.slow
def test_a_bad_row_on_ray_stops_the_job_cleanly_in_the_local_words(ray_cluster, ctr, score_text):  # noqa: F811
    local = score_text(text_of(ROWS).replace("-2", "x") + text_of(many_rows(10_000)) * 60)
    command = [sys.executable, "-c", LAGGING, "score", ctr, "input", "-", "--engine=ray", "--workers=1"]
    command += ["--ray-address", ray_cluster.address]
    run = subprocess.run(command, env=os.environ | {"RAY_ENABLE_AUTO_CONNECT": "0"}, capture_output=True, text=True)
    assert run.returncode == local.status == 1
    assert "left running: []" in run.stderr
    assert local.err in run.stderr


@pytest.mark.slow
def test_the_callable_in_a_pipeline(ray_cluster, ctr):  # noqa: F811
    import ray

    ray.init(ray_cluster.address, ignore_reinit_error=True)  # the fixture leaves Ray, once its threads have ended
    pool = ray.data.ActorPoolStrategy(size=1)
    dataset = ray.data.from_arrow(TYPED).map_batches(BatchScorer, fn_constructor_args=(ctr,), compute=pool)
    found = [row["score"] for row in dataset.take_all()]
    np.testing.assert_array_equal(np.float32(found), predicted(ctr, ROWS))


@pytest.mark.slow
def test_sequences_and_several_outputs_on_ray(ray_cluster, imported, score, tmp_path):  # noqa: F811
    import ray

    columns, want = imported_sample([3] * 5)
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in as_records(columns)))
    on_cluster = ["--engine=ray", "--workers=1", "--ray-address", ray_cluster.address]
    command = [sys.executable, "-m", "cpu_tbe", "score", imported, "in.jsonl", "-", *on_cluster]
    assert subprocess.run(command, capture_output=True, check=True).stdout == score(imported, "in.jsonl", "-").raw

    ray.init(ray_cluster.address, ignore_reinit_error=True)
    dataset = ray.data.range(1).map_batches(lambda _: columns)  # which makes tensors of the arrays in each row
    options = {"fn_constructor_args": (imported,), "fn_constructor_kwargs": {"outputs": ["score", "priced"]}}
    pool = ray.data.ActorPoolStrategy(size=1)
    rows = dataset.materialize().map_batches(BatchScorer, batch_format="pyarrow", compute=pool, **options).take_all()
    for name in ("score", "priced"):
        np.testing.assert_allclose([row[name] for row in rows], want[name], atol=1e-5)


@pytest.mark.slow
def test_ray_starts_by_itself(ctr, tmp_path):
    pytest.importorskip("ray")
    (tmp_path / "in.csv").write_text(text_of(ROWS))
    command = [sys.executable, "-m", "cpu_tbe", "score", ctr, tmp_path / "in.csv", "-", "--engine=ray", "--workers=1"]
    command += ["--ssd", "t_cat_0=2x4"]
    run = subprocess.run(command, env=os.environ | {"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    np.testing.assert_array_equal(scores(run.stdout), predicted(ctr, ROWS))
