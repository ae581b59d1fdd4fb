"""Keyed tables in a conversion. Until the snapshot is written, their keys are just their features' vocabularies."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec
import numpy as np

from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.embedding.stored_keys import KeySettings, StoredKeys, ranks_in_order
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import ConfigError, InvalidInput
from cpu_tbe.graph.key_use import TableNeedsKeys
from cpu_tbe.graph.network import traced
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import HeadInputs, build_head, imported
from cpu_tbe.model.keyed_tables import linked_pairs
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.config import FeatureConfig
from cpu_tbe_quant.config.vocabularies import FirstKeys, ScatteredKeys
from cpu_tbe_quant.tables.original_table import OriginalTable

_MOST_LEADING_ROWS = 16  # that a model keeps for padding and the like; more belong to other fields


def with_keys(tables: Mapping[str, OriginalTable], definition: Definition) -> tuple[dict[str, StoredKeys], Definition]:
    """The keys of the tables that the config makes keyed, and the definition whose features read them."""
    features, vocabularies = definition.inputs.features, definition.vocabularies
    named = {features[name].table for name, vocabulary in vocabularies.items() if isinstance(vocabulary, FirstKeys)}
    if "" in named:
        raise ConfigError('a feature with ids = "key" must read the rows of one table')
    keys, changed = {}, dict[str, FeatureConfig]()
    for name, table in tables.items():
        readers = {feature: config for feature, config in features.items() if config.table == name}
        if readers and (name in named or table.config.is_keyed):
            keys[name] = _stored_keys(table, readers, vocabularies)
            changed |= {f: msgspec.structs.replace(config, ids="key", rows=None) for f, config in readers.items()}
    inputs = msgspec.structs.replace(definition.inputs, features=features | changed)
    definition = Definition(inputs, {f: v for f, v in vocabularies.items() if f not in changed}, definition.head)
    if keys and definition.head and definition.head.kind == imported.KIND:
        managed = {features[name].table for name, listed in vocabularies.items() if isinstance(listed, ScatteredKeys)}
        _share_with_linked(keys, tables, definition, managed)
    if unread := [name for name, table in tables.items() if table.config.is_keyed and name not in keys]:
        raise ConfigError(f'tables.{unread[0]} is to be keyed, but no feature with ids = "key" reads it')
    return keys, definition


def _stored_keys(
    table: OriginalTable, readers: Mapping[str, FeatureConfig], vocabularies: Mapping[str, Vocabulary]
) -> StoredKeys:
    where, config, (first, feature) = f"tables.{table.name}", table.config, next(iter(readers.items()))
    for name, other in readers.items():
        if name not in vocabularies:
            raise ConfigError(f'{where} is to be keyed, so features.{name} needs ids = "key", and the table needs keys')
        if config.keys is not None and not isinstance(vocabularies[name], FirstKeys):
            raise ConfigError(f"{where}.keys and features.{name}.vocabulary say the same thing; give only one")
        if (
            other.first_row != feature.first_row
            or other.first_row > _MOST_LEADING_ROWS
            or (other.rows not in (None, table.rows - other.first_row))
        ):
            raise ConfigError(f"{where} cannot be keyed: features.{name} has only a range of its rows")
        if not vocabularies[name].keys.equals(vocabularies[first].keys):
            raise ConfigError(f"{where} can have one set of keys, but features {first!r} and {name!r} list others")
    stand_ins = {feature.first_row + row for other in readers.values() for row in other.stand_in_rows}
    held, given = np.zeros(table.rows, bool), vocabularies[first].keys
    held[feature.first_row : feature.first_row + len(given)] = True
    if isinstance(scattered := vocabularies[first], ScatteredKeys):
        held, given = scattered.held, given.take(np.flatnonzero(scattered.held))
    try:
        given = given.as_type(config.key_type or given.type, f"{where}: its keys").checked(f"{where}: its keys")
        capacity, reserved = table.rows if config.capacity is None else config.capacity, {*range(feature.first_row)}
        settings = KeySettings(given.type, capacity, config.evict, tuple(sorted(reserved | stand_ins)))
        stored = StoredKeys(settings, given, ranks_in_order(held, settings)).checked(table.name)
        if given.type != vocabularies[first].keys.type:
            KeyMap.of(table.name, stored)  # "7" and "07" are one integer
    except InvalidInput as error:
        raise ConfigError(str(error)) from None
    return stored


def _share_with_linked(
    keys: dict[str, StoredKeys], tables: Mapping[str, OriginalTable], definition: Definition, managed: set[str]
) -> None:
    """Give the same keys to each table that the graph reads with a keyed one's id, as a DeepFM does its wide part."""
    assert definition.head
    dense = traced(*build_head(definition.head, HeadInputs(len(definition.inputs.dense_columns), {})))
    while True:
        try:
            pairs = linked_pairs(dense, definition.inputs, {name: stored.settings for name, stored in keys.items()})
            break
        except TableNeedsKeys as needed:
            table, stored = tables[needed.table], keys[needed.keyed_table]
            settings, config = stored.settings, table.config
            agrees = config.capacity in (None, settings.capacity) and config.evict in (None, settings.evict)
            if (
                needed.keyed_table in managed  # the source reads the other table by raw id, not by this row
                or table.rows != len(stored.ranks)
                or not agrees
                or any(feature.table == table.name for feature in definition.inputs.features.values())
            ):
                raise
            keys[table.name] = stored
    for first, second in pairs:
        if not keys[first].equals(keys[second]):
            raise ConfigError(
                f"the model reads tables {first!r} and {second!r} with the same id, so they need the same keys, "
                "capacity and evict"
            )


def with_vocabularies(model: Model) -> Model:
    """A snapshot's model as it was before `with_keys`, for a comparison row by row with what it was made from."""
    if not model.manifest or not any(table.key_map for table in model.tbe.tables.values()):
        return model
    tables, features, vocabularies = dict(model.tbe.tables), dict(model.definition.inputs.features), {}
    for made in model.definition.vectors:  # which were computed, not converted
        del tables[made.table]
    stored = {name: table.key_map.stored() for name, table in tables.items() if table.key_map}
    for name in stored:
        table, rows = tables[name], model.manifest.tables[name].saved_rows
        tables[name] = Table(table.codec, table.store.read(table, slice(0, rows)))
    for name, feature in features.items():
        if keys := stored.get(feature.table):
            vocabulary = Vocabulary(keys.keys.tensors)
            has_gaps = not np.array_equal(keys.rows, feature.first_row + np.arange(len(keys.keys)))
            record = model.manifest.tables[feature.table]
            # Managed collisions leave gaps. An export may too, but has no record of a conversion.
            if has_gaps and record.quantization and keys.keys.type == "int64" and not feature.first_row:
                vocabulary = ScatteredKeys.at(keys.keys, keys.rows, record.saved_rows)
            elif has_gaps:
                raise InvalidInput(
                    f"table {feature.table!r} has gaps between its keys, so it is not as it was converted"
                )
            features[name], vocabularies[name] = msgspec.structs.replace(feature, ids="vocab"), vocabulary
    inputs = msgspec.structs.replace(model.definition.inputs, features=features)
    vocabularies |= model.definition.vocabularies
    return Model(tables.values(), replace(model.definition, inputs=inputs, vocabularies=vocabularies, vectors=()))
