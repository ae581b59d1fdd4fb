"""Records what a release does, for the tests here to hold later code to. It needs what `make parity` installs.

Run it in a checkout of that release, with this folder and tests/parity/test_released.py copied in:

    python -m tests.released.record            # every part
    python -m tests.released.record routes     # after adding a request to the conversation

Never run it on later code to make a test pass: users' programs and pickles do not change with it.
"""

import json
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.parity import test_released as test_torch
from tests.released import test_commands, test_configs, test_names, test_pickles, test_replicas, test_routes
from tests.released.models import CASES
from tests.released.pins import PINS

_WIDTH = 120


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(item) for item in (value.tolist() if isinstance(value, np.ndarray) else value)]
    return round(value, 6) if isinstance(value, float) else value


def _text(value, indent="", used=0):
    """JSON with whatever fits on one line, so that it can be read."""
    line, inner = json.dumps(value, ensure_ascii=False), indent + " "
    if len(indent) + used + len(line) < _WIDTH or not isinstance(value, dict | list):
        return line
    if isinstance(value, dict):
        items = [f"{inner}{json.dumps(key)}: {_text(item, inner, len(key) + 4)}" for key, item in value.items()]
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if not any(isinstance(item, dict | list) for item in value):
        rows = [""]
        for item in (json.dumps(item, ensure_ascii=False) + ", " for item in value):
            rows += [""] if len(inner + rows[-1] + item) > _WIDTH and rows[-1] else []
            rows[-1] += item
        return "[\n" + "\n".join(inner + row.rstrip() for row in rows).removesuffix(",") + f"\n{indent}]"
    return "[\n" + ",\n".join(inner + _text(item, inner) for item in value) + f"\n{indent}]"


def _pickles(originals, observe, prefix=""):
    for name, value in originals.items():
        (PINS / f"pickles/{prefix}{name}.pickle").write_bytes(pickle.dumps(value, 4))
    return {name: observe(name, value) for name, value in originals.items()}


_PARTS = {
    "names": lambda _: {"names": test_names.observe()},
    "commands": lambda folder: {
        "flags": test_commands.observe_flags(),
        "outputs": test_commands.observe_outputs(folder),
    },
    "configs": lambda folder: {"configs": {name: test_configs.observe(name, folder) for name in CASES}},
    "pickles": lambda folder: {"pickles": _pickles(test_pickles.originals(folder), test_pickles.observe)},
    "torch": lambda _: {"torch": _pickles(test_torch.originals(), test_torch.observe, "torch_")},
    "routes": test_routes.observe,
    "replicas": lambda folder: {"replicas": test_replicas.observe(folder)},
}

if __name__ == "__main__":
    (PINS / "pickles").mkdir(parents=True, exist_ok=True)
    for part in sys.argv[1:] or _PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            for name, found in _PARTS[part](Path(scratch)).items():
                (PINS / f"{name}.json").write_text(_text(_plain(found)) + "\n", "utf-8")
