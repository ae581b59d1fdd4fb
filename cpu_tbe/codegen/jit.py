"""The two ways to compile: `native` for ordinary Numba loops, `compile_kernel` for shape-specialised vector code."""

import dataclasses
import enum
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar, cast

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from cpu_tbe.codegen import machine_code
from cpu_tbe.codegen.loops import LOOPS, Loop
from cpu_tbe.codegen.sources import identify
from cpu_tbe.codegen.target import Target, current_target
from cpu_tbe.codegen.vectors import I64, Emitter

Function = TypeVar("Function", bound=Callable[..., Any])


class Kernel(Protocol):
    """A frozen dataclass that describes one piece of vector code."""

    def __hash__(self) -> int: ...

    @property
    def emit(self) -> Callable[..., None]:
        """Takes an Emitter, then the kernel's 64-bit integer arguments."""


def readonly(dtype: str, ndim: int = 1) -> Any:
    """Signature type of a contiguous array that is only read. Writable arrays match it too."""
    return numba.types.Array(getattr(numba.types, dtype), ndim, "C", readonly=True)


def writable(dtype: str, ndim: int = 1) -> Any:
    return numba.types.Array(getattr(numba.types, dtype), ndim, "C")


def native(
    *argument_types: Any, inline: bool = False, hold_gil: bool = False, borrows: bool = False
) -> Callable[[Function], Function]:
    """Compile a loop with Numba on first use: without the GIL, and cached on disk where a folder is writable.

    With argument types it is compiled exactly once, so that no later call, such as one with a read-only
    array, stops for a second compile. Without them it is a helper for other native functions.
    A function that takes nanoseconds should `hold_gil`: winning it back can take milliseconds.
    One that `borrows` its arrays, and allocates none, is spared an atomic reference count for every slice.
    """
    options = {"nogil": not hold_gil, "error_model": "numpy", "forceinline": inline, "_nrt": not borrows}

    def decorate(function: Function) -> Function:
        return cast(Function, Loop(function, argument_types, options))

    return decorate


def warm(*functions: Any) -> None:
    """Compile, or load from the cache, `native` functions that have argument types."""
    for function in functions:
        if not function.overloads:  # the compiler's lock may be held for seconds
            function.compile(None)


def warm_modules(modules: Iterable[str], wait: bool = True) -> None:
    """Put all the loops of these modules in the cache. Without `wait`, pass over those that others are compiling."""
    for module in modules:
        importlib.import_module(module)
        for loop in LOOPS.get(module, ()):
            loop.fill_cache(wait)


def build_kernel(kernel: Kernel, target: Target, symbol: str = "kernel") -> Any:
    """The LLVM module of one function that takes as many integers as `emit` has further parameters."""
    module = ir.Module()
    module.triple = target.triple
    parameters = inspect.signature(kernel.emit).parameters.values()
    count = sum(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters) - 1
    function = ir.Function(module, ir.FunctionType(I64, [I64] * count), symbol)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block("entry"))
    kernel.emit(Emitter(builder, target), *function.args)
    builder.ret(I64(0))

    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    # The emitters already unroll and vectorise; a full pipeline would triple the compile time for nothing.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, llvm.create_pass_builder(target.machine(), llvm.create_pipeline_tuning_options(2)))
    return parsed


def _describe(value: object) -> str:
    """Text that tells a kernel, or a field of one, from every other. It covers the source of classes and functions."""
    if isinstance(value, tuple):
        return f"({','.join(map(_describe, value))})"
    if value is None or isinstance(value, str | bytes | int | float | enum.Enum | np.generic):
        return repr(value)
    if isinstance(value, functools.partial):
        return _describe((value.func, value.args, value.keywords))
    if isinstance(value, Mapping):
        return _describe(tuple(value.items()))
    if isinstance(value, Loop):
        return _describe(value.py_func)
    if inspect.isclass(value) or inspect.isfunction(value):
        if name := identify(value):
            return name
    elif dataclasses.is_dataclass(value):
        return _describe((type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))))
    raise _NotDescribed


class _NotDescribed(Exception):
    """A kernel is not kept on disk if another could be taken for it."""


def kernel_key(kernel: Kernel) -> str | None:
    try:
        return _describe((build_kernel, kernel))
    except _NotDescribed:
        return None


@functools.cache
def compile_kernel(kernel: Kernel) -> int:
    """Compile for this process's CPU, or load from the cache, and return the address, which `intrinsics.call` takes."""

    def build(symbol: str) -> bytes:
        return cast(bytes, current_target().machine().emit_object(build_kernel(kernel, current_target(), symbol)))

    with global_compiler_lock:
        return machine_code.load(*machine_code.obtain(kernel_key(kernel), build))
