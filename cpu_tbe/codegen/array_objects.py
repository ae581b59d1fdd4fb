"""NumPy arrays that reach native code as `id(array)`, whatever their type, with no view made for the call.

The caller keeps the array alive. Its fields are read where NumPy's C interface declares them.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cpu_tbe.codegen.intrinsics import operation
from cpu_tbe.codegen.vectors import I8, I64, Value

_HEAD = object.__basicsize__  # of every object; it ends with the type
TYPE = _HEAD - 8
DATA, AXES, SHAPE, STRIDES, DTYPE, FLAGS = (_HEAD + 8 * field for field in (0, 1, 2, 3, 5, 6))
DTYPE_LETTERS = _HEAD + 8  # in a dtype: its kind, its character and its byte order
CONTIGUOUS = 1  # among the flags


def _typed_bytes_of(_context: Any, _array: Any, _size: Any) -> Any:
    kind = types.Array(types.uint8, 1, "C", readonly=True)

    def generate(context: Any, b: Any, _signature: Any, values: Any) -> Value:
        data = b.load(b.inttoptr(b.add(values[0], I64(DATA)), ir.PointerType(I8).as_pointer()))
        view = context.make_array(kind)(context, b)
        shape, strides = (cgutils.pack_array(b, [size]) for size in (values[1], I64(1)))
        context.populate_array(view, data=data, shape=shape, strides=strides, itemsize=I64(1), meminfo=None)
        return view._getvalue()

    return kind(types.int64, types.int64), generate


bytes_of = intrinsic(_typed_bytes_of)  # bytes_of(id(a contiguous array), its size in bytes)
data_of = operation(types.int64(types.int64), lambda e, array: e.load(e.offset(array, DATA), I64))
