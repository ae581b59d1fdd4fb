"""Where a .pt or .npz file that lacks its end was cut. Both are zips, whose members each start with their name."""

import mmap
import re
from pathlib import Path
from typing import Any, NamedTuple

from cpu_tbe.quant.importers.torch_files import PlaceholderReader, leaves

_MEMBER = re.compile(rb"PK\x03\x04.{4}[\x00\x08]\x00.{16}(..)(..)", re.DOTALL)  # then a name and an extra field
_ITEM_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}


class _Storage(NamedTuple):
    member: str
    item_bytes: int
    start: int = 0  # of a tensor within it, as several may share one


class _NamesReader(PlaceholderReader):
    """A state dict with each tensor's storage in the tensor's place."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "OrderedDict":
            return type(name, (dict,), {})
        if name.startswith("_rebuild_tensor"):
            return lambda storage, offset, *_: storage._replace(start=offset * storage.item_bytes)
        return (lambda tensor, *_: tensor) if name == "_rebuild_parameter" else super().find_class(module, name)

    def persistent_load(self, pid: Any) -> _Storage:
        return _Storage(f"/data/{pid[2]}", _ITEM_BYTES.get(pid[1].__name__.removesuffix("Storage"), 1))


def last_tensor(path: Path) -> str | None:
    """The name of the last tensor that the file reaches, if that can be told."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        at = len(content)
        while (at := content.rfind(b"PK\x03\x04", 0, at)) > 0 and not _MEMBER.match(content, at):
            pass
        name, start = _member(content, max(at, 0))
        present = len(content) - start
        if name.endswith(".npy"):
            return name.removesuffix(".npy")
        file.seek(_member(content, 0)[1])  # PyTorch writes the pickle first
        try:
            storages = leaves(_NamesReader(file).load(), _Storage, path)
        except Exception:  # the pickle may be cut too, and can then raise nearly anything
            return None
    reached = [trail for trail, own in storages.items() if name.endswith(own.member) and own.start <= present]
    return ".".join(max(reached, key=lambda trail: storages[trail].start)) if reached else None


def _member(content: mmap.mmap, at: int) -> tuple[str, int]:
    """Its name, and where its data starts."""
    if not (found := _MEMBER.match(content, at)):
        return "", 0
    name, extra = (int.from_bytes(length, "little") for length in found.groups())
    return content[found.end() : found.end() + name].decode(errors="replace"), found.end() + name + extra
