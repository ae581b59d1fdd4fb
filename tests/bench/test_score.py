"""That the benchmark runs and checks its scores. Nothing here asserts a speed."""

import pytest

import cpu_tbe
from cpu_tbe.bench.score import score


@pytest.mark.slow
def test_a_small_run():
    report = score(rows=300, long_rows=700, runs=1, peer=False)
    assert "synthetic rows" in report.title
    assert report.rows[-1]["rows"] == 700
    assert report.summary["seconds, 700 rows against 300"] == report.rows[-1]["seconds"] / report.rows[-2]["seconds"]


def test_other_data_is_refused(tmp_path):
    (tmp_path / "rows.csv").write_text("1,2\n")
    with pytest.raises(cpu_tbe.InvalidInput, match="Criteo's raw layout"):
        score(tmp_path / "rows.csv", None, 1, 0, 1, False)
