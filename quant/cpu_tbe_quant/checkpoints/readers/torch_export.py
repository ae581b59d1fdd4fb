"""Archives from `torch.export.save`. `torch.export.load` would unpickle parts of them without restriction."""

import re
import struct
from dataclasses import replace
from pathlib import Path

import msgspec

from cpu_tbe.errors import shown
from cpu_tbe_quant.checkpoints.checkpoint import Checkpoint
from cpu_tbe_quant.checkpoints.readers.torch_archives import Members
from cpu_tbe_quant.checkpoints.readers.torch_tensors import strided_tensor
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.errors import CheckpointError

_PROGRAM = re.compile(r"([^/]+/)?(models/[^/]+|serialized_exported_program)\.json")
_LISTING = re.compile(r"(data/(?:weights|constants)/)[^/]+_config\.json")
# By their numbers in the archive's schema.
_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64"}
_TYPES |= {12: "bool", 13: "bfloat16"}


class _Number(msgspec.Struct):
    as_int: int


class _Layout(msgspec.Struct):
    dtype: int
    sizes: list[_Number]
    strides: list[_Number]
    storage_offset: _Number


class _Entry(msgspec.Struct):
    path_name: str
    use_pickle: bool
    tensor_meta: _Layout | None = None


class _Listing(msgspec.Struct):
    config: dict[str, _Entry]


def is_exported(members: Members) -> bool:
    return any(map(_PROGRAM.fullmatch, members.names))


def open_exported(path: Path, members: Members) -> Checkpoint:
    try:
        entries = [
            (key, found[1], entry)
            for found in filter(None, map(_LISTING.fullmatch, members.infos))
            for key, entry in msgspec.json.decode(members.read(found[0]), type=_Listing).config.items()
        ]
        if entries and all(_is_plain(entry) for _, _, entry in entries):
            tensors = [_stored(key, members, folder, entry) for key, folder, entry in entries]
            return Checkpoint.of(replace(tensor, position=position) for position, tensor in enumerate(tensors))
    except (msgspec.DecodeError, KeyError, TypeError, ValueError, struct.error) as error:
        raise CheckpointError(f"{path} is damaged: {shown(error, 200)}") from None
    raise CheckpointError(
        f"{path} is a torch.export archive whose weights are pickled; if you trust it, take them out with "
        f'torch.save(torch.export.load({str(path)!r}).state_dict, "weights.pt")'
    )


def _is_plain(entry: _Entry) -> bool:
    return not entry.use_pickle and entry.tensor_meta is not None and entry.tensor_meta.dtype in _TYPES


def _stored(key: str, members: Members, folder: str, entry: _Entry) -> StoredTensor:
    layout, storage = entry.tensor_meta, members.storage(folder + entry.path_name)
    assert layout is not None
    sizes, strides = ([number.as_int for number in numbers] for numbers in (layout.sizes, layout.strides))
    return strided_tensor(key, storage, _TYPES[layout.dtype], layout.storage_offset.as_int, sizes, strides)
