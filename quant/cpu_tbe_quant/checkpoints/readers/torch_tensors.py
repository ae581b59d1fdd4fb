"""PyTorch's tensors, built by its weights-only loader so that none of a checkpoint's code can run."""

import io
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from cpu_tbe.errors import shown
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.checkpoints.readers.pickles import Placeholder, Reference, pickle_again
from cpu_tbe_quant.checkpoints.readers.torch_archives import Storage
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage

_SAFE_SINCE = (2, 10)


def import_torch(path: Path) -> ModuleType:
    try:
        import torch
    except ImportError:
        raise CheckpointError(
            f"reading {path} needs PyTorch: pip install 'cpu-tbe[torch]', or save the weights as safetensors"
        ) from None
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _SAFE_SINCE:
        raise CheckpointError(
            f"reading {path} needs PyTorch 2.10 or later: in {torch.__version__}, a crafted checkpoint can run code "
            "even in the weights-only loader (CVE-2026-24747). Upgrade it, or save the weights as safetensors"
        )
    return cast(ModuleType, torch)


def load_weights(torch: ModuleType, content: bytes, what: str, map_location: object = "cpu") -> "Tensor":
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(io.BytesIO(content), map_location, weights_only=True, mmap=False)
    except Exception as error:  # a damaged pickle can raise nearly anything
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise CheckpointError(f"cannot read {what}: loading it would run {shown(named[1])}") from None
        cause = shown(str(error).partition("\n")[0], 200)
        raise CheckpointError(f"cannot read {what}: PyTorch's weights-only loader refuses it: {cause}") from None


def build_tensor(torch: ModuleType, pickled: Placeholder, storages: Mapping[str, Storage], key: str) -> StoredTensor:
    """One tensor of an archive, over the archive's mapped bytes.

    The loader takes only pickle protocol 2, and refuses a whole file for one unknown object beside the weights. So it
    gets a small archive with this tensor alone, whose storages are empty, and `map_location` hands it the real ones.
    """
    names: list[str] = []

    def emptied(value: Any) -> Any:
        if isinstance(value, Reference):
            names.append(value.id[2])
            return Reference(("storage", value.id[1], str(len(names)), value.id[2], 0))
        if isinstance(value, Placeholder):
            return type(value)(*emptied(value.arguments))
        return tuple(map(emptied, value)) if isinstance(value, tuple) and len(value) < 100 else value

    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("tensor/data.pkl", pickle_again(emptied(pickled)))
        archive.writestr("tensor/version", "3")
        for number in range(len(names)):
            archive.writestr(f"tensor/data/{number + 1}", "")
    what = f"tensor {shown(key, 200)}"
    tensor = load_weights(torch, content.getvalue(), what, lambda _empty, name: untyped(torch, storages[name]))
    return stored_tensor(torch, key, tensor, [storages[name] for name in names])


def untyped(torch: ModuleType, storage: Storage) -> "UntypedStorage":
    with warnings.catch_warnings(action="ignore"):  # that the mapping is read-only; nothing writes to it
        return torch.from_numpy(storage.data).untyped_storage()


def stored_tensor(torch: ModuleType, key: str, tensor: "Tensor", storages: Sequence[Storage]) -> StoredTensor:
    if tensor.is_meta:
        raise CheckpointError(f"tensor {shown(key, 200)} has no data: the model was saved from the meta device")
    if tensor.is_nested:
        raise CheckpointError(f"tensor {shown(key, 200)} is a nested tensor, which has no one shape; save without it")

    def read() -> Iterator[Array]:
        if not all(storage.is_intact for storage in storages):
            raise CheckpointError(f"tensor {shown(key, 200)} is damaged: its checksum does not match")
        yield to_numpy(torch, tensor)

    dtype = "float32" if tensor.is_quantized else type_name(tensor.dtype)
    dtype = dtype if tensor.layout == torch.strided else f"sparse {dtype}"
    return StoredTensor(key, dtype, tuple(tensor.shape), tensor.numel() * tensor.element_size(), read)


def type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(torch: ModuleType, tensor: "Tensor") -> Array:
    """As `StoredTensor.read` gives it."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    array: Array = (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return array
