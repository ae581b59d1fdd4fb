"""The short form of the fault run, and proof that it can fail."""

import sys

import pytest

from tests.live.faults import Run
from tests.live.oracle import Violation

linux = pytest.mark.skipif(sys.platform != "linux", reason="several workers need Linux")


@linux
@pytest.mark.slow
def test_several_workers_keep_their_promises_through_kills(tmp_path):
    counts = Run(tmp_path, workers=2, seed=1).go(["a worker", "everything", "a worker", "a worker", "the supervisor"])
    assert counts["updates"] >= 30 and counts["reads"] >= 30 and counts["evictions"] >= 30 and counts["heads"] >= 10


@pytest.mark.slow
def test_one_worker_keeps_its_promises_through_kills(tmp_path):
    assert Run(tmp_path, workers=1, seed=2).go(["everything"] * 2, (30, 60))["updates"] >= 90


@linux
@pytest.mark.slow
def test_it_fails_without_the_lock(tmp_path):
    with pytest.raises(Violation, match="torn"):
        Run(tmp_path, workers=2, seed=3, sabotage="lock").go([], (300, 300))


@pytest.mark.slow
def test_it_fails_without_the_log(tmp_path):
    run = Run(tmp_path, workers=1, seed=4, sabotage="log")
    run.administer = lambda http, rng: run.done.wait()  # a roll-back would trip over the missing log first
    with pytest.raises(Violation, match="lost"):
        run.go(["everything"])


@linux
@pytest.mark.slow
def test_it_fails_if_keys_are_looked_up_outside_their_rows_revision(tmp_path):
    with pytest.raises(Violation, match="wrong keys"):
        Run(tmp_path, workers=2, seed=5, sabotage="keys").go([], (150, 150))


@pytest.mark.slow
def test_it_fails_if_the_log_loses_the_order_of_eviction(tmp_path):
    run = Run(tmp_path, workers=1, seed=6, sabotage="order")
    run.administer = lambda http, rng: run.done.wait()  # a refresh would start the order afresh
    with pytest.raises(Violation, match="wrong keys"):
        run.go(["everything"] * 2)


@linux
@pytest.mark.slow
def test_it_fails_if_the_head_is_picked_outside_its_rows_revision(tmp_path):
    with pytest.raises(Violation, match="wrong head"):
        Run(tmp_path, workers=2, seed=7, sabotage="head").go([], (200, 200))


@pytest.mark.slow
def test_it_fails_if_the_log_loses_head_weights(tmp_path):
    run = Run(tmp_path, workers=1, seed=8, sabotage="weights")
    with pytest.raises(Violation, match="wrong head"):  # in a roll-back, a replay or a restart
        run.go(["everything"], (60, 60))
