import pytest

from tests.live.models import save


@pytest.fixture
def root(tmp_path):
    """Holds snapshot 1, whose two tables are all 1s."""
    return save(tmp_path / "m" / "1", 1).parent
