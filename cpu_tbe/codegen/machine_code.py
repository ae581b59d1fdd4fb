"""Getting a piece of machine code into this process: from the cache if it is there, and otherwise by compiling it."""

import contextlib
import gc
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
import xxhash
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

from cpu_tbe.codegen.ahead import start_helpers
from cpu_tbe.codegen.cache import current_cache
from cpu_tbe.codegen.target import current_target

logger = logging.getLogger("cpu_tbe.compiling")
_NOTICED_SECONDS = 0.5

if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from a thread that it does not have
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class _Compiling:
    """What this process has spent on it."""

    seconds = 0.0
    announced = False


@cache
def _toolchain() -> str:
    """All that decides the machine code, apart from our source."""
    versions = sys.version, sys.implementation.cache_tag, np.__version__, numba.__version__, llvmlite.__version__
    settings = config.BOUNDSCHECK, config.DEBUGINFO_DEFAULT, config.DEBUG_NRT, config.USING_SVML
    return repr((current_target(), llvm.llvm_version_info, versions, settings))


@cache
def _engine() -> Any:
    """It owns machine code that plans point to, so it is never freed."""
    target, module = current_target(), llvm.parse_assembly("")
    module.triple = target.triple
    return llvm.create_mcjit_compiler(module, target.machine(), config.USE_LLVMLITE_MEMORY_MANAGER)


@contextlib.contextmanager
def _compiling(slow: bool) -> Iterator[None]:
    if not _Compiling.announced and (slow or _Compiling.seconds > _NOTICED_SECONDS):
        _Compiling.announced = True
        logger.info("Compiling for this CPU, which later runs need not do again. `cpu-tbe warm` does it beforehand.")
    start, collecting = time.perf_counter(), gc.isenabled()
    gc.disable()  # the compiler makes millions of objects, and would spend much of its time looking through them
    try:
        yield
    finally:
        _Compiling.seconds += time.perf_counter() - start
        if collecting:
            gc.enable()


class Claimed(Exception):
    """Another process is compiling it."""


def obtain(key: str | None, build: Callable[[str], bytes], slow: bool = False, wait: bool = True) -> tuple[str, bytes]:
    """A name for the code's symbol, and what `build` makes of that name, in this process or in another.

    `key` holds all of ours that decides the code; without one it is not kept. The caller holds the compiler's lock.
    """
    whole_key, cache = f"{key or os.urandom(16).hex()} {_toolchain()}", current_cache()
    symbol = f"cpu_tbe_{xxhash.xxh3_128_hexdigest(whole_key.encode(errors='backslashreplace'))}"
    if key is None:
        with _compiling(slow):
            return symbol, build(symbol)
    if (content := cache.get(symbol)) is None:
        with _compiling(slow), cache.claim(symbol, wait) as is_ours:
            if not is_ours:
                raise Claimed
            if slow and cache.is_writable():
                start_helpers()
            if (content := cache.get(symbol)) is None:
                cache.put(symbol, content := build(symbol))
    return symbol, content


_loaded: set[str] = set()


def load(symbol: str, code: bytes) -> int:
    """Link an object file into this process, and return the address of its symbol."""
    if symbol not in _loaded:
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        _loaded.add(symbol)
    return address_of_symbol(symbol)


def address_of_symbol(symbol: str) -> int:
    return int(_engine().get_global_value_address(symbol))
