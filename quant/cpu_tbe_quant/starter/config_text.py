"""A commented config to start from, with what the checkpoint reveals filled in."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from cpu_tbe.snapshot.config import InputConfig
from cpu_tbe_quant.checkpoints.checkpoint import Checkpoint, plain_key
from cpu_tbe_quant.checkpoints.readers import is_onnx, open_checkpoint
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.config.model_config import ModelConfig
from cpu_tbe_quant.conversion import read_model
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.heads.dlrm import dlrm_widths, has_dlrm, read_dlrm
from cpu_tbe_quant.heads.layers import HeadWeights
from cpu_tbe_quant.heads.unused import describe_doubts, head_doubts, lookup_doubts
from cpu_tbe_quant.starter.head_section import dense_layers, head_lines
from cpu_tbe_quant.tables.original_table import why_not_a_table
from cpu_tbe_quant.tables.packed import TORCHREC_KEY

_TOP = """\
# How raw columns become this model's inputs. docs/reference/model-config.md explains every key.

# To read files that have no header, list all their columns here, in order.
# columns = ["label", "first_column", "second_column"]
"""
_DENSE = """\
# missing = 0     # stands for a null or empty value; without it, one is refused
# log_shift = 1   # ln(x + 1)
# shift = 0       # then (x + shift) * scale; each of these may be a list, with a number for each column
# scale = 1
"""
_FEATURES = """\
# A feature reads the column of its own name: rename it, or add column = "...".
#   ids = "row"     the values are row numbers
#   ids = "int"     integers, modulo the table's rows; "hex" and "hash" (of any text) likewise
#   ids = "vocab"   with vocabulary = "values.txt", and unknown = "error", "skip" or a row
#   ids = "key"     the same, but live updates can add keys, up to `capacity` under [tables.NAME]
#   ids = "bucket"  with boundaries = [18, 35, 65]
# For several ids in a row, add pooling = "sum" or "mean", as in training, and separator = "|" if they come as text.
# Also: missing = 0, padding = 0, weights = "a_column", optional = true."""
_SEQUENCES = '# For a list: pad = "left" or "right", which needs padding; and keep = "first" or "last".'
_INPUTS = """\
# To give each field of a [batch, fields] input a column of its own, name them in order.
# [inputs]
# x = ["user", "item"]
"""
_ORDER = """\
# CHECK THE ORDER. The head sees the features in the order of these lines, which must be that of training.
# They follow the checkpoint's order if it keeps one, and their names if not. `convert --verify` proves it right."""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _quoted(name)


def starter_for(path: Path, tensors: Sequence[str]) -> str:
    if is_onnx(path):
        return _whole_model_config(read_model(path, ModelConfig(), tensors).definition.inputs)
    return _checkpoint_config(open_checkpoint(path).select(tensors))


def _whole_model_config(inputs: InputConfig) -> str:
    """It changes nothing until it is edited."""
    lines = [_TOP, _INPUTS]
    if inputs.dense:
        lines += ["[dense]", f"columns = [{', '.join(map(_quoted, inputs.dense.columns))}]", _DENSE]
    lines += [_FEATURES, _SEQUENCES, "[features]"]
    for name, feature in inputs.features.items():
        if not feature.column and not feature.optional:
            found = msgspec.to_builtins(feature) | {"pooling": feature.pooling}
            facts = ", ".join(f"{key} = {json.dumps(value)}" for key, value in found.items() if key != "ids")
            lines.append(f'{_key(name)} = {{ ids = "{feature.ids}" }}  # found in the model: {facts}')
    return "\n".join([*lines, ""])


def _checkpoint_config(checkpoint: Checkpoint) -> str:
    weights = HeadWeights(checkpoint.tensors)
    head = read_dlrm(weights) if has_dlrm(weights.checkpoint) else None
    layers = [] if head else dense_layers(weights)
    dense = weights.used | {tensor.key for layer in layers if (tensor := weights.checkpoint.get(f"{layer}.weight"))}
    rest = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in dense}
    matrices = [tensor for tensor in rest.values() if not why_not_a_table(tensor, rest)]
    if head:  # a DLRM saves its tables in the order in which it pools them
        matrices.sort(key=lambda tensor: tensor.position)
    tables = _short_names(matrices)
    if not tables:
        raise CheckpointError("the checkpoint holds no table: no matrix of floats or of quantized rows")
    lines = [_TOP]
    if head:
        columns = json.dumps([f"dense_{number}" for number in range(dlrm_widths(head)[0])])
        lines += ["[dense]", f"columns = {columns}  # rename them, in the order of training", _DENSE]
    else:
        lines += ["# [dense]", '# columns = ["age", "price"]', _DENSE]
    lines += [_FEATURES, *([_ORDER] if head else []), "[features]"]
    for name, tensor in tables.items():
        lines.append(f'{_key(name)} = {{ table = {_quoted(name)}, ids = "row" }}  # {tensor.shape[0]:,} rows')
    lines += ["", "# Settings for one table, or for all that match a glob.", f"# [tables.{_key(next(iter(tables)))}]"]
    lines += ['# format = "int4"', '# method = "search"', ""]
    if any(tensor.dtype == "uint8" for tensor in tables.values()):
        lines += ["# These rows are already quantized. Say how, as their shape does not.", '# [tables."*"]']
        lines += ['# packed = "int8"', "# dim = 64", '# layout = "torchrec"  # scale and bias first; or "prepack"', ""]
    doubts = lookup_doubts(checkpoint, tables.values())
    if head:
        table_keys = {table.key + part for table in matrices for part in ("", "_qscale", "_qbias")} & rest.keys()
        doubts += head_doubts(checkpoint, weights.used | table_keys, head, weights.modules)[0]
    if doubts:
        lines += [f"# Conversion will stop: {describe_doubts(doubts)}.", ""]
    elif head and weights.assumed:
        lines += ["[head]", 'kind = "dlrm"', "# batch_norm_eps = 1e-5  # needed; this is PyTorch's default", ""]
    elif head:
        lines += [f"# The head needs no section: it is recognised as {head.kind.upper()}.", ""]
    else:
        lines += [*head_lines(checkpoint, layers, tables), ""]
    return "\n".join(lines)


def _short_names(tensors: list[StoredTensor]) -> dict[str, StoredTensor]:
    """TorchRec's names for its tables, if no two are alike."""
    keys = [plain_key(tensor.key) for tensor in tensors]
    names = [found[1] if (found := TORCHREC_KEY.fullmatch(key)) else key.removesuffix(".weight") for key in keys]
    short = dict(zip(names, tensors, strict=True))
    return short if len(short) == len(tensors) else {tensor.key: tensor for tensor in tensors}
