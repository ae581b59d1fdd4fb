"""A snapshot's key maps, and the indexes of its vocabularies and hashed pruning maps, in the store's memory.

The process that loads the snapshot builds them, and any other finds them built.
"""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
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
from cpu_tbe.system.background import lower_priority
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
    def __init__(self, folder: Path, manifest: Manifest, allocator: Allocator) -> None:
        self._folder, self._manifest, self._allocator = folder, manifest, allocator
        keyed = {name: settings for name, table in manifest.tables.items() if (settings := table.key_settings)}
        self.memory = allocate_parts(
            allocator, {f"keys/{name}": key_map.reserved_bytes(s) for name, s in keyed.items()}
        )
        self._maps = {name: KeyMap(name, settings, self.memory[f"keys/{name}"]) for name, settings in keyed.items()}
        self._filling: Future[None] | None = None

    def start(self) -> None:
        """Fill the key maps on another thread, while the rows are read."""
        if self._filling is None and not all(each.is_filled for each in self._maps.values()):
            is_refresh = threading.current_thread() is not threading.main_thread()
            pool = ThreadPoolExecutor(1, "keys", lower_priority if is_refresh else None)
            self._filling = pool.submit(_fill, self._maps, self._folder, self._manifest)
            pool.shutdown(wait=False)

    def open(self, tensors: Mapping[str, Array]) -> dict[str, IdMap]:
        """By table, once the snapshot's other files are loaded."""
        self.start()
        sizes = _index_sizes(self._manifest, {name: tensor.shape for name, tensor in tensors.items()})
        self.memory |= allocate_parts(self._allocator, dict(sizes))
        found: dict[str, IdMap] = {**self._maps}
        for name, table in self._manifest.tables.items():
            if kept := table.pruning:
                dtype, shape = ("int32", (kept.rows,)) if kept.kind == "array" else ("int64", (None, 2))
                entries, index = tensor_named(tensors, key := f"pruning/{name}", dtype, shape), self.memory.get(key)
                found[name] = Pruning.from_entries(entries, kept.rows, kept.kind, index)
        if self._filling:
            self._filling.result()
        return found

    def vocabulary_memory(self, feature: str) -> Bytes:
        """For its index."""
        return self.memory[f"vocabulary/{feature}"]


def _fill(maps: Mapping[str, KeyMap], folder: Path, manifest: Manifest) -> None:
    for name, stored in read_keys(folder, manifest).items():
        maps[name].fill(stored, may_repeat=False)
