"""The parts of a model that the compiler cannot run, in onnxruntime."""

import math
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cpu_tbe.errors import BadValue, ConfigError
from cpu_tbe.graph.definition import OnnxPart
from cpu_tbe.graph.weights import Weights
from cpu_tbe.system.arrays import Array

_FATAL_ONLY = 4  # errors are raised, so they need not be logged too
_DTYPES = {"float": "float32", "double": "float64"}


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its wheel reports to an outside host by default
    try:
        import onnxruntime
    except ImportError:
        raise ConfigError("this needs onnxruntime, which is in the onnx extra: pip install 'cpu-tbe[onnx]'") from None
    return onnxruntime


def open_session(
    model: bytes,
    threads: int,
    weights: Mapping[str, Array] | None = None,
    optimize: bool = True,
    shared_allocator: bool = False,
) -> Any:
    """`weights` are those that the model names as external. It finds no file."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    options.add_session_config_entry("session.use_env_allocators", str(int(shared_allocator)))
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    values = [
        onnxruntime.OrtValue.ortvalue_from_numpy(np.require(x, requirements="C")) for x in (weights or {}).values()
    ]
    try:
        if weights:
            options.add_external_initializers(list(weights), values)
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class
        raise ConfigError(f"onnxruntime cannot load the model: {error}") from None
    session.kept_alive, session.dtypes = values, _input_dtypes(session)
    return session


def _input_dtypes(session: Any) -> dict[str, np.dtype[Any]]:
    kinds = {
        declared.name: declared.type.removeprefix("tensor(").removesuffix(")") for declared in session.get_inputs()
    }
    return {name: np.dtype(_DTYPES.get(kind, kind)) for name, kind in kinds.items()}


_opening = threading.Lock()


def session_of(part: OnnxPart, weights: Weights, threads: int) -> Any:
    key = part, threads, os.getpid() if threads > 1 else 0  # a forked child has none of its parent's threads
    if key not in weights.sessions:
        with _opening:
            if key not in weights.sessions:
                external = {name: weights.tensors[name] for name in part.weights}
                weights.sessions[key] = open_session(weights.tensors[part.model].tobytes(), threads, external)
    return weights.sessions[key]


def run_part(part: OnnxPart, session: Any, feeds: Sequence[Array], results: Sequence[Array]) -> None:
    """Each array is [rows, *a row's share], or has one row where all share it. Raises BadValue if onnxruntime fails."""
    rows = len(results[0])
    size = part.batch or max(rows, part.fewest)
    for first in range(0, rows, size):
        picks, given = np.minimum(np.arange(first, first + size), rows - 1), {}
        for port, x in zip(part.feeds, feeds, strict=True):
            if port.name in session.dtypes:
                shares = x if len(x) == size == rows else x[picks % len(x)]
                given[port.name] = _joined(port.name, shares, port.batch_axis, session.dtypes[port.name])
        try:
            found = session.run([port.name for port in part.results], given)
        except Exception as error:
            raise BadValue(f"the model fails on it in onnxruntime: {error}") from None
        for port, x, out in zip(part.results, found, results, strict=True):
            axis, count = port.batch_axis, min(size, rows - first)
            if x.size != out[0].size * (1 if axis is None else size):
                raise BadValue(
                    f"onnxruntime gave shape {x.shape} for {size} rows; it must give "
                    + ("one value" if out[0].size == 1 else f"{out[0].size} values")
                    + " for each"
                )
            if x.dtype.kind in "iu" and out.dtype.kind == "f" and (x.astype(out.dtype).astype(x.dtype) != x).any():
                raise BadValue(f"the snapshot gives output {port.name!r} as floats, which round it; convert again")
            if axis is not None:
                x = x.reshape(math.prod(x.shape[:axis]), size, -1).swapaxes(0, 1)[:count]
            out[first : first + count] = x.reshape(-1, *out.shape[1:])


def _joined(name: str, shares: Array, axis: int | None, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "iu" and dtype != shares.dtype and (wrapped := shares[shares.astype(dtype) != shares]).size:
        raise BadValue(f"input {name!r} is {dtype}, which cannot hold {wrapped[0]}")
    if axis is None:
        return np.array(shares[0], dtype, order="C")
    moved = np.moveaxis(shares, 0, axis) if axis else shares
    return np.ascontiguousarray(moved, dtype).reshape(*moved.shape[:axis], -1, *moved.shape[axis + 2 :])
