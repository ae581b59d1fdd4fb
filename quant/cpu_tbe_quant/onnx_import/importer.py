"""From an ONNX model to a proven `Original`: its tables, its features and its head."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from cpu_tbe.errors import ConfigError, shown, unknown
from cpu_tbe.graph.definition import MixesSamples
from cpu_tbe.graph.ir.leaves import Read
from cpu_tbe.graph.ir.values import in_order
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.model.heads.base import SCORE
from cpu_tbe.model.heads.imported import Imported, imported_head
from cpu_tbe_quant.checkpoints.checkpoint import matches
from cpu_tbe_quant.config.model_config import ModelConfig
from cpu_tbe_quant.config.vocabularies import FirstKeys
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.onnx_import import columns as c
from cpu_tbe_quant.onnx_import.bags import Bag, find_bags
from cpu_tbe_quant.onnx_import.copies import without_copies
from cpu_tbe_quant.onnx_import.embedding_bags import as_masked_rows, read_embedding_bags
from cpu_tbe_quant.onnx_import.engine import Traced, traced
from cpu_tbe_quant.onnx_import.features import Features, make_features, table_names
from cpu_tbe_quant.onnx_import.id_ranges import Range, Ranges, id_ranges
from cpu_tbe_quant.onnx_import.offsets import bags_with_offsets
from cpu_tbe_quant.onnx_import.proof import Module, Proof
from cpu_tbe_quant.onnx_import.signature import check_sizes, read_signature
from cpu_tbe_quant.onnx_import.sizes import find_sizes
from cpu_tbe_quant.onnx_import.source import Source, needed, walk
from cpu_tbe_quant.onnx_import.tables import lookups_by_inputs, original_table, possible_tables
from cpu_tbe_quant.precision.original import Original
from cpu_tbe_quant.tables.managed_collisions import IdMap, with_id_maps

_NO_TABLE = (
    "the model has no embedding table: no output reads rows of a float weight by ids from its inputs. If it was "
    "quantized, export its float form; if its weights are float64, call float() on its embeddings first"
)


@dataclass(frozen=True)
class Origin:
    """What is known of a model that was exported just now, beyond its graph."""

    module: Module | None = None
    bags: Collection[str] = ()  # the inputs that an EmbeddingBag takes
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # settings of features, by column
    state: Mapping[str, str] = field(default_factory=dict)  # as in `Imported`
    id_maps: Mapping[str, IdMap] = field(default_factory=dict)  # by the names of their tables' tensors


class _Importer:
    def __init__(self, source: Source, config: ModelConfig, origin: Origin) -> None:
        self._source, self._config, self._origin = source, config, origin
        _check_config(source, config)
        self._positions = list(range(len(source.outputs)))  # of the outputs that are kept, among the source's
        self._keep_outputs(config.outputs or source.outputs)
        _refuse_randomness(source)
        check_sizes(read_signature(source))
        self._loops = read_embedding_bags(source)
        self._with_offsets, signature = bags_with_offsets(source, self._loops)
        pooled = [loop.table for loop in self._loops if source.is_float(loop.table)]
        self._possible = list(dict.fromkeys([*possible_tables(source), *pooled]))
        if not self._possible:
            raise CheckpointError(_NO_TABLE)
        self._sizes = find_sizes(source, signature.with_sizes(c.configured_lengths(signature, config)), self._possible)
        self._keep_outputs(self._sizes.outputs)
        if (
            len(source.outputs) == 1
            and not config.outputs
            and re.fullmatch(r"output_\d+", name := next(iter(source.outputs)))
        ):
            source.outputs = {SCORE: source.outputs[name]}
            self._sizes = replace(self._sizes, outputs={SCORE: self._sizes.outputs[name]})
        self._signature = self._sizes.signature

    def _keep_outputs(self, names: Collection[str]) -> None:
        self._positions = [self._positions[list(self._source.outputs).index(name)] for name in dict.fromkeys(names)]
        self._source.outputs = {name: self._source.outputs[name] for name in names}
        self._source.nodes = needed(self._source.nodes, self._source.outputs.values())

    def _without_loops(self, source: Source) -> Source:
        source = replace(source, nodes=list(source.nodes))
        for loop in self._loops:
            if loop.is_fixed and any(loop.value in node.output for node in source.nodes):
                as_masked_rows(source, loop)
        return source

    def _survey(self, source: Source, bags: Sequence[Bag]) -> Traced:
        """A trace whose columns are the inputs, and whose tables are all the tensors that could be."""
        columns = [
            column for column in c.whole_columns(self._signature) if not self._signature.inputs[column.input].offsets
        ]
        wiring = c.Wiring(source, self._signature, columns, {bag.value: bag for bag in bags})
        return traced(source, self._sizes, wiring, {name: name for name in self._possible})

    def _bags(self, source: Source, survey: Traced, bags: Sequence[Bag]) -> tuple[list[Bag], set[str]]:
        """Those to pool in one lookup, and the inputs that are still read value by value."""
        inputs, parts, bags = self._signature.inputs, c.splits(self._signature, self._config), list(bags)
        embedding_bags = {loop.value for loop in self._loops}
        for bag in find_bags(source, survey.named, self._signature.batch):
            bag = replace(bag, any_length=bag.value in embedding_bags or bag.ids in self._origin.bags)
            # For a sum of a fixed number of rows with no mask, a shorter list would be a mistake.
            varies = bag.any_length or bag.padding is not None or bag.weights or str in map(type, inputs[bag.ids].shape)
            is_list = all(len(inputs[name].shape) == 1 and name not in parts for name in bag.inputs)
            if varies and is_list and (bag.padding is not None or "pad" not in self._config.given(bag.ids)):
                bags.append(bag)
        while True:
            names = c.names_read(source, bags)
            bags = [bag for bag in bags if bag.value in names]
            pooled = {name for bag in bags for name in bag.inputs}
            values = in_order(self._survey(source, bags).outputs) if pooled & names else []
            used = {value.op.feature for value in values if isinstance(value.op, Read)}
            lengths = {symbol.name for value in values for symbol in value.symbols}
            used |= {name for name, input in inputs.items() if lengths.intersection(input.shape)}
            read = {name for name in inputs if name in names and (name in used or name not in pooled)}
            read -= {name for name, x in inputs.items() if x.offsets or name in self._signature.offsets}
            # Where a list is read value by value too, it cannot be empty, and one of any length would be of no use.
            kept = [bag for bag in bags if not any(str in map(type, inputs[x].shape) for x in read & {*bag.inputs})]
            if kept == bags:
                return bags, read
            bags = kept

    def _tables(self, ranges: Ranges, looked_up: Collection[str]) -> dict[str, str]:
        """Their names, by tensor. Integers stay in the head, unless they must follow the keys of a table."""
        source, config = self._source, self._config
        tensors = {name: source.tensors[name] for name in self._possible if name in looked_up}
        names = table_names(tensors, config)
        keyed = {name for name in tensors if config.table(names[name]).is_keyed}
        for column in c.split_columns(self._signature, config):
            read = {x.tensor for each in c.with_ranges(column, self._signature, ranges).ranges for x in each}
            if isinstance(config.vocabularies.get(column.name), FirstKeys) or read & keyed:
                keyed |= read
        names = {tensor: name for tensor, name in names.items() if source.is_float(tensor) or tensor in keyed}
        if not any(map(source.is_float, names)):
            raise CheckpointError(_NO_TABLE)
        for pattern in config.tables:
            if not any(matches(name, pattern) for name in names.values()):
                raise ConfigError(f"tables.{pattern}: {unknown('table', pattern, names.values())}")
        return names

    def original(self) -> Original:
        source, signature, config = self._source, self._signature, self._config
        plain = self._without_loops(source)
        bags = [bag for bag in self._with_offsets if bag.value in c.names_read(plain, self._with_offsets)]
        survey = self._survey(plain, bags)
        rows = {tensor: source.tensors[tensor].shape[0] for tensor in self._possible}
        ranges = id_ranges(lookups := lookups_by_inputs(source, survey.outputs), rows)
        for bag in bags:
            ranges[bag.ids, 0].append(Range(bag.tensor, 0, 1, rows[bag.tensor], False, False))
        names = self._tables(ranges, {*lookups.values(), *(bag.tensor for bag in bags)})
        tables = {name: original_table(source, tensor, name, config) for tensor, name in names.items()}
        bags, read = self._bags(plain, survey, bags)
        floats = {tensor: name for tensor, name in names.items() if source.is_float(tensor)}
        features = make_features(
            [c.with_ranges(column, signature, ranges) for column in c.split_columns(signature, config)],
            signature,
            read,
            bags,
            {tensor: tables[name].tensor for tensor, name in floats.items()},
            floats,
            config,
            self._origin.defaults,
        )
        features = self._with_id_maps(features, names)
        # A module is exported with nothing folded.
        tied, copied = (source, {}) if self._origin.module else without_copies(source, names)

        def head_of(source: Source) -> Head:
            columns = [column for column in features.columns if column.input in read]
            source, dense = self._without_loops(source), features.inputs.dense_columns
            wiring = c.Wiring(source, signature, columns, features.bags, dense, exact=True)
            return self._head(traced(source, self._sizes, wiring, names), names, copied)

        head = head_of(tied)
        original = Original(tables, Definition(features.inputs, features.vocabularies, head), {}, [], {})
        original.encoder()  # checks the config against the tables' sizes
        proof = Proof(source, self._sizes, features, {tensor: tables[name] for tensor, name in names.items()}, head)
        proof.check(self._module())
        proof.check_variant(tied, head_of)
        notes = [f"left out output {shown(name)}: {why}" for name, why in self._sizes.dropped.items()]
        notes += [
            f"table {shown(names[tensor], 200)} takes no updates, as the export folded a copy of it into "
            f"{shown(copy, 200)}. Export it without constant folding, or convert the live module"
            for tensor, copy in copied.items()
        ]
        against = "the module and onnxruntime" if self._origin.module else "onnxruntime"
        notes.append(f"proved the float form against {against} on {proof.rows:,} generated rows")
        return replace(original, notes=notes, generate=proof.sample)

    def _head(self, found: Traced, names: Mapping[str, str], copied: Collection[str]) -> Head:
        for name in self._source.parameters & found.tensors.keys():
            if np.isnan(found.tensors[name]).any():
                raise CheckpointError(f"{self._source.tensors[name]} holds NaN; weights must be numbers")
        known = {*names, *found.graph.weights}
        settings = Imported(
            outputs={name: output.width for name, output in self._sizes.outputs.items()},
            tables=dict(names),
            copied=tuple(names[tensor] for tensor in copied),
            state={key: name for key, name in self._origin.state.items() if name in known},
        )
        return imported_head(found.graph, found.tensors, settings)

    def _with_id_maps(self, features: Features, names: Mapping[str, str]) -> Features:
        maps = {names[tensor]: id_map for tensor, id_map in self._origin.id_maps.items() if tensor in names}
        for table in names.values():
            if table not in maps and self._config.table(table).raw_ids is not None:
                raise ConfigError(f"tables.{table}.raw_ids is for managed collisions, and that table has none")
            if table in maps and not any(feature.table == table for feature in features.inputs.features.values()):
                raise ConfigError(f"table {table!r} has managed collisions, so it needs a column of ids of its own")
        changed, vocabularies = with_id_maps(features.inputs.features, features.vocabularies, maps, self._config)
        inputs = msgspec.structs.replace(features.inputs, features=changed)
        return replace(features, inputs=inputs, vocabularies=vocabularies)

    def _module(self) -> Module | None:
        if (module := self._origin.module) is None:
            return None
        return replace(module, run=lambda tensors: list(map(module.run(tensors).__getitem__, self._positions)))


def _refuse_randomness(source: Source) -> None:
    for node in walk(source.nodes):
        if node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial"):
            raise CheckpointError(
                f"the model draws random numbers for {shown(node.output[0], 200)} ({node.op_type}), so a row has no "
                "one result. Export it in evaluation mode, or with a fixed tensor in their place"
            )
        if node.op_type == "Dropout" and any(x in source.tensors and source.array(x).any() for x in node.input[2:]):
            raise CheckpointError("the model was exported in training mode, with dropout; call eval() first")


def _check_config(source: Source, config: ModelConfig) -> None:
    if config.head or config.ignore:
        raise ConfigError(
            f"a whole model's graph says what it computes; remove {'[head]' if config.head else 'ignore'}"
        )
    for name in config.outputs or ():
        if name not in source.outputs:
            raise ConfigError(f"outputs: {unknown('output', name, source.outputs)}")


def import_source(source: Source, config: ModelConfig, origin: Origin | None = None) -> Original:
    try:
        return _Importer(source, config, origin or Origin()).original()
    except MixesSamples as error:
        raise MixesSamples(
            f"the model cannot be served, as a server merges requests and its rows are not independent: {error}. "
            "Export it in evaluation mode, with no statistic or negatives from the batch; or name other `outputs` in a "
            "config"
        ) from None
