"""Attention, during an export, as PyTorch computes it: a query whose keys are all masked gives zeros, not NaN."""

import sys
import traceback
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    if attn_mask is None or dropout_p:
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if options.get("enable_gqa"):
        key, value = (x.repeat_interleave(int(query.shape[-3] // x.shape[-3]), -3) for x in (key, value))
    scale = int(query.shape[-1]) ** -0.5 if options.get("scale") is None else options["scale"]
    scores = (query * scale) @ key.transpose(-2, -1)
    scores = torch.where(attn_mask, scores, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    if is_causal:
        queries, keys = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = torch.where(keys <= queries[:, None], scores, -torch.inf)
    weights = scores.softmax(-1)
    return torch.where(weights.isnan(), 0.0, weights) @ value


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """PyTorch's own code, calling `_attention`. A mode does not see the calls inside a function that it is given."""
    own = functional.multi_head_attention_forward
    names = own.__globals__ | {"scaled_dot_product_attention": _attention, "has_torch_function": lambda _: False}
    return types.FunctionType(own.__code__, names, own.__name__, own.__defaults__)(*args, **kwargs)


def _truth(condition: torch.Tensor) -> bool:
    """A transformer looks whether its mask is the causal one, only to save time. An export keeps the mask itself."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    return "_detect_is_causal_mask" not in callers and bool(condition)


STAND_INS: Mapping[Callable[..., Any], Callable[..., Any]] = {
    functional.scaled_dot_product_attention: _attention,
    functional.multi_head_attention_forward: _multi_head_attention,
    torch.Tensor.__bool__: _truth,
}
