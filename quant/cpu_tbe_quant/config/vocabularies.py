"""A feature's vocabulary, from a list in the config or from a file beside it."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from cpu_tbe.embedding.key_index import among
from cpu_tbe.embedding.keys import Keys, KeyType
from cpu_tbe.errors import ConfigError, shown
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.snapshot.config import FeatureConfig
from cpu_tbe.system.arrays import Array, Ints
from cpu_tbe_quant.config.vocabulary_files import checked_entries, is_placeholder, read_entries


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


def check_start(name: str, feature: FeatureConfig, vocabulary: Vocabulary, rows: int) -> None:
    """That the table's size, or the rows that the feature reserves, show the first entry to be the first row.

    A header, or reserved rows that the file leaves out as Keras's do, would shift every value.
    """
    count, reserved = len(vocabulary), feature.stand_in_rows
    ordinary = {row for row in reserved if row < count and not is_placeholder(str(vocabulary.keys[row]))}
    if count == rows and count - 1 in ordinary:
        doubt = f"the reserved last row would hold {shown(vocabulary.keys[count - 1])}"
    elif 0 < count < rows and count not in reserved and (ordinary or 0 not in reserved):
        doubt = f"it has {count:,} entries for {rows:,} rows"
    else:
        return
    raise ConfigError(
        f"features.{name}: it is unclear where the vocabulary starts, as {doubt}. If training gave "
        f"{shown(vocabulary.keys[0])} the first row, add first_row = {feature.first_row} to the feature. If that is a "
        "header, remove it. If training reserved the first rows, as Keras's lookup layers do, start the vocabulary "
        "with a placeholder for each, such as <unknown> or -1"
    )
