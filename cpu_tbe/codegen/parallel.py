"""Running a native function on several of Numba's threads.

`prange` would do, but takes seconds to compile, and needs a serial twin for calls that must stay out of the pool.
"""

import ctypes
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cpu_tbe.codegen.vectors import I8, I32, I64, Value

_POINTER = I8.as_pointer()
# Numba's entry to its pool: (task, arrays, sizes, steps, data, inner axes, number of arrays, threads).
_PARALLEL_FOR = ir.FunctionType(ir.VoidType(), [_POINTER] * 5 + [I64] * 3)
_TASK = ir.FunctionType(ir.VoidType(), [_POINTER, I64.as_pointer(), _POINTER, _POINTER])
_SYMBOL = "cpu_tbe_parallel_for"
_ARGUMENTS, _TOTAL, _ERROR_CODE, _EXCEPTION = range(4)

# The pool's address is known only once it has started, which may be after the code is loaded, or never.
_parallel_for = ctypes.c_void_p()
llvm.add_symbol(_SYMBOL, ctypes.addressof(_parallel_for))


def link_pool() -> None:
    """Call this once Numba's threads have started, and before `on_threads` is given more than one worker."""
    _parallel_for.value = llvm.address_of_symbol("numba_parallel_for")


def _emit_task(context: Any, module: Any, lowered: Any, given: Any, shared_type: Any) -> Value:
    """A function that the pool can call. It makes as many calls as it is told, and records what comes of them."""
    task = ir.Function(module, _TASK, module.get_unique_name("task"))
    task.linkage = "internal"
    b = ir.IRBuilder(task.append_basic_block())
    shared = b.bitcast(task.args[3], shared_type.as_pointer())
    with cgutils.for_range(b, b.load(task.args[1])):
        values = cgutils.unpack_tuple(b, b.load(cgutils.gep_inbounds(b, shared, 0, _ARGUMENTS)))
        values = [context.cast(b, *cast) for cast in zip(values, given, lowered.signature.args, strict=True)]
        status, result = context.call_internal_no_propagate(b, lowered.fndesc, lowered.signature, values)
        with b.if_else(status.is_error, likely=False) as (failed, succeeded):
            with failed:
                b.store(status.code, cgutils.gep_inbounds(b, shared, 0, _ERROR_CODE))
                b.store(status.excinfoptr, cgutils.gep_inbounds(b, shared, 0, _EXCEPTION))
            with succeeded:
                if lowered.signature.return_type == types.int64:
                    b.atomic_rmw("add", cgutils.gep_inbounds(b, shared, 0, _TOTAL), result, "monotonic")
    b.ret_void()
    return task


def _typed_on_threads(_context: Any, workers: Any, function: Any, arguments: Any) -> Any:
    lowered = function.dispatcher.lower(tuple(arguments))
    if lowered.signature.return_type not in (types.int64, types.none):
        raise TypeError("on_threads takes a function that returns an int64 or nothing")

    def generate(context: Any, b: Any, _signature: Any, values: Any) -> Value:
        context.add_linking_libs([lowered.library])
        count, exception_type = values[0], context.call_conv._get_excinfo_argument(b.function).type.pointee
        fields = [values[2], I64(0), I32(0), exception_type(None)]
        shared = cgutils.alloca_once_value(b, cgutils.make_anonymous_struct(b, fields))
        task = _emit_task(context, b.module, lowered, arguments, shared.type.pointee)
        sizes, data = cgutils.alloca_once_value(b, count), b.bitcast(shared, _POINTER)
        with b.if_else(b.icmp_signed(">", count, I64(1))) as (several, one):
            with several:
                slot = b.module.globals.get(_SYMBOL) or ir.GlobalVariable(b.module, _PARALLEL_FOR.as_pointer(), _SYMBOL)
                pointers = [b.bitcast(pointer, _POINTER) for pointer in (task, sizes, sizes, sizes, data)]
                b.call(b.load(slot), [*pointers, I64(0), I64(0), count])
            with one:
                b.call(task, [data, sizes, data, data])
        total, code, exception = (b.extract_value(b.load(shared), at) for at in (_TOTAL, _ERROR_CODE, _EXCEPTION))
        status = context.call_conv._get_return_status(b, code, exception)
        with cgutils.if_unlikely(b, status.is_error):
            context.call_conv.return_status_propagate(b, status)
        return total

    return types.int64(types.int64, function, arguments), generate


# on_threads(workers, native function, tuple of arguments) -> the sum of the results of `workers` calls, made at once
on_threads = intrinsic(_typed_on_threads)
