"""Starting or joining Ray. Every private name of Ray that we use is here."""

import contextlib
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from cpu_tbe.errors import Error, InvalidInput

if TYPE_CHECKING:
    import pyarrow as pa
    from ray.data import Dataset


class ClusterError(Error):
    code = "cluster_unavailable"


def join_ray(address: str | None, **options: object) -> ModuleType:
    """The `ray` module, connected. Without an address it starts one, for which see `private_ray`."""
    if not importlib.util.find_spec("ray"):
        raise InvalidInput("this needs Ray: pip install 'cpu-tbe[ray]'")
    if address and "://" in address:
        raise InvalidInput("a Ray address is the head's HOST:PORT, or auto; run the command on a node of the cluster")
    import ray

    try:
        if not ray.is_initialized():
            ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise ClusterError(f"cannot {f'join Ray at {address}' if address else 'start Ray'}: {error}") from None
    return sys.modules["ray"]


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    """A Ray that starts inside this block listens on loopback and contacts no other address."""
    environment = os.environ.copy()
    with contextlib.ExitStack() as undo:
        undo.callback(os.environ.update, environment)
        undo.callback(os.environ.clear)
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")  # on Linux too
        from ray._private import node, ray_constants

        # Even without a dashboard or usage statistics, the API server asks the cloud providers' metadata addresses.
        changes = (node.Node, "start_api_server", lambda *_, **__: None), (ray_constants, "ENABLE_RAY_CLUSTER", False)
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextlib.contextmanager
def blocks_of(dataset: "Dataset") -> "Iterator[Iterator[pa.Table]]":
    """A Ray dataset's Arrow tables, fetched on this thread. It leaves no other thread running.

    The threads of `iter_batches` outlive a loop that ends early, and one that calls Ray after it has been shut down
    ends the process.
    """
    import ray

    executor = dataset._create_executor()
    try:
        yield (block for bundle in dataset._build_bundle_iterator(executor) for block in ray.get(bundle.block_refs))
    finally:
        executor.shutdown(force=True)  # waits for its thread only briefly
        if executor.is_alive():
            executor.join()
