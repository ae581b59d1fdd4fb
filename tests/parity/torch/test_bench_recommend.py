import pytest

from tests.bench.commands import quick


@pytest.mark.slow
def test_the_recommender_agrees_with_the_assembled_service():
    pytest.importorskip("faiss")
    rows = quick("recommend", "--items", "1000", peer=True)["rows"]
    assert len(rows) == 9 and all(row["baseline"] > 0 for row in rows if "start" not in row["work"])
