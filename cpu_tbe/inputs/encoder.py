"""A model's input transforms, compiled: from raw columns to a batch, or to an error that names the value."""

import threading
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from cpu_tbe.codegen.jit import warm
from cpu_tbe.embedding.key_index import KeyIndex
from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.errors import BadId, BadValue, ConfigError, InvalidInput, shown, unknown
from cpu_tbe.inputs import values as v
from cpu_tbe.inputs.batch import Batch, BatchKeys, Fault, by_row
from cpu_tbe.inputs.cells import OTHER, value_of
from cpu_tbe.inputs.columns import Column, Columns, Context, RawColumns
from cpu_tbe.inputs.from_numpy import read_arrays
from cpu_tbe.inputs.from_python import decode
from cpu_tbe.inputs.key_pass import keep_keys, resolve_keys
from cpu_tbe.inputs.native_pass import DENSE_SETTINGS, FAULT, FIRST_SLOT, SLOT_STEP, transform
from cpu_tbe.inputs.slots import read_slots
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.snapshot.config import NOT_IDS, FeatureConfig, IdKind, InputConfig
from cpu_tbe.system.arrays import Array, Ints, address_of

_PROBLEMS: dict[int, tuple[type[InvalidInput], str]] = {
    v.IS_MISSING: (BadValue, "the value is null or empty, and the config gives no `missing` for it"),
    v.NOT_A_NUMBER: (BadValue, "{value} is not a finite number"),
    v.NOT_AN_INTEGER: (BadId, "{value} is not an exact integer of up to 64 bits"),
    v.NOT_HEX: (BadId, "{value} is not text of 1 to 16 hex digits"),
    v.NOT_TEXT: (BadId, "{value} is neither text nor an exact integer"),
    v.OUT_OF_RANGE: (BadId, "id {value} is outside {range}{padding}"),
    v.NOT_IN_VOCABULARY: (BadId, "{value} is not in the vocabulary, and the config gives no `unknown` for it"),
    v.NOT_INT64: (BadId, "{value} does not fit a signed 64-bit integer, as a key must"),
    v.UNKNOWN_KEY: (BadId, "key {value} is not in table {table!r}, and the config gives no `unknown` for it"),
    v.NO_LOGARITHM: (BadValue, "{value} has no logarithm; it must be above {least:g}"),
    v.TOO_LARGE: (BadValue, "{value} is too large for float32"),
    v.NOT_ONE_VALUE: (BadValue, "a dense column takes one number, not a list"),
    v.WEIGHT_COUNT: (BadValue, "there must be exactly one weight for each id"),
    v.TOO_FEW: (InvalidInput, "it has {value} values, and the model takes {length}{way_out}"),
    v.TOO_MANY: (InvalidInput, "it has {value} values, and the model takes {length}{way_out}"),
}


_SELECTIONS_KEPT = 256
_NO_LIMIT = 2**62
_ALL_INTEGER_KEYS = BatchKeys(np.empty(0, np.int64), np.empty(0, np.uint8))
KnownTexts: typing.TypeAlias = KeyIndex | KeyMap


class Needs(NamedTuple):
    """What a batch must have, by position in the model."""

    features: tuple[int, ...]
    dense: tuple[int, ...] = ()
    and_given: bool = False  # every other feature too, if it reads a table and its column is there


@dataclass(frozen=True)
class _Selection:
    """How to read the columns of one kind of request."""

    needs: Needs
    rules: Ints
    dense_rules: Array
    columns: list[str | None]  # the column that each row of `transform`'s places stands for
    given: tuple[str, ...]  # of those, the ones that each row has
    in_context: tuple[str, ...]
    required: frozenset[str]
    shared: tuple[int, ...]
    places: dict[tuple[tuple[str, ...], bool], Ints] = field(default_factory=dict)

    def places_for(self, order: tuple[str, ...], by_row: bool) -> Ints:
        """Where each column's slots are, if those of the rows come in this order."""
        if (places := self.places.get((order, by_row))) is None:
            found = {name: (at, 0, len(order)) if by_row else (0, at, 1) for at, name in enumerate(order)}
            found |= {name: (at, len(order), 0) for at, name in enumerate(self.in_context)}
            places = np.array([found.get(column or "", (-1, 0, 0)) for column in self.columns], np.int64).reshape(-1, 3)
            if len(self.places) < _SELECTIONS_KEPT:
                self.places[order, by_row] = places
        return places


