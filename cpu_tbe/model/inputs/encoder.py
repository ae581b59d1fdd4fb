"""A model's input transforms, compiled: from raw columns to a batch, or to an error that names the value."""

import threading
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpu_tbe.codegen.jit import warm
from cpu_tbe.errors import BadId, BadValue, ConfigError, InvalidInput, shown, unknown
from cpu_tbe.model.batch import Batch, Fault
from cpu_tbe.model.inputs import values as v
from cpu_tbe.model.inputs.cells import OTHER, value_of
from cpu_tbe.model.inputs.columns import RawColumns
from cpu_tbe.model.inputs.from_python import decode
from cpu_tbe.model.inputs.native_pass import DENSE_SETTINGS, FAULT, FIRST_SLOT, SLOT_STEP, transform
from cpu_tbe.model.inputs.slots import ABSENT, read_slots
from cpu_tbe.model.inputs.vocabulary import Vocabulary
from cpu_tbe.snapshot.config import FeatureConfig, IdKind, InputConfig
from cpu_tbe.system.arrays import Array, Ints, address_of

_PROBLEMS: dict[int, tuple[type[InvalidInput], str]] = {
    v.IS_MISSING: (BadValue, "the value is null or empty, and the config gives no `missing` for it"),
    v.NOT_A_NUMBER: (BadValue, "{value} is not a finite number"),
    v.NOT_AN_INTEGER: (BadId, "{value} is not an exact integer of up to 64 bits"),
    v.NOT_HEX: (BadId, "{value} is not text of 1 to 16 hex digits"),
    v.NOT_TEXT: (BadId, "{value} is neither text nor an exact integer"),
    v.OUT_OF_RANGE: (BadId, "id {value} is outside table {table!r}, [0, {rows}), and is not the padding id -1"),
    v.NOT_IN_VOCABULARY: (BadId, "{value} is not in the vocabulary, and the config gives no `unknown` for it"),
    v.NO_LOGARITHM: (BadValue, "{value} has no logarithm; it must be above {least:g}"),
    v.TOO_LARGE: (BadValue, "{value} is too large for float32"),
    v.NOT_ONE_VALUE: (BadValue, "a dense column takes one number, not a list"),
    v.WEIGHT_COUNT: (BadValue, "there must be exactly one weight for each id"),
}


@dataclass(frozen=True)
class _Selection:
    """The rules for some features, with or without the dense columns."""

    features: tuple[int, ...]
    rules: Ints
    dense_rules: Array
    places: list[str | None]  # the column that each row of `transform`'s places stands for
    wanted: list[str]
    required: frozenset[str]


