"""What a model asks of its keyed tables, so that no key is ever served another's row."""

from collections.abc import Mapping

from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.embedding.stored_keys import KeySettings
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.key_use import KeyedFeature, linked_tables
from cpu_tbe.graph.tracing.trace import Trace
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig


def check_feature(name: str, config: FeatureConfig, key_map: KeyMap) -> None:
    """Of one that reads a keyed table."""
    key, table = f"features.{name}", config.table
    if config.ids != "key":
        raise ConfigError(f'{key}: table {table!r} is keyed, so it needs ids = "key", not "{config.ids}"')
    if config.rows is not None or not set(range(config.first_row)) <= set(key_map.keyless_rows.tolist()):
        raise ConfigError(f"{key}: it reads only a range of table {table!r}, but a new key may take any of its rows")
    if loose := {config.first_row + row for row in config.stand_in_rows} - set(key_map.settings.reserved):
        raise ConfigError(
            f"{key}: row {min(loose)} of table {table!r} stands in for missing, unknown or padding values, but is not "
            "reserved, so a key could take it"
        )


def linked_pairs(
    trace: Trace, inputs: InputConfig, keyed: Mapping[str, KeySettings], is_stored: bool = False
) -> list[tuple[str, str]]:
    """The keyed tables that an imported graph reads with one id. Raises if it could serve a key wrongly."""
    features = {
        name: KeyedFeature(config.table, config.first_row, [*config.stand_in_rows, *[-1] * (config.padding == -1)])
        for name, config in inputs.features.items()
        if config.ids == "key"
    }
    pairs = linked_tables(trace, features, keyed, is_stored)
    return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})


def link_tables(trace: Trace, inputs: InputConfig, tables: Mapping[str, Table]) -> None:
    """Tell each keyed table which others it is read with."""
    maps = {name: table.key_map for name, table in tables.items() if table.key_map}
    for first, second in linked_pairs(
        trace, inputs, {name: each.settings for name, each in maps.items()}, is_stored=True
    ):
        # A worker's maps were checked by its supervisor, and may be changing.
        if maps[first].was_filled_here and not maps[first].stored().equals(maps[second].stored()):
            raise ConfigError(
                f"the model reads tables {first!r} and {second!r} with the same id, so they need the same keys in the "
                "same rows, and the same capacity and evict"
            )
        tables[first].linked |= {second}
        tables[second].linked |= {first}
