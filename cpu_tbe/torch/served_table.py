"""What a publisher knows of a served table: two digests of each row, and its key. No row itself is kept."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from cpu_tbe.embedding.change import TableChange
from cpu_tbe.embedding.codec import RowCodec, row_blocks
from cpu_tbe.embedding.key_index import KeyIndex
from cpu_tbe.embedding.keys import Keys, listed
from cpu_tbe.errors import BadId, InvalidInput, TableFull, shown
from cpu_tbe.kernels.hash_map import ABSENT
from cpu_tbe.model.digests import row_digests
from cpu_tbe.system.arrays import UINT8, Array, Bytes, Floats, Ints, as_integers

_PACKED, _FLOATS = range(2)  # a row's digests: of its served bytes, and of the floats that gave them, or 0


class KeyRows(NamedTuple):
    keys: Keys
    rows: Ints  # of each key

    @classmethod
    def of(cls, given: object, what: str) -> "KeyRows":
        """From {key: row}, or from each row's key or None."""
        if isinstance(given, Mapping):
            return cls(Keys.of(list(given), what), as_integers(list(given.values()), f"{what}: rows").astype(np.int64))
        if hasattr(given, "iloc"):
            raise InvalidInput(
                f"{what}: a pandas Series could be read either way; give its .to_dict() if it maps keys to rows, or "
                "its .to_list() if it has each row's key"
            )
        items = listed(given.cpu() if isinstance(given, torch.Tensor) else given, what)
        if isinstance(items, np.ndarray):
            return cls(Keys.of(items, what), np.arange(len(items)))
        rows = np.flatnonzero([item is not None for item in items])
        return cls(Keys.of([item for item in items if item is not None], what), rows)


@dataclass(frozen=True)
class ServedKeys:
    keys: Keys
    capacity: int  # in keys
    keyless: Ints  # rows that stand in for missing, unknown or padding values, and are written by number
    fixed: KeyRows  # such rows that have a key, which they keep


@dataclass(frozen=True)
class ServedTable:
    codec: RowCodec
    digests: Ints  # [rows, 2]; or, with `keyed`, of its keyless rows and then of its keys
    keyed: ServedKeys | None = None

    @classmethod
    def from_pages(cls, name: str, info: Mapping[str, Any], pages: Iterable[Mapping[str, Any]]) -> "ServedTable":
        """`info` is what GET says of the table, and `pages` are all the replies to `:digests`."""
        parts, keys, rows, start = [], [], [], 0
        for page in pages:
            parts.append(np.frombuffer(base64.b64decode(page["digests"]), "<i8"))
            if "keys" in info:
                found = KeyRows.of(page["keys"], f"table {name!r}: the server's keys")
                keys.append(found.keys.as_type(info["keys"]["type"], name))
                rows.append(start + found.rows)
            start += len(parts[-1])
        codec, digests = RowCodec(name, info["dim"], info["format"], page["method"]), np.zeros((start, 2), np.int64)
        digests[:, _PACKED] = np.concatenate(parts)
        if "keys" not in info:
            return cls(codec, digests)
        held, keyless = KeyRows(Keys.joined(keys), np.concatenate(rows)), np.array(info["keys"]["keyless_rows"], "i8")
        fixed = np.flatnonzero(np.isin(held.rows, page["reserved"]))
        keyed = ServedKeys(
            held.keys, info["keys"]["capacity"], keyless, KeyRows(held.keys.take(fixed), held.rows[fixed])
        )
        return cls(codec, digests[np.concatenate([keyless, held.rows])], keyed)


class _Rows:
    """The rows of a module's weight that a served table should have, in the order of its digests."""

    def __init__(self, codec: RowCodec, weight: torch.Tensor, numbers: Ints | None) -> None:
        self.codec, self._weight, self._numbers = codec, weight.detach(), numbers

    def __len__(self) -> int:
        return len(self._weight if self._numbers is None else self._numbers)

    def digests(self, earlier: Ints) -> Ints:
        """Only rows whose floats differ from `earlier` are quantized, which in some formats is slow."""
        found = earlier.copy()
        for block in row_blocks(len(self), self.codec.dim):
            values = self._floats(block)
            found[block, _FLOATS] = row_digests(values.view(UINT8))
            moved = np.flatnonzero(found[block, _FLOATS] != earlier[block, _FLOATS])
            values = values if len(moved) == len(values) else values[moved]
            found[block.start + moved, _PACKED] = row_digests(self._encoded(values, block.start + moved))
        return found

    def packed(self, positions: Ints) -> Bytes:
        found = np.empty((len(positions), self.codec.row_bytes), UINT8)
        for block in row_blocks(len(positions), self.codec.dim):
            found[block] = self._encoded(self._floats(positions[block]), positions[block])
        return found

    def _floats(self, positions: Ints | slice) -> Floats:
        rows = self._weight[positions if self._numbers is None else self._numbers[positions]]
        values: Floats = rows.cpu().float().reshape(-1, self.codec.dim).contiguous().numpy()
        return values

    def _encoded(self, values: Floats, positions: Ints) -> Bytes:
        packed = np.empty((len(values), self.codec.row_bytes), UINT8)
        self.codec.encode(values, packed, (positions if self._numbers is None else self._numbers[positions]).item)
        return packed


