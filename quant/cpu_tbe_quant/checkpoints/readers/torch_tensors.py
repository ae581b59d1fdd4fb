"""PyTorch's tensors, as NumPy's views of an archive's bytes. PyTorch is not needed, and no checkpoint's code runs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cpu_tbe.errors import shown
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.checkpoints.readers.pickles import Placeholder
from cpu_tbe_quant.checkpoints.readers.torch_archives import STORAGE_TYPES, Storage
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor, item_type
from cpu_tbe_quant.errors import CheckpointError

_SUB_BYTE_BITS = {"QUInt4x2Storage": 4, "QUInt2x4Storage": 2}
_UNREAD = {
    "_rebuild_meta_tensor_no_storage": "has no data: the model was saved from the meta device",
    "_rebuild_nested_tensor": "is a nested tensor, which has no one shape; save without it",
}


def strided_tensor(
    key: str, storage: Storage, dtype: str, first: int, shape: Sequence[int], strides: Sequence[int]
) -> StoredTensor:
    """`first` and `strides` count items. NumPy checks that they stay inside the storage."""
    kind = item_type(dtype)
    start, steps = first * kind.itemsize if all(shape) else 0, [stride * kind.itemsize for stride in strides]
    values = np.ndarray(shape, kind, storage.data, start, steps)

    def read() -> Iterator[Array]:
        if not storage.is_intact:
            raise CheckpointError(f"tensor {shown(key, 200)} is damaged: its checksum does not match")
        yield values

    return StoredTensor(key, dtype, values.shape, values.nbytes, read)


def build_tensor(pickled: Placeholder, storages: Mapping[str, Storage], key: str) -> StoredTensor:
    """From a call of one of the `_rebuild` functions of `torch._utils`."""

    def sparse() -> Iterator[Array]:
        raise CheckpointError(f"tensor {shown(key, 200)} is sparse; save it after to_dense()")

    def inner(part: Any) -> Array:
        return build_tensor(part, storages, key).values() if isinstance(part, Placeholder) else np.array(part)

    match name := pickled.path.rpartition(".")[2], pickled.arguments:
        case "_rebuild_device_tensor_from_cpu_tensor", (data, *_):
            return build_tensor(data, storages, key)
        case "_rebuild_sparse_tensor", (_, parts):
            shape = next(part for part in parts if isinstance(part, tuple))
            return StoredTensor(key, "sparse", shape, math.prod(shape), sparse)
        case "_rebuild_tensor_v3", (storage, first, shape, strides, _, _, dtype):
            return strided_tensor(key, storages[storage.key], dtype.__name__, first, shape, strides)
        case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, first, shape, strides, *rest) if not any(rest[2:]):
            return strided_tensor(key, storages[storage.key], STORAGE_TYPES[storage.kind], first, shape, strides)
        case "_rebuild_qtensor", (storage, first, shape, strides, (_, scales, zeros, *axis), *_):
            data = storages[storage.key]
            if bits := _SUB_BYTE_BITS.get(storage.kind):
                data = data.unpacked(bits)
            codes = strided_tensor(key, data, STORAGE_TYPES[storage.kind], first, shape, strides)
            along = [size if [at] == axis else 1 for at, size in enumerate(shape)]
            scale, zero = (inner(part).astype(np.float32).reshape(along) for part in (scales, zeros))
            return replace(codes, dtype="float32", read=lambda: [(codes.values().astype(np.float32) - zero) * scale])
    why = _UNREAD.get(name, f"was saved by {shown(name)}, in a form that is not read; save a plain copy of it")
    raise CheckpointError(f"tensor {shown(key, 200)} {why}")
