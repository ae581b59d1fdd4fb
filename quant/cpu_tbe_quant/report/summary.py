"""What a snapshot holds, with nothing compiled and no row read: for `inspect`, and for the end of `convert`."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from cpu_tbe.backends.choose import open_store
from cpu_tbe.errors import printable
from cpu_tbe.formats import DEFAULT_METHOD, format_named
from cpu_tbe.graph.weights import Weights
from cpu_tbe.model.description import describe as describe_model
from cpu_tbe.model.description import network_of
from cpu_tbe.model.files import load_contents
from cpu_tbe.model.item_vectors import describe_vectors
from cpu_tbe.snapshot.folder import map_verified
from cpu_tbe.snapshot.manifest import read_complete_manifest
from cpu_tbe.snapshot.table_record import TableRecord
from cpu_tbe_quant.terminal import print_table, size_text

_MANY = 8  # keys, above which their common prefix is said once
TABLE_COLUMNS = ("table", "format", "rows", "dim", "before", "after", "RMS error", "relative", "worst")


def describe(folder: Path) -> dict[str, Any]:
    """As JSON values. Refuses a snapshot with a file missing or cut short."""
    manifest = read_complete_manifest(folder)
    inputs = manifest.inputs
    return {
        "format_version": manifest.format_version,
        "digest": manifest.digest,
        "bytes": sum(file.bytes for file in manifest.files.values()),
        "shards": manifest.sharding.shards if manifest.sharding else 1,
        "tables": {name: _describe_table(record) for name, record in manifest.tables.items()},
        "features": {name: asdict(f) | {"column": f.column or name} for name, f in inputs.features.items()},
        "dense": asdict(inputs.dense) if inputs.dense else None,
        "columns": inputs.columns,
        "head": asdict(manifest.head) if manifest.head else None,
        "producers": manifest.producers,
    }


def describe_interface(folder: Path) -> dict[str, Any]:
    """`Model.describe`, as JSON values."""
    tables, definition = load_contents(open_store(folder, read_complete_manifest(folder)), map_verified)
    network = network_of(definition, {table.name: table.dim for table in tables})
    network = network and network.suited_to(Weights(network.tensors))
    described: dict[str, Any] = msgspec.to_builtins(describe_model(definition, network, tables))
    if network and definition.vectors:
        described["vectors"] = msgspec.to_builtins(describe_vectors(definition.vectors, network.tensors))
    return described


def _describe_table(record: TableRecord) -> dict[str, Any]:
    return {
        "format": record.format,
        "method": record.method,
        "rows": record.pruning.rows if record.pruning else record.saved_rows,
        "stored_rows": record.saved_rows,
        "dim": record.dim,
        "bytes": record.saved_rows * format_named(record.format).row_bytes(record.dim),
        "quantization": msgspec.to_builtins(record.quantization),
    } | ({"keys": record.keys.count, "capacity": record.rows, "evict": record.keys.evict} if record.keys else {})


def relative_error(table: Mapping[str, Any]) -> float:
    record = table["quantization"]
    return float(record["rms_error"] / record["rms_value"]) if record["rms_value"] else 0.0


def table_rows(tables: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """Cells under TABLE_COLUMNS: a row for each table, then their total."""
    rows = []
    for name, table in tables.items():
        format = table["format"] + ("" if table["method"] == DEFAULT_METHOD else f" ({table['method']})")
        before, errors = "-", ["-"] * 3
        if record := table["quantization"]:
            before = size_text(record["source_bytes"])
            errors = [f"{record['rms_error']:.1e}", f"{relative_error(table):.2%}", f"{record['max_error']:.1e}"]
        rows.append([name, format, f"{table['rows']:,}", str(table["dim"]), before, size_text(table["bytes"]), *errors])
    sources = [table["quantization"] for table in tables.values()]
    before = size_text(sum(source["source_bytes"] for source in sources)) if all(sources) else "-"
    count, after = (sum(table[key] for table in tables.values()) for key in ("rows", "bytes"))
    return [*rows, ["total", "", f"{count:,}", "", before, size_text(after), "", "", ""]]


def print_tables(tables: Mapping[str, Mapping[str, Any]]) -> None:
    print_table(TABLE_COLUMNS, table_rows(tables), text_columns=2)
    for name, table in tables.items():
        if "capacity" in table:
            when_full = "evicts the oldest key" if table["evict"] else "refuses new keys"
            print(f"{printable(name)}: {table['keys']:,} keys; at {table['capacity']:,} rows it {when_full}")


def print_features(description: Mapping[str, Any]) -> None:
    columns = ("table", "column", "ids", "pooling")
    rows = [[name, *(feature[key] for key in columns)] for name, feature in description["features"].items()]
    print_table(("feature", *columns), rows, text_columns=5)
    if dense := description["dense"]:
        print(f"\ndense columns: {', '.join(map(printable, dense['columns']))}")


def _takes(column: Mapping[str, Any]) -> str:
    if not column["list"]:
        return str(column["type"])
    length = column["length"]
    count = "any number" if length is None else str(length) if column["exact"] else f"up to {length}"
    if column["longest"] is not None and length is None:
        count = f"{column['shortest']:,} to {column['longest']:,}"
    return f"list of {column['type']}: {count}"


def _rules(column: Mapping[str, Any]) -> str:
    rules = [f"{key} {column[key]}" for key in ("padding", "pad", "keep", "separator") if column[key] is not None]
    rules += [f"{key} {column[key]}" for key in ("missing", "unknown") if column[key] not in (None, "error")]
    return ", ".join(rules + ["optional"] * column["optional"])


def print_interface(interface: Mapping[str, Any], features: Mapping[str, Mapping[str, Any]]) -> None:
    """Neighbours that are alike share a line, as a model may have hundreds of columns."""
    exact = {feature["column"] for feature in features.values() if feature["pooling"] == "none" and not feature["pad"]}
    cells = {
        name: (_takes({**column, "exact": name in exact}), _rules(column))
        for name, column in interface["columns"].items()
    }
    rows = [[", ".join(names), *alike] for alike, names in itertools.groupby(cells, cells.__getitem__)]
    print_table(("takes", "rules", "columns"), [[*row[1:], row[0]] for row in rows], text_columns=3)
    if outputs := interface["outputs"]:
        shapes = {name: ", ".join(map(str, ["batch", *output["shape"][1:]])) for name, output in outputs.items()}
        listed = (f"{printable(name)} [{shape}] {outputs[name]['type']}" for name, shape in shapes.items())
        print(f"\noutputs: {', '.join(listed)}")
        print(f"engine: {interface['engine']} ({printable(interface['engine_reason'])})")


def headline(description: Mapping[str, Any]) -> str:
    sizes = {"table": len(description["tables"]), "feature": len(description["features"])}
    counts = [f"{count} {noun}{'s' * (count != 1)}" for noun, count in sizes.items()]
    head = f"{printable(description['head']['kind'])} head" if description["head"] else "no head"
    shards = f" in {description['shards']} shards" if description["shards"] > 1 else ""
    return f"{', '.join(counts)}, {head}, {size_text(description['bytes'])}{shards}"


def print_left_out(left_out: Mapping[str, str]) -> None:
    by_reason = defaultdict(list)
    for key, reason in left_out.items():
        by_reason[reason].append(printable(key))
    for reason, keys in by_reason.items():
        shared = keys[0].rpartition(".")[0] if len(keys) > _MANY else ""
        while shared and not all(key.startswith(f"{shared}.") for key in keys):
            shared = shared.rpartition(".")[0]
        listed = ", ".join(key.removeprefix(f"{shared}.") if shared else key for key in keys)
        print(f"left out ({printable(reason)}){f', under {shared}' if shared else ''}: {listed}")
