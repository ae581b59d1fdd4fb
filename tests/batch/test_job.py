"""Whole jobs: the trained DLRM, many files, bad rows, safe output, metrics, and resuming."""

import gzip
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest

import cpu_tbe
from cpu_tbe.batch import draft
from cpu_tbe.batch.job import Job, JobOptions
from cpu_tbe.batch.local import run_locally
from cpu_tbe.batch.metrics import auc, log_loss
from cpu_tbe.batch.pinned import PinnedModel
from cpu_tbe.bench.dlrm import our_model, random_state
from cpu_tbe.snapshot.root import Root
from tests.batch.scoring import NAMES, ROWS, SHAPE, many_rows, predicted, records, scores, text_of
from tests.live.models import opened


@pytest.mark.parametrize(("format", "metrics"), [("int8", "0.709270, log-loss 0.498031"), ("fp32", "0.709255")])
def test_the_dlrm_matches_pytorch(score, dlrm, data, expected, format, metrics):
    run = score(dlrm[format], data / "dlrm/holdout.tsv", "-")
    np.testing.assert_allclose(scores(run.out), expected[format], rtol=0, atol=1e-6)
    assert f"AUC {metrics}" in run.err


@pytest.mark.parametrize("name", ["criteo_10k.tsv", "criteo_testday_2k.csv", "criteo_200.csv"])
def test_every_criteo_file_scores_with_no_flags(score, dlrm, data, holdout, name):
    rows = [line.replace("\t", ",").split(",")[-40:] for line in (data / name).read_text().splitlines()]
    columns = dict(zip(holdout, zip(*rows[name.endswith("csv") :], strict=True), strict=True))
    found = scores(score(dlrm["int8"], data / name, "-").out)
    np.testing.assert_array_equal(found, cpu_tbe.Model.load(dlrm["int8"]).predict(columns))


@pytest.mark.parametrize("location", ["in", "in/**/*.*", "file://{}/in"])
@pytest.mark.parametrize("workers", [1, 3])
def test_many_files_in_the_order_of_their_names(score, ctr, tmp_path, small_chunks, location, workers):
    rows = many_rows(300)
    (tmp_path / "in/z").mkdir(parents=True)
    (tmp_path / "in/part-2.csv").write_text(text_of([NAMES, *rows[:100]]))
    (tmp_path / "in/part-10.gz").write_bytes(gzip.compress(text_of(rows[100:200], "\t").encode()))
    (tmp_path / "in/z/last.csv").write_text(text_of(row[::-1] for row in [NAMES, *rows[200:]]))
    (tmp_path / "in/_temporary").mkdir()
    others = {"part-3.csv": "", "_SUCCESS": "x", ".part-2.crc": "x", "_temporary/part-2.csv": text_of(rows)}
    for name, content in others.items():
        (tmp_path / "in" / name).write_text(content)
    run = score(ctr, location.format(tmp_path), "-", "--workers", workers)
    np.testing.assert_array_equal(scores(run.out), predicted(ctr, rows))


