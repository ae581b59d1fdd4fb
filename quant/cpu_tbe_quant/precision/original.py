"""A checkpoint read through its config: the model as it was trained, checked before any table is read."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import msgspec

from cpu_tbe.errors import ConfigError, check_name, shown, unknown
from cpu_tbe.inputs.encoder import Encoder
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import HeadInputs, build_head, imported
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from cpu_tbe_quant.checkpoints.checkpoint import Checkpoint, find_tensor, matches
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.config.model_config import ModelConfig
from cpu_tbe_quant.config.vocabularies import check_start
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.heads.dlrm import check_feature_order, dlrm_widths
from cpu_tbe_quant.heads.layers import HeadWeights
from cpu_tbe_quant.heads.read_head import fold_input_norms, read_head
from cpu_tbe_quant.heads.unused import Doubts, describe_doubts, doubts_error, head_doubts, ignored_keys, lookup_doubts
from cpu_tbe_quant.precision.sample import Sample
from cpu_tbe_quant.tables.managed_collisions import checkpoint_maps, with_id_maps
from cpu_tbe_quant.tables.original_table import OriginalTable, open_table, why_not_a_table
from cpu_tbe_quant.tables.packed import refuse_pruned

WHICH_POOLING = (
    'Write "sum" or "mean", as in training, or give --pooling for all features: a checkpoint does not record it, the '
    "default of PyTorch's EmbeddingBag is the mean, and TorchRec's is the sum"
)


@dataclass(frozen=True)
class Original:
    tables: dict[str, OriginalTable]
    definition: Definition
    left_out: dict[str, str]  # key -> why
    doubts: Doubts  # left-out tensors that may matter, which only a verification excuses
    norms: dict[str, float]  # the eps of each BatchNorm that was folded into the head
    notes: list[str] = field(default_factory=list)  # for the summary
    generate: Callable[[], Sample] | None = None  # rows that suit an imported model
    assumed: dict[str, str] = field(default_factory=dict)  # as in `HeadWeights`; only a verification excuses them
    unpooled: Collection[str] = ()  # features that are summed on no evidence, until a verification gives some

    @property
    def is_imported(self) -> bool:
        """Whether it is a whole model, with a graph of its own."""
        return self.definition.head is not None and self.definition.head.kind == imported.KIND

    def encoder(self) -> Encoder:
        rows = {name: table.rows for name, table in self.tables.items()}
        return Encoder(self.definition.inputs, rows, self.definition.vocabularies)

    def with_single_ids(self, but: Collection[str] = ()) -> "Original":
        """Its `unpooled` features take one id in a row, for which a sum and a mean are the same."""
        features = dict(self.definition.inputs.features)
        for name in (name for name in self.unpooled if name not in but):
            if features[name].separator or (features[name].length or 1) > 1:
                raise ConfigError(f"features.{name}.pooling is missing, and it takes several ids. {WHICH_POOLING}")
            features[name] = msgspec.structs.replace(features[name], length=1)
        inputs = msgspec.structs.replace(self.definition.inputs, features=features)
        return replace(self, definition=replace(self.definition, inputs=inputs), unpooled=but)

    def check_vocabularies(self, config: ModelConfig) -> None:
        for name, vocabulary in self.definition.vocabularies.items():
            feature = self.definition.inputs.features[name]
            if "first_row" not in config.given(name if name in config.feature_keys else feature.column or name):
                check_start(
                    name, feature, vocabulary, feature.rows or self.tables[feature.table].rows - feature.first_row
                )


def read_original(
    checkpoint: Checkpoint, config: ModelConfig, asked_format: str | None = None, will_verify: bool = False
) -> Original:
    """`asked_format` is also taken as the format of rows that are already quantized."""
    if config.inputs or config.outputs:
        raise ConfigError(f"{'[inputs]' if config.inputs else 'outputs'} applies to an ONNX model, not to a checkpoint")
    refuse_pruned(checkpoint.tensors)
    _refuse_other_entries(checkpoint, config)
    weights = HeadWeights(checkpoint.tensors, config.head.batch_norm_eps if config.head else None)
    head = read_head(weights, config)
    head_dim = dlrm_widths(head)[1] if head and head.kind in ("dlrm", "dcn") else None
    rest = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in weights.used}
    chosen = _plain_tables(rest, config) if config.features is None else _feature_tables(rest, config)
    for pattern in config.tables:
        if not any(matches(name, pattern) for name in chosen):
            raise ConfigError(f"tables.{pattern}: no feature uses it: {unknown('table', pattern, chosen)}")
    maps, of_maps = checkpoint_maps(checkpoint, chosen, config)
    ignored = ignored_keys(checkpoint, config.ignore) | of_maps
    doubts = [doubt for doubt in lookup_doubts(checkpoint, chosen.values()) if doubt[0].key not in ignored]
    if doubts and not will_verify:
        raise doubts_error(doubts, head is not None)
    tables = {name: open_table(name, chosen[name], rest, config.table(name), head_dim, asked_format) for name in chosen}
    features = {name: FeatureConfig(table=name) for name in tables} if config.features is None else config.features
    features, vocabularies = with_id_maps(features, config.vocabularies, maps, config)
    for name in (name for name, feature in features.items() if feature.first_row):
        raise ConfigError(
            f"features.{name}.first_row must be 0 with a checkpoint; to start a vocabulary at a later row, put a "
            "placeholder before it for each earlier one"
        )
    # PyTorch allows weights only in a sum, and the original DLRM always sums.
    unpooled = [name for name, x in features.items() if "pooling" not in config.given(name) and not x.weights]
    if config.pooling:
        features |= {name: msgspec.structs.replace(features[name], pooling=config.pooling) for name in unpooled}
    if config.pooling or (head_dim and not any("over_arch." in key for key in weights.used)):
        unpooled = []
    inputs = InputConfig(features=features, dense=config.dense, columns=config.columns)
    original = Original(tables, Definition(inputs, vocabularies, head), {}, doubts, weights.folded, unpooled=unpooled)
    original = original if will_verify else original.with_single_ids()
    original.encoder()  # checks the config against the tables' sizes
    original.check_vocabularies(config)
    dims = {check_name("feature", name): tables[feature.table].dim for name, feature in features.items()}
    if head_dim:
        check_feature_order({name: tables[feature.table].tensor.key for name, feature in features.items()})
    if head:
        fold_input_norms(weights, head, config, dims)
    used = weights.used | {tensor.key for table in tables.values() for tensor in table.tensors}
    unused = {key: why_not_a_table(rest[key], rest) or "no feature uses it" for key in rest if key not in used}
    unused = {key: why for key, why in unused.items() if key not in of_maps}
    if head:
        of_head, in_graph = head_doubts(checkpoint, used, head, weights.modules)
        doubts = doubts + [doubt for doubt in of_head if doubt[0].key not in ignored]
        unused = {key: why for key, why in unused.items() if key not in in_graph}
        try:
            build_head(head, HeadInputs(len(inputs.dense_columns), dims))
        except ConfigError as error:
            spare = [key for key in unused if not why_not_a_table(rest[key], rest)]
            hint = f"; no feature uses {shown(spare[0], 200)}" if spare else ""
            hint += f". Besides, {describe_doubts(doubts)}" if any(t.key not in spare[:1] for t, _ in doubts) else ""
            raise ConfigError(weights.in_their_words(str(error)) + hint) from None
        if doubts and not will_verify:
            raise doubts_error(doubts, has_head=True)
        if weights.assumed and not will_verify:
            raise ConfigError(
                f"a checkpoint does not record all of its head. {describe_assumed(weights.assumed)}. Or prove the "
                "usual choices with --verify ROWS --expect SCORES"
            )
        head = weights.with_recipe(head, {table.tensor.key: name for name, table in tables.items()})
        original = replace(original, definition=replace(original.definition, head=head))
    unused |= {key: "ignored by the config" for key in unused if key in ignored}
    return replace(original, left_out=unused | checkpoint.left_out, doubts=doubts, assumed=weights.assumed)


def describe_assumed(assumed: Mapping[str, str]) -> str:
    return ". ".join(f"{key} is missing: {advice}" for key, advice in assumed.items())


def _refuse_other_entries(checkpoint: Checkpoint, config: ModelConfig) -> None:
    """A table from beside the model's state would otherwise be called unknown, though the file has it."""
    names = [table.tensor for table in config.tables.values()] + [f.table for f in (config.features or {}).values()]
    for name in filter(None, names):
        is_outside = name in checkpoint.outside or f"{name}.weight" in checkpoint.outside
        if is_outside and "." in name and not any(name in key for key in checkpoint.tensors):
            entry = name.partition(".")[0]
            raise ConfigError(f"{shown(name)} is outside the model's state; select it with --tensor {entry + '.*'!r}")


