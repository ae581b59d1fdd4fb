"""Single LLVM operations that Numba's Python subset lacks, for use inside `native` functions."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cpu_tbe.codegen.target import current_target
from cpu_tbe.codegen.vectors import F32, I8, I32, I64, Emitter, Value


def _operation(signature: Any, emit: Callable[..., Value]) -> Any:
    """A Numba function with fixed types whose body is `emit(emitter, *arguments)`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        result = emit(Emitter(builder, current_target()), *arguments)
        return context.get_dummy_value() if signature.return_type is types.void else result

    typed = (signature, generate)
    typers = [lambda _: typed, lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed]
    return intrinsic(typers[len(signature.args)])


def _word(e: Emitter, address: Value) -> Value:
    return e.ir.inttoptr(address, I64.as_pointer())


def _copy(e: Emitter, destination: Value, source: Value, size: Value) -> None:
    cgutils.raw_memcpy(e.ir, *(e.ir.inttoptr(end, I8.as_pointer()) for end in (destination, source)), size, 1)


def _typed_call(_context: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Value:
        unpacked = zip(cgutils.unpack_tuple(builder, values[1]), signature.args[1], strict=True)
        integers = [context.cast(builder, value, kind, types.int64) for value, kind in unpacked]
        function = ir.FunctionType(ir.VoidType(), [I64] * len(integers))
        builder.call(builder.inttoptr(values[0], function.as_pointer()), integers)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), generate


def _typed_address(_context: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Value:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, I64)

    return types.int64(array), generate


def _typed_keep_alive(_context: Any, value: Any) -> Any:
    return types.void(value), lambda context, *_: context.get_dummy_value()


_int, _float = types.int64, types.float32

call = intrinsic(_typed_call)  # call(kernel address, tuple of integers)
address = intrinsic(_typed_address)
# Numba frees an array after its last mention, even while a kernel still uses its address.
keep_alive = intrinsic(_typed_keep_alive)

load_int32 = _operation(_int(_int), lambda e, at: e.ir.sext(e.load(at, I32), I64))
load_int64 = _operation(_int(_int), lambda e, at: e.load(at, I64))
copy_bytes = _operation(types.void(_int, _int, _int), _copy)
prefetch = _operation(types.void(_int), lambda e, at: e.prefetch(at))
prefetch_for_write = _operation(types.void(_int), lambda e, at: e.prefetch(at, write=True))

float_bits = _operation(types.int32(_float), lambda e, x: e.ir.bitcast(x, I32))
bits_float = _operation(_float(types.int32), lambda e, x: e.ir.bitcast(x, F32))
to_half = _operation(types.uint16(_float), Emitter.to_half)
from_half = _operation(_float(types.uint16), Emitter.from_half)

load_acquire = _operation(_int(_int), lambda e, at: e.ir.load_atomic(_word(e, at), "acquire", 8))
store_release = _operation(types.void(_int, _int), lambda e, at, x: e.ir.store_atomic(x, _word(e, at), "release", 8))
fetch_add = _operation(_int(_int, _int), lambda e, at, x: e.ir.atomic_rmw("add", _word(e, at), x, "monotonic"))
fence_acquire = _operation(types.void(), lambda e: e.ir.fence("acquire"))
fence_full = _operation(types.void(), lambda e: e.ir.fence("seq_cst"))
