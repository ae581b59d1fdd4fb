"""From a loop that Numba has typed to an object file that stands alone. This file uses Numba's private names.

Left to itself, Numba optimises each helper, turns it into machine code, and does both again in every caller. Here a
helper is only lowered to LLVM IR, and the function that Python calls is optimised once, as a whole.
"""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.pythonapi import PythonAPI
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from cpu_tbe.codegen.target import current_target

Types = tuple[Any, ...]
ARRAY_TYPE = "cpu_tbe_array_type"  # a symbol at the address of np.ndarray
_ADDRESS = "numba.dynamic.globals"  # how Numba names a constant that is an address in this process
_signatures: dict[tuple[Any, Types], Any] = {}


class _Library(JITCodeLibrary):  # type: ignore[misc]
    """LLVM IR that is only ever linked into a caller. Once Python can call it, it is an ordinary library."""

    is_ordinary = False

    @property
    def codegen(self) -> Any:
        has_no_code = self._finalized and not self.is_ordinary
        return SimpleNamespace(set_env=lambda *_: None) if has_no_code else self._codegen

    def add_ir_module(self, module: Any) -> None:
        self.is_ordinary |= self._makes_callable(module)
        if self.is_ordinary or module.name != "cfunc_wrapper":
            super().add_ir_module(module)

    def _makes_callable(self, module: Any) -> bool:
        return bool(module.name == "wrapper")

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        if self.is_ordinary:
            super().finalize()
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return int(super().get_pointer_to_function(name)) if self.is_ordinary else 0

    def _get_module_for_linking(self) -> Any:
        """A copy of this library and all that it calls."""
        if self.is_ordinary:
            return super()._get_module_for_linking()
        module, ordinary, reached = self._final_module.clone(), [], [self]
        for library in reached:
            for callee in dict.fromkeys(library._linking_libraries):
                if not isinstance(callee, _Library) or callee.is_ordinary:
                    ordinary.append(callee)
                elif callee not in reached:
                    reached.append(callee)
                    module.link_in(callee._final_module, preserve=True)
        for library in dict.fromkeys(ordinary):  # last, as these give only what is already called
            module.link_in(library._get_module_for_linking(), preserve=True)
        for function in module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = "linkonce_odr"
        return module


class _Wrapper(_Library):
    def _makes_callable(self, module: Any) -> bool:
        return False


class _PythonApi(PythonAPI):  # type: ignore[misc]
    """Numba unpickles the type of every array that it returns, which takes longer than making the array."""

    def serialize_object(self, value: object) -> Any:
        return value if value is np.ndarray else super().serialize_object(value)

    def unserialize(self, value: Any) -> Any:
        if value is not np.ndarray:
            return super().unserialize(value)
        return self.module.globals.get(ARRAY_TYPE) or ir.GlobalVariable(self.module, self.pyobj.pointee, ARRAY_TYPE)


def _resolve_once(function: Any, args: Types, kws: Mapping[str, Any]) -> Any:
    """Numba tries dozens of overloads afresh for every `+` and every index, in each round of type inference."""
    context = cpu_target.typing_context
    numbers = args[1:] if function in (operator.getitem, operator.setitem) else args
    if kws or not all(isinstance(kind, types.Number | types.Boolean) for kind in numbers):
        return type(context).resolve_function_type(context, function, args, kws)
    if (key := (function, tuple(args))) not in _signatures:
        _signatures[key] = type(context).resolve_function_type(context, function, args, kws)
    return _signatures[key]


@contextlib.contextmanager
def only_lowering() -> Iterator[None]:
    """This also covers what Numba compiles for `min` or `np.empty`. The lock keeps other threads' functions out."""
    with global_compiler_lock:
        codegen, typing_context = cpu_target.target_context.codegen(), cpu_target.typing_context
        if codegen._library_class is _Library:
            yield
            return
        cpu_target.target_context.refresh()  # first, as Numba's runtime needs real machine code
        codegen._library_class, typing_context.resolve_function_type = _Library, _resolve_once
        try:
            yield
        finally:
            del codegen._library_class, typing_context.resolve_function_type


def environment_symbol(symbol: str) -> str:
    """The variable in which a compiled function expects its constants."""
    return f"{symbol}_environment"


def object_file(lowered: Any, symbol: str, release_gil: bool, helpers: Mapping[str, Any]) -> bytes:
    """Machine code in which `symbol` is a C function that Python can call. These lowered helpers get symbols too."""
    context, description = lowered.target_context, lowered.fndesc
    # Unless a view of an argument can outlive the call, the wrapper need not allocate a reference count for each.
    context = context.subtarget(enable_nrt=context.data_model_manager[description.restype].contains_nrt_meminfo())
    context.get_python_api = partial(_PythonApi, context)
    library = _Wrapper(context.codegen(), symbol)
    with only_lowering(), context.push_code_library(library):
        context.add_linking_libs([lowered.library, rtsys.library])
        context.create_cpython_wrapper(library, description, lowered.environment, lowered.call_helper, release_gil)
    module = library._get_module_for_linking()
    exported = {description.llvm_cpython_wrapper_name: symbol, description.env_name: environment_symbol(symbol)}
    exported |= {helper.fndesc.mangled_name: name for name, helper in helpers.items()}
    for value in (*module.functions, *module.global_variables):
        if value.name in exported:
            value.name, value.linkage = exported[value.name], "external"
        elif not value.is_declaration and not value.name.startswith(_ADDRESS):
            value.linkage = "internal"
    machine = current_target().machine()
    _optimise(module, machine)
    if any(value.name.startswith(_ADDRESS) for value in module.global_variables):
        raise TypeError(f"{description.qualname} holds an address in this process; pass that as an argument")
    return bytes(machine.emit_object(module))


def _optimise(module: Any, machine: Any) -> None:
    options = llvm.create_pipeline_tuning_options(3)
    options.loop_vectorization, options.slp_vectorization = True, False
    # Reference counts that cancel out are removed first, as a loop that has any is not vectorised.
    first = llvm.create_new_module_pass_manager()
    first.add_sroa_pass()
    first.add_always_inliner_pass()
    first.add_global_dead_code_eliminate_pass()
    first.add_instruction_combine_pass()
    first.add_simplify_cfg_pass()
    first.add_refprune_pass()
    first.run(module, llvm.create_pass_builder(machine, options))
    builder = llvm.create_pass_builder(machine, options)
    rest = builder.getModulePassManager()
    rest.add_refprune_pass()
    rest.run(module, builder)
