"""The part of a model that the compiler cannot run, in onnxruntime. The tables stay ours, and feed it their rows."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from cpu_tbe.errors import BadValue, ConfigError
from cpu_tbe.graph.weights import Weights
from cpu_tbe.system.arrays import Array, Floats

MODEL = "onnx model"  # a tensor among the weights that takes the place of a model which has its weights inside it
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
    session.kept_alive = values
    return session


def input_dtypes(session: Any) -> dict[str, np.dtype[Any]]:
    kinds = {
        declared.name: declared.type.removeprefix("tensor(").removesuffix(")") for declared in session.get_inputs()
    }
    return {name: np.dtype(_DTYPES.get(kind, kind)) for name, kind in kinds.items()}


@dataclass(eq=False)
class OnnxPart:
    """Its inputs are named after the outputs and the inputs of the graph before it."""

    model: bytes
    outputs: Mapping[str, str]  # our name -> its name
    widths: Mapping[str, int]
    weights: Sequence[str] = ()  # that are stored beside it
    batch: int | None = None  # if it takes no other size
    fewest: int = 1  # samples in a batch, as a Squeeze may break it on one alone
    sigmoid: bool = False  # to apply to its outputs
    _opening: threading.Lock = field(default_factory=threading.Lock)

    def session(self, weights: Weights, threads: int) -> Any:
        key = (threads, os.getpid() if threads > 1 else 0)  # a forked child has none of its parent's threads
        sessions = cast(dict[tuple[int, int], Any], weights.bound.setdefault(self, {}))
        if key not in sessions:
            with self._opening:
                external = {name: weights.tensors[name] for name in self.weights}
                model = weights.tensors[MODEL].tobytes() if MODEL in weights.tensors else self.model
                sessions[key] = sessions.get(key) or open_session(model, threads, external)
                self.dtypes = input_dtypes(sessions[key])
        return sessions[key]

    def open_like(self, old: Weights, new: Weights) -> None:
        for threads, _ in list(cast(dict[tuple[int, int], Any], old.bound.get(self, {}))):
            self.session(new, threads)

    def run(
        self, weights: Weights, threads: int, feeds: Mapping[str, tuple[Array, int]], outputs: Sequence[str]
    ) -> Floats:
        """The outputs side by side. A feed is [rows, *a sample's share], and the axis along which shares are joined."""
        session, rows, parts = self.session(weights, threads), len(next(iter(feeds.values()))[0]), []
        size = self.batch or max(rows, self.fewest)
        for first in range(0, rows, size):
            picks = np.minimum(np.arange(first, first + size), rows - 1) if size != rows else slice(None)
            given = {name: _joined(name, feeds[name][0][picks], feeds[name][1], to) for name, to in self.dtypes.items()}
            try:
                results = session.run([self.outputs[name] for name in outputs], given)
            except Exception as error:
                raise BadValue(f"onnxruntime failed on a batch of {size}: {error}") from None
            for name, result in zip(outputs, results, strict=True):
                if result.size != size * self.widths[name]:
                    raise BadValue(
                        f"the ONNX head gave shape {result.shape} for {size} rows; it must give "
                        + ("one score" if self.widths[name] == 1 else f"{self.widths[name]} values")
                        + " for each"
                    )
            parts.append(np.hstack([result.reshape(size, -1) for result in results]))
        values = np.concatenate(parts, dtype=np.float64)[:rows]
        with np.errstate(over="ignore"):
            return (
                np.where(np.isfinite(values), 1 / (1 + np.exp(-values)), np.nan) if self.sigmoid else values
            ).astype(np.float32)


def _joined(name: str, shares: Array, axis: int, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "iu" and dtype != shares.dtype and (wrapped := shares[shares.astype(dtype) != shares]).size:
        raise BadValue(f"input {name!r} is {dtype}, which cannot hold {wrapped[0]}")
    moved = np.moveaxis(shares, 0, axis) if axis else shares
    return np.ascontiguousarray(moved, dtype).reshape(*moved.shape[:axis], -1, *moved.shape[axis + 2 :])
