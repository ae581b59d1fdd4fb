"""The source in onnxruntime, with an excerpt in place of each table, so that tables of any size take little memory."""

import mmap
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.onnx_runtime import import_onnxruntime, open_session
from cpu_tbe.system.arrays import Array, Floats, Ints
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.onnx_import.signature import Signature
from cpu_tbe_quant.onnx_import.source import Source, bodies, needed, reads
from cpu_tbe_quant.onnx_import.writing import declared, onnx_model

MAX_SECONDS = 30  # for one run
MAX_WORKING_BYTES = 4 << 30
_UNREAD = 0.37  # in every row that is not in the excerpt; not zero, so that reading one shows


class SourceFailed(Exception):
    """The source does not take these inputs."""


@cache
def _limit_memory() -> None:
    """Only the sessions that ask for this allocator get it."""
    runtime = import_onnxruntime()
    memory = runtime.OrtMemoryInfo("Cpu", runtime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, runtime.OrtMemType.DEFAULT)
    runtime.create_and_register_allocator(memory, runtime.OrtArenaCfg({"max_mem": MAX_WORKING_BYTES}))


class Reference:
    """Computes `values`. `lookups` has the tensor of each Gather that is to read an excerpt, by its output."""

    def __init__(self, source: Source, signature: Signature, lookups: Mapping[str, str], values: Sequence[str]) -> None:
        self._source, self._lookups = source, lookups
        self._excerpts: dict[str, tuple[str, str]] = {}  # a tensor -> the inputs for each id's place, and for the rows
        nodes = self._rewritten(needed(source.nodes, values))
        read = dict.fromkeys([*(name for node in nodes for name in reads(node)), *values])
        tensors = {name: source.array(name) for name in read if name in source.tensors}
        self.weights = {name: x for name, x in tensors.items() if name in source.parameters}
        inside = {name: x for name, x in tensors.items() if name not in self.weights}
        self._fed: dict[str, Array] = {}
        self.use_rows({table: (np.empty(0, np.int64), np.empty(0, np.float32)) for table in self._excerpts})
        self._inputs = [name for name in signature.inputs if name in read]
        inputs = [declared(name, signature.inputs[name].dtype) for name in self._inputs]
        inputs += [declared(name, x.dtype) for name, x in (self.weights | self._fed).items()]
        model, self._outputs = onnx_model(source, nodes, inputs, values, inside, {})
        _limit_memory()
        try:
            self._session: Any = open_session(model, 1, optimize=False, shared_allocator=True)
        except ConfigError as error:
            raise CheckpointError(f"{error}. So the export is at fault, and nothing can be compared with it") from None

    def _rewritten(self, nodes: Sequence[NodeProto]) -> list[NodeProto]:
        """Each lookup first finds its ids' places, so that one outside the table still fails."""
        written = []
        for node in nodes:
            if table := self._lookups.get(node.output[0]):
                fresh = self._source.fresh
                places, rows = self._excerpts.setdefault(table, (fresh("places"), fresh("rows")))
                written.append(helper.make_node(node.op_type, [places, node.input[1]], [found := fresh("found")]))
                written.append(helper.make_node("Gather", [rows, found], node.output))
                continue
            written.append(copy := NodeProto())
            copy.CopyFrom(node)
            for body in bodies(copy):
                inner = self._rewritten(body.node)
                del body.node[:]
                body.node.extend(inner)
        return written

    def use_rows(self, excerpts: Mapping[str, tuple[Ints, Floats]]) -> None:
        """Some ids of each tensor, and their rows."""
        for table, (ids, rows) in excerpts.items():
            if table in self._excerpts:
                (count, *shape), names = self._source.tensors[table].shape, self._excerpts[table]
                places = np.frombuffer(mmap.mmap(-1, 4 * count, access=mmap.ACCESS_COPY), np.int32)  # lazily zero
                places[ids] = np.arange(1, len(ids) + 1)
                unread = np.full((1, *shape), _UNREAD, np.float32)
                self._fed |= zip(names, (places, np.concatenate([unread, rows.reshape(-1, *shape)])), strict=True)

    def __call__(self, tensors: Mapping[str, Array]) -> list[Any]:
        options = import_onnxruntime().RunOptions()
        options.log_severity_level = 4  # errors are raised
        timer = threading.Timer(MAX_SECONDS, setattr, (options, "terminate", True))
        timer.start()
        try:
            given = {name: tensors[name] for name in self._inputs} | self.weights | self._fed
            return list(self._session.run(self._outputs, given, options))
        except Exception as error:  # onnxruntime's errors share no base class
            if options.terminate:
                raise CheckpointError(f"the model runs for over {MAX_SECONDS} seconds on one batch") from None
            raise SourceFailed(str(error)) from None
        finally:
            timer.cancel()