class Encoder:
    def __init__(
        self, config: InputConfig, table_rows: Mapping[str, int], vocabularies: Mapping[str, Vocabulary]
    ) -> None:
        config.check()
        self.config, self.vocabularies = config, vocabularies
        self.unknown_values = 0  # how many took a vocabulary's rule for unknown values
        self._counting = threading.Lock()
        self._names = list(config.features)
        self._known = dict.fromkeys([*config.used_columns(), *(config.columns or ())])
        self._boundaries = {name: v.bucket_starts(own.boundaries or ()) for name, own in config.features.items()}
        for name, own in config.features.items():
            if own.table not in table_rows:
                raise ConfigError(f"features.{name}.table: {unknown('table', own.table, table_rows)}")
        self._rules = np.array([self._rule(name, own, table_rows[own.table]) for name, own in config.features.items()])
        self._everything = self._select(range(len(self._names)), with_dense=True)
        self._last_lookup = self._select((), with_dense=False)
        self._columns_of = [config.columns_of(name) for name in self._names]

    def _rule(self, name: str, config: FeatureConfig, rows: int) -> Ints:
        config.check(name, rows)
        vocabulary = self.vocabularies.get(name)
        if (vocabulary is not None) != (config.ids == "vocab"):
            raise ConfigError(f'features.{name}: ids = "vocab" and a vocabulary go together')
        rule = np.zeros(v.RULE_COLUMNS, np.int64)
        rule[v.KIND], rule[v.ROWS] = typing.get_args(IdKind).index(config.ids), rows
        rule[v.MISSING] = v.NOT_SET if config.missing is None else config.missing
        rule[v.UNKNOWN] = {"error": v.NOT_SET, "skip": v.SKIP}.get(str(config.unknown), config.unknown)
        rule[v.SEPARATOR] = ord(config.separator) if config.separator else v.NOT_SET
        rule[v.LIST], rule[v.LIST_LENGTH] = address_of(self._boundaries[name]), len(self._boundaries[name])
        if vocabulary is not None:
            if len(vocabulary) > rows:
                raise ConfigError(
                    f"features.{name}: the vocabulary has {len(vocabulary)} entries, but table {config.table!r} has "
                    f"{rows} rows"
                )
            rule[v.LIST :] = vocabulary.descriptor()
        return rule

    def _select(self, features: Sequence[int], with_dense: bool, with_weights: bool = True) -> _Selection:
        dense = self.config.dense if with_dense else None
        places: list[str | None] = list(dense.columns if dense else ())
        required = set(dense.columns if dense and not dense.optional else ())
        dense_rules = (
            [[dense.of(key, column) for key in DENSE_SETTINGS] for column in range(len(places))] if dense else []
        )
        for feature in features:
            name = self._names[feature]
            columns = self.config.columns_of(name)[: 2 if with_weights else 1]
            places += [*columns, None][:2]
            required.update(() if self.config.features[name].optional else columns)
        wanted = [column for column in dict.fromkeys(places) if column is not None]
        dense_array = np.array(dense_rules, np.float64).reshape(-1, len(DENSE_SETTINGS))
        return _Selection(
            tuple(features), self._rules[list(features)], dense_array, places, wanted, frozenset(required)
        )

    def warm(self) -> None:
        warm(decode, transform)

    def for_scores(self, data: Any, context: Mapping[str, Any] | None = None, keep_faults: bool = False) -> Batch:
        """Every feature and the dense columns. With `keep_faults`, bad rows are listed in the batch, not raised."""
        return self._apply(self._checked(data, context), self._everything, keep_faults)

    def for_lookup(self, data: Any, context: Mapping[str, Any] | None = None, keep_faults: bool = False) -> Batch:
        """Only the features whose columns are given."""
        raw = self._checked(data, context)
        named = [
            n for n, columns in enumerate(self._columns_of) if columns[0] in raw.names or columns[0] in raw.context
        ]
        if not named and raw.records != []:
            raise InvalidInput(
                f"no feature's column was given; they are {shown([c[0] for c in self._columns_of], 300)}"
            )
        if (selection := self._last_lookup).features != tuple(named):  # callers mostly ask for the same again
            selection = self._last_lookup = self._select(named, with_dense=False)
        return self._apply(raw, selection, keep_faults)

    def rows_for(self, feature: str, raw_values: Any) -> Ints:
        """The row that each value reads. Refuses a value that reads none, several, or only a stand-in row."""
        if feature not in self._names:
            raise unknown("feature", feature, self._names)
        selection = self._select([self._names.index(feature)], with_dense=False, with_weights=False)
        selection.rules[0, [v.MISSING, v.UNKNOWN, v.SEPARATOR]] = v.NOT_SET
        batch = self._apply(RawColumns({selection.wanted[0]: raw_values}, None), selection, keep_faults=False)
        if (others := np.flatnonzero(np.diff(batch.offsets) != 1)).size:
            raise InvalidInput(f"feature {feature!r}, row {others[0]}: give exactly one raw id for each row")
        return batch.ids

    def _checked(self, data: Any, context: Mapping[str, Any] | None) -> RawColumns:
        raw = RawColumns(data, context)
        for names in [raw.context] if raw.is_frame else [raw.context, raw.names]:  # like a file, a frame may have more
            if strangers := names - self._known.keys():
                raise unknown("column", min(strangers, key=str), self._known)
        return raw

    def _apply(self, raw: RawColumns, selection: _Selection, keep_faults: bool) -> Batch:
        rows, cells, found = read_slots(raw, selection.wanted, selection.required)
        if len(found) < len(selection.wanted) and raw.records != []:
            self._check_absent(selection, found)
        places = np.array([found.get(column or "", ABSENT) for column in selection.places], np.int64).reshape(-1, 2)
        bags, ids, offsets, weights, dense, faults, unknown_values = transform(
            cells.cells, cells.bounds, places, selection.dense_rules, selection.rules, rows
        )
        batch = Batch(
            rows,
            selection.features,
            bags if offsets.size - 1 < rows * len(bags) else None,
            ids,
            offsets,
            weights,
            dense,
        )
        if len(faults):
            for row in np.flatnonzero(faults[:, FAULT]).tolist():
                fault = self._describe(selection, places, row, *faults[row].tolist())
                if fault.shared or not keep_faults:
                    raise fault.error()
                batch.faults.append(fault)
        if unknown_values:
            batch.unknown_values = unknown_values
            with self._counting:
                self.unknown_values += unknown_values
        return batch

    def _check_absent(self, selection: _Selection, found: Mapping[str, Any]) -> None:
        # An optional feature may be left out, but its ids without their weights would score silently wrong.
        needed = {own[-1] for own in map(self._columns_of.__getitem__, selection.features) if own[0] in found}
        absent = [
            name for name in selection.wanted if name not in found and (name in selection.required or name in needed)
        ]
        if absent:
            others = f" (so are {len(absent) - 1} more)" if len(absent) > 1 else ""
            raise InvalidInput(f"column {absent[0]!r} is absent{others}, and is not declared optional")

    def _describe(
        self, selection: _Selection, places: Ints, row: int, code: int, place: int, head: int, payload: int
    ) -> Fault:
        kind, template = _PROBLEMS[code]
        details: dict[str, object] = {"value": "a nested value" if head == OTHER else shown(value_of(head, payload))}
        if place < len(selection.dense_rules):
            details["least"] = 0.0 - selection.dense_rules[place, DENSE_SETTINGS.index("log_shift")]
        else:
            feature = selection.features[(place - len(selection.dense_rules)) // 2]
            details |= {"table": self.config.features[self._names[feature]].table, "rows": self._rules[feature, v.ROWS]}
        shared = places[place, FIRST_SLOT] >= 0 and not places[place, SLOT_STEP]
        return Fault(row, selection.places[place] or "", template.format(**details), kind, bool(shared))
