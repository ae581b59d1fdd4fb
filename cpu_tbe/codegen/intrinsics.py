"""Single LLVM operations that Numba's Python subset lacks, for use inside `native` functions."""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cpu_tbe.codegen.jit import native
from cpu_tbe.codegen.target import current_target
from cpu_tbe.codegen.vectors import F32, I8, I32, I64, Emitter, Value


def operation(signature: Any, emit: Callable[..., Value]) -> Any:
    """A Numba function with fixed types whose body is `emit(emitter, *arguments)`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        result = emit(Emitter(builder, current_target()), *arguments)
        return context.get_dummy_value() if signature.return_type is types.void else result

    def typer(_context: Any, *_arguments: Any) -> Any:
        return signature, generate

    # Numba reads the number of arguments from here.
    names = ["context", *(f"argument{number}" for number in range(len(signature.args)))]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return intrinsic(typer)


def _word(e: Emitter, address: Value) -> Value:
    return e.ir.inttoptr(address, I64.as_pointer())


def _typed_copy(_context: Any, destination: Any, source: Any, size: Any) -> Any:
    # LLVM would merge a plain copy of constant size with a neighbour of any size, into one slow call.
    constant = isinstance(size, types.IntegerLiteral)
    name = "llvm.memcpy.inline.p0.p0.i64" if constant else "llvm.memcpy.p0.p0.i64"

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Value:
        ends = [builder.inttoptr(end, I8.as_pointer()) for end in values[:2]]
        count = I64(size.literal_value) if constant else values[2]
        Emitter(builder, current_target()).call(name, ir.VoidType(), [*ends, count, cgutils.false_bit])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, size if constant else types.int64), generate


def _typed_call(_context: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Value:
        unpacked = zip(cgutils.unpack_tuple(builder, values[1]), signature.args[1], strict=True)
        integers = [context.cast(builder, value, kind, types.int64) for value, kind in unpacked]
        function = ir.FunctionType(I64, [I64] * len(integers))
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), integers)

    return types.int64(types.int64, arguments), generate


def _typed_address(_context: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Value:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, I64)

    return types.int64(array), generate


_int, _float = types.int64, types.float32

call = intrinsic(_typed_call)  # call(address of a kernel or C function, tuple of integers) -> its integer
# Numba frees an array after its last mention, so keep one that is used by address as an argument of the caller.
address = intrinsic(_typed_address)

load_uint8 = operation(_int(_int), lambda e, at: e.ir.zext(e.load(at, I8), I64))
load_int32 = operation(_int(_int), lambda e, at: e.ir.sext(e.load(at, I32), I64))
load_int64 = operation(_int(_int), lambda e, at: e.load(at, I64))
load_float = operation(_float(_int), lambda e, at: e.load(at, F32))
store_int32 = operation(types.void(_int, _int), lambda e, at, x: e.store(at, e.ir.trunc(x, I32)))
store_uint8 = operation(types.void(_int, _int), lambda e, at, x: e.store(at, e.ir.trunc(x, I8)))
store_int64 = operation(types.void(_int, _int), lambda e, at, x: e.store(at, x))
copy_bytes = intrinsic(prefer_literal=True)(_typed_copy)  # copy_bytes(destination, source, size)
prefetch = operation(types.void(_int), lambda e, at: e.prefetch(at))

float_bits = operation(types.int32(_float), lambda e, x: e.ir.bitcast(x, I32))
bits_float = operation(_float(types.int32), lambda e, x: e.ir.bitcast(x, F32))
float_bits_64 = operation(_int(types.float64), lambda e, x: e.ir.bitcast(x, I64))
bits_double = operation(types.float64(_int), lambda e, x: e.ir.bitcast(x, ir.DoubleType()))
to_half = operation(types.uint16(_float), Emitter.to_half)
from_half = operation(_float(types.uint16), Emitter.from_half)

load_acquire = operation(_int(_int), lambda e, at: e.ir.load_atomic(_word(e, at), "acquire", 8))
store_release = operation(types.void(_int, _int), lambda e, at, x: e.ir.store_atomic(x, _word(e, at), "release", 8))
fetch_add = operation(_int(_int, _int), lambda e, at, x: e.ir.atomic_rmw("add", _word(e, at), x, "monotonic"))
compare_exchange = operation(
    types.boolean(_int, _int, _int),  # (address, expected, new) -> whether it was replaced
    lambda e, at, old, new: e.ir.extract_value(e.ir.cmpxchg(_word(e, at), old, new, "acquire", "monotonic"), 1),
)
yield_thread = operation(types.void(), lambda e: e.call("sched_yield", I32, []))
fence_acquire = operation(types.void(), lambda e: e.ir.fence("acquire"))
fence_full = operation(types.void(), lambda e: e.ir.fence("seq_cst"))


@native(inline=True)
def load_integer(integers: int, width: int, at: int) -> int:
    return int(load_int32(integers + 4 * at) if width == 4 else load_int64(integers + 8 * at))
