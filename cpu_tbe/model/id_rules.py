"""Id rules: how a table's features turn raw values into rows. A row number means something only under its rule.

An update says which rule its row numbers were made under, and is refused where that rule has since changed.
"""

from collections.abc import Mapping

import msgspec
import numpy as np
import xxhash

from cpu_tbe.embedding.change import TableChange
from cpu_tbe.errors import Error, InvalidInput
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from cpu_tbe.system.arrays import Ints

_MODULO_KINDS = ("int", "hex", "hash")


class IdRuleChanged(Error):
    """Row numbers that now belong to other raw values."""

    code = "id_rule_changed"


class _FeatureRule(msgspec.Struct, frozen=True, omit_defaults=True):
    ids: str
    modulo: int = 0
    entries: int = 0  # rows that the vocabulary or the buckets name
    digest: str = ""  # of those entries
    updated_only: bool = False  # the digest covers just the rows of one update
    missing: int = -1
    unknown: int = -1
    first_row: int = 0
    padding: int = -1


_decode = msgspec.json.Decoder(dict[str, _FeatureRule]).decode


class IdRules:
    def __init__(
        self, inputs: InputConfig, table_rows: Mapping[str, int], vocabularies: Mapping[str, Vocabulary]
    ) -> None:
        self._features, self._table_rows, self._vocabularies = inputs.features, table_rows, vocabularies
        self._readers: dict[str, list[str]] = {}
        for name, feature in inputs.features.items():
            if feature.table:
                self._readers.setdefault(feature.table, []).append(name)

    def describe(self, table: str, rows: Ints | None = None) -> str:
        """The table's rule as JSON. With `rows`, it vouches for those alone, and so survives changes to the others."""
        return msgspec.json.encode({name: self._rule(name, rows) for name in self._readers.get(table, ())}).decode()

    def describe_all(self) -> dict[str, str]:
        return {table: self.describe(table) for table in self._readers}

    def translates(self, table: str) -> bool:
        """False if its raw values are its row numbers."""
        return any(self._features[name].ids != "row" for name in self._readers.get(table, ()))

    def check(self, table: str, rows: Ints, made_under: str | None) -> None:
        """Raise unless `rows` belong to the same raw values as under the rule that `describe` once gave.

        None stands for a rule that is no longer known, which passes only where raw values are row numbers.
        """
        readers = self._readers.get(table, [])
        if made_under is None:
            if len(rows) and self.translates(table):
                raise IdRuleChanged(f"table {table!r}: only the earlier snapshot can tell what its row numbers meant")
            return
        try:
            earlier = _decode(made_under)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InvalidInput(f"table {table!r}: its id rule is malformed: {error}") from None
        if not len(rows) or not earlier or not readers:
            return
        moved = [name for name in earlier if name in self._features and name not in readers]
        if moved and not earlier.keys() & readers:
            change: str | None = f"feature {moved[0]!r} now reads table {self._features[moved[0]].table!r}"
        else:
            change = next(filter(None, (self._reader_change(name, earlier, rows) for name in readers)), None)
        if change:
            raise IdRuleChanged(f"table {table!r}: the update's row numbers were made under another rule: {change}")

    def by_key(self, table: str, change: TableChange) -> TableChange:
        """The change with keys in place of its vocabulary's rows, if all the table's features have the same one."""
        readers = [(self._features[name], self._vocabularies.get(name)) for name in self._readers.get(table, ())]
        first, vocabulary = readers[0] if readers else (None, None)
        if first is None or vocabulary is None:
            return change
        for feature, other in readers[1:]:
            if other is None or feature.first_row != first.first_row or not other.keys.equals(vocabulary.keys):
                return change
        entries = change.ids - first.first_row
        named = (entries >= 0) & (entries < len(vocabulary))
        keys = vocabulary.keys.take(entries[named]).checked(f"table {table!r}: keys")
        return change._replace(
            ids=change.ids[~named], rows=np.concatenate([change.rows[~named], change.rows[named]]), keys=keys
        )

    def _rule(self, name: str, rows: Ints | None) -> _FeatureRule:
        feature, entries = self._features[name], self._entries(name)
        missing, unknown, padding = _stand_ins(feature).values()
        return _FeatureRule(
            feature.ids,
            self._id_count(feature) if feature.ids in _MODULO_KINDS else 0,
            entries,
            self._digest(name, entries, None if rows is None else rows - feature.first_row),
            bool(entries) and rows is not None,
            missing,
            unknown,
            feature.first_row,
            padding,
        )

    def _id_count(self, feature: FeatureConfig) -> int:
        return feature.rows or self._table_rows[feature.table]

    def _entries(self, name: str) -> int:
        if (boundaries := self._features[name].boundaries) is not None:
            return len(boundaries) + 1
        return len(self._vocabularies.get(name, ()))

    def _digest(self, name: str, entries: int, rows: Ints | None) -> str:
        """Of the first `entries` entries, or of those among them that are in `rows`. Empty if some do not exist."""
        named = None if rows is None else np.unique(rows[(rows >= 0) & (rows < entries)])
        needed = entries if named is None else int(named.max(initial=-1)) + 1
        if not entries or needed > self._entries(name):
            return ""
        if (boundaries := self._features[name].boundaries) is None:
            return self._vocabularies[name].digest(entries if named is None else named)
        edges = np.array([-np.inf, *boundaries, np.inf])
        buckets = np.arange(entries) if named is None else named
        return xxhash.xxh3_64_hexdigest(np.stack([edges[buckets], edges[buckets + 1]]).data)

    def _reader_change(self, name: str, earlier: Mapping[str, _FeatureRule], rows: Ints) -> str | None:
        if name in earlier:
            return self._change(name, earlier[name], rows)
        # A new or renamed feature must read these rows as one of the earlier features did, if it reads them at all.
        feature = self._features[name]
        if not len(rows := rows[(rows >= feature.first_row) & (rows < feature.first_row + self._id_count(feature))]):
            return None
        changes = [self._change(name, rule, rows) for rule in earlier.values()]
        return changes[0] if all(changes) else None

    def _change(self, name: str, earlier: _FeatureRule, rows: Ints) -> str | None:
        """What has changed for these rows of a feature, if anything has."""
        feature, where = self._features[name], f"feature {name!r}"
        if feature.ids != earlier.ids and not _outside_former_vocabulary(feature, earlier, rows):
            return f'{where} went from ids = "{earlier.ids}" to "{feature.ids}"'
        if feature.first_row != earlier.first_row:
            return f"{where} started at row {earlier.first_row:,}, and now starts at row {feature.first_row:,}"
        rows = rows - feature.first_row
        if earlier.modulo and earlier.modulo != (now := self._id_count(feature)):
            return f"{where} took its ids modulo {earlier.modulo:,} rows, and now takes them modulo {now:,}"
        spare = rows[rows >= earlier.entries] if earlier.entries else rows[:0]  # which no raw value had
        for what, now in _stand_ins(feature).items():
            if (before := getattr(earlier, what)) != now:
                if before >= 0 and before in rows:
                    return f"row {before} of {where} no longer stands for {what} values"
                # A stored rule may leave out the padding row that it had.
                if now >= 0 and what != "padding" and now in (rows if feature.ids == "key" else spare):
                    return f"row {now} of {where} now stands for {what} values"
        if feature.ids != "key" and earlier.digest != self._digest(
            name, earlier.entries, rows if earlier.updated_only else None
        ):
            changed = "boundaries have changed" if feature.ids == "bucket" else "vocabulary was not just appended to"
            return f"{where}: its {changed}"
        if len(taken := spare[spare < self._entries(name)]):
            return f"row {taken[0]} of {where} belonged to no value, and now belongs to one"
        return None


def _outside_former_vocabulary(feature: FeatureConfig, earlier: _FeatureRule, rows: Ints) -> bool:
    """When a vocabulary becomes keys, the rows that it never named can stay what they were."""
    became_keys, entries = (earlier.ids, feature.ids) == ("vocab", "key"), rows - earlier.first_row
    return became_keys and not ((entries >= 0) & (entries < earlier.entries)).any()


def _stand_ins(feature: FeatureConfig) -> dict[str, int]:
    """The rows for missing, unknown and padding values, or -1."""
    rows = {"missing": feature.missing, "unknown": feature.unknown, "padding": feature.padding}
    return {what: row if isinstance(row, int) else -1 for what, row in rows.items()}