def test_parquet_in_a_folder_whose_name_is_not_utf_8(score, ctr, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    (folder / "in.csv").write_text(text_of([NAMES, *ROWS]))
    keep = [flag for name in NAMES for flag in ("--keep", name)]
    assert score(ctr, folder / "in.csv", folder / "out.parquet", *keep).status == 0
    np.testing.assert_array_equal(scores(score(ctr, folder / "out.parquet", "-").out), predicted(ctr, ROWS))


def test_a_pipeline(ctr):
    command = [sys.executable, "-m", "cpu_tbe", "score", ctr.parent, "-", "-"]
    run = subprocess.run(command, input=gzip.compress(text_of(ROWS).encode()), capture_output=True, check=True)
    np.testing.assert_array_equal(scores(run.stdout.decode()), predicted(ctr, ROWS))


def test_a_table_on_ssd_gives_the_same_bits(score_text, ctr):
    rows = many_rows(300)
    np.testing.assert_array_equal(scores(score_text(text_of(rows), "--ssd", "t_cat_0=2x4").out), predicted(ctr, rows))
    assert "'t_cat_9'; did you mean" in score_text(text_of(rows), "--ssd", "t_cat_9=2x4").err


def with_bad_rows(rows):
    rows = [list(row) for row in rows]
    rows[40][2], rows[41], rows[90][3] = "-4", ["=cut"], "xyz"
    return rows


def test_a_bad_row_stops_the_job_and_leaves_the_old_output(score, ctr, tmp_path, small_chunks, monkeypatch):
    monkeypatch.setattr(draft, "CHECKPOINT_SECONDS", 1e9)
    (tmp_path / "in.csv").write_text("\n" + text_of([NAMES, *with_bad_rows(many_rows(100))]))
    (tmp_path / "o.csv").write_text("old")
    run = score(ctr, "in.csv", "o.csv", "--workers", 3)
    assert run.status == 1
    assert "in.csv, line 43, column 'I2': '-4' has no logarithm" in run.err
    assert sorted(os.listdir()) == ["in.csv", "o.csv"]
    assert (tmp_path / "o.csv").read_text() == "old"


@pytest.mark.skipif(sys.platform == "win32", reason="has no modes")
def test_an_unfinished_output_is_private(tmp_path):
    with draft.Draft(tmp_path / "draft", {}, (), resume=False, resumable=False) as unfinished:
        assert unfinished.folder.stat().st_mode & 0o077 == 0


def test_a_file_that_is_copied_to_another_device_is_synced(score, ctr, tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (synced.append(os.fstat(descriptor)), fsync(descriptor)))
    (tmp_path / "in.csv").write_text(text_of(with_bad_rows(many_rows(100))))
    with tempfile.TemporaryDirectory(dir="/dev/shm" if sys.platform == "linux" else None) as other:
        assert score(ctr, "in.csv", "o.csv", "--rejects", f"{other}/bad.csv").status == 0
        assert any(os.path.samestat(os.stat(f"{other}/bad.csv"), file) for file in synced)


def test_rejects_account_for_every_row(score, ctr, tmp_path, small_chunks):
    rows = with_bad_rows(many_rows(100))
    (tmp_path / "in.csv").write_text(text_of(rows))
    run = score(ctr, "in.csv", "-", "--rejects", "bad.csv", "--keep", "C2")
    good = [row for number, row in enumerate(rows) if number not in (40, 41, 90)]
    np.testing.assert_array_equal(scores(run.out), predicted(ctr, good))
    assert [record["C2"] for record in records(run.out)] == [row[4] for row in good]
    found = [
        (record["line"], record["column"], record["row"]) for record in records((tmp_path / "bad.csv").read_text())
    ]
    assert found == [("41", "I2", ",".join(rows[40])), ("42", "", "'=cut"), ("91", "C1", ",".join(rows[90]))]
    assert "Rejected 3 rows" in run.err
    assert "over 97 labelled rows" in run.err


@pytest.mark.parametrize("emit", ["scores", "embeddings"])
def test_an_overflow_is_a_bad_row(score_text, ctr, tmp_path, emit):
    model = cpu_tbe.Model.load(ctr)
    tables = [cpu_tbe.Table.from_float(name, np.eye(97, 4) * 3e38, "fp32") for name in model.tbe.tables]
    cpu_tbe.Model(tables, model.definition).save(tmp_path / "huge")
    content = '{"I1": 1, "I2": 1, "C1": "09", "C2": "09"}\n{"I1": 1, "I2": 1, "C1": ["01", "01"], "C2": "01"}\n'
    run = score_text(content, "--emit", emit, model=tmp_path / "huge")
    assert "line 2: its " in run.err
    assert "overflows float32" in run.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in/a.csv", "in/../in/a.csv"], "overwrite an input"),
        (["in", "link.csv"], "overwrite an input"),
        (["in/*.csv", "hard.csv"], "overwrite an input"),
        (["in", "o.csv", "--rejects", "in/a.csv"], "overwrite an input"),
        (["in", "o.csv", "--rejects", "o.csv"], "a file each"),
        (["in", "{}/o.csv"], "inside the snapshot"),
        (["in", "in"], "is a folder"),
        (["in", "o.xlsx"], "cannot tell what to write"),
        (["in", "s3://bucket/o.csv"], "not to a URL"),
        (["absent.csv", "o.csv"], "there is no file"),
        (["in/*.tsv", "o.csv"], "there is no file"),
        (["in", "-", "--resume"], "--resume needs files"),
        (["in", "o.csv", "--keep", "score"], "--score-name"),
        (["in", "o.csv", "--keep", "id"], "lacks column 'id'"),
        (["in", "o.csv", "--feature", "C3"], "unknown feature 'C3'"),
        (["in", "o.csv", "--label", "I1"], "line 1, column 'I1': '260' is not a label"),
        (["in", "o.csv", "--encoding", "hex"], "not a text encoding"),
        (["in", "o.csv", "--separator", 'a"'], "no quote or line break"),
    ],
)
def test_refusals_change_nothing(score, ctr, tmp_path, arguments, message):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text(text_of(ROWS))
    (tmp_path / "link.csv").symlink_to("in/a.csv")
    (tmp_path / "hard.csv").hardlink_to("in/a.csv")
    run = score(ctr, *(argument.format(ctr) for argument in arguments))
    assert run.status == 1
    assert message in run.err
    assert (tmp_path / "in/a.csv").read_text() == text_of(ROWS)
    assert sorted(os.listdir()) == ["hard.csv", "in", "link.csv"]


