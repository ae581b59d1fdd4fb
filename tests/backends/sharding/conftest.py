import pytest

from tests.backends.sharding.models import WAYS, mixed_model, split


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """The mixed model as "whole", and in three shards by each way."""
    root = tmp_path_factory.mktemp("sharded")
    mixed_model().save(root / "whole")
    return {"whole": root / "whole"} | {by: split(root / "whole", root / by, by) for by in WAYS}
