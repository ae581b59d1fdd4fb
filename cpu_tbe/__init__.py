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
    StaleVectors,
    StorageError,
    TableFull,
    UnknownItem,
    UnknownName,
)
from cpu_tbe.system import pickled_names as _pickled_names

if TYPE_CHECKING:
    from cpu_tbe.backends.ssd import SSD
    from cpu_tbe.client import Client
    from cpu_tbe.embedding.feature import Feature
    from cpu_tbe.embedding.pruning import Pruning
    from cpu_tbe.embedding.table import Table
    from cpu_tbe.embedding.tbe import TBE
    from cpu_tbe.model.model import Model
    from cpu_tbe.model.weights_spec import weights_spec
    from cpu_tbe.recommender.library import Recommender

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
    "Recommender",
    "SnapshotError",
    "StaleVectors",
    "StorageError",
    "Table",
    "TableFull",
    "UnknownItem",
    "UnknownName",
    "weights_spec",
]

# Imported on first use, so that `cpu-tbe --help` and HTTP clients do not wait for Numba.
_HOMES = {
    "Client": "client",
    "Feature": "embedding.feature",
    "Model": "model.model",
    "Pruning": "embedding.pruning",
    "Recommender": "recommender.library",
    "SSD": "backends.ssd",
    "TBE": "embedding.tbe",
    "Table": "embedding.table",
    "weights_spec": "model.weights_spec",
}
_pickled_names.install()


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("cpu-tbe")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