def test_metrics_match_their_definitions():
    rng = np.random.default_rng(0)
    labels, values = rng.integers(-1, 2, 300), rng.integers(1, 20, 300).astype(np.float32) / 20
    positives, negatives = values[labels == 1].astype(float), values[labels == 0].astype(float)
    assert auc(labels, values) == pytest.approx((np.sign(positives[:, None] - negatives).mean() + 1) / 2)
    assert log_loss(labels, values) == pytest.approx(-np.log([*positives, *(1 - negatives)]).mean())
    assert auc(np.zeros(300), values) is None
    assert log_loss(labels, values * 2) is None


def test_a_usual_label_column_of_other_values_stops_nothing(score_text):
    run = score_text(text_of([label, *ROWS[0][1:]] for label in ["1.0", "False", "", "spam"]))
    assert "over 2 labelled rows" in run.err
    assert "leave out 1 row" in run.err


def test_live_updates_beside_a_snapshot_are_named(score, ctr, tmp_path):
    shutil.copytree(ctr, tmp_path / "root/1")
    (tmp_path / "in.csv").write_text(text_of(ROWS))
    assert "Live updates" not in score(tmp_path / "root", tmp_path / "in.csv", "-").err
    with opened(tmp_path / "root"):
        assert ".state are not scored" in score(tmp_path / "root", tmp_path / "in.csv", "-", "--quiet").err


def test_the_snapshot_is_pinned(ctr, tmp_path, small_chunks):
    rows, other = many_rows(100), tmp_path / "other"
    our_model(SHAPE, random_state(SHAPE, seed=9)).save(other)
    shutil.copytree(ctr, tmp_path / "root/1")
    (tmp_path / "root/2").mkdir()  # still being copied
    (tmp_path / "in.csv").write_text(text_of(rows))
    mapped = PinnedModel(Root(tmp_path / "root").newest(), copy=False)

    def overwrite(*_):
        for number in "12":
            shutil.copytree(other, tmp_path / "root" / number, dirs_exist_ok=True)

    job = Job(JobOptions(tmp_path / "root", str(tmp_path / "in.csv"), str(tmp_path / "o.csv")))
    job.run(partial(run_locally, threads=1), overwrite)
    np.testing.assert_array_equal(scores((tmp_path / "o.csv").read_text()), predicted(ctr, rows))
    with pytest.raises(cpu_tbe.SnapshotError, match="overwritten during the job"):
        mapped.check_unchanged()


KILLED = """
import os, signal
from cpu_tbe.batch import draft
from cpu_tbe.datafiles import lines
from cpu_tbe.cli import main

lines.CHUNK_BYTES, checkpoint, calls = 256, draft.Draft.checkpoint_if_due, iter(range(1000))
draft.CHECKPOINT_SECONDS = 0

def checkpoint_or_die(self):
    if (call := next(calls)) < 12:
        checkpoint(self)
    elif call == 14:  # with rows on disk that no checkpoint covers
        self.path("output"), self.path("rejects"), self.path("positives")
        os.kill(os.getpid(), signal.SIGKILL)

draft.Draft.checkpoint_if_due = checkpoint_or_die
main()
"""


