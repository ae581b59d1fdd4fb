"""Numba's dispatcher, made to start quickly. This file uses Numba's private names.

Numba's own cache loads its whole compiler, cannot be read-only, and has no checksums. Ours needs only the linker.
"""

import contextlib
import pickle
import sys
from collections.abc import Callable, Mapping
from ctypes import c_void_p
from functools import cache, partial
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from numba import _dynfunc, types
from numba.core import typing
from numba.core.compiler_lock import global_compiler_lock
from numba.core.environment import Environment
from numba.core.registry import CPUDispatcher
from numba.core.runtime import _nrt_python

from cpu_tbe.codegen import machine_code
from cpu_tbe.codegen.lowering import ARRAY_TYPE, Types, environment_symbol, object_file, only_lowering
from cpu_tbe.codegen.sources import identify

LOOPS: dict[str, list["Loop"]] = {}  # those with argument types, by module


@cache
def _link_runtime() -> None:
    """Tell the linker where Numba's allocator is. Numba does that only after compiling more of its runtime."""
    llvm.add_symbol(ARRAY_TYPE, id(np.ndarray))
    for name, address in _nrt_python.c_helpers.items():
        llvm.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


class _Callable(NamedTuple):
    """What the dispatcher reads of a compiled function."""

    signature: Any
    entry_point: Callable[..., Any]
    objectmode: bool = False


class Loop(CPUDispatcher):  # type: ignore[misc]
    """With `argument_types`, it is compiled for those alone, and kept on disk."""

    def __init__(self, function: Callable[..., Any], argument_types: Types, options: Mapping[str, Any]) -> None:
        wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        super().__init__(function, targetoptions={"nopython": True, **wrappers, **options})
        self._argument_types = argument_types
        self._lowered: dict[Types, Any] = {}
        self._exports: list[tuple[Loop, Types]] = []
        self._symbol = ""
        if argument_types:
            LOOPS.setdefault(function.__module__, []).append(self)

    @property
    def key(self) -> str | None:
        """All of ours that decides its machine code. None if that is not known, and it cannot be kept."""
        name = identify(self.py_func) if self._argument_types else None
        return name and repr((name, self._argument_types, self.targetoptions))

    def get_call_template(self, args: Types, kws: Mapping[str, Any]) -> tuple[Any, ...]:
        """Numba calls this where another loop calls this one."""
        parameters, args = self._compiler.fold_argument_types(args, kws)
        lowered = self.lower(args)
        return typing.make_concrete_template(self.__name__, self.__name__, [lowered.signature]), parameters, args, {}

    def get_overload(self, args: Types) -> Any:
        return self._lowered[tuple(args)].entry_point

    def lower(self, args: Types) -> Any:
        """Numba's record of this function as LLVM IR, for a call with arguments of these types."""
        args = self._argument_types or tuple(map(types.unliteral, args))
        with only_lowering():
            if args not in self._lowered:
                self._lowered[args] = self._compiler.compile(args, None)
            return self._lowered[args]

    def compile(self, requested: Types | None) -> Any:
        """Numba calls this when Python calls with types that it has not seen."""
        args = self._argument_types or requested or ()
        with global_compiler_lock:
            if args not in self.overloads:
                self.add_overload(_Callable(typing.signature(None, *args), self._load(args)))
                self.disable_compile(bool(self._argument_types))
        return self  # the call is dispatched afresh, which checks its arguments against the signature

    def export(self, helper: Any, argument_types: Types) -> Callable[[], int]:
        """For a helper that this loop calls with these types: a function that gives its address, for `caller_of`."""
        number = len(self._exports)
        self._exports.append((helper, argument_types))
        return cache(lambda: machine_code.address_of_symbol(f"{self.compile(None)._symbol}_{number}"))

    def fill_cache(self, wait: bool) -> None:
        """Without `wait`, it is left to any other process that is compiling it."""
        with global_compiler_lock, contextlib.suppress(machine_code.Claimed):
            if key := self.key:
                machine_code.obtain(key, partial(self._build, self._argument_types), slow=True, wait=wait)

    def _load(self, args: Types) -> Any:
        function = self.py_func
        symbol, content = machine_code.obtain(self.key, partial(self._build, args), slow=True)
        (code, constants), self._symbol = pickle.loads(content), symbol
        _link_runtime()
        address, environment = machine_code.load(symbol, code), Environment(function.__globals__)
        environment.consts[:] = constants
        c_void_p.from_address(machine_code.address_of_symbol(environment_symbol(symbol))).value = id(environment)
        module = sys.modules[function.__module__]
        return _dynfunc.make_function(module, function.__name__, "", address, environment, ())

    def _build(self, args: Types, symbol: str) -> bytes:
        lowered = self.lower(args)
        helpers = {f"{symbol}_{number}": helper.lower(given) for number, (helper, given) in enumerate(self._exports)}
        code = object_file(lowered, symbol, self.targetoptions["nogil"], helpers)
        return pickle.dumps((code, list(lowered.environment.consts)))
