"""torch.distributed.checkpoint folders. PyTorch's reader would unpickle their metadata without restriction."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cpu_tbe.errors import Error, shown
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.checkpoints.checkpoint import Checkpoint
from cpu_tbe_quant.checkpoints.readers.pickles import PlaceholderReader
from cpu_tbe_quant.checkpoints.readers.torch_archives import Members, read_zip
from cpu_tbe_quant.checkpoints.readers.torch_files import model_state
from cpu_tbe_quant.checkpoints.readers.torch_tensors import build_tensor
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor, item_type
from cpu_tbe_quant.errors import CheckpointError


@dataclass(frozen=True)
class _Chunk:
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    path: Path
    offset: int
    length: int


def open_distributed(folder: Path) -> Checkpoint:
    if not (folder / ".metadata").exists():
        raise CheckpointError(f"{folder} lacks its .metadata file: the save did not finish, or a copy skipped it")
    try:
        with (folder / ".metadata").open("rb") as file:
            metadata = PlaceholderReader(file).load().state
        entries = {key: item.state for key, item in metadata["state_dict_metadata"].items() if item.state}
        places = {(at.state["fqn"], at.state.get("offset")): to.state for at, to in metadata["storage_data"].items()}
        trails = {tuple(map(str, (metadata["planner_data"] or {}).get(key, [key]))): key for key in entries}
        return model_state(
            list(trails), lambda trail, key: _stored(folder, key, trails[trail], entries, places), in_order=False
        )
    except (Error, OSError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise CheckpointError(f"{folder / '.metadata'} is cut short or damaged: {shown(error, 200)}") from None


def _stored(folder: Path, key: str, full_key: str, entries: dict[str, Any], places: dict[Any, Any]) -> StoredTensor:
    entry, chunks = entries[full_key], []
    for shard in (chunk.state for chunk in entry["chunks"] if math.prod(chunk.state["sizes"])):
        place = places[full_key, shard["offsets"]]
        if place.get("transform_descriptors"):
            raise CheckpointError(f"tensor {shown(key, 200)} is compressed; save it without storage extensions")
        path = folder / Path(place["relative_path"]).name
        if not path.is_file() or path.stat().st_size < place["offset"] + place["length"]:
            raise CheckpointError(f"tensor {shown(key, 200)} is in {path}, which is missing or cut short")
        chunks.append(_Chunk(shard["offsets"], shard["sizes"], path, place["offset"], place["length"]))
    dtype, shape = entry["properties"].state[0].__name__, entry["size"]
    if sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
        raise CheckpointError(f"the shards of tensor {shown(key, 200)} do not add up to its shape, {list(shape)}")
    read = partial(_read, key, dtype, shape, chunks)
    return StoredTensor(key, dtype, shape, math.prod(shape) * item_type(dtype).itemsize, read)


def _read(key: str, dtype: str, shape: tuple[int, ...], chunks: list[_Chunk]) -> Iterator[Array]:
    """One band of rows at a time: shards split by row are never in memory together."""
    what = f"tensor {shown(key, 200)}"

    def load(chunk: _Chunk) -> Array:
        try:
            with chunk.path.open("rb") as file:
                file.seek(chunk.offset)
                archive = read_zip(Members(file.read(chunk.length)))
            tensor = build_tensor(archive.content, archive.storages, key)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise CheckpointError(f"a shard of {what} in {chunk.path} is damaged: {shown(error, 200)}") from None
        if (tensor.dtype, tensor.shape) != (dtype, chunk.shape):
            raise CheckpointError(f"a shard of {what} in {chunk.path} is not what .metadata says")
        return next(iter(tensor.read()))

    if not shape:
        yield from map(load, chunks)
        return
    bands, done = defaultdict(list), 0
    for chunk in sorted(chunks, key=lambda chunk: chunk.corner):
        bands[chunk.corner[0], chunk.shape[0]].append(chunk)
    for (start, rows), band in bands.items():
        edges = itertools.accumulate((math.prod(chunk.shape[1:]) for chunk in band), initial=0)
        if start != done or [*(sum(chunk.corner[1:]) for chunk in band), math.prod(shape[1:])] != list(edges):
            raise CheckpointError(f"the shards of {what} overlap, leave gaps or do not form a grid")
        yield np.hstack([load(chunk) for chunk in band]) if band[1:] else load(band[0])
        done += rows
