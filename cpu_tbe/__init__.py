"""CPU inference for the embedding tables of recommendation and ranking models."""

import importlib
from typing import TYPE_CHECKING, Any

from cpu_tbe.errors import (
    BadId,
    BadOffsets,
    BadValue,
    ConfigError,
    Error,
    InvalidInput,
    SnapshotError,
    StorageError,
    UnknownName,
)

if TYPE_CHECKING:
    from cpu_tbe.client import Client
    from cpu_tbe.feature import Feature
    from cpu_tbe.model.model import Model
    from cpu_tbe.pruning import Pruning
    from cpu_tbe.sharding.spec import weights_spec
    from cpu_tbe.ssd import SSD
    from cpu_tbe.table import Table
    from cpu_tbe.tbe import TBE

__all__ = [
    "SSD",
    "TBE",
    "BadId",
    "BadOffsets",
    "BadValue",
    "Client",
    "ConfigError",
    "Error",
    "Feature",
    "InvalidInput",
    "Model",
    "Pruning",
    "SnapshotError",
    "StorageError",
    "Table",
    "UnknownName",
    "weights_spec",
]

# Imported on first use, so that `cpu-tbe --help` and HTTP clients do not wait for Numba.
_HOMES = {
    "Client": "client",
    "Feature": "feature",
    "Model": "model.model",
    "Pruning": "pruning",
    "SSD": "ssd",
    "TBE": "tbe",
    "Table": "table",
    "weights_spec": "sharding.spec",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("cpu-tbe")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
