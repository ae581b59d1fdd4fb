"""ONNX's operators. Each file registers some under their names."""

import importlib
import pkgutil

from cpu_tbe.graph.tracing.operations.base import OPERATIONS, Call

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["OPERATIONS", "Call"]
