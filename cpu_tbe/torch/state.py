"""A live module's tensors, under the names that a snapshot knows them by."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import xxhash

from cpu_tbe.embedding.codec import row_blocks
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe_quant.checkpoints.checkpoint import plain_key


def identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for tied weights."""
    if tensor.layout != torch.strided:
        return (id(tensor),)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def digest(tensor: torch.Tensor) -> str:
    """Of all its bytes, read a block at a time."""
    tensor, state = tensor.detach(), xxhash.xxh3_128(repr((tensor.dtype, tensor.shape)).encode())
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce()
        return digest(tensor.indices()) + digest(tensor.values())
    tensor = torch.atleast_1d(tensor.dequantize() if tensor.is_quantized else tensor)
    for rows in row_blocks(len(tensor), tensor[0].numel()) if tensor.numel() else ():
        block = tensor[rows].cpu().flatten().clone(memory_format=torch.contiguous_format)
        state.update(block.view(torch.uint8).numpy().data)
    return state.hexdigest()


def whole(key: str, tensor: Any) -> torch.Tensor:
    """The plain tensor behind one that TorchRec or FSDP may have sharded."""
    local = tensor
    if hasattr(tensor, "to_local"):
        local = tensor.to_local()
    if hasattr(local, "local_shards"):
        shards = [getattr(shard, "tensor", shard) for shard in local.local_shards()]
        local = shards[0] if len(shards) == 1 else None
    if local is None or local.is_meta or torch.nn.parameter.is_lazy(local) or local.shape != tensor.size():
        raise InvalidInput(
            f"this process does not hold all of tensor {shown(key, 200)}, which is sharded or has no data yet; load "
            "the whole state dict into a plain module, and use that"
        )
    return local


class ModuleState:
    """Its state dict, and the buffers that the state dict leaves out. Nothing is copied."""

    def __init__(self, module: torch.nn.Module) -> None:
        found = dict(module.named_buffers(remove_duplicate=False)) | module.state_dict(keep_vars=True)
        self.tensors: Mapping[str, torch.Tensor] = {
            key: whole(key, value) for key, value in found.items() if isinstance(value, torch.Tensor)
        }
        self._by_plain_key: dict[str, list[str]] = {}
        for key in self.tensors:
            self._by_plain_key.setdefault(plain_key(key), []).append(key)

    def find(self, name: str) -> torch.Tensor | None:
        """By its key, whichever of the two had DDP or torch.compile around it."""
        keys = [name] if name in self.tensors else self._by_plain_key.get(plain_key(name), [])
        return self._only(name, keys)

    def find_by_end(self, name: str) -> torch.Tensor | None:
        """As a config finds a table's tensor."""
        ends = (f".{name}", f".{name}.weight")
        for found in (self.find(name), self.find(f"{name}.weight")):
            if found is not None:
                return found
        return self._only(name, [key for key in self.tensors if plain_key(key).endswith(ends)])

    def _only(self, name: str, keys: Iterable[str]) -> torch.Tensor | None:
        distinct = {identity(self.tensors[key]): key for key in keys}
        if len(distinct) > 1:
            one, other, *_ = distinct.values()
            raise InvalidInput(f"the server's {shown(name, 200)} could be {shown(one, 200)} or {shown(other, 200)}")
        return next((self.tensors[key] for key in distinct.values()), None)
