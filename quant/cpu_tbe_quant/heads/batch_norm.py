"""Finding the BatchNorms of a checkpoint, and their places among its layers."""

import re
from collections.abc import Mapping, Sequence

from cpu_tbe.errors import BadValue, ConfigError, shown
from cpu_tbe.model.heads.recipe import Norm, NormSlice
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.errors import CheckpointError

DEFAULT_EPS = 1e-5  # PyTorch's, which is only tried: a checkpoint does not record it
RELU = "relu"  # the place of the hidden activation, whichever it is, among the names of layers
_PARTS = ("running_mean", "running_var", "weight", "bias")


def is_norm(module: str, tensors: Mapping[str, StoredTensor]) -> bool:
    return f"{module}.running_mean" in tensors and f"{module}.running_var" in tensors


def norms_in(tensors: Mapping[str, StoredTensor]) -> list[str]:
    modules = (key.removesuffix(".running_mean") for key in tensors if key.endswith(".running_mean"))
    return [module for module in modules if is_norm(module, tensors)]


def norm_tensors(module: str, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """One without `affine` has no weight or bias."""
    return {part: tensors[key] for part in _PARTS if (key := f"{module}.{part}") in tensors}


def read_norm(module: str, tensors: Mapping[str, StoredTensor], eps: float) -> Norm:
    stored = norm_tensors(module, tensors)
    if len({tensor.shape for tensor in stored.values()}) > 1:
        raise CheckpointError(f"the tensors of BatchNorm {shown(module, 200)} differ in shape")
    parts = {f"{module}.{part}": tensor.floats(1) for part, tensor in stored.items()}
    try:
        return NormSlice(stored["running_var"].shape[0], module, eps).read(parts)
    except BadValue:
        raise CheckpointError(f"{stored['running_var']} plus an eps of {eps:g} must be above 0") from None


def with_relus(
    layers: Sequence[str], tensors: Mapping[str, StoredTensor], relu_last: bool, hidden: str = RELU
) -> list[str]:
    """The layers with RELU wherever `hidden` runs: once between linear layers, and with `relu_last` after the last."""
    linear = [at for at, name in enumerate(layers) if name != RELU and not is_norm(name, tensors)]
    steps = list(layers[: linear[0]] if linear else layers)
    if RELU in steps:
        raise ConfigError(f'"{hidden}" can only follow a linear layer')
    for at, end in zip(linear, [*linear[1:], len(layers)], strict=False):
        gap, following = list(layers[at + 1 : end]), layers[end] if end < len(layers) else None
        if RELU not in gap and (following or relu_last):
            gap.insert(_relu_position(layers[at], gap, following, hidden), RELU)
        elif RELU not in gap and gap and distance(layers[at], gap[0]) > 1:
            raise _unclear(layers[at], gap[0], hidden)
        if gap.count(RELU) > 1:
            raise ConfigError(f'only one "{hidden}" can follow {shown(layers[at], 200)}')
        steps += [layers[at], *gap]
    return steps


def _relu_position(linear: str, norms: list[str], following: str | None, hidden: str) -> int:
    """An `nn.Sequential` numbers its ReLUs too, so a norm that touches one linear layer is on that side of it."""
    sides = [(distance(linear, norm) == 1, distance(norm, following or "") == 1) for norm in norms]
    for norm, (touches_previous, touches_next) in zip(norms, sides, strict=True):
        if touches_previous == touches_next:
            raise _unclear(linear, norm, hidden)
    return sum(touches_previous for touches_previous, _ in sides)


def distance(first: str, second: str) -> int:
    """How far apart they are in one numbered container; 0 if they are not in one."""
    one, other = (re.fullmatch(r"(.*\.)?([0-9]{1,9})", name) for name in (first, second))
    return int(other[2]) - int(one[2]) if one and other and one[1] == other[1] else 0


def _unclear(linear: str, norm: str, hidden: str) -> ConfigError:
    return ConfigError(
        f"a checkpoint does not say whether BatchNorm {shown(norm, 200)} comes before or after the activation; list "
        f'the layers with "{hidden}" in its place, as in [..., "{linear}", "{norm}", "{hidden}", ...] '
        f'or [..., "{linear}", "{hidden}", "{norm}", ...]'
    )
