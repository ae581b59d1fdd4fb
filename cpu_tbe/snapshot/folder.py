"""Snapshot folders: safetensors files and a manifest with their checksums. A folder appears whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, TypeAlias

import msgspec
import numpy as np
import xxhash

from cpu_tbe.errors import InvalidInput, SnapshotError
from cpu_tbe.snapshot.tensor_file import read_tensors
from cpu_tbe.system.arrays import Array, Bytes
from cpu_tbe.system.background import when_idle
from cpu_tbe.system.huge_pages import HUGE_PAGE, commit_huge_pages
from cpu_tbe.system.memory import aligned_empty, allocate, allocate_zeros, map_copy_on_write

MANIFEST = "manifest.json"
FileName: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*\.safetensors\Z")]  # never a path
_READ_BYTES = 1 << 20  # hashed while still in cache


class FileRecord(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    bytes: Annotated[int, msgspec.Meta(gt=0)]
    xxh3_128: str


# Brings a file's bytes into writable memory that starts on a cache line.
FileLoader: TypeAlias = Callable[[Path, FileRecord], Bytes]


def map_file(path: Path, _record: FileRecord) -> Bytes:
    """Reads nothing, so verifies nothing. The file must not be changed or cut while it is mapped."""
    return map_copy_on_write(path)


def map_verified(path: Path, record: FileRecord) -> Bytes:
    """Checked once, and then as `map_file`: for reading through more than fits in memory."""
    file = map_file(path, record)
    if xxhash.xxh3_128_hexdigest(file.data) != record.xxh3_128:
        raise SnapshotError(f"{path} is damaged: its checksum is not the manifest's")
    return file


def read_verified(
    path: Path, record: FileRecord, memory: Bytes | None = None, holes: Mapping[range, Bytes | None] | None = None
) -> Bytes:
    """A checked copy, in new memory or in the given one, which nothing on disk can change afterwards.

    The bytes of each of the `holes` go to other memory, or nowhere, so their own pages are never touched.
    """
    if memory is None:
        memory = allocate_zeros(record.bytes) if holes else allocate(record.bytes)
    digest, done, parts = xxhash.xxh3_128(), 0, list[tuple[range, Bytes | None]]()
    for hole, elsewhere in sorted((holes or {}).items(), key=lambda item: item[0].start):
        parts += [(range(done, hole.start), memory[done : hole.start]), (hole, elsewhere)] if hole else []
        done = hole.stop if hole else done
    parts, done = [*parts, (range(done, record.bytes), memory[done:])], 0

    def read(block: Bytes) -> int:
        digest.update(block[: (count := file.readinto(block.data) or 0)].data)
        return count

    with path.open("rb", buffering=0) as file:
        for part, kept in parts:
            commit_huge_pages(buffer := aligned_empty(_READ_BYTES) if kept is None else kept)
            while done < part.stop:
                block = buffer[0 if kept is None else done - part.start :][: min(_READ_BYTES, part.stop - done)]
                if not (count := when_idle(read, block)):
                    break
                if kept is None and hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(file.fileno(), done, count, os.POSIX_FADV_DONTNEED)
                done += count
            if done < part.stop:
                break
    if done != record.bytes or digest.hexdigest() != record.xxh3_128:
        raise SnapshotError(f"{path} is damaged or still being copied: its checksum is not the manifest's")
    return memory


def check_present(folder: Path, files: Mapping[str, FileRecord]) -> None:
    """Raise unless every file is there at its full size."""
    for name, record in files.items():
        try:
            size = (folder / name).stat().st_size
        except OSError as error:
            raise SnapshotError(f"snapshot {folder} is incomplete: {name}: {error.strerror}") from None
        if size != record.bytes:
            raise SnapshotError(f"snapshot {folder} is incomplete: {name} has {size:,} bytes, not {record.bytes:,}")


def load_tensors(folder: Path, files: Mapping[str, FileRecord], load: FileLoader) -> dict[str, Array]:
    """Every tensor of every file, as views of the loaded bytes."""
    check_present(folder, files)
    tensors: dict[str, Array] = {}
    for name, record in files.items():
        try:
            tensors |= read_tensors(load(folder / name, record))
        except (OSError, InvalidInput) as error:
            raise SnapshotError(f"cannot read {folder / name}: {error}") from None
    return tensors


def tensor_named(tensors: Mapping[str, Array], key: str, dtype: str, shape: tuple[int | None, ...]) -> Array:
    found = tensors.get(key)
    if found is None:
        raise SnapshotError(f"it lacks tensor {key!r}")
    fits = found.ndim == len(shape) and all(want in (None, has) for want, has in zip(shape, found.shape, strict=True))
    if found.dtype != dtype or not fits:
        raise SnapshotError(f"tensor {key!r} is {found.dtype} {found.shape}, but the manifest implies {dtype} {shape}")
    return found


def tensors_under(tensors: Mapping[str, Array], name: str) -> dict[str, Array]:
    """Those that make up a list of keys."""
    return {part: tensors[f"{name}/{part}"] for part in ("values", "text", "ends") if f"{name}/{part}" in tensors}


def _in_huge_pages(chunks: Iterable[bytes | memoryview]) -> Iterator[bytearray | memoryview]:
    """The same bytes, cut only between huge pages. Linux caches a new file on one only where a write fills it."""
    page = bytearray()
    for chunk in chunks:
        rest = np.frombuffer(chunk, np.uint8).data
        lacking = -len(page) % HUGE_PAGE
        page += rest[:lacking]
        if len(rest) >= lacking:
            end = len(rest) - (len(rest) - lacking) % HUGE_PAGE
            yield from (page, rest[lacking:end])
            page = bytearray(rest[end:])
    yield page


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> FileRecord:
    """Write a new file and sync it."""
    digest = xxhash.xxh3_128()
    with path.open("xb") as file:
        for chunk in _in_huge_pages(chunks):
            file.write(chunk)
            digest.update(chunk)
        file.flush()
        os.fsync(file.fileno())
        return FileRecord(file.tell(), digest.hexdigest())


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a power loss."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folders(path: Path) -> None:
    """Create a folder and its missing parents, so that all of them survive a power loss."""
    for folder in reversed([folder for folder in (path, *path.parents) if not folder.exists()]):
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def require_new(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise SnapshotError(f"{path} already exists; a snapshot is never modified, so choose a new folder")


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A hidden folder to fill, which becomes `path` on success and is removed otherwise."""
    draft = path.absolute().with_name(f".{path.absolute().name}.{secrets.token_hex(4)}.partial")
    try:
        require_new(path)
        make_folders(draft.parent)
        draft.mkdir()
        yield draft
        sync_folder(draft)
        draft.replace(path.absolute())
        sync_folder(draft.parent)
    except OSError as error:
        raise SnapshotError(f"cannot write snapshot {path}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
