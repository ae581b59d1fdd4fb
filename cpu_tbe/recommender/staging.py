"""Checking a change to the items, and doing all that can fail before any of it is written."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cpu_tbe.catalogue import kernels
from cpu_tbe.catalogue.changes import ItemChange, keys_as_arrow
from cpu_tbe.catalogue.store import Catalogue, Layout
from cpu_tbe.catalogue.types import fitted, refuse_rounded
from cpu_tbe.embedding.change import Placement
from cpu_tbe.embedding.key_changes import refuse_respelled
from cpu_tbe.embedding.key_index import KeyIndex
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.embedding.placing import FutureKeys
from cpu_tbe.errors import BadId, InvalidInput, shown
from cpu_tbe.recommender.parts import RANK, RETRIEVE, Parts, Reader, unreadable
from cpu_tbe.system.arrays import Ints
from cpu_tbe.system.memory import Allocator


class Staged(NamedTuple):
    parts: Parts  # that it is written to, which are new if it needed more room or a wider type
    rows: Ints
    counts: tuple[int, int, int]  # inserted, updated and deleted
    make_room: Callable[[], None]  # before the sequence lock
    write: Callable[[], None]  # inside it


def _require_distinct(keys: Keys, key: str) -> KeyIndex:
    if len((index := KeyIndex(keys)).repeats):
        raise BadId(f"column {key!r}: two items have the key {shown(index.first_repeated()[0])}; each needs its own")
    return index


def new_catalogue(key: str, change: ItemChange, allocator: Allocator) -> Catalogue:
    """Of just these items."""
    if len(change.deleted):
        raise InvalidInput("a change that replaces the whole catalogue deletes nothing besides")
    _require_distinct(change.keys, key)
    columns = {key: keys_as_arrow(change.keys)} | {name: fitted(name, x) for name, x in change.columns.items()}
    catalogue = Catalogue(Layout.of(key, change.keys.type, len(change.keys), columns), allocator)
    catalogue.fill(change.keys, np.arange(len(change.keys)), columns)
    return catalogue


def checked(parts: Parts, change: ItemChange, strict: bool) -> ItemChange:
    """With keys and values of the catalogue's types, no value left out, and the vectors of the items if they change.

    Unless `strict`, an item that a model cannot read is taken, and has no vector.
    """
    catalogue, key_type, count = parts.catalogue, parts.catalogue.layout.key_type, len(change.keys)
    keys, deleted = (
        change.keys.as_type(key_type, f"column {catalogue.key!r}"),
        change.deleted.as_type(key_type, "delete"),
    )
    if (both := np.flatnonzero(_require_distinct(keys, catalogue.key).find(deleted) >= 0)).size:
        raise InvalidInput(f"item {shown(deleted[both[0]])} is both written and deleted")
    rows, columns = catalogue.key_map.find(keys), {}
    if strict:
        refuse_respelled(catalogue.key_map, deleted.take(np.flatnonzero(catalogue.key_map.find(deleted) < 0)), "delete")
        refuse_respelled(catalogue.key_map, keys.take(np.flatnonzero(rows < 0)), f"column {catalogue.key!r}")
    for name, sent in change.columns.items():
        columns[name] = values = fitted(name, sent, catalogue.column(name).type)
        if strict and sent.type != values.type:
            refuse_rounded(name, fitted(name, sent), values.type)
        if (given := change.given.get(name)) is not None:
            kept = fitted(name, catalogue.take(rows, [name])[name], values.type)
            columns[name] = pa.concat_arrays([values, kept]).take(np.arange(count) + count * ~given)

    def read_by(reader: Reader) -> Mapping[str, pa.Array] | None:
        """None if nothing that it reads changes."""
        if not (rows < 0).any() and (not count or columns.keys().isdisjoint(reader.columns)):
            return None
        known = columns | {catalogue.key: keys_as_arrow(keys)}
        kept = catalogue.take(rows, [name for name in reader.columns if name not in known])
        return kept | {name: known[name] for name in reader.columns if name in known}

    vectors = None
    if strict and parts.ranker and (read := read_by(parts.ranker)) and (faults := parts.ranker.faults(read)):
        raise unreadable(faults, keys, RANK)
    if parts.item and parts.vectors and (read := read_by(parts.item)):
        tower = parts.item.model.item_tower(parts.item.output)
        vectors, faults = parts.vectors.compute(tower, tower.encode(read))
        if strict and faults:
            raise unreadable(faults, keys, RETRIEVE)
    return ItemChange(keys, columns, {}, deleted, vectors=vectors)


def with_room(parts: Parts, change: ItemChange, new: Ints, allocator: Allocator) -> Parts:
    """The same parts, or else a larger or wider copy, in which each item keeps its row."""
    old, key_map = parts.catalogue, parts.catalogue.key_map
    added = {old.key: keys_as_arrow(change.keys.take(new)), **change.columns}
    if key_map.count + len(new) <= key_map.room and all(old.columns[n].can_take(x) for n, x in added.items()):
        return parts
    rows = old.rows()
    columns = {name: fitted(name, x, added[name].type) if name in added else x for name, x in old.take(rows).items()}
    used = max(key_map.end, key_map.count + len(new))
    catalogue = Catalogue(Layout.of(old.key, old.layout.key_type, used, columns, added), allocator)
    catalogue.fill(key_map.keys_at(rows), rows, columns)
    vectors = parts.vectors and parts.vectors.resized(catalogue.layout.capacity, key_map.end, allocator)
    return Parts(parts.config, catalogue, parts.members, vectors)


def stage(parts: Parts, change: ItemChange, allocator: Allocator) -> Staged:
    """`change` is `checked`. No other writer may come between this and its write."""
    new = np.flatnonzero(parts.catalogue.key_map.find(change.keys) < 0)
    parts = with_room(parts, change, new, allocator)
    catalogue, vectors, new_keys = parts.catalogue, parts.vectors, change.keys.take(new)
    placement, counts = FutureKeys(catalogue.key_map).place(change.keys, change.deleted)
    numbers = {name: catalogue.columns[name].encode(values) for name, values in change.columns.items()}
    key_column, moves_keys = catalogue.columns[catalogue.key], len(new) or len(placement.freed)
    key_numbers, new_place = (
        key_column.encode(keys_as_arrow(new_keys)),
        Placement(placement.rows[new], placement.stamps[new], placement.freed),
    )

    def make_room() -> None:
        if moves_keys:
            catalogue.key_map.make_room(new_keys, new_place)

    def write() -> None:
        catalogue.clear(new_place.rows)
        key_column.write(new_place.rows, key_numbers)
        for name, values in numbers.items():
            catalogue.columns[name].write(placement.rows, values)
        if moves_keys:
            catalogue.key_map.write(new_keys, new_place)
            catalogue.key_map.release_old_index()
        if vectors:
            kernels.set_bits(vectors.held, np.concatenate([placement.freed, new_place.rows]), 0)
            if change.vectors is not None:
                vectors.write(placement.rows, change.vectors)

    done = counts.inserted, len(change.keys) - counts.inserted, counts.deleted
    return Staged(parts, placement.rows, done, make_room, write)
