"""The two ways to compile: `native` for ordinary Numba loops, `compile_kernel` for shape-specialised vector code."""

import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from cpu_tbe.codegen.target import Target, current_target
from cpu_tbe.codegen.vectors import I64, Emitter

Function = TypeVar("Function", bound=Callable[..., Any])

_IMPORT = re.compile(rb"^from (cpu_tbe\S*) import (\([^)]*|.*)", re.MULTILINE)
_engines: list[Any] = []  # each owns machine code that plans point to, so none is ever freed

if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from a thread that it does not have
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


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
    *argument_types: Any, parallel: bool = False, inline: bool = False, hold_gil: bool = False, borrows: bool = False
) -> Callable[[Function], Function]:
    """Compile a loop with Numba on first use: without the GIL, and cached on disk where a folder is writable.

    With argument types it is compiled exactly once, so that no later call, such as one with a read-only
    array, stops for a second compile. Without them it is a helper for other native functions.
    A function that takes nanoseconds should `hold_gil`: winning it back can take milliseconds.
    One that `borrows` its arrays, and allocates none, is spared an atomic reference count for every slice.
    """

    def decorate(function: Function) -> Function:
        # Numba names a cache file after this, and would not notice a change to a function that it inlined.
        function.__qualname__ += "_" + source_digest(function.__module__)
        options = {"nogil": not hold_gil, "error_model": "numpy", "parallel": parallel, "forceinline": inline}
        options["_nrt"] = not borrows
        try:
            dispatcher = numba.njit(cache=bool(argument_types), **options)(function)
        except RuntimeError:  # nowhere to keep a cache, as on a read-only root
            dispatcher = numba.njit(**options)(function)
        if argument_types:
            _pin_signature(dispatcher, argument_types)
        return cast(Function, dispatcher)

    return decorate


def warm(*functions: Any) -> None:
    """Compile, or load from the cache, `native` functions that have argument types."""
    for function in functions:
        if not function.overloads:  # the compiler's lock may be held for seconds
            function.compile(None)


def _pin_signature(dispatcher: Any, argument_types: tuple[Any, ...]) -> None:
    """Like giving `njit` a signature, except that importing the module compiles nothing."""
    compile_signature = dispatcher.compile

    def compile_pinned(_requested: Any) -> Any:
        with global_compiler_lock:
            if not dispatcher.overloads:
                compile_signature(argument_types)
                dispatcher.disable_compile()
        return dispatcher  # the call is dispatched afresh, which checks its arguments against the signature

    dispatcher.compile = compile_pinned


@cache
def _source(module: str) -> tuple[bytes, list[str]]:
    """A loaded module's digest, and those of our modules that it imports."""
    source, imported = Path(sys.modules[module].__file__ or "").read_bytes(), []
    for package, names in _IMPORT.findall(source):
        submodules = [f"{package.decode()}.{name.decode()}" for name in re.findall(rb"\w+", names)]
        imported += [name for name in submodules if name in sys.modules] or [package.decode()]
    return hashlib.sha256(source).digest(), imported


@cache
def source_digest(module: str) -> str:
    """Identifies all the code and the constants that a module can reach through its imports."""
    reached = [module]
    for name in reached:
        reached += [other for other in dict.fromkeys(_source(name)[1]) if other not in reached]
    return hashlib.sha256(b"".join(_source(name)[0] for name in reached)).hexdigest()[:10]


def build_kernel(kernel: Kernel, target: Target) -> Any:
    """The LLVM module of one function, `kernel`, that takes as many integers as `emit` has further parameters."""
    module = ir.Module()
    module.triple = target.triple
    parameters = inspect.signature(kernel.emit).parameters.values()
    count = sum(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters) - 1
    function = ir.Function(module, ir.FunctionType(I64, [I64] * count), "kernel")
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


@cache
def compile_kernel(kernel: Kernel) -> int:
    """Compile for this process's CPU and return the address, which `intrinsics.call` takes."""
    with global_compiler_lock:
        target = current_target()
        engine = llvm.create_mcjit_compiler(build_kernel(kernel, target), target.machine())
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address("kernel"))
