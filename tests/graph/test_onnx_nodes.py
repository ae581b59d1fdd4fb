"""ONNX's own tests of each operator that the compiler has, from the installed package."""

import functools
import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from cpu_tbe.graph.definition import OWN_ROW, Graph, Input, MixesSamples, Node, Output, Unsupported
from cpu_tbe.graph.ir.functions import DTYPES
from cpu_tbe.graph.ir.interpreter import Interpreter
from cpu_tbe.graph.tracing.operations import OPERATIONS
from cpu_tbe.graph.tracing.trace import Run, trace
from cpu_tbe_quant.onnx_import.source import walk
from tests.graph.exports import THOROUGH, compiled, kind_of, nodes_of

REFUSED = {
    r"(average|max)pool_.*(2d_ceil|ceil_mode_is_True|dilations_use_ref_impl_large)": "windows that stick out",
    r"maxpool_with_argmax": "so are the positions of maxima",
    r"training_dropout|batchnorm_.*training_mode": "training mode",
    r"scan_sum": "opset 8, in which a scan had its own batch axis",
}
# PyTorch refuses these too, and a length of 0 must not read the last step.
CONSTANT_POSITIONS = r"(gather|scatter)_elements_.*(negative_indices|mean)"


def _array(x):
    return (
        onnx.numpy_helper.to_array(x)
        if isinstance(x, onnx.TensorProto)
        else x
        if isinstance(x, list)
        else np.asarray(x)
    )


@functools.cache
def cases():
    """By operator, without 16-bit floats. A function that is spelled out in several operators counts as "several"."""
    with warnings.catch_warnings(action="ignore"):
        everything, found = collect_testcases(), defaultdict(list)
    for case in everything:
        nodes = case.model.graph.node
        inputs, outputs = ([_array(x) for x in side] for side in case.data_sets[0])
        has_operators = all(node.op_type in {*OPERATIONS, "Constant"} and not node.domain for node in walk(nodes))
        if has_operators and all(not isinstance(x, list) and x.dtype in DTYPES for x in inputs + outputs):
            found[nodes[0].op_type if len(nodes) == 1 else "several"].append(Case(case, inputs, outputs))
    return found


class Case:
    def __init__(self, case, inputs, outputs):
        self.name, self.model = case.name.removeprefix("test_"), case.model
        self.given = {value.name: x for value, x in zip(case.model.graph.input, inputs, strict=True)}
        self.expected = {value.name: x for value, x in zip(case.model.graph.output, outputs, strict=True)}

    def graph(self, inputs):
        """Each row of the batch brings the whole of those `inputs`. The others are constants."""
        tensors, before, after, declared = {name: x for name, x in self.given.items() if name not in inputs}, [], [], []
        for name in inputs:
            x = self.given[name]
            declared.append(Input(f"{name} in", kind_of(x), name, list(x.shape)))
            before.append(Node(OWN_ROW, [f"{name} in"], [f"{name} own"]))
            before.append(Node("Cast", [f"{name} own"], [name], {"to": onnx.helper.np_dtype_to_tensor_dtype(x.dtype)}))
        after = [Node("Flatten", [name], [f"{name} out"], {"axis": 0}) for name in self.expected]
        nodes = before + nodes_of(self.model.graph, tensors) + after
        outputs = {name: Output(f"{name} out") for name in self.expected}
        return Graph(
            inputs=declared, nodes=nodes, outputs=outputs, opset=self.model.opset_import[0].version, batch=1
        ), tensors

    def most_inputs(self):
        """All but shapes, axes and the like, which must be known beforehand."""
        found = []
        for name, x in self.given.items():
            if not x.size or (re.match(CONSTANT_POSITIONS, self.name) and name == "indices"):
                continue
            try:
                trace(*self.graph([*found, name]))
                found.append(name)
            except Unsupported:
                assert x.size <= 12, f"{self.name} cannot take {name} at run time"
        return found

    def check(self, results):
        for (name, expected), found in zip(self.expected.items(), results, strict=True):
            tolerance = {"rtol": 1e-3, "atol": 1e-5} if expected.dtype.kind == "f" else {}
            compare = np.testing.assert_allclose if tolerance else np.testing.assert_array_equal
            compare(np.ravel(found), expected.ravel(), err_msg=f"{name} of {self.name}", **tolerance)

    @property
    def is_refused(self):
        return any(re.match(pattern, self.name) for pattern in REFUSED)


# Those that ONNX tests only on sequences, or as parts of other tests, are in the parity tests.
NAMES = sorted(
    name for name in OPERATIONS if onnx.defs.has(name) and "Sequence" not in name.removeprefix("ReverseSequence")
)


@pytest.mark.parametrize("operator", [*NAMES, *["several"] * THOROUGH])
def test_the_interpreter_gives_onnxs_answers(operator):
    assert cases()[operator]
    for case in cases()[operator]:
        if case.is_refused:
            with pytest.raises((Unsupported, MixesSamples)):
                trace(*case.graph([]))
            continue
        for inputs in ([], case.most_inputs()):
            graph, tensors = case.graph(inputs)
            run = Run(graph, tensors, {})
            run.run(graph.nodes)
            for name, expected in case.expected.items():
                assert (run.value(name).shape, run.value(name).dtype) == (expected.shape, expected.dtype), case.name
            row = {f"{name} in": case.given[name] for name in inputs}
            case.check(Interpreter(tensors | row).run(map(run.output, case.expected)))


@pytest.mark.parametrize("operator", [*NAMES, *["several"] * THOROUGH])
def test_the_kernels_give_onnxs_answers(operator):
    for case in cases()[operator] if THOROUGH else cases()[operator][-1:]:
        if case.is_refused or not any(x.size for x in case.expected.values()):
            continue
        # No column takes NaN, an infinity or an unsigned integer past int64.
        inputs = [name for name in case.most_inputs() if (np.abs(case.given[name].astype("f8")) < 2.0**63).all()]
        if inputs:
            rows = {name: np.stack([case.given[name].ravel()] * 2) * 1 for name in inputs}
            case.check(x[1] for x in compiled(*case.graph(inputs), {})(rows))