@pytest.mark.parametrize("output", ["o.csv.gz", "o.parquet"])
def test_resume_after_a_kill(score, ctr, tmp_path, small_chunks, output):
    rows = with_bad_rows(many_rows(200))
    (tmp_path / "in").mkdir()
    (tmp_path / "in/1.csv").write_text(text_of([NAMES, *rows[:50]]))
    (tmp_path / "in/2.gz").write_bytes(gzip.compress(text_of(rows[50:]).encode()))
    arguments = [ctr, "in", output, "--keep", "C1", "--emit", "both", "--rejects", "bad.jsonl"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    killed = subprocess.run([sys.executable, "-c", KILLED, "score", *arguments], env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert sorted(os.listdir()) == [f".{output}.partial", "in"]
    assert "the options changed" in score(*arguments, "--keep", "C2", "--resume").err
    assert "cannot resume without --rejects" in score(*arguments[:-2], "--resume").err
    resumed = score(*arguments, "--resume", "--workers", 1)
    assert "before resuming" in resumed.err
    assert sorted(os.listdir()) == ["bad.jsonl", "in", output]
    files = [(tmp_path / name).read_bytes() for name in (output, "bad.jsonl")]
    whole = score(*arguments)
    assert files == [(tmp_path / name).read_bytes() for name in (output, "bad.jsonl")]
    assert resumed.err.splitlines()[1:] == whole.err.splitlines()[1:]
    if output == "o.parquet":
        assert pq.read_metadata(output).num_rows == 197


def test_resume_past_a_bad_row_but_not_with_another_input(score, ctr, tmp_path, small_chunks, monkeypatch):
    monkeypatch.setattr(draft, "CHECKPOINT_SECONDS", 0)
    (tmp_path / "in.csv").write_text(text_of(with_bad_rows(many_rows(100))))
    assert score(ctr, "in.csv", "o.csv").status == 1
    assert "Scored 97 rows (" in score(ctr, "in.csv", "o.csv", "--resume", "--rejects", "bad.csv").err
    assert score(ctr, "in.csv", "o.csv").status == 1
    (tmp_path / "in.csv").write_text(text_of(many_rows(100)))
    assert "the input changed" in score(ctr, "in.csv", "o.csv", "--resume").err
    assert score(ctr, "in.csv", "o.csv").status == 0
    np.testing.assert_array_equal(scores((tmp_path / "o.csv").read_text()), predicted(ctr, many_rows(100)))


@pytest.mark.parametrize("output", ["o.csv", "o.parquet"])
def test_a_full_disk_names_the_output_and_resume(score, ctr, tmp_path, small_chunks, monkeypatch, output):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(draft, "CHECKPOINT_SECONDS", 0)
    (tmp_path / "in.csv").write_text(text_of(many_rows(200)))
    assert score(ctr, "in.csv", f"whole-{output}").status == 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        run = score(ctr, "in.csv", output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run.status == 1 and f"cannot write {tmp_path / output}: " in run.err and "--resume" in run.err
    assert "before resuming" in score(ctr, "in.csv", output, "--resume").err
    assert (tmp_path / output).read_bytes() == (tmp_path / f"whole-{output}").read_bytes()


def test_two_jobs_cannot_share_an_output_and_progress_rises(score, ctr, tmp_path, small_chunks):
    (tmp_path / "in.csv").write_text(text_of(many_rows(30)))
    seen = []

    def watch(share, rows):
        seen.append((share, rows))
        assert "another job" in score(ctr, "in.csv", "o.csv").err

    Job(JobOptions(ctr, "in.csv", "o.csv")).run(partial(run_locally, threads=1), watch)
    assert all(before <= after for before, after in itertools.pairwise(seen))
    assert seen[0][0] < 0.5
    assert seen[-1] == (1, 30)
    assert len(scores((tmp_path / "o.csv").read_text())) == 30
