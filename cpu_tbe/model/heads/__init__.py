"""Heads: the dense part of a model, from its dense inputs and pooled features to one score for each sample."""

import importlib

from cpu_tbe.errors import ConfigError, unknown
from cpu_tbe.model.heads.base import Head, HeadInputs, Scorer

__all__ = ["Head", "HeadInputs", "Scorer", "compile_head"]

# The module here whose `build(head, inputs)` makes each kind.
_MODULES = {
    "dlrm": "dlrm",
    "dcn": "dcn",
    "mlp": "mlp",
    "two_tower": "two_tower",
    "onnx": "onnx_graph",
}


def compile_head(head: Head, inputs: HeadInputs) -> Scorer:
    """Raises ConfigError, naming the tensor, if the weights are not finite or do not fit the inputs."""
    if head.kind not in _MODULES:
        raise ConfigError(str(unknown("kind of head", head.kind, _MODULES)))
    scorer: Scorer = importlib.import_module(f"{__name__}.{_MODULES[head.kind]}").build(head, inputs)
    return scorer
