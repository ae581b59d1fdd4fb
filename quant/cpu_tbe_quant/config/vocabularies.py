"""A feature's vocabulary, from a list in the config or from a file beside it."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from cpu_tbe.datafiles.text import is_unicode, read_text
from cpu_tbe.embedding.key_index import among
from cpu_tbe.embedding.keys import Keys, KeyType
from cpu_tbe.errors import ConfigError, shown
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.system.arrays import Array, Ints

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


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


def read_vocabulary(setting: object, folder: Path, key: str) -> Vocabulary:
    try:
        if isinstance(setting, str):
            path = folder / setting
            setting = _json_entries(path) if path.suffix.lower() == ".json" else _lines(path)
        if not isinstance(setting, list) or not setting:
            raise ConfigError(f"expected a list of values or a file's name, not {shown(setting)}")
        for row, entry in enumerate(setting):
            if isinstance(entry, str) and not is_unicode(entry):
                raise ConfigError(f"entry {row}, {shown(entry)}, is not UTF-8; save the file as UTF-8")
        return Vocabulary.of(setting)
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None


def _lines(path: Path) -> list[str] | list[int]:
    lines = [line.strip(" \t") for line in read_text(path).rstrip(" \t\n").split("\n")]
    if "" in lines:
        raise ConfigError(
            f"line {lines.index('') + 1} of {path} is blank; remove it, or give it a placeholder if it stands for a row"
        )
    integers = all(_PLAIN_INTEGER.fullmatch(line) and abs(int(line)) < 2**63 for line in lines)
    return [int(line) for line in lines] if integers else lines


def _json_entries(path: Path) -> Any:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        return content
    by_row = {row: value for value, row in content.items() if type(row) is int}
    if absent := [row for row in range(len(content)) if row not in by_row]:
        raise ConfigError(f"{path} must map values to the rows 0 to {len(content) - 1}, but none has row {absent[0]}")
    return [by_row[row] for row in range(len(content))]
