"""The file in which a snapshot keeps the keys of its keyed tables. It is read once, to fill their maps."""

from collections.abc import Mapping
from pathlib import Path

from cpu_tbe.embedding.keys import Keys
from cpu_tbe.embedding.stored_keys import StoredKeys
from cpu_tbe.errors import SnapshotError
from cpu_tbe.snapshot.folder import load_tensors, read_verified, tensor_named, tensors_under
from cpu_tbe.snapshot.manifest import Manifest
from cpu_tbe.snapshot.tensor_file import Tensor

KEYS = "keys.safetensors"


def key_tensors(tables: Mapping[str, StoredKeys]) -> list[Tensor]:
    return [
        Tensor.of(f"keys/{table}/{name}", array)
        for table, stored in tables.items()
        for name, array in (stored.keys.tensors | {"ranks": stored.ranks}).items()
    ]


def read_keys(folder: Path, manifest: Manifest) -> dict[str, StoredKeys]:
    """Verified, and in memory of their own."""
    if KEYS not in manifest.files:
        raise SnapshotError(f"it has a keyed table, but the manifest does not list {KEYS}")
    tensors, found = load_tensors(folder, {KEYS: manifest.files[KEYS]}, read_verified), {}
    for name, record in manifest.tables.items():
        if settings := record.key_settings:
            keys = Keys.from_tensors(tensors_under(tensors, f"keys/{name}"), f"the keys of table {name!r}")
            ranks = tensor_named(tensors, f"keys/{name}/ranks", "uint32", (record.saved_rows,))
            found[name] = StoredKeys(settings, keys, ranks).checked(name)
    return found
