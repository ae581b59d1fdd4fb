"""The features of an imported model: what its graph reveals of each column, with the config laid over that."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec
import numpy as np

from cpu_tbe.errors import ConfigError, shown, unknown
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.snapshot.config import DenseConfig, FeatureConfig, IdKind, InputConfig
from cpu_tbe_quant.checkpoints.checkpoint import Checkpoint, find_tensor
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.config.model_config import ModelConfig
from cpu_tbe_quant.onnx_import.bags import Bag
from cpu_tbe_quant.onnx_import.columns import Column
from cpu_tbe_quant.onnx_import.id_ranges import Range
from cpu_tbe_quant.onnx_import.signature import Signature

_AS_THEY_ARE = ("integer", "number", "double")


@dataclass(frozen=True)
class Features:
    columns: list[Column]
    bags: dict[str, Bag]  # by feature
    inputs: InputConfig
    vocabularies: dict[str, Vocabulary]
    plain: InputConfig  # the same features, taking the values that the source takes, by the columns' own names


def table_names(tensors: Mapping[str, StoredTensor], config: ModelConfig) -> dict[str, str]:
    """For each tensor. As from a checkpoint, that is its key less `.weight`, unless the config calls it otherwise."""
    keys = {name: next(iter(Checkpoint.of([tensor]).tensors)) for name, tensor in tensors.items()}
    names = {name: key.removesuffix(".weight") for name, key in keys.items()}
    if len(set(names.values())) < len(names):
        names = {name: name for name in tensors}
    called = {f.table: f"features.{name}.table" for name, f in (config.features or {}).items() if f.table}
    called |= {name: f"tables.{name}.tensor" for name, table in config.tables.items() if table.tensor}
    renamed: dict[str, str] = {}
    for name, blame in called.items():
        key = find_tensor(config.table(name).tensor or name, tensors, blame).key
        if renamed.setdefault(key, name) != name:
            raise ConfigError(f"{blame}: {shown(name)} and {shown(renamed[key])} are one table; give it one name")
    return names | renamed


def _direct(ranges: Sequence[Range]) -> list[Range]:
    return [each for each in ranges if not each.is_guarded]


def limit_of(ranges: Sequence[Range]) -> int:
    """How many ids there are for one value of a column, or 0 if it can be anything."""
    return min((each.rows for each in _direct(ranges)), default=0)


@dataclass
class _Builder:
    config: ModelConfig
    tensors: Mapping[str, StoredTensor]
    tables: Mapping[str, str]  # by tensor
    features: dict[str, FeatureConfig] = field(default_factory=dict)
    plain: dict[str, FeatureConfig] = field(default_factory=dict)
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    bags: dict[str, Bag] = field(default_factory=dict)

    def _add(self, name: str, column: str, settings: Mapping[str, Any], plain: FeatureConfig) -> None:
        renamed = settings.get("column") or column
        self.features[name] = FeatureConfig(**{**settings, "column": None if renamed == name else renamed})
        self.plain[name] = msgspec.structs.replace(plain, column=column)
        if column in self.config.vocabularies:
            self.vocabularies[name] = self.config.vocabularies[column]

    def _agree(self, column: str, settings: Mapping[str, Any], key: str, found: object) -> None:
        if settings.get(key, found) != found:
            raise ConfigError(
                f"features.{column}.{key} is {shown(settings[key])}, but in the model it is {shown(found)}"
            )

    def _rows(self, column: Column, table: str | None) -> dict[str, Any]:
        """The table and the rows that all of a column's ids name. Empty if they differ."""
        found = []
        for ranges in filter(None, column.ranges):
            ranges = _direct(ranges) or ranges
            plain = [
                x for x in ranges if x.step == 1 and x.tensor in self.tables and table in (None, self.tables[x.tensor])
            ]
            widest = max(plain, key=lambda x: (self.tensors[x.tensor].shape[1], -x.first_row), default=None)
            rows = min(each.rows for each in ranges)
            found.append(
                {"rows": rows}
                | ({"table": self.tables[widest.tensor], "first_row": widest.first_row} if widest else {})
            )
            if widest and rows == self.tensors[widest.tensor].shape[0]:
                del found[-1]["rows"]
            if widest and widest.first_row == 1 and not widest.is_field and len(ranges) == 1:
                found[-1]["padding"] = -1  # which the model moves to row 0
        return found[0] if found and all(other == found[0] for other in found) else {}

    def values(self, column: Column, defaults: Mapping[str, Any], bags: Sequence[Bag]) -> Column:
        """The feature by which the graph reads a column value by value."""
        name, given = column.name, self.config.given(column.name)
        if bags:
            given = {key: value for key, value in given.items() if key not in ("pooling", "weights")}
            defaults = {"padding": bags[0].padding, **defaults} if "pad" in given else defaults
        for key, found in (("pooling", "none"), ("weights", None), ("length", column.length)):
            self._agree(name, given, key, found)
        limits, rows = list(map(limit_of, column.ranges)), self._rows(column, given.get("table"))
        usual = "row" if rows and (all(limits) or "padding" in defaults) else "integer"
        numbers: IdKind = "double" if column.kind == "double" else "number"
        ids = given.get("ids", usual if column.kind == "int" or all(limits) else numbers)
        if is_number := ids in ("number", "double"):
            if column.kind == "int":
                raise ConfigError(f'features.{name}: the model takes integers here, so ids cannot be "{ids}"')
            given = {**given, "ids": (ids := numbers)}
        if ids not in _AS_THEY_ARE and not rows and not given.keys() & {"rows", "table"}:
            raise ConfigError(
                f'features.{name}: ids = "{ids}" needs to know how many ids there are. '
                + ("Its values read different rows; name each under [inputs]" if any(limits) else "Give that as `rows`")
            )
        if ids not in _AS_THEY_ARE and any(limits):
            self._agree(name, given, "table", rows.get("table", ""))
            if given.get("rows", 0) > (most := max(limits)) and any(x.is_field for each in column.ranges for x in each):
                self._agree(name, given, "rows", most)
            self._agree(name, given, "first_row", rows.get("first_row", 0))
        settings = {"pooling": "none", "length": column.length, "ids": ids, **({} if ids in _AS_THEY_ARE else rows)}
        plain = FeatureConfig(ids=numbers if is_number else "integer", pooling="none", length=column.length)
        self._add(name, name, settings | dict(defaults) | given, plain)
        fields = [limit * any(x.is_field for x in each) for limit, each in zip(limits, column.ranges, strict=True)]
        if column.length is None:  # they repeat for each step of the sequence, or else cannot be checked
            fields = fields[: column.shape[-1]] if isinstance(column.shape[-1], int) else []
        checked = tuple(fields) if any(fields) and (ids in _AS_THEY_ARE or not rows) else ()
        return replace(column, kind=column.kind if is_number else "int", limits=checked)

    def bag(self, column: Column, bag: Bag, is_read: bool, is_alone: bool) -> None:
        """`is_read` says that the graph reads the column value by value too, and `is_alone` that nothing else does."""
        given, table = dict(self.config.given(column.name)), self.tables[bag.tensor]
        pooling: Literal["sum", "mean", "none"] = "none" if bag.pooling == "max" else bag.pooling
        for key, found in (("pooling", pooling), ("table", table), ("first_row", 0)) if is_alone else ():
            self._agree(column.name, given, key, found)
        if bag.padding not in (None, -1):
            self._agree(column.name, given, "padding", bag.padding)
        if given.get("ids") in _AS_THEY_ARE or ("weights" in given and is_alone and not bag.weights):
            raise ConfigError(f"features.{column.name}: the model pools the rows of these ids, in a way of its own")
        length = given.get("length", None if bag.any_length and not is_read else column.length)
        plain = FeatureConfig(table=table, pooling=pooling, padding=bag.padding, weights=bag.weights)
        weights = bag.weights and given.get("weights", self.config.given(bag.weights).get("column", bag.weights))
        settings = {"padding": bag.padding, **given, "table": table, "pooling": pooling, "weights": weights}
        name = column.name
        if name in self.features:
            settings["keep"] = self.features[name].keep
            name = next(
                n for n in (f"{name}@{table}", f"{name}@{table}#{len(self.features)}") if n not in self.features
            )
        self._add(name, column.name, settings | {"length": length, "pad": None}, plain)
        self.bags[name] = replace(bag, padding=self.features[name].padding) if pooling == "none" else bag


