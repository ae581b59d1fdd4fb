"""Recognising a DLRM by its keys: TorchRec's DLRM and DLRM_DCN, and the original, facebookresearch/dlrm."""

import itertools
import re
from collections.abc import Mapping

from cpu_tbe.errors import ConfigError, shown
from cpu_tbe.model.heads import Head
from cpu_tbe.model.heads.recipe import Reorder
from cpu_tbe_quant.checkpoints.checkpoint import plain_key
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.heads.batch_norm import is_norm, with_relus
from cpu_tbe_quant.heads.layers import HeadWeights

_TORCHREC = re.compile(r"(.*\.)?(?:dense_arch\.model\._mlp|over_arch\.model)\.\d")
_ORIGINAL = re.compile(r"(.*\.)?(?:bot_l|top_l)\.\d+\.(?:weight|bias)\Z")


def _prefix(pattern: re.Pattern[str], keys: Mapping[str, object]) -> str | None:
    prefixes = sorted({found[1] or "" for key in keys if (found := pattern.match(key))})
    if len(prefixes) > 1:
        raise CheckpointError(
            f"the checkpoint holds DLRMs under {shown(prefixes[0])} and {shown(prefixes[1])}; "
            f"choose one, as with --tensor {shown(prefixes[1] + '*')}"
        )
    return prefixes[0] if prefixes else None


def has_dlrm(keys: Mapping[str, object]) -> bool:
    return _prefix(_TORCHREC, keys) is not None or _prefix(_ORIGINAL, keys) is not None


def read_dlrm(weights: HeadWeights, interaction: str | None = None) -> Head:
    if (prefix := _prefix(_TORCHREC, weights.checkpoint)) is not None:
        if interaction:
            raise ConfigError("head.interaction applies only to the original DLRM; remove it")
        return _torchrec(weights, prefix)
    if (prefix := _prefix(_ORIGINAL, weights.checkpoint)) is not None:
        return _original(weights, prefix, interaction)
    raise CheckpointError('head.kind is "dlrm", but no key has dense_arch and over_arch, or bot_l and top_l, in it')


def dlrm_widths(head: Head) -> tuple[int, int]:
    """How many dense columns it takes, and the dim of its features."""
    bottom = [tensor for name, tensor in head.tensors.items() if re.fullmatch(r"bottom\.\d+\.weight", name)]
    return bottom[0].shape[1], len(bottom[-1])


def check_feature_order(keys: Mapping[str, str]) -> None:
    """`keys` has each feature's tensor. The original DLRM numbers its tables, so there the order is known."""
    for position, (feature, key) in enumerate(keys.items()):
        if (found := re.search(r"(?:\A|\.)emb_l\.(\d+)\.weight\Z", plain_key(key))) and found[1] != str(position):
            raise ConfigError(
                f"features.{feature} reads {shown(key, 200)}, but in its place the head expects emb_l.{position}; "
                "list the features in the order of their tables"
            )


def _torchrec(weights: HeadWeights, prefix: str) -> Head:
    weights.take_stack("bottom", weights.numbered(f"{prefix}dense_arch.model._mlp.#._linear"), need_bias=True)
    top = [*weights.numbered(f"{prefix}over_arch.model.0._mlp.#._linear"), f"{prefix}over_arch.model.1"]
    weights.take_stack("top", top, need_bias=True)
    cross = f"{prefix}inter_arch.crossnet"
    crossed = any(key.startswith(f"{cross}.") for key in weights.checkpoint)
    for number in range(len(weights.numbered(f"{cross}.V_kernels.#")) if crossed else 0):
        weights.take(f"cross.{number}.down", f"{cross}.V_kernels.{number}", 2)
        weights.take(f"cross.{number}.up", f"{cross}.W_kernels.{number}", 2)
        weights.take(f"cross.{number}.bias", f"{cross}.bias.{number}", 1)
    weights.modules += [f"{prefix}{part}_arch." for part in ("dense", "inter", "over")]
    return Head("dcn" if crossed else "dlrm", weights.tensors)


def _take_sequential(weights: HeadWeights, stack: str, module: str, relu_last: bool) -> None:
    weights.modules.append(module)
    layers = weights.layers_in(module)
    if not any(is_norm(layer, weights.checkpoint) for layer in layers):
        weights.take_stack(stack, weights.numbered(f"{module}#", step=2), need_bias=True)
        return
    try:
        steps = with_relus(layers, weights.checkpoint, relu_last)
    except ConfigError:
        raise CheckpointError(
            f"the numbers in {shown(module[:-1], 200)} do not tell whether each BatchNorm comes before or after its "
            'ReLU; export the dense network to ONNX and use [head] kind = "onnx"'
        ) from None
    weights.take_stack(stack, steps, need_bias=False)


def _original(weights: HeadWeights, prefix: str, interaction: str | None) -> Head:
    _take_sequential(weights, "bottom", f"{prefix}bot_l.", relu_last=True)
    _take_sequential(weights, "top", f"{prefix}top_l.", relu_last=False)
    # Counted in the checkpoint: one feature too few in the config would look like a model with self-products.
    count, dim = 1 + len(weights.numbered(f"{prefix}emb_l.#")), dlrm_widths(Head("dlrm", weights.tensors))[1]
    first, pairs = weights.tensors["top.0.weight"], list(itertools.combinations(range(count), 2))
    widths = {"dot": (dim + len(pairs), dim + len(pairs) + count), "cat": (count * dim,)}
    fitting = [kind for kind in widths if first.shape[1] in widths[kind] and interaction in (None, kind)]
    if len(fitting) > 1:
        raise ConfigError('two interactions fit these shapes; set [head] kind = "dlrm", interaction = "dot" or "cat"')
    if not fitting:
        raise CheckpointError(
            f"{weights.checkpoint[weights.origins['top.0.weight']]} does not fit the {interaction or 'dot'} "
            f"interaction of {count - 1} tables of dim {dim}, which gives {widths[interaction or 'dot'][0]} values"
        )
    if fitting == ["cat"]:
        return Head("dcn", weights.tensors)  # concatenation is DCN with no cross layers
    # It lists the lower triangle row by row. We list any self-products, then the upper triangle.
    itself = first.shape[1] > dim + len(pairs)
    theirs = {pair: at for at, pair in enumerate((low, high) for high in range(count) for low in range(high + itself))}
    ours = [(vector, vector) for vector in range(count if itself else 0)] + pairs
    weights.run(Reorder("top.0.weight", [*range(dim), *(dim + theirs[pair] for pair in ours)]))
    return Head("dlrm", weights.tensors, {"self_products": True} if itself else {})
