"""Looking into a pickle without importing or calling anything that it names."""

import itertools
import pickle
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple, Self

_INERT = {"torch.Size": tuple, "collections.OrderedDict": OrderedDict}
_MAX_PIECES = 1000  # a tensor takes about 30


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

    id: Any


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
        self.references.append(Reference(pid))
        return self.references[-1]


def pickle_again(value: object) -> bytes:
    """A small value that `PlaceholderReader` gave, in protocol 2 and with nothing but calls, tuples and constants."""
    pieces = list(itertools.islice(_pieces(value), _MAX_PIECES + 1))
    if len(pieces) > _MAX_PIECES:
        raise pickle.PicklingError(f"it has more than {_MAX_PIECES} parts")
    return b"".join([pickle.PROTO, b"\2", *pieces, pickle.STOP])


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, type) and issubclass(value, Placeholder):
        module, _, name = value.path.replace("\n", "").rpartition(".")
        yield pickle.GLOBAL + f"{module}\n{name}\n".encode()
    elif isinstance(value, Placeholder):
        yield from (*_pieces(type(value)), *itertools.islice(_pieces(value.arguments), _MAX_PIECES), pickle.REDUCE)
    elif isinstance(value, Reference):
        yield from _pieces(value.id)
        yield pickle.BINPERSID
    elif isinstance(value, tuple | list):
        yield pickle.MARK
        yield from itertools.chain.from_iterable(map(_pieces, value))
        yield pickle.TUPLE
    else:
        yield pickle.dumps(value, 2)[2:-1]
