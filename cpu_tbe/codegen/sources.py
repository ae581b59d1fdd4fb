"""Digests of source code, by which the cache tells that its machine code is out of date."""

import inspect
import re
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

_IMPORT = re.compile(rb"^from (cpu_tbe\S*) import (\([^)]*|.*)", re.MULTILINE)
_STARTED = time.time()


@cache
def _source(module: str) -> tuple[bytes, list[str]]:
    """A loaded module's digest, and those of our modules that it imports."""
    path = Path(sys.modules[module].__file__ or "")
    source, imported = path.read_bytes(), []
    if _STARTED < path.stat().st_mtime <= time.time():
        raise OSError(f"{path} may have changed since it was imported")
    for package, names in _IMPORT.findall(source):
        submodules = [f"{package.decode()}.{name.decode()}" for name in re.findall(rb"\w+", names)]
        imported += [name for name in submodules if name in sys.modules] or [package.decode()]
    return xxhash.xxh3_128_digest(source), imported


@cache
def _digest(module: str) -> str | None:
    """Identifies all the code and the constants that a module can reach through its imports, if they can be read."""
    reached = [module]
    try:
        for name in reached:
            reached += [other for other in dict.fromkeys(_source(name)[1]) if other not in reached]
    except (AttributeError, KeyError, OSError):
        return None
    return xxhash.xxh3_128_hexdigest(b"".join(_source(name)[0] for name in reached))


def identify(code: Callable[..., Any]) -> str | None:
    """Text that tells a class or a function from every other, and from its other versions, if there can be any."""
    has_state = "<locals>" in code.__qualname__ or getattr(code, "__closure__", None)
    if has_state or not (digest := _digest(code.__module__)):
        return None
    line = code.__code__.co_firstlineno if inspect.isfunction(code) else ""
    return f"{code.__module__}.{code.__qualname__}:{line} {digest}"
