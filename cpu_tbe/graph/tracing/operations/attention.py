"""Attention and rotary positions, spelled as the products, masks and softmax that an exporter would write."""

import functools
import math
from typing import Any

from cpu_tbe.graph.ir.leaves import number
from cpu_tbe.graph.ir.sequences import along
from cpu_tbe.graph.ir.values import BOOL
from cpu_tbe.graph.tracing.operations.base import Call, operation
from cpu_tbe.graph.tracing.operations.indexing import gathered
from cpu_tbe.graph.tracing.operations.movement import padded
from cpu_tbe.graph.tracing.tensor import Tensor
from cpu_tbe.graph.tracing.tracer import Tracer


def _in_heads(x: Tensor, heads: Any) -> Tensor:
    """[batch, heads, length, size]."""
    return x if x.ndim == 4 else x.reshaped([*x.shape[:2], heads, x.shape[2] // heads]).moved(2, 1)


def _like(x: Tensor, given: Tensor) -> Tensor:
    return x if given.ndim == 4 else x.moved(1, 2).reshaped([*given.shape[:2], x.shape[1] * x.shape[3]])


def _for_each_query_head(t: Tracer, x: Tensor, heads: Any) -> Tensor:
    batch, own, *rest = x.shape
    return t.expanded(x.unsqueezed(2), [batch, own, heads // own, *rest]).reshaped([batch, heads, *rest])


@operation("Attention")
def attention(t: Tracer, call: Call, query: Tensor, key: Tensor, value: Tensor, *given: Tensor | None) -> Any:
    """A query that may see no key gives zeros."""
    mask, past_key, past_value, lengths = (*given, *[None] * 4)[:4]
    q, (k, v) = (
        _in_heads(query, call.get("q_num_heads")),
        (_in_heads(x, call.get("kv_num_heads")) for x in (key, value)),
    )
    if past_key and past_value:
        k, v = t.concat([past_key, k], 2), t.concat([past_value, v], 2)
    raw = t.dot(q.unsqueezed(3), _for_each_query_head(t, k, q.shape[1]).unsqueezed(2))
    size = t.cast(Tensor.of(number(q.shape[3])), q.dtype)
    raw = capped = t("mul", raw, t("div", 1, t("sqrt", size)) if call.get("scale") is None else call["scale"])
    if cap := call.get("softcap"):
        capped = t("mul", t("tanh", t("div", raw, cap)), cap)

    scores, allowed, can_see = capped, list[Tensor](), list[Tensor]()
    keys, queries = t.positions(k.shape[2]), t.positions(q.shape[2], past_key.shape[2] if past_key else 0).unsqueezed(1)
    if mask:
        widths = [*[(0, 0)] * (mask.ndim - 1), (0, k.shape[2] - mask.shape[-1])]
        mask = padded(t, mask, widths, t.constant(False if mask.dtype == BOOL else -math.inf))
        if mask.dtype == BOOL:
            allowed.append(mask)
        else:
            scores, can_see = t("add", scores, mask), [t("less", -math.inf, mask)]
    if lengths:
        lengths = lengths.unsqueezed(1, 2, 3)
        queries = t("add", queries, t("sub", lengths, Tensor.of(number(q.shape[2]))))
        allowed.append(t("less", keys, lengths))
    if (ahead := 0 if call.get("is_causal") else call.get("right_window_size", -1)) >= 0:
        allowed.append(t("at_most", keys, t("add", queries, ahead)))
    if (behind := call.get("left_window_size", -1)) >= 0:
        allowed.append(t("at_most", t("sub", queries, behind), keys))
    if allowed:
        can_see.append(functools.reduce(functools.partial(t, "min"), allowed))
        scores = t("where", can_see[-1], scores, -math.inf)

    weights = scores.along(3, functools.partial(along, "softmax"))
    result = t.matmul(weights, _for_each_query_head(t, v, q.shape[1]))
    if mask or lengths or behind >= 0:
        sees_any = t.reduce("max", functools.reduce(functools.partial(t, "min"), can_see), [-1])
        result, weights = (t("where", sees_any, x, 0) for x in (result, weights))
    return _like(result, query), k, v, (raw, capped, scores, weights)[call.get("qk_matmul_output_mode", 0)]


@operation("RotaryEmbedding")
def rotary(t: Tracer, call: Call, given: Tensor, cos: Tensor, sin: Tensor, places: Tensor | None = None) -> Tensor:
    x = _in_heads(given, call.get("num_heads"))
    half, is_interleaved = (call.get("rotary_embedding_dim") or x.shape[3]) // 2, call.get("interleaved")
    cos, sin = ((gathered(t, y, places, 0) if places else y).unsqueezed(1) for y in (cos, sin))
    real, imaginary = (x.sliced(3, at, half, 2) if is_interleaved else x.sliced(3, at * half, half) for at in (0, 1))
    first = t("sub", t("mul", real, cos), t("mul", imaginary, sin))
    second = t("add", t("mul", real, sin), t("mul", imaginary, cos))
    turned = [t.stack([first, second], 4).reshaped([*x.shape[:3], 2 * half])] if is_interleaved else [first, second]
    return _like(t.concat([*turned, x.sliced(3, 2 * half, x.shape[3] - 2 * half)], 3), given)
