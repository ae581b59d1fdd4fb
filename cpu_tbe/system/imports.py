"""Shorter imports for a command, which has the process to itself."""

import contextlib
import gc
import sys
from collections.abc import Iterator


class _Absent:
    def __init__(self, packages: tuple[str, ...]) -> None:
        self._packages = packages

    def find_spec(self, name: str, _path: object, _target: object = None) -> None:
        if name in self._packages:
            raise ModuleNotFoundError(f"this command does without {name}", name=name)


def never_import(*packages: str) -> None:
    """Act as if they were not installed. Arrow imports pandas, and Numba SciPy, merely because they are there."""
    sys.meta_path.insert(0, _Absent(packages))


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Modules are not garbage, so do not look through them for any, now or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
