"""A module as an ONNX graph whose weights stay where they are, under the names of its state dict."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx
import torch

from cpu_tbe.embedding.codec import row_blocks
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.system.arrays import Array
from cpu_tbe.torch.branches import shortcuts
from cpu_tbe.torch.flat_module import FlatModule
from cpu_tbe.torch.state import identity
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.onnx_import.files import DTYPES
from cpu_tbe_quant.onnx_import.source import Source, read_source

_OPSET = 18  # which both exporters write without converting
_CODES = {getattr(torch, name): code for code, name in DTYPES.items()}


class ExportFailed(InvalidInput):
    """A module that PyTorch cannot export."""


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters print whole graphs when they fail, and the next one may well succeed."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except InvalidInput:
        raise
    except Exception as error:  # the exporters wrap whatever the model raised
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise ExportFailed(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}") from None
    finally:
        logging.disable(level)


def _names(count: int, kind: str) -> list[str]:
    return [f"{kind}.{number}" for number in range(count)]


def with_dynamo(flat: FlatModule) -> onnx.ModelProto:
    """Without its optimizer, which would fold weights together and copy them.

    It fails on a branch by values, but takes one by a length as the example did.
    """
    if flat.dynamic:
        shortcuts(flat)
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in flat.free_axes.values())
    with _quietly():
        program = torch.onnx.export(
            flat,
            tuple(flat.example.values()),
            input_names=_names(len(flat.example), "input"),
            dynamic_shapes=(shapes,),
            opset_version=_OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        # Keras reaches its weights past the module's attributes, so the exporter takes them for constants.
        own = {identity(x): name for name, x in _tensors(flat).items()}
        for name, x in program.exported_program.constants.items():
            if isinstance(x, torch.Tensor) and identity(x) in own and name in program.model.graph.initializers:
                constant = program.model.graph.initializers.pop(name)
                constant.name = own[identity(x)]
        for name in _tensors(flat).keys() & program.model.graph.initializers.keys():
            del program.model.graph.initializers[name]
        return program.model_proto


def with_torchscript(flat: FlatModule) -> onnx.ModelProto:
    names, file = _names(len(flat.example), "input"), io.BytesIO()
    with shortcuts(flat), _quietly():
        torch._C._jit_set_onnx_log_enabled(False)  # or a failure prints its graph, past Python's streams
        torch.onnx.export(
            flat,
            tuple(flat.example.values()),
            file,
            input_names=names,
            dynamic_axes={name: axes for name, axes in zip(names, flat.free_axes.values(), strict=True) if axes},
            opset_version=_OPSET,
            dynamo=False,
            export_params=False,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
        )
    return onnx.load_from_string(file.getvalue())


EXPORTERS: dict[str, Callable[[FlatModule], onnx.ModelProto]] = {
    "torch.export": with_dynamo,
    "TorchScript": with_torchscript,
}


def _tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def _stored(key: str, tensor: torch.Tensor) -> StoredTensor:
    """Read a block at a time, wherever the tensor is."""
    if tensor.is_meta or tensor.is_quantized or tensor.dtype not in _CODES:
        raise InvalidInput(f"tensor {shown(key, 200)} is quantized, of an unusual type, or has no data")

    def take(rows: Array | slice) -> Array:
        part = torch.atleast_1d(tensor.detach())[rows].cpu()
        return np.asarray(part.view(torch.uint16) if part.dtype == torch.bfloat16 else part)

    def read() -> Iterator[Array]:
        count = len(torch.atleast_1d(tensor))
        return map(take, row_blocks(count, max(1, tensor.numel() // count)))

    return StoredTensor(key, DTYPES[_CODES[tensor.dtype]], tuple(tensor.shape), tensor.nbytes, read, take=take)


def source_of(model: onnx.ModelProto, flat: FlatModule, outer: torch.nn.Module) -> tuple[Source, Mapping[str, str]]:
    """Also gives, for each key of the state dict of `outer`, the name of its tensor there."""
    state = {key: x for key, x in outer.state_dict(keep_vars=True).items() if isinstance(x, torch.Tensor)}
    keys: dict[object, str] = {}
    for key, tensor in (*state.items(), *_tensors(outer).items()):
        keys.setdefault(identity(tensor), key)
    given = {name: _stored(keys[identity(x)], x) for name, x in _tensors(flat).items()}
    inputs = _names(len(flat.example), "input")
    del model.graph.input[:]  # an exporter leaves out those that are not used, and names the batch axis as it likes
    for name, x, axes in zip(inputs, flat.example.values(), flat.free_axes.values(), strict=True):
        shape = [axes.get(axis, size) for axis, size in enumerate(x.shape)]
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, _CODES.get(x.dtype, 0), shape))
    source = read_source(model, None, dict(zip(inputs, flat.example, strict=True)), given)
    values = [source.resolved[value.name] for value in model.graph.output]
    source = replace(source, outputs=dict(zip(flat.outputs, values, strict=True)))
    names = {tensor.key: source.resolved[name] for name, tensor in given.items()}
    return source, {key: names[first] for key, x in state.items() if (first := keys[identity(x)]) in names}
