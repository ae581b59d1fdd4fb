"""A module as either of PyTorch's exporters writes it."""

import io
import warnings

import onnx
import torch


def exported(module, example, exporter, lengths=None, fixed_batch=False):
    """`example` has the inputs by name, and `lengths` a name for the second axis of some."""
    axes = {name: ({} if fixed_batch else {0: "batch"}) for name in example}
    for name, length in (lengths or {}).items():
        axes[name][1] = length
    arguments = module.eval(), tuple(torch.as_tensor(x) for x in example.values())
    with warnings.catch_warnings(action="ignore"):
        if exporter == "script":
            file = io.BytesIO()
            torch.onnx.export(*arguments, file, dynamo=False, input_names=list(example), dynamic_axes=axes)
            return onnx.load_from_string(file.getvalue())
        shapes = [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values()]
        options = {"dynamic_shapes": shapes, "optimize": exporter != "raw export", "verbose": False}
        model = torch.onnx.export(*arguments, input_names=list(example), **options).model_proto
    for value in model.graph.input:
        for axis, name in axes[value.name].items():
            value.type.tensor_type.shape.dim[axis].dim_param = name
    return model
