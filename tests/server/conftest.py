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
    """Serves `ctr`, `plain`, `imported` and `towers`, which no test may change, and the plain `edit` and `swap`."""
    folder = tmp_path_factory.mktemp("served")
    for name in ("edit", "swap"):
        models.plain().save(folder / name / "1")
    models.imported().save(folder / "imported")
    models.two_tower().save(folder / "towers")
    others = [folder / name for name in ("edit", "swap", "imported", "towers")]
    with serving(*roots.values(), *others, "--state-dir", folder / "state", "--grpc-port", 0) as server:
        server.folder = folder
        yield server
    assert "Traceback" not in server.log()


@pytest.fixture
def http(server):
    return server.http
