"""Network operations that multiply two spans of a sample. Like the dense kernels, they sum in one fixed order."""

from collections.abc import Callable
from dataclasses import dataclass

from cpu_tbe.codegen.vectors import F32, I32, I64, Emitter, Value, zeros

_FLOAT = 4
_SMALLEST_NORM = 1e-12  # as in torch.nn.functional.normalize


def _each_vector(e: Emitter, width: int, body: Callable[[Value, int], None]) -> None:
    """Calls `body(byte offset, lanes)` over `width` floats, on each exactly once."""
    lanes = e.target.lanes
    column = width // lanes * lanes
    with e.loop(0, column * _FLOAT, lanes * _FLOAT) as at:
        body(at, lanes)
    while lanes := lanes // 2:
        if column + lanes <= width:
            body(I64(column * _FLOAT), lanes)
            column += lanes


@dataclass(frozen=True)
class AddProduct:
    """out += x * y, value by value: the last step of a DCN cross layer."""

    width: int

    def emit(self, e: Emitter, rows: Value, stride: Value, out: Value, x: Value, y: Value, _: Value) -> None:
        with e.loop(0, rows) as row:
            starts = [e.offset(span, row, stride) for span in (x, y, out)]

            def add(at: Value, lanes: int) -> None:
                terms = [e.load(e.offset(start, at), F32, lanes) for start in starts]
                e.store(e.offset(starts[2], at), e.multiply_add(*terms))

            _each_vector(e, self.width, add)


@dataclass(frozen=True)
class Dot:
    """out = x . y, or with `normalize` their cosine, which is 0 if either is all zeros."""

    width: int
    normalize: bool = False

    def emit(self, e: Emitter, rows: Value, stride: Value, out: Value, x: Value, y: Value, _: Value) -> None:
        with e.loop(0, rows) as row:
            left, right = e.offset(x, row, stride), e.offset(y, row, stride)
            dot = self._dot(e, left, right)
            for side in (left, right) if self.normalize else ():
                norm = e.call("llvm.sqrt.f32", F32, [self._dot(e, side, side)])
                least = F32(_SMALLEST_NORM)
                dot = e.ir.fdiv(dot, e.ir.select(e.ir.fcmp_ordered("<", norm, least), least, norm))
                dot = e.ir.fadd(dot, e.ir.fsub(norm, norm))  # a norm that overflowed must give NaN, not 0
            e.store(e.offset(out, row, stride), dot)

    def _dot(self, e: Emitter, left: Value, right: Value) -> Value:
        widest = e.target.lanes
        sums = e.variable(zeros(widest))

        def add(at: Value, lanes: int) -> None:
            padding = [min(lane, lanes) for lane in range(widest)]
            x, y = (e.shuffle(e.load(e.offset(side, at), F32, lanes), zeros(lanes), padding) for side in (left, right))
            e.ir.store(e.multiply_add(x, y, e.ir.load(sums)), sums)

        _each_vector(e, self.width, add)
        total, half = e.ir.load(sums), widest
        while half := half // 2:
            total = e.ir.fadd(e.take(total, range(half)), e.take(total, range(half, 2 * half)))
        return e.ir.extract_element(total, I32(0))