def make_features(
    columns: Sequence[Column],
    signature: Signature,
    read: Collection[str],
    bags: Sequence[Bag],
    tensors: Mapping[str, StoredTensor],
    tables: Mapping[str, str],
    config: ModelConfig,
    defaults: Mapping[str, Mapping[str, Any]],
) -> Features:
    """`read` are the inputs that the graph reads apart from its bags. `defaults` are further settings, by column."""
    builder, by_name, made = _Builder(config, tensors, tables), {column.name: column for column in columns}, []
    dense = list(config.dense.columns) if config.dense else []
    for key, names in (("features", config.features or ()), ("dense.columns", dense)):
        for name in names:
            if name not in by_name:
                raise ConfigError(f"{key}: {unknown('column', name, by_name)}. [inputs] can split one into several")
    if not config.dense:
        numbers = [x for x in columns if x.kind == "float" and x.length == 1 and not any(x.ranges) and x.input in read]
        dense = [x.name for x in numbers if not config.given(x.name)][: len(columns) - 1]  # a model needs a feature
    for column in columns:
        name, own_bags = column.name, [bag for bag in bags if bag.ids == column.input]
        if name in dense:
            if column.length != 1 or config.given(name) or own_bags:
                raise ConfigError(f"dense.columns: {shown(name)} is a list, or is under [features] too")
            wanted = signature.inputs[column.input].dtype
            if not np.can_cast(wanted, np.float32) and config.dense and config.dense.log_shift is None:
                raise ConfigError(
                    f"dense.columns: the model takes {shown(name)} as {wanted}, but a dense column is rounded to "
                    "float32. Leave it out of [dense], and it is taken exactly"
                )
            column = replace(column, kind="dense")
        elif column.input in read:
            column = builder.values(column, defaults.get(name, {}), own_bags)
        elif any(bag.weights == name for bag in bags):
            if config.given(name).keys() - {"column"}:
                raise ConfigError(f"features.{name} holds the weights of a bag, so it can only be given a `column`")
        elif not own_bags:  # so that a request may still bring it
            unread: dict[str, Any] = {
                "ids": "hash" if column.kind == "int" else "number",
                "pooling": "none",
                "optional": True,
            }
            unread |= {"column": config.given(name).get("column")} | ({"rows": 1} if column.kind == "int" else {})
            builder._add(name, name, unread, FeatureConfig(ids="number", pooling="none"))
            builder.vocabularies.pop(name, None)
        for bag in own_bags:
            builder.bag(column, bag, column.input in read, len(own_bags) == 1 and column.input not in read)
        made.append(column)
    plain_dense = DenseConfig(columns=dense) if dense else None
    inputs = InputConfig(features=builder.features, dense=config.dense or plain_dense, columns=config.columns)
    return Features(
        made, builder.bags, inputs, builder.vocabularies, InputConfig(features=builder.plain, dense=plain_dense)
    )
