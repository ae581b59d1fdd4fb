"""The head that a config's [head] section describes, or that the checkpoint's keys reveal."""

from typing import Any

import numpy as np

from cpu_tbe.errors import ConfigError, shown, unknown
from cpu_tbe.model.heads import Head
from cpu_tbe.quant.config import ModelConfig
from cpu_tbe.quant.dlrm import has_dlrm, read_dlrm
from cpu_tbe.quant.layers import HeadWeights
from cpu_tbe.quant.tables import find_tensor


def read_head(weights: HeadWeights, config: ModelConfig) -> Head | None:
    own = config.head
    if own.kind == "none" if own else not has_dlrm(weights.checkpoint):
        return None
    if config.features is None:
        raise ConfigError(
            "this model has a head, and a checkpoint does not say in which order the head sees its features. "
            "List them under [features] in a --config; `cpu-tbe convert CHECKPOINT --write-config model.toml` "
            "writes one to start from. For tables alone, select them with --tensor"
        )
    if own is None or own.kind == "dlrm":
        return read_dlrm(weights, own.interaction if own else None)
    settings: dict[str, Any] = {"activation": own.activation}
    if own.kind == "onnx":
        graph = {"graph": np.frombuffer(_onnx_graph(config, str(own.file)), np.uint8)}
        return Head("onnx", graph, settings | ({"output": own.output} if own.output else {}))
    if own.kind == "mlp":
        everything = [*(["dense"] if config.dense else []), *config.features]
        settings["inputs"] = _inputs(everything if own.inputs is None else own.inputs, config, "head.inputs")
        _take_layers(weights, "mlp", own.layers or [], "head.layers")
        return Head("mlp", weights.tensors, settings)
    for name, tower in (("query", own.query), ("item", own.item)):
        assert tower is not None  # `read_config` has checked
        settings[name] = {"inputs": _inputs(tower.inputs, config, f"head.{name}.inputs"), "relu_last": tower.relu_last}
        if tower.layers:
            _take_layers(weights, name, tower.layers, f"head.{name}.layers")
    scale = 1.0 if own.scale is None else own.scale
    return Head("two_tower", weights.tensors, settings | {"normalize": bool(own.normalize), "scale": scale})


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
    if strangers := [name for name in names if name not in known]:
        raise ConfigError(f"{key}: {unknown('input', strangers[0], known)}")
    return [part for name in names for part in known[name]]


def _take_layers(weights: HeadWeights, stack: str, layers: str | list[str], key: str) -> None:
    """A list of linear layers, or the name of one module that holds them all, numbered."""
    if isinstance(layers, list):
        keys, module = [find_tensor(layer, weights.checkpoint, key).key for layer in layers], None
    else:
        inside = {own: tensor for own, tensor in weights.checkpoint.items() if f".{layers}." in f".{own}"}
        keys = [own for own, tensor in inside.items() if own.endswith(".weight") and len(tensor.shape) == 2]
        modules = {own[: f".{own}".index(f".{layers}.") + len(layers) + 1] for own in keys}
        if not keys:
            known = dict.fromkeys(own.rsplit(".", 2)[0] for own in weights.checkpoint)
            raise ConfigError(f"{key}: {unknown('module of linear layers', layers, known)}")
        if len(modules) > 1 or len({"".join(c for c in own if not c.isdigit()) for own in keys}) > 1:
            raise ConfigError(f"{key}: the order of {shown(keys, 300)} is unclear; list the layers in order")
        module = modules.pop()
    if not keys:
        raise ConfigError(f"{key} is empty; list the linear layers in order")
    weights.take_stack(stack, [own.removesuffix(".weight") for own in keys], need_bias=False)
    if module:
        weights.refuse_others(module)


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
