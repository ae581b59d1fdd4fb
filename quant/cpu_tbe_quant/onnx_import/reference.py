"""The source in onnxruntime. Of its tables only some rows are loaded, so that they may have any size."""

import math
import threading
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import numpy as np

from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.onnx_runtime import import_onnxruntime, open_session
from cpu_tbe.system.arrays import Array, Ints
from cpu_tbe.system.memory import allocate_scattered
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.onnx_import.signature import Signature
from cpu_tbe_quant.onnx_import.source import Source, reads
from cpu_tbe_quant.onnx_import.writing import declared, onnx_model

MAX_SECONDS = 30  # for one run
MAX_WORKING_BYTES = 4 << 30


class SourceFailed(Exception):
    """The source does not take these inputs."""


@cache
def _limit_memory() -> None:
    """Only the sessions that ask for this allocator get it."""
    runtime = import_onnxruntime()
    memory = runtime.OrtMemoryInfo("Cpu", runtime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, runtime.OrtMemType.DEFAULT)
    runtime.create_and_register_allocator(memory, runtime.OrtArenaCfg({"max_mem": MAX_WORKING_BYTES}))


class Reference:
    """The float tensors among `tables` are zeros, but for the rows that `use_rows` is given."""

    def __init__(self, source: Source, signature: Signature, tables: Collection[str]) -> None:
        nodes, values = source.nodes, list(source.outputs.values())
        read = dict.fromkeys([*(name for node in nodes for name in reads(node)), *values])
        self._tables = {}
        for name in filter(source.is_float, read.keys() & tables):
            shape, dtype = source.tensors[name].shape, source.dtype(name)
            self._tables[name] = allocate_scattered(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
        weights = (name for name in read if name in source.parameters and name not in self._tables)
        self.weights = {name: source.array(name) for name in weights if source.dtype(name) == np.float32}
        self._inputs = [name for name in signature.inputs if name in read]
        inputs = [declared(name, signature.inputs[name].dtype) for name in self._inputs]
        inputs += [declared(name, x.dtype) for name, x in (self.weights | self._tables).items()]
        model, self._outputs = onnx_model(source, nodes, inputs, values)
        _limit_memory()
        try:
            self._session: Any = open_session(model, 1, optimize=False, shared_allocator=True)
        except ConfigError as error:
            raise CheckpointError(
                f"{str(error).rstrip('.')}. The import is proven against onnxruntime, so export a model that it runs"
            ) from None

    def use_rows(self, excerpts: Mapping[str, tuple[Ints, Array]]) -> None:
        """Some ids of each tensor, and their rows."""
        for name in excerpts.keys() & self._tables.keys():
            ids, rows = excerpts[name]
            self._tables[name][ids] = rows.reshape(-1, *self._tables[name].shape[1:])

    def __call__(self, tensors: Mapping[str, Array]) -> list[Any]:
        options = import_onnxruntime().RunOptions()
        options.log_severity_level = 4  # errors are raised
        timer = threading.Timer(MAX_SECONDS, setattr, (options, "terminate", True))
        timer.start()
        try:
            given = {name: tensors[name] for name in self._inputs} | self.weights | self._tables
            return list(self._session.run(self._outputs, given, options))
        except Exception as error:  # onnxruntime's errors share no base class
            if options.terminate:
                raise CheckpointError(f"the model runs for over {MAX_SECONDS} seconds on one batch") from None
            raise SourceFailed(str(error)) from None
        finally:
            timer.cancel()
