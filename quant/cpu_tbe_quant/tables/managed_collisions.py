"""TorchRec's managed collisions, MCH and MPZCH: each one's map from raw ids to rows becomes its table's keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

from cpu_tbe.embedding.keys import Keys
from cpu_tbe.errors import ConfigError, shown
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.snapshot.config import FeatureConfig
from cpu_tbe.system.arrays import MAX_INT64, Array, Ints
from cpu_tbe_quant.checkpoints.checkpoint import Checkpoint, plain_key
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.config.model_config import ModelConfig
from cpu_tbe_quant.config.vocabularies import ScatteredKeys
from cpu_tbe_quant.errors import CheckpointError

_RAW_IDS, _ROWS, _SEGMENTS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping", "_output_segments_tensor"
_IDENTITIES = "_hash_zch_identities"
PARTS = (_RAW_IDS, _ROWS, _SEGMENTS, _IDENTITIES)  # the rest of a map's state only serves training
_TABLE = re.compile(r"(?P<owner>.*?)_embedding_module\.(embedding_bags|embeddings)\.(?P<table>[^.]+)\.weight")
_SHARDED = "each shard of its MCH has a row of its own for unknown ids, and a table has one"
_BY_HASH = (
    'MPZCH drops an unknown id under disable_fallback, as unknown = "skip" does, and otherwise gives it some row by '
    "its hash, which a keyed table never does"
)


@dataclass(frozen=True, eq=False)
class IdMap:
    ids: Ints
    rows: Ints  # of each id
    table_rows: int
    unknown: int | Literal["skip"] | None  # what TorchRec does with any other id, if a feature can do the same
    why_not: str = ""  # it can

    @classmethod
    def of(cls, parts: Mapping[str, Array], table_rows: int, where: str) -> "IdMap":
        """From those of `PARTS` that a map has."""
        needed = [_IDENTITIES] if _IDENTITIES in parts else [_RAW_IDS, _ROWS, _SEGMENTS]
        for name in needed:
            part = parts.get(name)
            if part is None or part.dtype != np.int64 or (name != _SEGMENTS and part.size != table_rows):
                raise CheckpointError(
                    f"{where} is not the whole map of an MCH or MPZCH with {table_rows:,} rows: its {name} is "
                    + ("missing" if part is None else f"{part.dtype} {list(part.shape)}")
                )
        if _IDENTITIES in parts:
            ids = parts[_IDENTITIES].ravel()
            return cls(ids[ids != -1], np.flatnonzero(ids != -1), table_rows, None, _BY_HASH)._checked(where)
        held, ends = parts[_RAW_IDS] != MAX_INT64, parts[_SEGMENTS][parts[_SEGMENTS] >= 0]
        unknown = table_rows - 1 if ends.tolist() == [0, table_rows] else None
        return cls(parts[_RAW_IDS][held], parts[_ROWS][held], table_rows, unknown, _SHARDED)._checked(where)

    def _checked(self, where: str) -> "IdMap":
        if len(self.rows) and not 0 <= self.rows.min() <= self.rows.max() < self.table_rows:
            raise CheckpointError(f"{where} names rows outside [0, {self.table_rows}); is it one shard of several?")
        for what, values in (("id", np.sort(self.ids)), ("row", np.sort(self.rows))):
            if (twice := values[1:][values[1:] == values[:-1]]).size:
                raise CheckpointError(f"{where} holds {what} {twice[0]} twice")
        return self


def checkpoint_maps(
    checkpoint: Checkpoint, tables: Mapping[str, StoredTensor], config: ModelConfig
) -> tuple[dict[str, IdMap], set[str]]:
    """Those of the tables that the config says have `raw_ids`, and the keys of all their tensors."""
    maps, used, everything = {}, set[str](), checkpoint.tensors | checkpoint.unselected
    for name, tensor in tables.items():
        if (raw_ids := config.table(name).raw_ids) is None:
            continue
        found = _TABLE.fullmatch(plain_key(tensor.key))
        prefix = found and f"{found['owner']}_managed_collision_collection._managed_collision_modules.{found['table']}."
        state = {key: x for key, x in everything.items() if prefix and plain_key(key).startswith(prefix)}
        if not state:
            raise ConfigError(f"tables.{name}.raw_ids is for managed collisions, and {tensor} has no such map")
        if not raw_ids:
            raise ConfigError(
                f"tables.{name}.raw_ids is false, but ids cannot be changed on their way to the map; have callers "
                "send them as the map holds them, and then set it to true"
            )
        parts = {part: x.values() for key, x in state.items() if (part := key.rpartition(".")[2]) in PARTS}
        maps[name] = IdMap.of(parts, tensor.shape[0], f"the map of table {shown(name)}")
        used |= state.keys()
    return maps, used


def with_id_maps(
    features: Mapping[str, FeatureConfig],
    vocabularies: Mapping[str, Vocabulary],
    maps: Mapping[str, IdMap],
    config: ModelConfig,
) -> tuple[dict[str, FeatureConfig], dict[str, Vocabulary]]:
    """The features of the tables that have `maps` take raw ids in place of row numbers."""
    changed, listed = dict(features), dict(vocabularies)
    for table, id_map in maps.items():
        if config.table(table).keys is not None or config.table(table).key_type == "text":
            raise ConfigError(f"tables.{table}: its keys are the int64 ids of its managed collisions; give no others")
        keys = ScatteredKeys.at(Keys(id_map.ids), id_map.rows, id_map.table_rows)
        for name, feature in features.items():
            if feature.table != table:
                continue
            section = name if name in config.feature_keys else name.partition("@")[0]  # a column may have several bags
            given = config.given(section)
            if feature.ids != "row" or feature.first_row or feature.rows is not None:
                raise ConfigError(
                    f"features.{section}: table {table!r} has managed collisions, which take raw ids as they are; "
                    "leave out ids, vocabulary, rows and first_row"
                )
            if (unknown := given.get("unknown", id_map.unknown)) is None:
                raise ConfigError(
                    f"features.{section}.unknown is missing, and table {table!r} needs it: {id_map.why_not}. Choose "
                    '"skip", "error", or -1 for zeros'
                )
            changed[name], listed[name] = msgspec.structs.replace(feature, ids="vocab", unknown=unknown), keys
    return changed, listed
