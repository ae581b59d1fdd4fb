"""Two small synthetic models, and servers over them. Tests that write get a model of their own."""

import pytest

from tests.server import models
from tests.serving import serving


@pytest.fixture(scope="session")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models.ranker().save(folder / "ctr" / "1")
    models.plain().save(folder / "plain")
    return {"ctr": folder / "ctr", "plain": folder / "plain"}


@pytest.fixture(scope="session")
def server(roots, tmp_path_factory):
    """Serves `ctr` and `plain`, which no test may change, and `edit` and `swap`, which are plain too."""
    folder = tmp_path_factory.mktemp("served")
    for name in ("edit", "swap"):
        models.plain().save(folder / name / "1")
    with serving(*roots.values(), folder / "edit", folder / "swap", "--state-dir", folder / "state") as server:
        server.folder = folder
        yield server
    assert "Traceback" not in server.log()


@pytest.fixture
def http(server):
    return server.http
