"""A checkpoint read through its config: the model as it was trained, checked before any table is read."""

from collections.abc import Mapping
from dataclasses import dataclass

from cpu_tbe.errors import ConfigError, shown, unknown
from cpu_tbe.model.config import FeatureConfig, InputConfig
from cpu_tbe.model.heads import HeadInputs, compile_head
from cpu_tbe.model.inputs.transforms import Transforms
from cpu_tbe.model.storage import Parts
from cpu_tbe.quant.checkpoint import Checkpoint, StoredTensor, matches
from cpu_tbe.quant.config import ModelConfig
from cpu_tbe.quant.dlrm import check_feature_order, dlrm_widths
from cpu_tbe.quant.errors import CheckpointError
from cpu_tbe.quant.heads import read_head
from cpu_tbe.quant.layers import HeadWeights
from cpu_tbe.quant.packed import refuse_pruned
from cpu_tbe.quant.tables import OriginalTable, find_tensor, open_table, why_not_a_table
from cpu_tbe.table import check_name


@dataclass(frozen=True)
class Original:
    tables: dict[str, OriginalTable]
    parts: Parts
    left_out: dict[str, str]  # key -> why

    def transforms(self) -> Transforms:
        rows = {name: table.rows for name, table in self.tables.items()}
        return Transforms(self.parts.inputs, rows, self.parts.vocabularies)


def read_original(checkpoint: Checkpoint, config: ModelConfig, asked_format: str | None = None) -> Original:
    """`asked_format` is also taken as the format of rows that are already quantized."""
    refuse_pruned(checkpoint.tensors)
    weights = HeadWeights(checkpoint.tensors)
    head = read_head(weights, config)
    head_dim = dlrm_widths(head)[1] if head and head.kind in ("dlrm", "dcn") else None
    rest = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in weights.origins.values()}
    chosen = _plain_tables(rest, config) if config.features is None else _feature_tables(rest, config)
    for pattern in config.tables:
        if not any(matches(name, pattern) for name in chosen):
            raise ConfigError(f"tables.{pattern}: no feature uses it: {unknown('table', pattern, chosen)}")
    tables = {
        name: open_table(name, tensor, rest, config.table(name), head_dim, asked_format)
        for name, tensor in chosen.items()
    }
    features = {name: FeatureConfig(table=name) for name in tables} if config.features is None else config.features
    inputs = InputConfig(features=features, dense=config.dense, columns=config.columns)
    used = {tensor.key for table in tables.values() for tensor in table.tensors}
    unused = {key: why_not_a_table(own, rest) or "no feature uses it" for key, own in rest.items() if key not in used}
    original = Original(tables, Parts(inputs, config.vocabularies, head), unused | checkpoint.left_out)
    original.transforms()  # checks the config against the tables' sizes
    dims = {check_name("feature", name): tables[own.table].dim for name, own in features.items()}
    if head_dim:
        check_feature_order({name: tables[own.table].tensor.key for name, own in features.items()})
    if head:
        try:
            compile_head(head, HeadInputs(len(inputs.dense_columns), dims))
        except ConfigError as error:
            spare = [key for key in unused if not why_not_a_table(rest[key], rest)]
            hint = f"; no feature uses {shown(spare[0], 200)}" if spare else ""
            raise ConfigError(weights.in_their_words(str(error)) + hint) from None
    return original


def _feature_tables(tensors: Mapping[str, StoredTensor], config: ModelConfig) -> dict[str, StoredTensor]:
    chosen = {}
    for feature, own in (config.features or {}).items():
        key = config.table(own.table).tensor
        blame = f"tables.{own.table}.tensor" if key else f"features.{feature}.table"
        chosen[own.table] = find_tensor(key or own.table, tensors, blame)
    return chosen


def _plain_tables(tensors: Mapping[str, StoredTensor], config: ModelConfig) -> dict[str, StoredTensor]:
    """Every matrix, named after its key unless the config names it."""
    chosen = {
        name: find_tensor(own.tensor, tensors, f"tables.{name}.tensor")
        for name, own in config.tables.items()
        if own.tensor
    }
    named = {tensor.key for tensor in chosen.values()}
    for key, tensor in tensors.items():
        if key not in named and not why_not_a_table(tensor, tensors):
            if (name := key.removesuffix(".weight")) in chosen:
                raise CheckpointError(f"{tensor} and {chosen[name]} would both be table {shown(name)}; rename one")
            chosen[name] = tensor
    if not chosen:
        first = next(iter(tensors.values()))
        raise CheckpointError(f"the checkpoint holds no table; {first} is not one: {why_not_a_table(first, tensors)}")
    return chosen
