"""The head that a config's [head] section describes, or that the checkpoint's keys reveal."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cpu_tbe.errors import ConfigError, shown, unknown
from cpu_tbe.model.heads import Head
from cpu_tbe.model.heads.base import HIDDEN
from cpu_tbe.model.heads.recipe import NormSlice
from cpu_tbe_quant.checkpoints.checkpoint import plain_key
from cpu_tbe_quant.config.model_config import HIDDEN_ACTIVATIONS, WHICH_ACTIVATION, HeadConfig, ModelConfig
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.heads.batch_norm import RELU, is_norm, with_relus
from cpu_tbe_quant.heads.dlrm import has_dlrm, read_dlrm
from cpu_tbe_quant.heads.layers import HeadWeights, is_numbered


def read_head(weights: HeadWeights, config: ModelConfig) -> Head | None:
    head = config.head
    if head.kind == "none" if head else not has_dlrm(weights.checkpoint):
        return None
    if config.features is None:
        raise ConfigError(
            "this model has a head, and a checkpoint does not say in which order the head sees its features. "
            "List them under [features] in a --config; `cpu-tbe convert CHECKPOINT --write-config model.toml` "
            "writes one to start from. For tables alone, select them with --tensor"
        )
    packed = next((key for key in weights.checkpoint if key.endswith("._packed_params._packed_params.0")), None)
    if packed and not (head and head.kind == "onnx"):
        raise CheckpointError(
            f"{weights.checkpoint[packed]} is a linear layer that torch.ao has quantized, and the built-in heads "
            "compute in float32; save the model before its dense layers are quantized"
        )
    hidden = {HIDDEN: head.hidden_activation} if head and head.hidden_activation not in (None, RELU) else {}
    if head is None or head.kind == "dlrm":
        dlrm = read_dlrm(weights, head.interaction if head else None)
        return replace(dlrm, settings={**dlrm.settings, **hidden})
    settings: dict[str, Any] = {"activation": head.activation, **hidden}
    if head.kind == "onnx":
        graph = {"graph": np.frombuffer(_onnx_graph(config, str(head.file)), np.uint8)}
        return Head("onnx", graph, settings | ({"output": head.output} if head.output else {}))
    if head.kind == "mlp":
        everything = [*(["dense"] if config.dense else []), *config.features]
        settings["inputs"] = _inputs(everything if head.inputs is None else head.inputs, config, "head.inputs")
        if head.inputs is None and config.dense:
            weights.assumed["head.inputs"] = (
                f"list these in the order in which training joined them: {shown(everything, 400)}"
            )
        if _take_layers(weights, head, "mlp", head.layers or [], relu_last=False):
            raise ConfigError("head.layers cannot end in an activation; only head.activation follows the last layer")
        return Head("mlp", weights.tensors, settings)
    for name, tower in (("query", head.query), ("item", head.item)):
        assert tower is not None  # `read_config` has checked
        settings[name] = {"inputs": _inputs(tower.inputs, config, f"head.{name}.inputs"), "relu_last": False}
        if tower.relu_last and not tower.layers:
            raise ConfigError(f"head.{name}.relu_last needs head.{name}.layers")
        if tower.layers:
            settings[name]["relu_last"] = _take_layers(weights, head, name, tower.layers, tower.relu_last)
    if head.normalize is None:
        weights.assumed["head.normalize"] = "write true if the score is the towers' cosine, false for their dot product"
    if head.scale is None:
        weights.assumed["head.scale"] = "write what training multiplied that by, such as 1 / temperature, or else 1"
    scale = 1.0 if head.scale is None else head.scale
    return Head("two_tower", weights.tensors, settings | {"normalize": bool(head.normalize), "scale": scale})


def _inputs(names: list[str], config: ModelConfig, key: str) -> list[str | int]:
    """Features by name, and dense columns by position."""
    columns = config.dense.columns if config.dense else []
    known: dict[str, list[str | int]] = {f"dense.{column}": [number] for number, column in enumerate(columns)}
    known |= {"dense": list(range(len(columns)))} if columns else {}
    for feature in config.features or ():
        if feature in known:
            raise ConfigError(f"features.{feature}: {key} uses that name for dense columns; rename the feature")
        known[feature] = [feature]
    if not names:
        raise ConfigError(f"{key} is empty; list the features that it joins")
    if absent := [name for name in names if name not in known]:
        raise ConfigError(f"{key}: {unknown('input', absent[0], known)}")
    return [part for name in names for part in known[name]]


def _take_layers(
    weights: HeadWeights, head: HeadConfig, stack: str, layers: str | list[str], relu_last: bool | None
) -> bool:
    """A list of layers, or the name of one module that holds them all, numbered. Returns whether it ends activated."""
    key = "head.layers" if stack == "mlp" else f"head.{stack}.layers"
    hidden = head.hidden_activation or RELU
    at_end = f'if "{hidden}" follows the last layer, list the layers and end the list with it'
    if relu_last and hidden != RELU:
        raise ConfigError(f"head.{stack}.relu_last adds a ReLU, but a head has only one hidden activation; {at_end}")
    if isinstance(layers, list):
        for other in (name for name in layers if name in HIDDEN_ACTIVATIONS and name != hidden):
            if f"{other}.weight" not in weights.checkpoint:
                raise ConfigError(f'{key} has "{other}", which needs head.{HIDDEN} = "{other}": {WHICH_ACTIVATION}')
        names = [RELU if layer == hidden else weights.find_layer(layer, key) for layer in layers]
    else:
        names = _layers_of_module(weights, layers, key)
    if not names:
        raise ConfigError(f"{key} is empty; list the linear layers in order")
    linear = [at for at, name in enumerate(names) if name != RELU and not is_norm(name, weights.checkpoint)]
    if head.hidden_activation is None and any(RELU not in names[a:b] for a, b in itertools.pairwise(linear)):
        weights.assumed["head.hidden_activation"] = WHICH_ACTIVATION
    if relu_last is None and names[-1].endswith("._linear"):
        relu_last = True
        advice = (
            "it is true for TorchRec's MLP" if hidden == RELU else f"write false; but {at_end}, as in TorchRec's MLP"
        )
        weights.assumed[f"head.{stack}.relu_last"] = advice
    try:
        steps = with_relus(names, weights.checkpoint, bool(relu_last), hidden)
        return weights.take_stack(stack, steps, need_bias=False)
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None


def _layers_of_module(weights: HeadWeights, name: str, key: str) -> list[str]:
    for part in (f".{name}.", plain_key(f".{name}.")):
        if inside := [layer for layer in weights.layers_in("") if part in f".{layer}."]:
            break
    else:
        known = dict.fromkeys(tensor.rsplit(".", 2)[0] for tensor in weights.checkpoint)
        raise ConfigError(f"{key}: {unknown('module of linear layers', name, known)}")
    modules = {f"{layer}."[: f".{layer}.".index(part) + len(part) - 1] for layer in inside}
    if len(modules) > 1 or not is_numbered(inside, min(modules)):
        raise ConfigError(f"{key}: the order of {shown(inside, 300)} is unclear; list the layers in order")
    weights.modules += modules
    return inside


def fold_input_norms(weights: HeadWeights, head: Head, config: ModelConfig, dims: Mapping[str, int]) -> None:
    """BatchNorms on the dense columns or on one feature. It is a separate step, as it needs the tables' dims."""
    names = config.head.input_norms if config.head else None
    if not names:
        return
    dense = len(config.dense.columns) if config.dense else 0
    if head.kind == "two_tower":
        stacks = {tower: head.settings[tower]["inputs"] for tower in ("query", "item")}
    else:
        stacks = {"mlp": head.settings["inputs"]} if head.kind == "mlp" else {"bottom": list(range(dense))}
    known = {"dense" if isinstance(part, int) else part for inputs in stacks.values() for part in inputs}
    norms: dict[str | int, NormSlice] = {}  # as `_inputs` names them
    for name, module in names.items():
        if name not in known:
            raise ConfigError(f"head.input_norms: {unknown('input of a first layer', name, sorted(known))}")
        layer = weights.find_norm(module, f"head.input_norms.{name}")
        norms[name] = norm = weights.take_norm(layer, dims.get(name, dense), f"{shown(name)} has")
        if name not in dims:
            norms |= {column: NormSlice(1, layer, norm.eps, column) for column in range(dense)}
    for stack, inputs in stacks.items():
        if norms.keys() & set(inputs):
            weights.fold_into_first(stack, [norms.get(part, NormSlice(dims.get(part, 1))) for part in inputs])


def _onnx_graph(config: ModelConfig, file: str) -> bytes:
    """The graph with its weights inside it, as exporters may put them in a second file."""
    try:
        import onnx
    except ImportError:
        raise ConfigError("an ONNX head needs the onnx extra: pip install 'cpu-tbe[onnx]'") from None
    try:
        graph: bytes = onnx.load(config.folder / file, format="protobuf").SerializeToString()
    except Exception as error:  # protobuf and onnx share no base class
        raise ConfigError(f"head.file: cannot read {config.folder / file} as ONNX: {error}") from None
    return graph
