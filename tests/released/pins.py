"""Reading what the release recorded, and comparing today's product with it. Today's may always have more."""

import contextlib
import io
import json
import math
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np

PINS = Path(__file__).with_name("release_0.1.0")
SAMPLES = Path(__file__).with_name("version_1")
_TOLERANCE = 1e-5  # scores differ in their last bits between instruction sets

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pinned(name):
    return json.loads((PINS / f"{name}.json").read_text("utf-8"))


def differences(released, today, where=""):
    """What `today` has lost or changed. Its dicts may have more keys, and its sets more members."""
    if isinstance(today, np.ndarray | tuple):
        today = today.tolist() if isinstance(today, np.ndarray) else list(today)
    if isinstance(released, dict) and isinstance(today, dict):
        found = [f"{where}/{key} is gone" for key in released if key not in today]
        shared = [key for key in released if key in today]
        return found + [line for key in shared for line in differences(released[key], today[key], f"{where}/{key}")]
    if isinstance(released, list) and isinstance(today, set):
        return [f"{where} lacks {member!r}" for member in released if member not in today]
    if isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        return [line for at, item in enumerate(released) for line in differences(item, today[at], f"{where}/{at}")]
    if type(released) is float and type(today) in (int, float):
        same = math.isclose(released, today, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    else:
        same = released == today and isinstance(released, bool) == isinstance(today, bool)
    return [] if same else [f"{where} was {released!r}, and is {today!r}"]


def assert_kept(released, today):
    found = differences(released, today)
    assert not found, "\n".join(found)


def types_only(value, keys):
    """`value` with only the type of whatever is under these keys, for times, sizes and wording that may change."""
    if isinstance(value, list):
        return [types_only(item, keys) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: f"<{type(item).__name__}>" if key in keys and item is not None else types_only(item, keys)
        for key, item in value.items()
    }


def command(*arguments, status=0, **environment):
    """What `python -m cpu_tbe` prints. It runs in this process, which has already imported Numba."""
    with (
        mock.patch.object(sys, "argv", ["cpu-tbe", *map(str, arguments)]),
        mock.patch.dict(os.environ, environment),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            runpy.run_module("cpu_tbe", run_name="__main__")
            exited = 0
        except SystemExit as stop:
            exited = stop.code or 0
    assert exited == status, arguments
    return printed.getvalue()
