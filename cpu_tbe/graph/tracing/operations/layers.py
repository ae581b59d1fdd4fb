"""Products of matrices, einsum, convolutions and pooling."""

import string
from collections.abc import Sequence

from cpu_tbe.graph.definition import Unsupported
from cpu_tbe.graph.ir import views
from cpu_tbe.graph.ir.functions import neutral
from cpu_tbe.graph.ir.sizes import Size, at_most, ceiling, most, product
from cpu_tbe.graph.tracing.operations.base import Call, operation
from cpu_tbe.graph.tracing.operations.movement import padded
from cpu_tbe.graph.tracing.tensor import Tensor
from cpu_tbe.graph.tracing.tracer import Tracer

Term = tuple[str, Tensor]  # of an einsum: a letter for each axis


@operation("MatMul")
def matmul(t: Tracer, _: Call, left: Tensor, right: Tensor) -> Tensor:
    result = t.matmul(left.unsqueezed(0) if left.ndim == 1 else left, right.unsqueezed(1) if right.ndim == 1 else right)
    return result.squeezed(*(-2,) * (left.ndim == 1), *(-1,) * (right.ndim == 1))


@operation("Gemm")
def gemm(t: Tracer, call: Call, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    left = left.moved(-1, -2) if call.get("transA") and left.ndim > 1 else left
    result = t("mul", matmul(t, call, left, right.moved(-1, -2) if call.get("transB") else right), call.get("alpha", 1))
    return result if bias is None else t("add", result, t("mul", bias, call.get("beta", 1)))


def _windows(t: Tracer, call: Call, x: Tensor, size: Sequence[Size], filler: float) -> Tensor:
    """[batch, *places, *size, channels]."""
    axes = x.ndim - 2
    strides, gaps = (call.get(name, [1] * axes) for name in ("strides", "dilations"))
    spans = [(count - 1) * gap + 1 for count, gap in zip(size, gaps, strict=True)]
    pads = call.get("pads", [0] * 2 * axes)
    if call.get("ceil_mode") and max(strides) > 1:
        raise Unsupported("it keeps windows that stick out")
    if call.get("auto_pad", "").startswith("SAME"):
        lacking = [
            most(0, (ceiling(n, s) - 1) * s + span - n) for n, s, span in zip(x.shape[2:], strides, spans, strict=True)
        ]
        less, more = [n // 2 for n in lacking], [n - n // 2 for n in lacking]
        pads = less + more if call["auto_pad"] == "SAME_UPPER" else more + less
    x = padded(t, x, [(0, 0), (0, 0), *zip(pads[:axes], pads[axes:], strict=True)], t.constant(filler, x.dtype))
    x = x.moved(1, -1)
    for axis, (count, stride, gap, span) in enumerate(zip(size, strides, gaps, spans, strict=True), 1):
        t.require(at_most, span, x.shape[axis], what="its window fits")
        if (places := (x.shape[axis] - span) // stride + 1) == 1:
            x = x.sliced(axis, 0, count, gap).unsqueezed(axis).moved(axis + 1, -2)
        else:
            assert isinstance(count, int)  # a window of a length that varies is the whole axis
            x = t.stack([x.sliced(axis, at * gap, places, stride) for at in range(count)], -2)
    return x


@operation("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
def pool(t: Tracer, call: Call, x: Tensor) -> Tensor:
    if any(call.node.outputs[1:]):
        raise Unsupported("it gives the positions of its maxima")
    size = call.get("kernel_shape", x.shape[2:])

    def reduced(name: str, x: Tensor, filler: float) -> Tensor:
        return t.reduce(name, _windows(t, call, x, size, filler), range(-1 - len(size), -1), False).moved(-1, 1)

    if "Max" in call.node.op:
        return reduced("max", x, neutral("max", x.dtype))
    ones = t.expanded(t.constant(1, x.dtype), (1, 1, *x.shape[2:]))
    return t("div", reduced("add", x, 0), reduced("add", ones, call.get("count_include_pad", 0)))


@operation("Conv")
def convolution(t: Tracer, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A layer over each window."""
    axes, groups, seen = x.ndim - 2, call.get("group", 1), _windows(t, call, x, weight.shape[2:], 0)
    places, depth = seen.shape[: 1 + axes], product(weight.shape[1:])
    rows = seen.reshaped([*seen.shape[:-1], groups, weight.shape[1]]).moved(-2, 1 + axes)
    filters = weight.moved(1, -1).reshaped([groups, weight.shape[0] // groups, depth])
    out = t.dot(rows.reshaped([*places, groups, 1, depth]), filters).reshaped([*places, weight.shape[0]])
    return (out if bias is None else t("add", out, bias)).moved(-1, 1)


def _arranged(t: Tracer, term: Term, kept: str) -> Tensor:
    """With an axis for each letter of `kept`. Diagonals are taken, and other letters summed."""
    letters, x = term
    for letter in dict.fromkeys(letters):
        while (second := letters.rfind(letter)) != (first := letters.find(letter)):
            x = x.flat(first).flat(second)
            if x.groups[first]:
                axes = [
                    x.first(first) if at == x.first(second) else at - (at > x.first(second))
                    for at in range(len(x.value.shape))
                ]
                diagonal = views.view(x.value, views.replaced(x.value.shape, x.first(second)), axes)
                x = Tensor(diagonal, views.replaced(x.groups, second, ()))
            letters, x = letters[:second] + letters[second + 1 :], x.squeezed(second)
    x = t.reduce("add", x, [at for at, letter in enumerate(letters) if letter not in kept], False)
    letters = "".join(letter for letter in letters if letter in kept)
    x = x.transposed([letters.index(letter) for letter in kept if letter in letters])
    return x.unsqueezed(*(at for at, letter in enumerate(kept) if letter not in letters))


def _contract(t: Tracer, left: Term, right: Term, later: str) -> Term:
    """The product of two terms, with the letters that `later` ones need."""
    kept = "".join(letter for letter in dict.fromkeys(later) if letter in left[0] + right[0])
    inner = "".join(letter for letter in dict.fromkeys(left[0]) if letter in right[0] and letter not in kept)
    x, y = t.aligned(*(_arranged(t, term, kept + inner) for term in (left, right)))
    if not inner:
        return kept, t("mul", x, y)
    return kept, t.dot(*(z.reshaped([*z.shape[: len(kept)], product(z.shape[len(kept) :])]) for z in (x, y)))


@operation("Einsum")
def einsum(t: Tracer, call: Call, *operands: Tensor) -> Tensor:
    given, arrow, result = call["equation"].replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in call["equation"])
    terms, dots = [], 0
    for letters, x in zip(given.split(","), operands, strict=True):
        count = x.ndim - len(letters) + 3 if "..." in letters else 0
        terms.append((letters.replace("...", spare[len(spare) - count :]), x))
        dots = max(dots, count)
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    result, term = result.replace("...", spare[len(spare) - dots :]), terms[0]
    for at in range(1, len(terms)):
        term = _contract(t, term, terms[at], result + "".join(letters for letters, _ in terms[at + 1 :]))
    return _arranged(t, term, result)
