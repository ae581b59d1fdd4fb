"""Running `cpu-tbe` commands, and small synthetic checkpoints to run them on."""

import contextlib
import io
import signal
import sys
from unittest import mock

import numpy as np
from safetensors.numpy import save_file

import cpu_tbe
from cpu_tbe.cli import main

TABLES = "sparse_arch.embedding_bag_collection.embedding_bags"
CONFIG = """\
[dense]
columns = ["x", "y"]

[features]
user = { table = "users" }
item = { table = "items" }
"""


def _call(arguments):
    out, err, handler = io.StringIO(), io.StringIO(), signal.getsignal(signal.SIGTERM)
    argv = mock.patch.object(sys, "argv", ["cpu-tbe", *map(str, arguments)])
    with argv, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            return stop.code, out.getvalue(), err.getvalue()
        finally:
            signal.signal(signal.SIGTERM, handler)


def run(*arguments):
    """What a command that must succeed prints. It runs in this process, to spare Numba's start-up."""
    status, out, err = _call(arguments)
    assert not status, err
    return out


def refusal(*arguments):
    status, _, err = _call(arguments)
    assert status, "the command succeeded"
    return err


def converted(checkpoint, *flags, config=None, **options):
    """The model, in a new folder beside the checkpoint."""
    folder = checkpoint.parent / f"model-{len(list(checkpoint.parent.iterdir()))}"
    run("convert", checkpoint, folder, *flags, *_config_flags(checkpoint, config))
    return cpu_tbe.Model.load(folder, **options)


def refused(checkpoint, *flags, config=None):
    """The message. Nothing may be left behind."""
    flags = (*flags, *_config_flags(checkpoint, config))
    before = set(checkpoint.parent.iterdir())
    message = refusal("convert", checkpoint, checkpoint.parent / "refused", *flags)
    assert set(checkpoint.parent.iterdir()) == before
    return message


def _config_flags(checkpoint, config):
    if config is None:
        return []
    path = checkpoint.parent / "model.toml"
    path.write_bytes(config if isinstance(config, bytes) else config.encode())
    return ["--config", path]


def saved(folder, tensors, name="checkpoint.safetensors"):
    save_file({key: np.ascontiguousarray(tensor) for key, tensor in tensors.items()}, folder / name)
    return folder / name


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def dlrm_state():
    """Under TorchRec's keys: 2 dense columns, and 2 tables of dim 16."""
    layers = {"dense_arch.model._mlp.0._linear": (16, 2), "over_arch.model.0._mlp.0._linear": (8, 19)}
    state = {f"{TABLES}.users.weight": normal(50, 16) / 2, f"{TABLES}.items.weight": normal(400, 16) / 2}
    for key, shape in (layers | {"over_arch.model.1": (1, 8)}).items():
        state |= {f"{key}.weight": normal(*shape) / 3, f"{key}.bias": normal(shape[0]) / 3}
    return state


def dlrm_rows(count=300):
    rng = np.random.default_rng(1)
    columns = {"x": rng.normal(size=count), "y": rng.normal(size=count), "label": rng.integers(2, size=count)}
    return columns | {"user": rng.integers(50, size=count), "item": rng.integers(400, size=count)}


def dlrm_scores(state, rows, activation=lambda x: np.maximum(x, 0)):
    """In float64, by the definition."""

    def layer(key, x):
        return x @ state[f"{key}.weight"].astype(np.float64).T + state[f"{key}.bias"]

    dense = activation(layer("dense_arch.model._mlp.0._linear", np.stack([rows["x"], rows["y"]], 1)))
    user, item = (state[f"{TABLES}.{name}s.weight"][rows[name]].astype(np.float64) for name in ("user", "item"))
    dots = [(a * b).sum(1, keepdims=True) for a, b in ((dense, user), (dense, item), (user, item))]
    hidden = activation(layer("over_arch.model.0._mlp.0._linear", np.hstack([dense, *dots])))
    return 1 / (1 + np.exp(-layer("over_arch.model.1", hidden)[:, 0]))


def inputs_of(rows):
    return {name: values for name, values in rows.items() if name != "label"}


def write_csv(path, columns):
    lines = [",".join(columns), *(",".join(map(str, row)) for row in zip(*columns.values(), strict=True))]
    path.write_text("\n".join(lines) + "\n")
    return path
