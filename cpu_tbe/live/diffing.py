"""The delta that turns one snapshot into another, streamed in little memory."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cpu_tbe.backends.choose import open_store
from cpu_tbe.embedding.change import Change, TableChange
from cpu_tbe.embedding.codec import row_blocks
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput
from cpu_tbe.live import key_diffing
from cpu_tbe.live.movement import Move, furthest, table_moves, weight_move
from cpu_tbe.model.files import read_head, read_id_rules
from cpu_tbe.model.heads import Head, imported
from cpu_tbe.model.heads.base import INT16
from cpu_tbe.model.heads.recipe import RECIPE, without_recipe
from cpu_tbe.model.heads.source_weights import source_weights
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.delta import delta_chunks, naming_tensors
from cpu_tbe.snapshot.folder import load_tensors, map_verified, sync_folder, write_file
from cpu_tbe.snapshot.manifest import Manifest, read_manifest
from cpu_tbe.snapshot.tensor_file import Tensor
from cpu_tbe.system.arrays import INT64, UINT8, Array, Bytes, Floats, Ints

_STREAMED = np.empty((0, 0), UINT8)  # in place of rows that are read only as they are written


@dataclass(frozen=True)
class Difference:
    rows: dict[str, int]  # changed or new, for each table that differs
    deleted: dict[str, int]  # keys, for each table that lost any
    bytes: int
    head_weights: int
    moves: dict[str, list[Move]]  # the "tables", "rows" and "head weights" that moved furthest


@dataclass(frozen=True)
class _Contents:
    manifest: Manifest
    tables: dict[str, Table]
    others: dict[str, Array]  # every tensor that is neither a table's rows nor the head's
    head: Head | None

    @classmethod
    def open(cls, folder: Path) -> "_Contents":
        manifest = read_manifest(folder)
        store = open_store(folder, manifest)
        tensors = load_tensors(folder, store.files, map_verified)
        tables = {table.name: table for table in store.open_tables(tensors)}
        others = {key: tensor for key, tensor in tensors.items() if not key.startswith(("tables/", "shards/", "head/"))}
        return cls(manifest, tables, others, read_head(manifest, tensors))


def _other_differences(old: _Contents, new: _Contents) -> Iterator[str]:
    for name in sorted(old.tables.keys() ^ new.tables.keys()):
        yield f"only one has table {name!r}"
    for name in old.tables.keys() & new.tables.keys():
        before, after = (f"{t.stored_rows:,} x {t.dim} {t.format}" for t in (old.tables[name], new.tables[name]))
        if before != after or old.tables[name].rows != new.tables[name].rows:
            yield f"table {name!r} went from {before} to {after}"
        if difference := key_diffing.other_difference(old.tables[name].key_map, new.tables[name].key_map):
            yield f"table {name!r} {difference}"
    same_order = list(old.manifest.inputs.features) == list(new.manifest.inputs.features)
    if old.manifest.inputs != new.manifest.inputs or not same_order:
        yield "their inputs differ"
    if _head_settings(old.manifest) != _head_settings(new.manifest):
        yield "their heads differ"
    if old.head and new.head and (exact := {*old.head.int16_layers} - {*new.head.int16_layers}):
        yield f"layer {min(exact)!r} is no longer in int16"
    if {r.table: r.output for r in old.manifest.vectors} != {r.table: r.output for r in new.manifest.vectors}:
        yield "their tables of vectors hold different outputs"
    yield from (f"tensor {key!r} differs" for key in _differing(old.others, new.others))


def _differing(old: Mapping[str, Array], new: Mapping[str, Array]) -> list[str]:
    keys = sorted(old.keys() | new.keys())
    return [key for key in keys if key not in old or key not in new or not np.array_equal(old[key], new[key], True)]


def _head_settings(manifest: Manifest) -> object:
    """Less the digests of fixed tensors: one that the scores depend on differs in the head's tensors too.

    Less the int16 layers too: each conversion chooses its own, and a server may keep floats in their place.
    """
    head = manifest.head
    return head and (head.kind, {key: value for key, value in head.settings.items() if key not in ("fixed", INT16)})


def _refusal(difference: str, new_folder: Path) -> InvalidInput:
    return InvalidInput(
        f"a delta holds only table rows, keys and head weights, but {difference}; refresh to {new_folder} instead"
    )


def _changed_head(old: Head, new: Head, new_folder: Path) -> dict[str, tuple[Floats, Floats]]:
    """Before and after, by the names that a server of the old snapshot knows."""
    if RECIPE in _differing(old.tensors, new.tensors):  # only their layers can be compared
        had_recipe, old, new = RECIPE in old.tensors, without_recipe(old), without_recipe(new)
        if had_recipe and _differing(old.tensors, new.tensors):
            raise _refusal("their heads differ, and were not converted in the same way", new_folder)
    if not _differing(old.tensors, new.tensors):
        return {}
    before, after = source_weights(old), source_weights(new)
    if before.shapes() != after.shapes():
        raise _refusal("their heads' weights have other names or shapes", new_folder)
    # With the same weights, any difference is in the graph or its constants.
    if rest := _differing(before.head_with(after.values).tensors, after.head_with(after.values).tensors):
        raise _refusal(f"tensor {'head/' + rest[0]!r} differs", new_folder)
    return {name: (before.values[name], after.values[name]) for name in _differing(before.values, after.values)}


def _changed(old: Table, new: Table) -> tuple[Ints, Ints]:
    """The ids of the rows that differ, and where they are stored."""
    found = [np.empty(0, INT64)]
    for block in row_blocks(new.stored_rows, new.dim):
        differs = old.store.read(old, block) != new.store.read(new, block)
        found.append(block.start + np.flatnonzero(differs.any(axis=1)))
    stored = np.concatenate(found)
    if (pruning := new.pruning) is None:
        return stored, stored
    if pruning.kind == "hash":
        ids, rows = pruning.entries[np.isin(pruning.entries[:, 1], stored)].T
        return ids, rows
    ids = np.flatnonzero(np.isin(pruning.entries, stored))
    return ids, pruning.entries[ids]


def _blocks(table: Table, stored: Ints) -> Iterator[Bytes]:
    return (table.store.read(table, stored[block]) for block in row_blocks(len(stored), table.dim))


def write_diff(old_folder: Path, new_folder: Path, output: Path, any_base: bool = False) -> Difference:
    """`output` appears whole or not at all. Unless `any_base`, only the old snapshot's weights will accept it."""
    if output.resolve().parent in (old_folder.resolve(), new_folder.resolve()):
        raise InvalidInput(f"{output} is inside a snapshot, which is never modified; choose another place")
    if output.is_dir() or not output.absolute().parent.is_dir():
        raise InvalidInput(f"cannot write the delta to {output}; name a file in an existing folder")
    old, new = _Contents.open(old_folder), _Contents.open(new_folder)
    if difference := next(_other_differences(old, new), None):
        raise _refusal(difference, new_folder)
    weights = _changed_head(old.head, new.head, new_folder) if old.head and new.head else {}
    head = {name: after for name, (_, after) in weights.items()}
    moves = {"tables": [], "rows": [], "head weights": [weight_move(name, *both) for name, both in weights.items()]}
    tensors, changed, rules = [], {}, read_id_rules(new.manifest, new.others)
    is_imported = new.manifest.head is not None and new.manifest.head.kind == imported.KIND
    by_key, counts = key_diffing.changed_keys(old.tables, new.tables, is_imported), {}
    for name, table in new.tables.items():
        ids, stored, keys, deleted = by_key.get(name) or (*_changed(old.tables[name], table), None, None)
        if len(stored) or deleted:
            rule, counts[name] = rules.describe(name, ids), len(stored)
            changed[name] = TableChange(ids, _STREAMED, table.format, table.dim, rule, keys, deleted)
            packed = Tensor(f"{name}/packed", UINT8, (len(stored), table.codec.row_bytes), _blocks(table, stored))
            tensors += [*naming_tensors(name, changed[name]), packed]
            whole, rows = table_moves(old.tables[name], table, ids, stored, keys)
            moves["tables"].append(whole)
            moves["rows"] += rows
    base, result = (None, None) if any_base else (old.manifest.digest, new.manifest.digest)
    draft = output.with_name(f".{output.name}.{secrets.token_hex(4)}.partial")
    stale = Model.load(new_folder, threads=1, verify=False).vectors.stale if base and new.manifest.vectors else None
    try:
        written = write_file(draft, delta_chunks(tensors, Change(changed, base, result, head, stale=stale)))
        draft.replace(output)
        sync_folder(output.parent)
    finally:
        draft.unlink(missing_ok=True)
    deleted_keys = {name: len(rows.deleted) for name, rows in changed.items() if rows.deleted}
    return Difference(counts, deleted_keys, written.bytes, len(head), {kind: furthest(x) for kind, x in moves.items()})
