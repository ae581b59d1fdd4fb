"""The managed collisions of a live TorchRec module: reading their maps, and running the module without them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from cpu_tbe.errors import InvalidInput
from cpu_tbe.system.arrays import Ints
from cpu_tbe.torch.arguments import is_jagged_batch, leaves, mapped, named_outputs
from cpu_tbe.torch.flat_module import evaluating
from cpu_tbe.torch.state import whole
from cpu_tbe_quant.tables.managed_collisions import PARTS, IdMap

_KNOWN = ("MCHManagedCollisionModule", "HashZchManagedCollisionModule")
_TRIALS = 4


@dataclass(frozen=True)
class ManagedTable:
    name: str
    weight: torch.Tensor
    features: Sequence[str]  # the keys of a jagged batch that go through the map
    collection: torch.nn.Module  # which holds the maps of several tables
    map: torch.nn.Module

    @property
    def state(self) -> list[torch.Tensor]:
        return [*self.map.parameters(), *self.map.buffers()]

    def id_map(self) -> IdMap:
        module, where = self.map, f"the map of table {self.name!r}"
        if type(module).__name__ not in _KNOWN or not type(module).__module__.startswith("torchrec."):
            raise InvalidInput(f"{where} is a {type(module).__name__}; only TorchRec's {' and '.join(_KNOWN)} are read")
        changes_ids = {
            "input_hash_func": getattr(module, "_input_hash_func", None),
            "inference_dispatch_div_train_world_size": getattr(
                getattr(module, "input_mapper", None), "_inference_dispatch_div_train_world_size", False
            ),
        }
        if setting := next((name for name, value in changes_ids.items() if value), None):
            raise InvalidInput(f"{where} has {setting}, so it does not hold the ids that callers send")
        parts = {name: getattr(module, name).detach().cpu().numpy() for name in PARTS if hasattr(module, name)}
        found = IdMap.of(parts, len(self.weight), where)
        drops = getattr(module, "_disable_fallback", False) and not module._no_bag
        return replace(found, unknown="skip") if drops else found


def managed_tables(module: torch.nn.Module) -> list[ManagedTable]:
    """Those of TorchRec's float collections, pooled or not."""
    found = []
    for part in module.modules():
        collection, inner = (getattr(part, x, None) for x in ("_managed_collision_collection", "_embedding_module"))
        tables = getattr(inner, "embedding_bags", None) or getattr(inner, "embeddings", None)
        if collection is None or tables is None:
            continue
        maps = collection._managed_collision_modules
        if list(maps) != list(features := collection._table_to_features):
            raise InvalidInput(
                f"the managed collisions {list(maps)} are not in the order of their tables, {list(features)}, so "
                "TorchRec sends each table's ids through another's map"
            )
        found += [ManagedTable(n, whole(n, tables[n].weight), features[n], collection, maps[n]) for n in maps]
    return found


@contextlib.contextmanager
def without_maps(tables: Sequence[ManagedTable]) -> Iterator[None]:
    """The module then takes row numbers, as an imported graph does once the keys have been looked up."""
    try:
        for table in tables:
            table.collection.forward = lambda features, **_options: features
        yield
    finally:
        for table in tables:
            vars(table.collection).pop("forward", None)


def _with_ids(arguments: Any, ids_for: Callable[[str, Ints], Ints]) -> Any:
    """With other ids under each key of each jagged batch."""

    def rebuilt(_path: object, batch: Any) -> Any:
        if not is_jagged_batch(batch):
            return batch.clone()
        parts = zip(batch.keys(), batch.values().cpu().split(batch.length_per_key()), strict=True)
        values = np.concatenate([ids_for(key, ids.numpy().astype(np.int64)) for key, ids in parts])
        return type(batch)(
            batch.keys(), torch.from_numpy(values).to(batch.device()), batch.weights_or_none(), batch.lengths()
        )

    return mapped(arguments, rebuilt)


def with_row_numbers(tables: Sequence[ManagedTable], arguments: Any) -> Any:
    """An example that suits `without_maps`."""
    managed = {key for table in tables for key in table.features}
    return _with_ids(arguments, lambda key, ids: np.zeros_like(ids) if key in managed else ids)


def check_ids_only_find_rows(
    module: torch.nn.Module, tables: Sequence[ManagedTable], arguments: Any, maps: Sequence[IdMap]
) -> None:
    """The graph will see rows where the module sees raw ids, so both must give the same, on ids that the maps hold."""
    by_key: dict[str, IdMap] = {}
    given = {key for batch in filter(is_jagged_batch, leaves(arguments).values()) for key in batch.to_dict()}
    for table, id_map in zip(tables, maps, strict=True):
        for key in table.features:
            if key not in given:
                raise InvalidInput(
                    f"key {key!r} has managed collisions, so it must come in a KeyedJaggedTensor argument"
                )
            first = by_key.setdefault(key, id_map)
            if not (np.array_equal(first.ids, id_map.ids) and np.array_equal(first.rows, id_map.rows)):
                raise InvalidInput(f"key {key!r} goes through two different maps; give each its own key")
    if any(not len(id_map.ids) and not isinstance(id_map.unknown, int) for id_map in maps):
        return  # there is no id to try

    def outputs(trial: int, as_rows: bool) -> dict[str, torch.Tensor]:
        generator = np.random.default_rng(trial)

        def ids_for(key: str, ids: Ints) -> Ints:
            if (id_map := by_key.get(key)) is None:
                return ids
            if not len(id_map.ids):
                return np.full_like(ids, id_map.unknown) if as_rows else ids
            return (id_map.rows if as_rows else id_map.ids)[generator.integers(len(id_map.ids), size=len(ids))]

        args, kwargs = _with_ids(arguments, ids_for)
        with without_maps(tables if as_rows else ()), evaluating(module):
            for table in tables:  # a collection remembers the order of the keys in its first batch
                table.collection._features_order, table.collection._created_feature_order = [], [False]
            return named_outputs(module(*args, **kwargs))

    for trial in range(_TRIALS):
        try:
            raw, rows = outputs(trial, as_rows=False), outputs(trial, as_rows=True)
            problem = next((f"output {n!r} differs" for n, x in raw.items() if not _same(x, rows[n])), None)
        except (IndexError, RuntimeError) as error:
            problem = f"{type(error).__name__}: {error}"
        if problem:
            raise InvalidInput(
                "the module must pass raw ids to its managed collisions as they come, and use them for nothing else, "
                f"but with their rows in their place it does not give the same: {problem}"
            )


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool(torch.allclose(one, other, equal_nan=True))
