"""Any other dense network: an ONNX model, kept as the bytes of the tensor `graph` and run by onnxruntime.

The graph's inputs are matched by name: `dense`, `pooled` (all the features), or a feature's own name.
"""

import math
import os
import threading
from typing import Any

import numpy as np

from cpu_tbe.errors import BadValue, ConfigError, shown, unknown
from cpu_tbe.model.heads.base import Activation, Head, HeadInputs, Scorer
from cpu_tbe.snapshot.config import Settings
from cpu_tbe.system.arrays import Floats

_FLOAT = "tensor(float)"
_FATAL_ONLY = 4  # errors are raised, so they need not be logged too


class _Settings(Settings, frozen=True, kw_only=True):
    activation: Activation
    output: str | None = None


def _open_session(graph: bytes, threads: int) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its wheel reports to an outside host by default
    try:
        import onnxruntime
    except ImportError:
        raise ConfigError(
            "this model's head is ONNX, which needs the onnx extra: pip install 'cpu-tbe[onnx]'"
        ) from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A graph that names other files must not find any.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class
        raise ConfigError(f"onnxruntime cannot load the head: {error}") from None


class _Graph:
    def __init__(self, graph: bytes, settings: _Settings, inputs: HeadInputs) -> None:
        self._graph, self._sigmoid, self._inputs = graph, settings.activation == "sigmoid", inputs
        self._sessions: dict[tuple[int, int], Any] = {}
        self._opening = threading.Lock()
        session = self._session(1)
        self._feeds = [self._feed(declared) for declared in session.get_inputs()]
        outputs = [output.name for output in session.get_outputs()]
        if settings.output is None and len(outputs) != 1:
            raise ConfigError(f"the ONNX head has the outputs {shown(outputs)}; name the score with head.output")
        self._output = settings.output or outputs[0]
        if self._output not in outputs:
            raise ConfigError(f"head.output: {unknown('output', self._output, outputs)}")

    def _feed(self, declared: Any) -> tuple[str, bool, slice, tuple[int, ...]]:
        """An input's name, whether it is dense, its columns, and the shape of one sample."""
        inputs, name = self._inputs, declared.name
        known = {"dense": slice(0, inputs.dense_width), "pooled": slice(0, inputs.pooled_width)} | inputs.columns()
        if name not in known:
            raise ConfigError(f"the ONNX head has an {unknown('input', name, known)}; set input_names when exporting")
        width, shape = known[name].stop - known[name].start, declared.shape or [None, None]
        if isinstance(shape[0], int):
            raise ConfigError(f"the ONNX head's input {name!r} takes batches of {shape[0]}; export axis 0 as dynamic")
        sample = tuple(shape[1:]) if all(isinstance(size, int) for size in shape[1:]) else (width,)
        if declared.type != _FLOAT or math.prod(sample) != width:
            raise ConfigError(
                f"the ONNX head's input {name!r} is {declared.type} {shape}, but the model gives it {width} floats"
            )
        return name, name == "dense" and name not in inputs.feature_dims, known[name], sample

    def _session(self, threads: int) -> Any:
        key = (threads, os.getpid() if threads > 1 else 0)  # a forked child has none of its parent's threads
        if key not in self._sessions:
            with self._opening:
                self._sessions[key] = self._sessions.get(key) or _open_session(self._graph, threads)
        return self._sessions[key]

    def warm(self, threads: int) -> None:
        widths = (self._inputs.dense_width, self._inputs.pooled_width)
        dense, pooled = (np.zeros((3, width), np.float32) for width in widths)
        self(dense, pooled, threads)

    def __call__(self, dense: Floats, pooled: Floats, threads: int) -> Floats:
        rows, session = len(pooled), self._session(threads)
        if not rows:
            return np.empty(0, np.float32)
        feeds = {
            name: np.ascontiguousarray((dense if is_dense else pooled)[:, columns]).reshape(rows, *sample)
            for name, is_dense, columns, sample in self._feeds
        }
        try:
            scores = np.asarray(session.run([self._output], feeds)[0], np.float64)
        except Exception as error:
            raise BadValue(f"the ONNX head failed on a batch of {rows}: {error}") from None
        if scores.size != rows:
            raise BadValue(f"the ONNX head gave shape {scores.shape} for {rows} rows; it must give one score for each")
        with np.errstate(over="ignore"):
            scores = np.where(np.isfinite(scores), 1 / (1 + np.exp(-scores)) if self._sigmoid else scores, np.nan)
            return scores.astype(np.float32).reshape(rows)


def build(head: Head, inputs: HeadInputs) -> Scorer:
    if "graph" not in head.tensors:
        raise ConfigError("the onnx head lacks its tensor 'graph'")
    graph = _Graph(head.tensors["graph"].tobytes(), head.parsed(_Settings), inputs)
    try:
        graph.warm(1)
    except BadValue as error:
        raise ConfigError(str(error)) from None
    return graph
