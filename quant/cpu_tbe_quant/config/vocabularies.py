"""A feature's vocabulary, from a list in the config or from a file beside it."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from cpu_tbe.embedding.key_index import among
from cpu_tbe.embedding.keys import Keys, KeyType
from cpu_tbe.errors import ConfigError, shown
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.snapshot.config import FeatureConfig
from cpu_tbe.system.arrays import Array, Ints
from cpu_tbe_quant.config.vocabulary_files import checked_entries, is_placeholder, read_entries

_MOST_RESERVED = 3  # first rows that a tool keeps: for padding, nulls and unknown values


class FirstKeys(Vocabulary):
    """The keys that a table starts with."""


class ScatteredKeys(FirstKeys):
    """Keys in any rows. A vocabulary has no gaps, so placeholders fill the rows that are not `held`."""

    held: Array

    @classmethod
    def at(cls, keys: Keys, rows: Ints, table_rows: int) -> "ScatteredKeys":
        """Of int64 keys."""
        held, spare = np.zeros(table_rows, bool), np.arange(table_rows) + np.iinfo(np.int64).min
        held[rows] = True
        values = np.empty(table_rows, np.int64)
        values[rows], values[~held] = keys.words, spare[~among(spare, keys.words)][: table_rows - len(rows)]
        made = cls({"values": values})
        made.held = held
        return made


def read_first_keys(setting: object, key_type: KeyType | None, folder: Path, key: str) -> FirstKeys:
    if setting == [] and key_type is None:
        raise ConfigError(f'{key} is empty, so key_type must say whether they will be "int64" or "text"')
    keys = Keys.none(key_type) if setting == [] and key_type else read_vocabulary(setting, folder, key).keys
    return FirstKeys(keys.tensors)


def read_vocabulary(setting: object, folder: Path, key: str, names: Collection[object] = ()) -> Vocabulary:
    """`names` are what a header in its file might call it."""
    try:
        if isinstance(setting, str):
            return Vocabulary.of(read_entries(folder / setting, [*names, key.split(".")[-2]]))
        if not isinstance(setting, list) or not setting:
            raise ConfigError(f"expected a list of values or a file's name, not {shown(setting)}")
        return Vocabulary.of(checked_entries(setting, lambda row: f"entry {row} (from 0)"))
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None


def check_placeholders(
    features: Mapping[str, FeatureConfig], vocabularies: Mapping[str, Vocabulary], table_rows: Mapping[str, int]
) -> None:
    """Keras and others leave their reserved first rows out of a vocabulary's file, so every value would be shifted."""
    for name, vocabulary in vocabularies.items():
        feature = features[name]
        spare = (feature.rows or table_rows.get(feature.table, 0) - feature.first_row) - len(vocabulary)
        reserved = {getattr(feature, rule): rule for rule in ("missing", "padding", "unknown")}
        for row in range(min(spare, len(vocabulary)) if spare <= _MOST_RESERVED else 0):
            if row in reserved and not is_placeholder(str(entry := vocabulary.keys[row])):
                raise ConfigError(
                    f"features.{name}.{reserved[row]} is row {row}, which the vocabulary gives to {shown(entry)}, and "
                    f"it is {spare} short of the table's rows. If training reserved the first rows, as Keras's lookup "
                    "layers do, start the vocabulary with a placeholder for each, such as <unknown> or -1. If the "
                    "spare rows are the last ones, end it with placeholders"
                )
