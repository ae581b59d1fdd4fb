"""Joining a Ray cluster."""

import importlib.util
import logging
from typing import Any

from cpu_tbe.errors import Error, InvalidInput


class ClusterError(Error):
    code = "cluster_unavailable"


def join_ray(address: str | None, **options: Any) -> Any:
    """The `ray` module, connected. Without an address it starts one, for which see `batch.on_ray.private_ray`."""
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
    return ray
