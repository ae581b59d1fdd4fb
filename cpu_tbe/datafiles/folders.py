"""Finding the files that a path, a folder, a glob or a URL stands for."""

import contextlib
import fnmatch
import glob
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from cpu_tbe.datafiles.rows import BadFile
from cpu_tbe.datafiles.sources import READ_ERRORS, STANDARD_STREAM, Source, is_visible
from cpu_tbe.errors import printable
from cpu_tbe.system.ordering import natural_order

# What shows that a folder is a table with a log: a name in it, or in one of its folders.
_TABLE_LOGS = {
    "a Delta Lake": ("", r"_delta_log"),
    "an Iceberg": ("metadata", r"(v\d+|\d+-.*)(\.gz)?\.metadata\.json(\.gz)?|version-hint\.text"),
    "a Hudi": ("", r"\.hoodie(_partition_metadata.*)?"),
    "a Paimon": ("manifest", r"manifest-list-.*"),
    "a transactional Hive": ("", r"_orc_acid_version|_metadata_acid"),
}
_STREAMING_LOG = "_spark_metadata"


def is_url(location: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location))


def local_path(location: str) -> str:
    """A file:// URL as a path; anything else as it is."""
    if not location.startswith("file://"):
        return location
    from urllib.request import url2pathname

    return url2pathname(location.removeprefix("file://").removeprefix("localhost"))


def _is_asked_for(match: str, pattern: str) -> bool:
    """A wildcard alone does not reach into _temporary, whose files would repeat rows."""
    named = [part for part in Path(pattern).parts if not is_visible(part)]
    return all(is_visible(part) or any(fnmatch.fnmatchcase(part, name) for name in named) for part in Path(match).parts)


def _local(path: str) -> Source:
    status = os.stat(path)
    size = status.st_size if os.path.isfile(path) else None
    return Source(printable(path), os.path.abspath(path), None, size, status.st_mtime_ns)


def _files_under(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
        return
    for name in filter(is_visible, os.listdir(path)):
        yield from _files_under(os.path.join(path, name))


def _find_local(location: str) -> tuple[list[Source], bool]:
    """The files, and whether the location is itself one."""
    if os.path.exists(location):
        found = set(_files_under(location))
    elif glob.has_magic(location):
        folders = "**" in location  # which has already descended
        matches = [p for p in glob.glob(location, recursive=True) if not (folders and os.path.isdir(p))]
        found = {file for path in matches if _is_asked_for(path, location) for file in _files_under(path)}
    else:
        raise BadFile(f"there is no file or folder {printable(location)}")
    return [_local(path) for path in sorted(found, key=natural_order)], found == {location}


def _matches(path: str, pattern: str) -> bool:
    parts, patterns = path.split("/"), pattern.split("/")
    if "**" in patterns:
        return fnmatch.fnmatchcase(path, pattern.replace("**/", "*"))
    return len(parts) >= len(patterns) and all(map(fnmatch.fnmatchcase, parts, patterns))


def _find_remote(url: str) -> tuple[list[Source], bool]:
    from pyarrow import fs

    scheme = url.partition("://")[0]
    try:
        filesystem, path = fs.FileSystem.from_uri(url)
        folder = path[: path.index("*")].rpartition("/")[0] if "*" in path else path
        found = [top := filesystem.get_file_info(folder)]
        if top.type == fs.FileType.Directory:
            listed = filesystem.get_file_info(fs.FileSelector(folder, recursive=True))
            visible = (info for info in listed if is_visible(info.path[len(folder) :]))
            found = [info for info in visible if folder == path or _matches(info.path, path)]
    except (*READ_ERRORS, ValueError) as error:
        reason = str(error).replace(url, _without_secrets(url))
        raise BadFile(f"cannot open {_without_secrets(url)}: {printable(reason)}") from None
    files = sorted((info for info in found if info.is_file), key=lambda info: natural_order(info.path))
    sources = [Source(printable(f"{scheme}://{f.path}"), f.path, filesystem, f.size, f.mtime_ns) for f in files]
    return sources, top.is_file


def _without_secrets(location: str) -> str:
    if is_url(location):
        scheme, _, rest = location.partition("://")
        location = f"{scheme}://{urllib.parse.unquote(rest.rpartition('@')[2].partition('?')[0])}"
    return printable(location)


def _names_in(folder: str, filesystem: "pa.fs.FileSystem | None") -> list[str]:
    from pyarrow import fs

    with contextlib.suppress(*READ_ERRORS):  # the folders above the input may be closed to this user
        if filesystem is None:
            return os.listdir(folder)
        return [info.base_name for info in filesystem.get_file_info(fs.FileSelector(folder))]
    return []


def _committed(sources: list[Source]) -> list[Source]:
    """Refuses a table's files, and leaves out those that a Spark streaming job wrote but did not commit."""
    filesystem, logged = sources[0].filesystem, {}
    for folder in dict.fromkeys(folder for source in sources for folder in source.folders):
        names = _names_in(folder, filesystem)
        for kind, (inner, marker) in _TABLE_LOGS.items():
            listed = _names_in(f"{folder}/{inner}", filesystem) if inner in names else [] if inner else names
            if any(map(re.compile(marker).fullmatch, listed)):
                raise BadFile(
                    f"{printable(folder)} is {kind} table, whose files also hold deleted and replaced rows; export "
                    "its current rows to Parquet, or pass --ignore-table-log if rows were only ever added"
                )
        if _STREAMING_LOG in names:
            logged[folder] = set[str]()
            for name in filter(is_visible, _names_in(log := f"{folder}/{_STREAMING_LOG}", filesystem)):
                with Source(name, f"{log}/{name}", filesystem).open() as file:
                    logged[folder].update(re.findall(r'"path": ?"[^"]*/([^"]*)"', os.fsdecode(file.read())))
    return [s for s in sources if all(os.path.basename(s.path) in logged[f] for f in s.folders if f in logged)]


def find_sources(location: str, ignore_table_log: bool = False) -> list[Source]:
    """The files that a path, a folder, a glob, a URL or "-" stands for, in the order of their names."""
    if location == STANDARD_STREAM:
        return [Source("standard input", STANDARD_STREAM)]
    location = local_path(location)
    sources, is_file = _find_remote(location) if is_url(location) else _find_local(location)
    if sources and not is_file and not ignore_table_log:
        sources = _committed(sources)
    if not sources:
        raise BadFile(f"there is no file in or matching {_without_secrets(location)}")
    return sources