def _as_stored(config: FeatureConfig, value: int) -> int:
    """A feature of numbers holds each one's bits."""
    if config.ids == "double":
        return int(np.float64(value).view(np.int64))
    return int(np.float32(value).view(np.int32)) if config.ids == "number" else value


class Encoder:
    def __init__(
        self,
        config: InputConfig,
        table_rows: Mapping[str, int],
        vocabularies: Mapping[str, Vocabulary],
        key_maps: Mapping[str, KeyMap] | None = None,
    ) -> None:
        config.check()
        self.config, self.vocabularies = config, vocabularies
        # By feature.
        self.key_maps = {
            name: key_maps[f.table] for name, f in config.features.items() if key_maps and f.table in key_maps
        }
        # What finds the known texts of each feature that has a vocabulary or keys of text.
        self.known_texts: dict[str, KnownTexts] = {
            **{name: vocabulary.index for name, vocabulary in vocabularies.items() if vocabulary.keys.type == "text"},
            **{name: key_map for name, key_map in self.key_maps.items() if key_map.settings.type == "text"},
        }
        self.unknown_values = 0  # how many took the rule for values outside a vocabulary, or for unknown keys
        self._counting = threading.Lock()
        self._names = list(config.features)
        self._known = dict.fromkeys([*config.used_columns(), *(config.columns or ())])
        self._boundaries = {
            name: v.bucket_starts(feature.boundaries or ()) for name, feature in config.features.items()
        }
        self._rules = np.array([self._rule(name, feature, table_rows) for name, feature in config.features.items()])
        self._columns_of = [config.columns_of(name) for name in self._names]
        self.everything = Needs(tuple(range(len(self._names))), tuple(range(len(config.dense_columns))))
        self._selections: dict[object, _Selection] = {}

    def _rule(self, name: str, config: FeatureConfig, table_rows: Mapping[str, int]) -> v.Rule:
        rows = config.rows or table_rows.get(config.table, 0) - (config.first_row if config.ids == "key" else 0)
        if config.table not in table_rows and (config.table or not (rows or config.ids in NOT_IDS)):
            raise ConfigError(f"features.{name}.table: {unknown('table', config.table, table_rows)}")
        if config.table and not 0 <= config.first_row < config.first_row + rows <= table_rows[config.table]:
            raise ConfigError(
                f"features.{name}: its {rows} rows from {config.first_row} on are not all in {config.table!r}"
            )
        config.check(name, rows)
        key_map = self.key_maps.get(name)
        if config.ids == "key" and not key_map:
            raise ConfigError(f'features.{name}: ids = "key" needs a keyed table, and {config.table!r} has no keys')
        vocabulary = self.vocabularies.get(name)
        if (vocabulary is not None) != (config.ids == "vocab"):
            raise ConfigError(f'features.{name}: ids = "vocab" and a vocabulary go together')
        if vocabulary is not None and len(vocabulary) > rows:
            raise ConfigError(
                f"features.{name}: the vocabulary has {len(vocabulary)} entries, but table {config.table!r} has "
                f"{rows} rows" + ("; if its first line is a header, remove that" if len(vocabulary) == rows + 1 else "")
            )
        boundaries = self._boundaries[name]
        known = key_map.descriptor if key_map else boundaries if vocabulary is None else vocabulary.index.descriptor
        return v.Rule(
            kind=typing.get_args(IdKind).index(config.ids),
            rows=rows,
            lowest=-1 if config.is_bag or -1 in (config.missing, config.padding) else 0,
            missing=v.NOT_SET if config.missing is None else _as_stored(config, config.missing),
            unknown=v.NOT_SET if config.unknown == "error" else v.SKIP if config.unknown == "skip" else config.unknown,
            separator=ord(config.separator) if config.separator else v.NOT_SET,
            fewest=0 if config.is_bag else config.length or 0,
            most=config.length or _NO_LIMIT,
            fill=_as_stored(config, config.padding or 0),
            pad={None: v.REFUSE, "left": v.AT_START, "right": v.AT_END}[config.pad],
            keep={None: v.REFUSE, "first": v.AT_START, "last": v.AT_END}[config.keep],
            known=address_of(known),
            boundaries=len(boundaries),
            first_row=config.first_row,
        )

    def warm(self) -> None:
        warm(decode, read_arrays, transform, *((keep_keys, resolve_keys) if self.key_maps else ()))

    def encode(
        self, data: Columns, context: Context | None = None, needs: Needs | None = None, keep_faults: bool = False
    ) -> Batch:
        """Without `needs`, the features whose columns are given. With `keep_faults`, bad rows are only listed."""
        raw = RawColumns(data, context)
        key = (tuple(raw.names), tuple(raw.context), needs, raw.is_frame, raw.records == [])
        if (selection := self._selections.get(key)) is None:  # callers mostly ask for the same again
            if len(self._selections) >= _SELECTIONS_KEPT:
                self._selections = {}
            selection = self._selections[key] = self._select(raw, self._resolve(raw, needs))
        return self._apply(raw, selection, keep_faults)

    def rows_for(self, feature: str, raw_values: Column) -> Ints:
        """The row that each value reads. Refuses a value that reads none, several, or only a stand-in row."""
        if feature not in self._names:
            raise unknown("feature", feature, self._names)
        if not (config := self.config.features[feature]).table:
            raise InvalidInput(f"feature {feature!r} does not name the rows of one table")
        if feature in self.key_maps:
            raise InvalidInput(
                f"feature {feature!r} reads keyed table {config.table!r}, whose rows change hands; update it with keys"
            )
        raw = RawColumns({config.column or feature: raw_values}, None)
        selection = self._select(raw, Needs((self._names.index(feature),)), with_weights=False)
        rule = v.Rule(*selection.rules[0])._replace(missing=v.NOT_SET, unknown=v.NOT_SET, separator=v.NOT_SET)
        selection.rules[0] = rule._replace(fewest=0, most=_NO_LIMIT, pad=v.REFUSE)
        batch = self._apply(raw, selection, keep_faults=True)
        for fault in batch.faults[:1]:  # whatever the config says, no stand-in row applies here
            problem = fault.problem.partition(", and the config gives no `")[0]
            raise replace(fault, problem=problem).error()
        if (others := np.flatnonzero(np.diff(batch.offsets) != 1)).size:
            raise InvalidInput(f"feature {feature!r}, row {others[0]}: give exactly one raw id for each row")
        return np.where(batch.ids >= 0, batch.ids + config.first_row, batch.ids)

    def with_rows(self, batch: Batch, keep_faults: bool) -> Batch:
        """The batch with rows in place of its keys, and only their count of unknown values.

        Call it inside the sequence lock, which tells whether the rows or an error are to be believed.
        """
        rules, keys = self._rules[list(batch.features)], batch.keys or _ALL_INTEGER_KEYS
        for name in () if batch.keys else map(self._names.__getitem__, batch.features):
            if name in self.key_maps and name in self.known_texts:
                raise InvalidInput(f"feature {name!r} takes text keys, so it needs raw values, not a tensor of ids")
        ids, offsets, weights, faults, unknown_keys = resolve_keys(
            rules, batch.bags, batch.ids, batch.offsets, batch.weights, *keys, batch.size
        )
        found = []
        for row in np.flatnonzero(faults[:, FAULT]).tolist() if len(faults) else ():
            code, place, head, payload = faults[row].tolist()
            feature = batch.features[place]
            column, details = self._columns_of[feature][0], self._details(feature, code)
            found.append(fault := _fault(row, column, code, head, payload, details, feature in batch.shared))
            if fault.shared or not keep_faults:
                raise fault.error()
        layout = (batch.size, batch.features, batch.shared)
        listed = by_row(batch.faults, found) if found else batch.faults
        return Batch(*layout, ids, offsets, weights, batch.dense, batch.dense_columns, listed, unknown_keys)

    def count_unknown(self, values: int) -> None:
        with self._counting:
            self.unknown_values += values

    def _resolve(self, raw: RawColumns, needs: Needs | None) -> Needs:
        """Check the columns' names, and add the features that are wanted because they are given."""
        for names in [raw.context] if raw.is_frame else [raw.context, raw.names]:  # like a file, a frame may have more
            if extra := names - self._known.keys():
                raise unknown("column", min(extra, key=str), self._known)
        if needs and not needs.and_given:
            return needs
        columns = {
            n: names[0] for n, names in enumerate(self._columns_of) if self.config.features[self._names[n]].table
        }
        given = {number for number, column in columns.items() if column in raw.names or column in raw.context}
        if not needs and not given and raw.records != []:
            raise InvalidInput(f"no feature's column was given; they are {shown([*columns.values()], 300)}")
        return Needs(tuple(sorted(given.union(needs.features if needs else ()))), needs.dense if needs else ())

    def _select(self, raw: RawColumns, needs: Needs, with_weights: bool = True) -> _Selection:
        dense, present = self.config.dense, {*raw.names, *raw.context}
        columns: list[str | None] = [self.config.dense_columns[number] for number in needs.dense]
        required = {column for column in columns if column and dense and not dense.optional}
        needed = set[str]()
        shared = [~number for number, column in zip(needs.dense, columns, strict=True) if column not in raw.names]
        for feature in needs.features:
            names = self._columns_of[feature][: 2 if with_weights else 1]
            columns += [*names, None][:2]
            required.update(() if self.config.features[self._names[feature]].optional else names)
            # An optional feature may be left out, but its ids without their weights would score silently wrong.
            needed.update(names if names[0] in present else ())
            shared += [] if any(name in raw.names for name in names) else [feature]
        wanted = [column for column in dict.fromkeys(columns) if column is not None]
        if raw.records != [] and (
            absent := [name for name in wanted if name in required | needed and name not in present]
        ):
            others = f" (so are {len(absent) - 1} more)" if len(absent) > 1 else ""
            raise InvalidInput(f"column {absent[0]!r} is absent{others}, and is not declared optional")
        dense_rules = [[dense.of(key, number) for key in DENSE_SETTINGS] for number in needs.dense] if dense else []
        return _Selection(
            needs,
            self._rules[list(needs.features)],
            np.array(dense_rules, np.float64).reshape(-1, len(DENSE_SETTINGS)),
            columns,
            tuple(name for name in wanted if name in raw.names),
            tuple(name for name in wanted if name in raw.context),
            frozenset(required),
            tuple(sorted(shared)),
        )

    def _apply(self, raw: RawColumns, selection: _Selection, keep_faults: bool) -> Batch:
        rows, cells, order = read_slots(raw, selection.given, selection.in_context, selection.required)
        places, needs = selection.places_for(order, raw.by_row), selection.needs
        ids, offsets, weights, dense, faults, unknown_values, heads = transform(
            cells.cells, cells.bounds, places, selection.dense_rules, selection.rules, rows
        )
        batch = Batch(rows, needs.features, selection.shared if rows else (), ids, offsets, weights, dense, needs.dense)
        if heads is not None:
            batch.keys = BatchKeys(heads, keep_keys(selection.rules, batch.bags, offsets, ids, heads))
        if len(faults):
            for row in np.flatnonzero(faults[:, FAULT]).tolist():
                fault = self._describe(selection, places, row, *faults[row].tolist())
                if fault.shared or not keep_faults:
                    raise fault.error()
                batch.faults.append(fault)
        if unknown_values:
            batch.unknown_values = unknown_values
            self.count_unknown(unknown_values)
        return batch

    def _describe(
        self, selection: _Selection, places: Ints, row: int, code: int, place: int, head: int, payload: int
    ) -> Fault:
        if place < len(selection.dense_rules):
            details: dict[str, object] = {
                "least": 0.0 - selection.dense_rules[place, DENSE_SETTINGS.index("log_shift")]
            }
        else:
            details = self._details(selection.needs.features[(place - len(selection.dense_rules)) // 2], code)
        shared = places[place, FIRST_SLOT] >= 0 and not places[place, SLOT_STEP]
        return _fault(row, selection.columns[place] or "", code, head, payload, details, bool(shared))

    def _details(self, feature: int, code: int) -> dict[str, object]:
        """What a message about a feature may say."""
        config, rule = self.config.features[self._names[feature]], v.Rule(*self._rules[feature])
        length, keys = str(config.length), "`padding` and `pad`" if code == v.TOO_FEW else "`keep`"
        if config.length == 1:
            length = "at most one" if config.is_bag else "exactly one"
            keys = "`pooling` (or convert --pooling) to take more; if imported, `length`" if config.is_bag else ""
        return {
            "table": config.table,
            "range": (f"table {config.table!r}, " if config.table else "") + f"[0, {rule.rows})",
            "padding": ", and is not the padding id -1" if rule.lowest else "",
            "length": length,
            "way_out": keys and f"; the config can give it {keys}",
        }


def _fault(
    row: int, column: str, code: int, head: int, payload: int, details: Mapping[str, object], shared: bool
) -> Fault:
    kind, template = _PROBLEMS[code]
    value = "a nested value" if head == OTHER else shown(value_of(head, payload))
    return Fault(row, column, template.format(value=value, **details), kind, shared)
