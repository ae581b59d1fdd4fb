"""Products of matrices: with weights they become layers, and otherwise small batched products."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_tbe.graph.definition import Unsupported
from cpu_tbe.graph.operations.base import Call, operation
from cpu_tbe.graph.operations.movement import padded, zero_like
from cpu_tbe.graph.tracer import Tensor, Tracer, check_size
from cpu_tbe.system.arrays import Array

Term = tuple[str, Tensor]  # of an einsum: a letter for each axis


@operation("MatMul")
def matmul(t: Tracer, _: Call, left: Tensor, right: Tensor) -> Any:
    rows = t.move(lambda x: x[None], left) if left.ndim == 1 else left
    columns = t.move(lambda x: x[:, None], right) if right.ndim == 1 else right
    added = (-2,) * (left.ndim == 1) + (-1,) * (right.ndim == 1)
    return t.move(lambda x: x.squeeze(added), t.matmul(rows, columns))


@operation("Gemm")
def gemm(t: Tracer, call: Call, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    def scaled(x: Tensor, name: str) -> Tensor:
        return x if call.get(name, 1) == 1 else t("mul", x, float(call[name]))

    left, right = (
        t.move(np.transpose, x) if call.get(flag) else x for x, flag in ((left, "transA"), (right, "transB"))
    )
    product = scaled(t.matmul(left, right), "alpha")
    return product if bias is None else t("add", product, scaled(bias, "beta"))


def _windows(t: Tracer, call: Call, x: Tensor, size: Sequence[int], filler: Tensor) -> Any:
    """[batch, *places, channels, *size]."""
    axes = x.ndim - 2
    strides, gaps = (call.get(name, [1] * axes) for name in ("strides", "dilations"))
    spans = [(count - 1) * gap + 1 for count, gap in zip(size, gaps, strict=True)]
    pads = call.get("pads", [0] * 2 * axes)
    if call.get("ceil_mode") and max(strides) > 1:
        raise Unsupported("it keeps windows that stick out")
    if call.get("auto_pad", "").startswith("SAME"):
        lacking = [max(0, (n - 1) // s * s + span - n) for n, s, span in zip(x.shape[2:], strides, spans, strict=True)]
        less, more = [n // 2 for n in lacking], [n - n // 2 for n in lacking]
        pads = less + more if call["auto_pad"] == "SAME_UPPER" else more + less
    x = padded(t, x, [(0, 0), (0, 0), *zip(pads[:axes], pads[axes:], strict=True)], filler)
    check_size([*x.shape[:2], *(n - span + 1 for n, span in zip(x.shape[2:], spans, strict=True)), *size])

    def windows(x: Array) -> Array:
        view = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, x.ndim)))
        return np.moveaxis(view[:, :, *(slice(None, None, step) for step in (*strides, *gaps))], 1, 1 + axes)

    return t.move(windows, x)


@operation("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
def pool(t: Tracer, call: Call, x: Tensor) -> Any:
    if any(call.node.outputs[1:]):
        raise Unsupported("it gives the positions of its maxima")
    size = call.get("kernel_shape", x.shape[2:])

    def reduced(name: str, x: Tensor, filler: float) -> Any:
        values = t.reduce(name, _windows(t, call, x, size, np.array(filler, np.float32)), range(-len(size), 0), False)
        return t.move(lambda y: np.moveaxis(y, -1, 1), values)

    if "Max" in call.node.op:
        return reduced("max", x, -math.inf)
    counts = reduced("add", np.ones((1, 1, *x.shape[2:]), np.float32), call.get("count_include_pad", 0))
    return t("div", reduced("add", x, 0), counts)


@operation("Conv")
def convolution(t: Tracer, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """A layer over each window."""
    axes, groups, seen = x.ndim - 2, call.get("group", 1), _windows(t, call, x, weight.shape[2:], zero_like(x))
    rows = t.move(lambda x: x.reshape(-1, groups, math.prod(weight.shape[1:])).swapaxes(0, 1), seen)
    out = t.matmul(rows, t.move(lambda w: w.reshape(groups, len(w) // groups, -1).swapaxes(1, 2), weight))
    out = t.move(lambda y: y.swapaxes(0, 1).reshape(*seen.shape[: 1 + axes], -1), out)
    return t.move(lambda y: np.moveaxis(y, -1, 1), out if bias is None else t("add", out, bias))


def _summed(t: Tracer, term: Term, kept: str) -> Term:
    """Take diagonals, sum the axes that are not `kept`, and put the rest in that order."""
    letters, x = term
    order = "".join(letter for letter in dict.fromkeys(kept) if letter in letters)
    dropped = "".join(letter for letter in dict.fromkeys(letters) if letter not in kept)
    x = t.move(functools.partial(np.einsum, f"{letters}->{order}{dropped}"), x)
    return order, t.reduce("add", x, range(len(order), x.ndim), keep=False) if dropped else x


def _contract(t: Tracer, left: Term, right: Term, later: str) -> Term:
    """The product of two terms, with the letters that `later` ones need."""
    both = [letter for letter in dict.fromkeys(left[0]) if letter in right[0]]
    batch, inner = ("".join(letter for letter in both if (letter in later) == kept) for kept in (True, False))
    rows, columns = ("".join(a for a in dict.fromkeys(x) if a not in both and a in later) for x, _ in (left, right))
    x, y = _summed(t, left, batch + rows + inner)[1], _summed(t, right, batch + inner + columns)[1]
    at, depth = len(batch), math.prod(y.shape[len(batch) : len(batch + inner)])
    sizes = (*x.shape[at : at + len(rows)], *y.shape[at + len(inner) :])
    x, y = (
        t.move(lambda x: x.reshape(*x.shape[:at], -1, depth), x),
        t.move(lambda y: y.reshape(*y.shape[:at], depth, -1), y),
    )
    product = t.matmul(x, y) if inner else t("mul", x, y)
    return batch + rows + columns, t.move(lambda z: z.reshape((*z.shape[:at], *sizes)), product)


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
    return _summed(t, term, result)[1]
