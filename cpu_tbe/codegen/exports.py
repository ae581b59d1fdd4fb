"""Calling a helper that is compiled into another loop, so that a large one is compiled only once."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def caller_of(argument_types: tuple[Any, ...]) -> Any:
    """call(address, tuple of arguments), for a helper that returns an int64. See `Loop.export`."""

    def typed(_context: Any, _address: Any, arguments: Any) -> Any:
        def generate(context: Any, b: Any, _signature: Any, values: Any) -> Any:
            given = zip(cgutils.unpack_tuple(b, values[1]), arguments, argument_types, strict=True)
            convention, signature = context.call_conv, (types.int64, argument_types)
            helper = b.inttoptr(values[0], convention.get_function_type(*signature).as_pointer())
            status, result = convention.call_function(b, helper, *signature, [context.cast(b, *x) for x in given])
            with cgutils.if_unlikely(b, status.is_error):
                convention.return_status_propagate(b, status)
            return result

        return types.int64(types.int64, arguments), generate

    return intrinsic(typed)