def _feature_tables(tensors: Mapping[str, StoredTensor], config: ModelConfig) -> dict[str, StoredTensor]:
    chosen = {}
    for feature, settings in (config.features or {}).items():
        if not settings.table:
            raise ConfigError(f"features.{feature}.table is missing; add it")
        key = config.table(settings.table).tensor
        blame = f"tables.{settings.table}.tensor" if key else f"features.{feature}.table"
        chosen[settings.table] = find_tensor(key or settings.table, tensors, blame)
    return chosen


def _plain_tables(tensors: Mapping[str, StoredTensor], config: ModelConfig) -> dict[str, StoredTensor]:
    """Every matrix, named after its key unless the config names it."""
    keys = {name: table.tensor for name, table in config.tables.items() if table.tensor}
    chosen = {name: find_tensor(key, tensors, f"tables.{name}.tensor") for name, key in keys.items()}
    named = {tensor.key for tensor in chosen.values()}
    for key, tensor in tensors.items():
        if key not in named and not why_not_a_table(tensor, tensors):
            if (name := key.removesuffix(".weight")) in chosen:
                raise CheckpointError(f"{tensor} and {chosen[name]} would both be table {shown(name)}; rename one")
            chosen[name] = tensor
    if not chosen:
        first = next(iter(tensors.values()))
        if flat := next((tensor for key, tensor in tensors.items() if "flat_param" in key), None):
            raise CheckpointError(f"{flat} is FSDP's flat share of the weights; save a full or a sharded state dict")
        raise CheckpointError(f"the checkpoint holds no table; {first} is not one: {why_not_a_table(first, tensors)}")
    return chosen
