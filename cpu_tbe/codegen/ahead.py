"""Compiling on the other cores, for a command that finds the cache empty.

Numba compiles one function at a time, in Python, so this takes processes. They fill the cache, and the command finds
their work there. One that fails or is stopped costs only time: the command then compiles what is missing.
"""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

from cpu_tbe.system.cgroups import available_bytes, usable_cpus

_MOST_HELPERS = 4  # the longest function takes a quarter of the time, so more would only wait
_FREE_BYTES_EACH = 1 << 30  # one takes a fifth of this, and a model may be loading meanwhile
_HELPER = """
import gc, os, sys, cpu_tbe.system.imports
cpu_tbe.system.imports.never_import("scipy")
gc.disable()
import cpu_tbe.codegen.jit
cpu_tbe.codegen.jit.warm_modules(sys.argv[1:], wait=False)
os._exit(0)
"""

_wanted: list[str] = []
_helpers: list["subprocess.Popen[bytes]"] = []


@contextlib.contextmanager
def compiling_ahead(modules: Sequence[str]) -> Iterator[None]:
    """If anything slow must be compiled meanwhile, have helpers compile these modules' loops, in this order."""
    _wanted[:] = modules
    try:
        yield
    finally:
        _wanted.clear()
        while _helpers:
            _helpers.pop().kill()


def start_helpers() -> None:
    """Once, and only within `compiling_ahead`."""
    modules, _wanted[:] = list(_wanted), []
    if not modules:
        return
    command = [sys.executable, "-P", "-c", _HELPER, *modules]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    nowhere = subprocess.DEVNULL
    for _ in range(int(min(usable_cpus() - 1, _MOST_HELPERS, len(modules), available_bytes() / _FREE_BYTES_EACH))):
        with contextlib.suppress(OSError, RuntimeError):  # no process or thread to be had
            _helpers.append(subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, env=environment))
            threading.Thread(target=_helpers[-1].wait, name="compile helper", daemon=True).start()
