"""Looking into a pickle without importing or calling anything that it names."""

import pickle
from collections import OrderedDict
from collections.abc import Iterable
from typing import IO, Any, NamedTuple, Self

_INERT = {"torch.Size": tuple, "collections.OrderedDict": OrderedDict}


class Placeholder:
    """Stands for a pickled object, and keeps what it would have been built from."""

    path = ""  # of its class, or of the function that would build it
    state: Any = None
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]  # of a subclass of dict or list

    def __new__(cls, *arguments: Any, **_options: Any) -> Self:
        self = super().__new__(cls)
        self.arguments, self.entries = arguments, {}
        return self

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.entries.update(enumerate(values, len(self.entries)))

    def __str__(self) -> str:
        return self.path


class Reference(NamedTuple):
    """A persistent id. PyTorch uses them for the bytes of tensors, which lie outside the pickle."""

    kind: str  # the name of the storage's class
    key: str


class PlaceholderReader(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.names: list[str] = []  # every class and function that the pickle names
        self.references: list[Reference] = []

    def find_class(self, module: str, name: str) -> Any:
        self.names.append(path := f"{module}.{name}")
        if path in ("builtins.getattr", "__builtin__.getattr"):  # how protocol 2 names a nested class
            return lambda outer, inner: self.find_class(getattr(outer, "path", ""), inner)
        return _INERT.get(path) or type(name, (Placeholder,), {"path": path})

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # the format from before PyTorch 1.6 gives a module's class with its source
            return pid[1]
        self.references.append(Reference(pid[1].__name__, pid[2]))
        return self.references[-1]
