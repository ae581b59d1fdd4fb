"""A real two-node Ray cluster on loopback. A test module that wants it imports `ray_cluster`."""

import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import cpu_tbe
from cpu_tbe.system.cluster import private_ray


@pytest.fixture(scope="module")
def ray_cluster():
    """A ray.cluster_utils.Cluster with one CPU on each node. Join it at `.address`, from here or a child process."""
    folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # short, as a socket's path must be
    environment = {"PYTHONPATH": str(Path(cpu_tbe.__file__).parents[1]), "RAY_TMPDIR": folder}
    environment |= {"RAY_AUTH_MODE": "disabled", "RAY_memory_monitor_refresh_ms": "0"}
    with mock.patch.dict(os.environ, environment):
        ray = pytest.importorskip("ray")
        with private_ray():
            from ray.cluster_utils import Cluster

            cluster = Cluster(enable_token_auth=False)
            try:
                for _ in range(2):
                    cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()
                shutil.rmtree(folder, ignore_errors=True)
