"""From an ONNX model to a proven `Original`: its tables, its features and its head."""

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from cpu_tbe.errors import ConfigError, printable, shown, unknown
from cpu_tbe.graph.definition import MixesSamples
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.model.heads.base import SCORE
from cpu_tbe.model.heads.imported import Imported
from cpu_tbe_quant.checkpoints.checkpoint import matches
from cpu_tbe_quant.config.model_config import ModelConfig
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.onnx_import import columns as c
from cpu_tbe_quant.onnx_import.bags import Bag, find_bags, find_bags_with_offsets
from cpu_tbe_quant.onnx_import.dataflow import dependencies, gathers
from cpu_tbe_quant.onnx_import.features import Features, make_features, table_names
from cpu_tbe_quant.onnx_import.heads import HeadPlan
from cpu_tbe_quant.onnx_import.id_ranges import Range
from cpu_tbe_quant.onnx_import.proof import Mismatch, Module, Proof
from cpu_tbe_quant.onnx_import.signature import Signature, check_sizes, read_signature
from cpu_tbe_quant.onnx_import.sizes import find_sizes
from cpu_tbe_quant.onnx_import.source import Source, needed, reads, walk
from cpu_tbe_quant.onnx_import.survey import Engine, Survey, survey
from cpu_tbe_quant.onnx_import.variants import with_batch
from cpu_tbe_quant.precision.original import Original
from cpu_tbe_quant.tables.managed_collisions import IdMap, with_id_maps
from cpu_tbe_quant.tables.original_table import open_table

