"""The [head] section of a starter config. Layers are proposed only if they account for the whole checkpoint."""

import itertools
import json
import re
from collections.abc import Mapping

from cpu_tbe.errors import Error, printable
from cpu_tbe.model.heads import Head
from cpu_tbe_quant.checkpoints.checkpoint import Checkpoint
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.heads.batch_norm import RELU, distance, is_norm, with_relus
from cpu_tbe_quant.heads.layers import HeadWeights, is_numbered
from cpu_tbe_quant.heads.unused import head_doubts

_INTRO = '# For scores, describe the head: "mlp", "two_tower" or "onnx". Without one, only lookups work.'
_NO_CHAIN = "the layers do not form one clear chain that ends in a single score"
_CHECK = """\
# These shapes fit an MLP. A checkpoint records neither activation functions nor
# anything else without weights, such as a skip connection, so prove it with `convert --verify`."""


def dense_layers(weights: HeadWeights) -> list[str]:
    """Linear layers and BatchNorms. A matrix with no bias counts if it is numbered among them."""
    tensors, layers = weights.checkpoint, weights.layers_in("")
    biases = {key.removesuffix(".bias"): tensor.shape for key, tensor in tensors.items() if key.endswith(".bias")}
    sure = {n for n in layers if is_norm(n, tensors) or biases.get(n) == tensors[f"{n}.weight"].shape[:1]}
    containers = {re.sub(r"\d+", "#", layer) for layer in sure if re.search(r"\d", layer)}
    return [layer for layer in layers if layer in sure or re.sub(r"\d+", "#", layer) in containers]


def head_lines(checkpoint: Checkpoint, layers: list[str], tables: Mapping[str, StoredTensor]) -> list[str]:
    if not layers:
        return [_INTRO, "# This checkpoint has no linear layers."]
    weights = HeadWeights(checkpoint.tensors)
    try:
        steps = _steps(weights, layers)
        weights.take_stack("mlp", steps, need_bias=False)
    except Error as error:
        return _no_proposal(weights, layers, str(error))
    used = weights.used | {tensor.key for tensor in tables.values()}
    if doubts := head_doubts(checkpoint, used, Head("mlp", weights.tensors), [])[0]:
        return _no_proposal(weights, layers, f"no built-in head has a place for {doubts[0][0]}")
    width, pooled = weights.tensors["mlp.0.weight"].shape[1], sum(tensor.shape[1] for tensor in tables.values())
    if width < pooled:
        return _no_proposal(weights, layers, f"the first layer takes {width} values, and the tables give {pooled}")
    for table in tables.values():
        if table.shape[0] == width or table.shape[1] == 1:
            return _no_proposal(weights, layers, f"{table} may be a layer with no bias, or a term added to the score")
    listed = steps if weights.folded else [step for step in steps if step != RELU]
    lines = [_INTRO, _CHECK, "# [head]", '# kind = "mlp"', '# activation = "sigmoid"  # or "none", for the logit']
    lines += [f"# layers = {json.dumps(listed)}"]
    if RELU in steps:
        lines += ['# hidden_activation = ""  # FILL IN: what runs between the layers, such as "relu" or "gelu"']
    if weights.folded:
        lines += ["# batch_norm_eps = {}  # FILL IN: one number, or one by layer; PyTorch's default is 1e-5"]
    if width > pooled or len(tables) > 1:
        parts = json.dumps([*tables, *["dense"] * (width > pooled)])
        lines += [f"# inputs = []  # FILL IN, in the order in which training joined them ({width} values): {parts}"]
    return lines


def _steps(weights: HeadWeights, layers: list[str]) -> list[str]:
    """The one order that names and shapes allow, from the layer that gives the score back to the first."""
    groups: dict[str, list[str]] = {}
    for layer in layers:
        groups.setdefault(re.sub(r"(\.\d+)+\Z|\d+", "#", layer), []).append(layer)
    if any(all(is_norm(layer, weights.checkpoint) for layer in group) for group in groups.values()):
        raise Error("the names do not tell where each BatchNorm belongs")
    shapes = {layer: tensor.shape for layer in layers if (tensor := weights.checkpoint.get(f"{layer}.weight"))}
    runs = [(group, [layer for layer in group if len(shapes.get(layer, ())) == 2]) for group in groups.values()]
    order: list[str] = []
    width = 1
    while runs:
        fitting = [run for run in runs if shapes[run[1][-1]][0] == width]
        if len(fitting) != 1 or not is_numbered(fitting[0][0], re.split(r"\d", fitting[0][0][0])[0]):
            raise Error(_NO_CHAIN)
        runs.remove(fitting[0])
        for layer in reversed(fitting[0][1]):
            if shapes[layer][0] != width:
                raise Error(_NO_CHAIN)
            width = shapes[layer][1]
        order[:0] = fitting[0][0]
    linear = [layer for layer in order if not is_norm(layer, weights.checkpoint)]
    for layer, following in itertools.pairwise(order):
        if {layer, following} <= set(linear) and distance(layer, following) == 1:
            raise Error(f"no module, and so perhaps no ReLU, lies between {layer!r} and {following!r}")
    return with_relus(order, weights.checkpoint, relu_last=False)


def _no_proposal(weights: HeadWeights, layers: list[str], why: str) -> list[str]:
    lines = [_INTRO, f"# None is proposed, because {printable(why)}."]
    lines += ["# docs/reference/model-config.md shows how to list these layers:"]
    for layer in layers:
        if is_norm(layer, weights.checkpoint):
            lines.append(f"#   {printable(layer)}: BatchNorm of {weights.checkpoint[f'{layer}.running_mean'].shape[0]}")
        else:
            outputs, inputs = weights.checkpoint[f"{layer}.weight"].shape
            lines.append(f"#   {printable(layer)}: linear, {inputs} to {outputs}")
    return lines
