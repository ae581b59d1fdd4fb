"""PyTorch's .pt files, through its weights-only loader, so that none of a checkpoint's code can run."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import IO, Any

from cpu_tbe.arrays import Array
from cpu_tbe.errors import shown
from cpu_tbe.quant.checkpoint import Checkpoint, StoredTensor
from cpu_tbe.quant.errors import CheckpointError

Trail = tuple[str, ...]  # the keys that lead to a value through nested dicts

_STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "app")
_OPTIMIZER = re.compile(r"opt(im(izers?)?)?(_states?(_dict)?)?")
_MAX_DEPTH = 16
_SUB_BYTE = {"UInt4Tensor": "int4", "UInt2Tensor": "int2"}  # TorchRec's wrappers around a uint8 `elem`
# Trainers save these beside the weights. Each is read as a placeholder, and its own code is never called.
_IGNORED = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"pathlib.{module}{kind}Path" for module in ("", "_local.") for kind in ("Posix", "Windows")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace", "datetime.datetime"),
)


class Placeholder:
    """Stands for a pickled object that we have no use for, and keeps only its state."""

    state: Any = None

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class PlaceholderReader(pickle.Unpickler):
    """Imports nothing: every class or function that the file names becomes a placeholder that knows its name."""

    def find_class(self, module: str, name: str) -> Any:
        return tuple if (module, name) == ("torch", "Size") else type(name, (Placeholder,), {})


def import_torch(path: Path) -> Any:
    try:
        import torch
    except ImportError:
        raise CheckpointError(
            f"reading {path} needs PyTorch: pip install 'cpu-tbe[torch]', or save the weights as safetensors"
        ) from None
    return torch


@cache
def _stand_ins(torch: Any) -> list[tuple[type, str]]:
    """Classes to load in place of those that the weights-only loader does not know."""
    methods = {"__torch_dispatch__": classmethod(lambda *arguments, **options: NotImplemented)}
    wrappers = [(type(name, (torch.Tensor,), methods), f"torchrec.tensor_types.{name}") for name in _SUB_BYTE]
    return wrappers + [(Placeholder, name) for name in _IGNORED]


def _is_utf_8(path: Path) -> bool:
    """torch can map no file by any other name."""
    return bytes(path) == str(path).encode(errors="replace")


def load_weights(torch: Any, source: Path | IO[bytes], what: str) -> Any:
    mapped = isinstance(source, Path) and _is_utf_8(source) and zipfile.is_zipfile(source)
    try:
        with torch.serialization.safe_globals(_stand_ins(torch)), warnings.catch_warnings(action="ignore"):
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"loading it would run {shown(named[1])}" if named else "it is damaged, or holds more than weights"
        raise CheckpointError(f"cannot read {what}: {cause}; save model.state_dict() alone") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = shown(str(error).partition("\n")[0], 200)
        raise CheckpointError(f"cannot read {what}: it is cut short, damaged or not a state dict: {cause}") from None


def type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(torch: Any, tensor: Any) -> Array:
    """As `StoredTensor.read` gives it."""
    tensor = tensor.elem if type(tensor).__name__ in _SUB_BYTE else tensor
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    array: Array = (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return array


def unwrap(trails: list[Trail]) -> tuple[dict[Trail, str], dict[str, str]]:
    """The keys of the model's own tensors, and the other parts of a trainer's checkpoint with why they are left out."""
    depth, inside = 0, trails
    while wrapper := next((key for key in _STATE_KEYS if any(t[depth:-1][:1] == (key,) for t in inside)), None):
        inside, depth = [trail for trail in inside if trail[depth:-1][:1] == (wrapper,)], depth + 1
    keys = {t: ".".join(t[depth:]) for t in inside if not (t[depth + 1 :] and _OPTIMIZER.fullmatch(t[depth]))}
    others = (".".join(t[: depth + 1]) + (".*" if t[depth + 1 :] else "") for t in trails if t not in keys)
    return keys, dict.fromkeys(others, "outside the model's state")


def leaves(loaded: Any, kind: type, path: Path) -> dict[Trail, Any]:
    """The values of one kind in nested dicts and lists."""
    seen: set[int] = set()

    def walk(value: Any, trail: Trail) -> Iterator[tuple[Trail, Any]]:
        if isinstance(value, kind):
            yield trail or (path.stem,), value
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            if len(trail) > _MAX_DEPTH:
                raise CheckpointError(f"{path} nests more than {_MAX_DEPTH} deep")
            seen.add(id(value))  # a pickle can hold itself
            for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from walk(inner, (*trail, str(key)))

    return dict(walk(loaded, ()))


def open_state_dict(path: Path) -> Checkpoint:
    torch = import_torch(path)
    tensors = leaves(load_weights(torch, path, str(path)), torch.Tensor, path)
    keys, left_out = unwrap(list(tensors))
    return Checkpoint.of((_stored(torch, key, tensors[trail]) for trail, key in keys.items()), left_out)


def _stored(torch: Any, key: str, tensor: Any) -> StoredTensor:
    packed_as = _SUB_BYTE.get(type(tensor).__name__)
    tensor = getattr(tensor, "elem", None) if packed_as else tensor
    if tensor is None or tensor.is_meta:
        raise CheckpointError(f"tensor {shown(key, 200)} has no data: the model was saved from the meta device")
    dtype = "float32" if tensor.is_quantized else type_name(tensor.dtype)
    dtype = dtype if tensor.layout == torch.strided else f"sparse {dtype}"
    nbytes = tensor.numel() * tensor.element_size()
    return StoredTensor(key, dtype, tuple(tensor.shape), nbytes, lambda: [to_numpy(torch, tensor)], packed_as)
