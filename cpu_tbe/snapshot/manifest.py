"""manifest.json: what a snapshot holds. docs/formats.md specifies it."""

import json
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from cpu_tbe.errors import Error, SnapshotError
from cpu_tbe.formats import format_named
from cpu_tbe.snapshot.config import InputConfig, Settings
from cpu_tbe.snapshot.folder import MANIFEST, FileName, FileRecord, check_present
from cpu_tbe.snapshot.position import STREAM, Position
from cpu_tbe.snapshot.shard_layout import ShardLayout, check_layout
from cpu_tbe.snapshot.table_record import TableRecord, VectorsRecord
from cpu_tbe.system.cgroups import available_bytes

FORMAT_VERSION = 3
_MAX_BYTES = 64 << 20


class HeadRecord(Settings, frozen=True, kw_only=True):
    kind: str
    settings: dict[str, Any] = msgspec.field(default_factory=dict)


class Manifest(Settings, frozen=True, kw_only=True):
    format_version: int
    tables: dict[str, TableRecord]
    inputs: InputConfig
    head: HeadRecord | None = None
    vectors: tuple[VectorsRecord, ...] = ()
    # The last sequence of each producer's updates that these weights include.
    producers: dict[str, int] = msgspec.field(default_factory=dict)
    stream_token: str = ""  # of the stream's entry that `producers` names
    sharding: ShardLayout | None = None
    files: dict[FileName, FileRecord]
    digest: str  # of all the rest, so it identifies the weights too

    @property
    def position(self) -> Position:
        """The last entry of the stream that these weights include."""
        return Position(self.producers.get(STREAM, 0), self.stream_token)

    @property
    def includes(self) -> dict[str, int | str]:
        """`producers`, in the form that writes another snapshot with the same."""
        return {**self.producers, **({STREAM: str(self.position)} if STREAM in self.producers else {})}


def table_key(table: str) -> str:
    return f"tables/{table}"


def _lowest_version(manifest: Manifest) -> int:
    """A snapshot that uses nothing new keeps version 1, and so its digest, and older servers can open it."""
    features, head = manifest.inputs.features.values(), manifest.head
    if head and head.settings.keys() & {"hidden_activation", "typed", "int16_layers"}:
        return 3
    newer = any(
        feature.padding is not None or feature.length is not None or feature.rows is not None for feature in features
    )
    newer = newer or any(table.keys or format_named(table.format).block for table in manifest.tables.values())
    return (
        2
        if newer or manifest.stream_token or (head and (head.kind == "imported" or "int8_layers" in head.settings))
        else 1
    )


def _digest(content: dict[str, Any]) -> str:
    """Hash the JSON as written, less its spacing, so that the fields that a reader knows do not matter."""
    rest = {key: value for key, value in content.items() if key != "digest"}
    return xxhash.xxh3_128_hexdigest(json.dumps(rest, separators=(",", ":")).encode())


def encode_manifest(manifest: Manifest) -> bytes:
    content = msgspec.to_builtins(manifest) | {"format_version": _lowest_version(manifest)}
    return json.dumps(content | {"digest": _digest(content)}, indent=1).encode() + b"\n"


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_MAX_BYTES))
        version = content["format_version"]
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise SnapshotError(
                f"{folder} has format version {version}; upgrade cpu-tbe, which reads up to {FORMAT_VERSION}"
            )
        if content["digest"] != _digest(content):
            raise SnapshotError(f"{path} was edited or damaged: its digest does not match; convert the model again")
        manifest = msgspec.convert(content, Manifest)
    except (FileNotFoundError, NotADirectoryError):
        raise SnapshotError(_why_no_manifest(folder)) from None
    except OSError as error:
        raise SnapshotError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise SnapshotError(f"{path} is cut short or is not a cpu-tbe manifest: {error!r}") from None
    try:
        if manifest.sharding:
            check_layout(manifest.sharding, manifest.tables, manifest.files)
    except Error as error:
        raise SnapshotError(f"snapshot {folder} is unusable: {error}") from None
    return manifest


def read_complete_manifest(folder: Path) -> Manifest:
    """Also checks that each file is there at its full size, but not its checksum."""
    manifest = read_manifest(folder)
    check_present(folder, manifest.files)
    return manifest


def fits_in_memory(manifest: Manifest) -> bool:
    """Whether its files take at most half of the free memory."""
    return 2 * sum(record.bytes for record in manifest.files.values()) <= available_bytes()


def numbered_snapshots(root: Path) -> dict[int, Path]:
    """The folders in `root` that are named by a number, in ascending order, whether complete or not."""
    named = [path for path in root.iterdir() if path.name.isascii() and path.name.isdigit() and path.is_dir()]
    return {int(path.name): path for path in sorted(named, key=lambda path: (int(path.name), path.name))}


def _why_no_manifest(folder: Path) -> str:
    if not folder.exists():
        return f"there is no snapshot at {folder}: no such folder"
    if not folder.is_dir():
        return f"{folder} is a file, not a snapshot folder; `cpu-tbe convert` makes one from a checkpoint"
    if numbered := numbered_snapshots(folder):
        return f"{folder} holds numbered snapshots; name one, such as {numbered[max(numbered)]}"
    return f"{folder} is not a complete snapshot: it has no {MANIFEST}"
