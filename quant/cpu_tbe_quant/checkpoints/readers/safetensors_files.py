"""Safetensors checkpoints: one file, or shards with or without an index."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cpu_tbe.datafiles.text import read_text
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.snapshot.tensor_file import read_header
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor, read_rows
from cpu_tbe_quant.errors import CheckpointError

_SHARD = re.compile(r"(.*)-(\d+)-of-(\d{1,5})\.safetensors")
_NOT_IN_NUMPY = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0"}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


def open_safetensors(path: Path) -> list[StoredTensor]:
    file = np.memmap(path, np.uint8, "r") if path.stat().st_size else np.empty(0, np.uint8)
    try:
        header = read_header(file)
    except InvalidInput as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    tensors = []
    for key, entry in header.entries.items():
        dtype, (start, stop) = header.tensor(file, key).dtype, entry.data_offsets
        read = partial(read_rows, lambda: path.open("rb"), header.size + start, key, dtype, entry.shape)
        tensors.append(StoredTensor(key, _NOT_IN_NUMPY.get(entry.dtype, dtype.name), entry.shape, stop - start, read))
    return _with_tied(tensors, header.metadata)


def _with_tied(tensors: list[StoredTensor], metadata: Mapping[str, object]) -> list[StoredTensor]:
    """`save_model` stores a shared tensor once, and maps its other names to that one in the metadata."""
    stored = {tensor.saved_as or tensor.key: tensor for tensor in tensors}
    tied = {name: kept for name, kept in metadata.items() if isinstance(kept, str) and kept in stored}
    return tensors + [replace(stored[kept], key=name, saved_as="") for name, kept in tied.items() if name not in stored]


def open_shards(paths: Sequence[Path]) -> list[StoredTensor]:
    """A name such as model-00001-of-00003.safetensors brings in the rest of its set, which must be whole."""
    files = set(paths)
    for path in paths:
        if shard := _SHARD.fullmatch(path.name):
            stem, digits, count = shard.groups()
            names = [f"{stem}-{number:0{len(digits)}}-of-{count}.safetensors" for number in range(int(count) + 1)]
            files.update(map(path.with_name, names[:-1] if path.with_name(names[0]).exists() else names[1:]))
    return [tensor for path in sorted(files) for tensor in open_safetensors(path)]


def open_index(path: Path, open_shard: Callable[[Path], Iterable[StoredTensor]]) -> list[StoredTensor]:
    """Shards as Hugging Face lists them, which may also be PyTorch's files."""
    try:
        index = msgspec.json.decode(read_text(path), type=_Index)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not an index of shards: {error}") from None
    shards: dict[str, dict[str, StoredTensor]] = {}
    for key, name in index.weight_map.items():
        if name not in shards:
            if Path(name).name != name or not name.isprintable() or not (path.parent / name).is_file():
                raise CheckpointError(f"tensor {shown(key, 200)} is in {shown(name)}, which is not beside {path}")
            shards[name] = {tensor.saved_as or tensor.key: tensor for tensor in open_shard(path.parent / name)}
        if key not in shards[name]:
            raise CheckpointError(f"{path} puts tensor {shown(key, 200)} in {shown(name)}, which lacks it")
    return _with_tied([shards[name][key] for key, name in index.weight_map.items()], index.metadata or {})
