"""Benchmarks. Each checks its results, then times us and the peer in one run.

They share `options`, `timing`, `report`, `lab` (a folder and servers) and `serve_load` (requests and load).
"""

import importlib.util

from cpu_tbe.errors import Error

SEED = 20261225


def has(*modules: str) -> bool:
    return all(map(importlib.util.find_spec, modules))


class WrongResult(Error):
    """A contender's answer was wrong, so its time would mean nothing."""

    code = "wrong_result"


class CannotMeasure(Error):
    code = "cannot_measure"