_LARGE_BATCH = 8  # above it, a trace of a fixed batch is slow enough to try a smaller one first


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
        self._gathers = gathers(source)
        if not self._gathers:
            raise CheckpointError(
                "the model has no embedding table: no Gather takes rows of a float weight by ids from its inputs. "
                "If it was quantized, export its float form"
            )
        bags, signature = find_bags_with_offsets(source, self._gathers)
        self._sizes = find_sizes(source, signature.with_sizes(c.configured_lengths(signature, config)), self._gathers)
        self._keep_outputs(self._sizes.outputs)
        if (
            len(source.outputs) == 1
            and not config.outputs
            and re.fullmatch(r"output_\d+", name := next(iter(source.outputs)))
        ):
            source.outputs = {SCORE: source.outputs[name]}
            self._sizes = replace(self._sizes, outputs={SCORE: self._sizes.outputs[name]})
        self._signature = signature = self._sizes.signature
        self._bags = self._usable([*bags, *find_bags(source, signature, self._gathers, origin.bags)], signature)

    def _keep_outputs(self, names: Collection[str]) -> None:
        self._positions = [self._positions[list(self._source.outputs).index(name)] for name in dict.fromkeys(names)]
        self._source.outputs = {name: self._source.outputs[name] for name in names}
        self._source.nodes = needed(self._source.nodes, self._source.outputs.values())

    def _usable(self, bags: list[Bag], signature: Signature) -> list[Bag]:
        """Those that the outputs need, and that leave nothing of their inputs unaccounted for."""
        source, parts = self._source, c.splits(signature, self._config)
        bags = [bag for bag in bags if not parts.keys() & {bag.ids, bag.weights}]
        bags = [bag for bag in bags if bag.padding is not None or "pad" not in self._config.given(bag.ids)]
        nodes = needed(source.nodes, source.outputs.values(), [bag.value for bag in bags])
        used = {*(name for node in nodes for name in reads(node)), *source.outputs.values()}
        bags = [bag for bag in bags if bag.value in used]
        read, _ = c.inputs_read(source, signature, bags)
        for name in read:
            if name in signature.offsets or signature.inputs[name].offsets:
                raise CheckpointError(
                    f"input {shown(name)} belongs to an EmbeddingBag with offsets, but is used in some other way too; "
                    "export the model with those ids as [batch, length]"
                )
        # Where a list is read value by value too, it cannot be empty, and one of any length would be of no use.
        return [bag for bag in bags if bag.ids not in read or isinstance(signature.inputs[bag.ids].shape[0], int)]

    def _traced(self, source: Source, engine: Engine) -> Source:
        fixed = self._signature.batch
        return with_batch(source, fixed, engine.batch) if fixed and fixed != engine.batch else source

    def original(self) -> Original:
        """Compiled if possible, and otherwise with onnxruntime behind our lookups."""
        fixed, shared = self._signature.batch, self._signature.shared
        if fixed and fixed > _LARGE_BATCH:
            with contextlib.suppress(Mismatch, MixesSamples, CheckpointError):
                return self._original(Engine(2))
        try:
            return self._original(Engine(fixed or 2))
        except Mismatch as error:
            if shared and (fixed or 1) > 1:
                raise Mismatch(
                    f"{error}. To run in onnxruntime, the model must be exported with a dynamic batch"
                ) from None
            # Each sample has a value of its own for an input that has no batch axis, so they then run one by one.
            return self._original(Engine(fixed or (1 if shared else 2), str(error)))

    def _survey(self, engine: Engine) -> Survey:
        source, signature = self._traced(self._source, engine), self._signature
        wiring = c.wire(source, signature, c.whole_columns(signature), {bag.value: bag for bag in self._bags})
        varies, nodes = dependencies(source, list(signature.inputs)), wiring.nodes
        found = survey(source, signature, wiring.inputs, nodes, self._gathers, engine)
        tables = {bag.tensor for bag in self._bags} | {t for out, t in found.lookups.items() if varies.get(out)}
        for bag in self._bags:
            rows = Range(bag.tensor, 0, 1, source.tensors[bag.tensor].shape[0], False, False)
            for position in range(signature.shape(bag.ids)[0]):
                found.ranges[bag.ids][position].append(rows)
        return replace(found, lookups={out: tensor for out, tensor in found.lookups.items() if tensor in tables})

    def _original(self, engine: Engine) -> Original:
        source, signature, config, found = self._source, self._signature, self._config, self._survey(engine)
        used = {*found.lookups.values(), *(bag.tensor for bag in self._bags)}
        tensors = {name: source.tensors[name].as_matrix() for name in self._gathers.values() if name in used}
        if not tensors:
            tensor, why = next(iter(found.refused.items()), ("", "no output depends on one"))
            raise CheckpointError(f"no embedding can become a table{tensor and f', such as {shown(tensor)}'}: {why}")
        names = table_names(tensors, config)
        for pattern in config.tables:
            if not any(matches(name, pattern) for name in names.values()):
                raise ConfigError(f"tables.{pattern}: {unknown('table', pattern, names.values())}")
        tables = {name: open_table(name, tensors[key], {}, config.table(name)) for key, name in names.items()}
        columns = [c.with_ranges(column, signature, found.ranges) for column in c.split_columns(signature, config)]
        read, _ = c.inputs_read(source, signature, self._bags)
        features = make_features(columns, signature, read, self._bags, tensors, names, config, self._origin.defaults)
        features = self._with_id_maps(features, names)
        plan = HeadPlan(self._sizes, found, names, engine, self._origin.state)

        def head_of(source: Source) -> Head:
            source = self._traced(source, engine)
            return plan.head(
                source, c.wire(source, signature, features.columns, features.bags, features.inputs.dense_columns)
            )

        head = head_of(source)
        original = Original(tables, Definition(features.inputs, features.vocabularies, head), {}, [], {})
        original.encoder()  # checks the config against the tables' sizes
        in_bags = needed(source.nodes, [bag.value for bag in self._bags])
        plain = {
            name
            for node in walk(needed(source.nodes, source.outputs.values(), [b.value for b in self._bags]))
            for name in node.output
        }
        excerpted = {name for node in walk(in_bags) for name in node.output if name not in plain} | found.lookups.keys()
        proof = Proof(source, {out: t for out, t in self._gathers.items() if out in excerpted}, plan, features, tables)
        try:
            proof.check(head_of, self._module())
        except MixesSamples:
            raise
        except ConfigError as error:  # from the compiler
            raise Mismatch(str(error)) from None
        return replace(original, notes=self._notes(found, names, head, proof), generate=proof.sample)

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

    def _notes(self, found: Survey, names: Mapping[str, str], head: Head, proof: Proof) -> list[str]:
        notes = [f"left out output {shown(name)}: {why}" for name, why in self._sizes.dropped.items()]
        notes += [
            f"{shown(tensor, 200)} stays in the head, as floats: {printable(why)}"
            for tensor, why in found.refused.items()
            if tensor not in names
        ]
        notes += [
            f"table {shown(table, 200)} is also used whole, so the head keeps a float copy, and it takes no updates"
            for table in head.parsed(Imported).copied
        ]
        against = "the module and onnxruntime" if self._origin.module else "onnxruntime"
        return [*notes, f"proved the float form against {against} on {proof.rows:,} generated rows"]


def _refuse_randomness(source: Source) -> None:
    for node in walk(source.nodes):
        if node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial"):
            raise CheckpointError(f"the model draws random numbers ({node.op_type}), so a row has no one result")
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
            "Export it in evaluation mode and without in-batch negatives, or name other `outputs` in a config"
        ) from None
