"""The head of an imported model: its whole graph for the compiler, or its lookups and then the rest as ONNX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, helper

from cpu_tbe.graph.definition import Graph, Output
from cpu_tbe.model.heads import Head
from cpu_tbe.model.heads.imported import Fallback, Imported, imported_head
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.onnx_import.columns import Wiring
from cpu_tbe_quant.onnx_import.sizes import Sizes
from cpu_tbe_quant.onnx_import.source import Source, needed, reads
from cpu_tbe_quant.onnx_import.survey import Engine, Survey
from cpu_tbe_quant.onnx_import.writing import declared, native_nodes, onnx_model, tensors_read

_LARGEST_INSIDE = 1 << 20  # bytes of a constant that goes in the ONNX model itself
_LEAST_DIM_TO_TELL, _SPECIAL_ROWS = 3, 4


def _has_copy(source: Source, tensors: Mapping[str, Array], table: str) -> bool:
    """Under its own name; or as an exporter folds it: transposed, scaled or normalised, less a few rows at its ends."""
    stored = source.tensors[table].as_matrix()
    count, dim = stored.shape
    matrices = (x.squeeze() for x in tensors.values() if x.dtype == np.float32 and x.squeeze().ndim == 2)
    for copy in (side for x in matrices for side in (x, x.T)):
        if copy.shape[1] == dim >= _LEAST_DIM_TO_TELL and 0 <= count - len(copy) <= _SPECIAL_ROWS:
            probes = np.arange(1, 4) * len(copy) // 4
            for first in range(count - len(copy) + 1):
                rows = stored.rows(probes + first).reshape(-1, dim).astype(np.float64)
                squares = (rows * copy[probes]).sum(1) ** 2, (rows**2).sum(1) * (copy[probes].astype("f8") ** 2).sum(1)
                if squares[1].any() and np.allclose(*squares, 1e-4, 0):
                    return True
    return table in tensors


@dataclass(frozen=True)
class HeadPlan:
    sizes: Sizes
    survey: Survey
    tables: Mapping[str, str]  # by tensor
    engine: Engine
    state: Mapping[str, str]  # as in `Imported`

    def head(self, source: Source, wiring: Wiring) -> Head:
        nodes, outputs = list(wiring.nodes), dict(source.outputs)
        for name, output in self.sizes.outputs.items():
            if axis := output.batch_axis:
                order = [axis, *(other for other in range(output.axes) if other != axis)]
                nodes.append(helper.make_node("Transpose", [outputs[name]], [source.fresh(name)], perm=order))
                outputs[name] = nodes[-1].output[0]
        if self.engine.reason is not None:
            return self._with_onnxruntime(source, wiring, nodes, outputs, self.engine.reason)
        return self._head(source, wiring, nodes, {name: Output(value) for name, value in outputs.items()}, {})

    def _head(
        self,
        source: Source,
        wiring: Wiring,
        protos: Sequence[NodeProto],
        outputs: dict[str, Output],
        others: Mapping[str, Array],
        fallback: tuple[Fallback, bytes] | None = None,
    ) -> Head:
        lookups = {output: self.tables[tensor] for output, tensor in self.survey.lookups.items()}
        nodes = native_nodes(source, protos, lookups)
        tensors = tensors_read(source, nodes, [output.value for output in outputs.values()]) | dict(others)
        for name in source.parameters & tensors.keys():
            if np.isnan(tensors[name]).any():
                raise CheckpointError(f"{source.tensors[name]} holds NaN; weights must be numbers")
        lengths = {size for input in wiring.inputs for size in input.shape}
        graph = Graph(
            inputs=wiring.inputs,
            nodes=nodes,
            outputs=outputs,
            weights=[name for name, x in tensors.items() if name in source.parameters and np.isfinite(x).all()],
            lengths={name: length for name, length in self.sizes.signature.lengths.items() if name in lengths},
            opset=source.opsets[""],
            batch=self.engine.batch,
        )
        known = {*self.tables, *graph.weights}
        settings = Imported(
            outputs={name: output.width for name, output in self.sizes.outputs.items()},
            onnxruntime=fallback[0] if fallback else None,
            tables=dict(self.tables),
            copied=tuple(table for tensor, table in self.tables.items() if _has_copy(source, tensors, tensor)),
            state={key: name for key, name in self.state.items() if name in known},
        )
        return imported_head(graph, tensors, settings, fallback[1] if fallback else None)

    def _with_onnxruntime(
        self, source: Source, wiring: Wiring, nodes: Sequence[NodeProto], outputs: Mapping[str, str], reason: str
    ) -> Head:
        signature = self.sizes.signature
        feeds = self.survey.batch_axes | {input.name: 0 for input in wiring.inputs if input.kind == "pooled"}
        rest = needed(nodes, outputs.values(), feeds)
        read = dict.fromkeys([*(name for node in rest for name in reads(node)), *outputs.values()])
        feeds = {name: axis for name, axis in feeds.items() if name in read}
        shapes = {x.name: [None, *(None if isinstance(size, str) else size for size in x.shape)] for x in wiring.inputs}
        dtypes = dict.fromkeys(feeds, np.dtype(np.float32)) | wiring.dtypes
        inputs = [declared(name, dtype, shapes.get(name)) for name, dtype in dtypes.items() if name in read]
        tensors = {name: source.array(name) for name in read if name in source.tensors}
        external = {name: x for name, x in tensors.items() if name in source.parameters or x.nbytes > _LARGEST_INSIDE}
        inside = {name: x for name, x in tensors.items() if name not in external}
        model, names = onnx_model(source, rest, inputs, outputs.values(), inside, external)
        batch = self.engine.batch if signature.batch or signature.shared else None
        named = dict(zip(outputs, names, strict=True))
        fallback = Fallback(
            reason=reason, outputs=named, weights=tuple(external), batch=batch, fewest=self.sizes.fewest
        )
        fed = {name: Output(name, axis) for name, axis in feeds.items()}
        return self._head(source, wiring, needed(nodes, feeds), fed, external, (fallback, model))
