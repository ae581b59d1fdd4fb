"""A snapshot's key maps, and the indexes of its vocabularies and hashed pruning maps, in one block of memory.

The process that loads the snapshot builds them, and any other finds them built.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from cpu_tbe.embedding import key_map
from cpu_tbe.embedding.key_index import index_bytes
from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.embedding.pruning import Pruning
from cpu_tbe.embedding.stored_table import IdMap
from cpu_tbe.snapshot.folder import tensor_named
from cpu_tbe.snapshot.key_file import KEYS, read_keys
from cpu_tbe.snapshot.manifest import Manifest
from cpu_tbe.system.arrays import Array, Bytes
from cpu_tbe.system.background import in_background
from cpu_tbe.system.memory import Allocator, allocate_parts


def _index_sizes(manifest: Manifest, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, int]]:
    """For each list of keys that never changes: its name, and the bytes of its index."""
    lists = [
        f"pruning/{name}" for name, table in manifest.tables.items() if table.pruning and table.pruning.kind == "hash"
    ]
    lists += [f"vocabulary/{name}" for name, feature in manifest.inputs.features.items() if feature.ids == "vocab"]
    for name in lists:
        shape = shapes.get(name) or shapes.get(f"{name}/values") or shapes.get(f"{name}/ends") or (0,)
        yield name, index_bytes(shape[0])


def id_map_bytes(manifest: Manifest, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The most memory that they take while they are built, from the shapes of the snapshot's tensors."""
    total = sum(size for _, size in _index_sizes(manifest, shapes))
    for table in manifest.tables.values():
        if table.keys and (settings := table.key_settings):
            total += key_map.resident_bytes(settings, table.saved_rows, table.keys.count, table.keys.text_bytes)
    return total + (manifest.files[KEYS].bytes if KEYS in manifest.files else 0)


class IdMaps:
    def __init__(self, folder: Path, manifest: Manifest, tensors: Mapping[str, Array], allocator: Allocator) -> None:
        sizes = dict(_index_sizes(manifest, {name: tensor.shape for name, tensor in tensors.items()}))
        keyed = {name: settings for name, table in manifest.tables.items() if (settings := table.key_settings)}
        sizes |= {f"keys/{name}": key_map.reserved_bytes(settings) for name, settings in keyed.items()}
        self.memory = memory = allocate_parts(allocator, sizes)
        maps = {name: KeyMap(name, settings, memory[f"keys/{name}"]) for name, settings in keyed.items()}
        if not all(each.is_filled for each in maps.values()):
            in_background(_fill, maps, folder, manifest)
        self.of_tables: dict[str, IdMap] = {**maps}
        for name, table in manifest.tables.items():
            if kept := table.pruning:
                dtype, shape = ("int32", (kept.rows,)) if kept.kind == "array" else ("int64", (None, 2))
                entries, index = tensor_named(tensors, f"pruning/{name}", dtype, shape), memory.get(f"pruning/{name}")
                self.of_tables[name] = Pruning.from_entries(entries, kept.rows, kept.kind, index)

    def vocabulary_memory(self, feature: str) -> Bytes:
        """For its index."""
        return self.memory[f"vocabulary/{feature}"]


def _fill(maps: Mapping[str, KeyMap], folder: Path, manifest: Manifest) -> None:
    for name, stored in read_keys(folder, manifest).items():
        maps[name].fill(stored)