class TableDiff(NamedTuple):
    change: TableChange | None  # None: they are equal
    after: ServedTable


def _check_shape(table: ServedTable, weight: torch.Tensor) -> None:
    rows = "any number of" if table.keyed else f"{len(table.digests):,}"
    fits = weight.dim() and weight.is_floating_point() and weight.shape[1:].numel() == table.codec.dim
    if not fits or not (table.keyed or len(weight) == len(table.digests)):
        raise InvalidInput(
            f"table {table.codec.table!r} takes {rows} rows of {table.codec.dim} floats, but the module's weight is "
            f"{weight.dtype} {list(weight.shape)}; convert the module again, and refresh"
        )


def diff_by_row(table: ServedTable, weight: torch.Tensor) -> TableDiff:
    _check_shape(table, weight)
    rows = _Rows(table.codec, weight, None)
    digests = rows.digests(table.digests)
    if not len(ids := np.flatnonzero(digests[:, _PACKED] != table.digests[:, _PACKED])):
        return TableDiff(None, replace(table, digests=digests))
    change = TableChange(ids, rows.packed(ids), table.codec.format.name, table.codec.dim)
    digests[ids, _PACKED] = row_digests(change.rows)  # of what is sent, even if the weight has moved since
    return TableDiff(change, replace(table, digests=digests))


def diff_by_key(tables: Sequence[ServedTable], weights: Sequence[torch.Tensor], given: KeyRows) -> list[TableDiff]:
    """Of tables that the model reads with one key, so that an update must write the same keys to all of them."""
    served = tables[0].keyed
    assert served
    keys, key_rows = _wanted_keys(tables[0].codec.table, served, given)
    numbers, first_key = np.concatenate([served.keyless, key_rows]), len(served.keyless)
    before = np.arange(len(keys)) if keys.equals(served.keys) else KeyIndex(served.keys).find(keys)
    is_gone = np.ones(len(served.keys), bool)
    is_gone[before[before != ABSENT]] = False
    earlier = np.concatenate([np.arange(first_key), np.where(before == ABSENT, ABSENT, first_key + before)])
    known = np.flatnonzero(earlier != ABSENT)
    differs: Array = earlier == ABSENT
    sources = []
    for table, weight in zip(tables, weights, strict=True):
        _check_shape(table, weight)
        if (outside := numbers[(numbers < 0) | (numbers >= len(weight))]).size:
            raise BadId(f"table {table.codec.table!r}: row {outside[0]} is outside the module's [0, {len(weight)})")
        rows, old = _Rows(table.codec, weight, numbers), np.zeros((len(numbers), 2), np.int64)
        old[known] = table.digests[earlier[known]]
        sources.append((table, rows, digests := rows.digests(old)))
        differs |= digests[:, _PACKED] != old[:, _PACKED]
    changed, deleted = np.flatnonzero(differs), served.keys.take(np.flatnonzero(is_gone))
    ids, written = served.keyless[differs[:first_key]], keys.take(np.flatnonzero(differs[first_key:]))
    diffs = []
    for table, rows, digests in sources:
        packed = rows.packed(changed)
        digests[changed, _PACKED] = row_digests(packed)
        change = TableChange(ids, packed, table.codec.format.name, table.codec.dim, keys=written, deleted=deleted)
        after = replace(table, digests=digests, keyed=replace(served, keys=keys))
        diffs.append(TableDiff(change if len(changed) or len(deleted) else None, after))
    return diffs


def _wanted_keys(table: str, served: ServedKeys, given: KeyRows) -> KeyRows:
    """The module's keys, and those of the rows that stand in for other values, which the caller need not list."""
    where, fixed = f"table {table!r}", served.fixed
    keys = Keys.joined([given.keys.as_type(served.keys.type, f"{where}: keys")])
    if len((index := KeyIndex(keys)).repeats):
        raise BadId(f"{where}: key {shown(index.first_repeated()[0])} is given twice")
    places = index.find(fixed.keys)
    is_stand_in = np.isin(given.rows, np.concatenate([served.keyless, fixed.rows]))
    for key, row, place in zip(fixed.keys.tolist(), fixed.rows, places, strict=True):
        if place != ABSENT:
            if given.rows[place] != row:
                raise BadId(f"{where}: key {shown(key)} must keep row {row}, which stands in for other values too")
            is_stand_in[place] = False
    if (bad := np.flatnonzero(is_stand_in)).size:
        raise BadId(
            f"{where}: key {shown(keys[bad[0]])} cannot have row {given.rows[bad[0]]}, which stands in for missing, "
            "unknown or padding values"
        )
    unlisted = np.flatnonzero(places == ABSENT)
    keys = Keys.joined([keys, fixed.keys.take(unlisted)])
    if len(keys) > served.capacity:  # a table that evicts would take them, and drop keys that the module still has
        raise TableFull(
            f"{where} holds {served.capacity:,} keys at most, and the module has {len(keys):,}; drop some, or refresh "
            "to a snapshot with a larger capacity"
        )
    return KeyRows(keys, np.concatenate([given.rows, fixed.rows[unlisted]]))
