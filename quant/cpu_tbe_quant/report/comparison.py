"""What quantization cost: a model beside its float original, weight by weight and on the user's rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cpu_tbe.batch.metrics import auc, log_loss
from cpu_tbe.embedding.codec import row_blocks
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput, shown, unknown
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.folder import MANIFEST
from cpu_tbe.snapshot.manifest import read_manifest
from cpu_tbe.system.arrays import Array, Floats
from cpu_tbe_quant.checkpoints.checkpoint import find_tensor
from cpu_tbe_quant.checkpoints.readers import is_onnx, open_checkpoint
from cpu_tbe_quant.checkpoints.stored_tensor import FLOAT_TYPES, StoredTensor
from cpu_tbe_quant.config.model_config import TableConfig
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.precision.sample import as_numbers, read_sample, side_by_side, take_excerpt
from cpu_tbe_quant.report.summary import describe
from cpu_tbe_quant.tables.keyed_tables import with_vocabularies
from cpu_tbe_quant.tables.original_table import Advance, ErrorTally, OriginalTable

METRIC_COLUMNS = ("metric", "original", "model", "change")


@dataclass(frozen=True)
class Comparison:
    facts: dict[str, Any]  # JSON values
    original: Floats  # scores; without a head, the pooled embeddings' values
    converted: Floats
    labels: Array | None


class Pair:
    """A model and the tables that it was made from. Both are scored with the model's transforms and head.

    The original's layers are all float.
    """

    def __init__(self, model_dir: Path, original: Path) -> None:
        self.model = with_vocabularies(Model.load(model_dir))
        self._names = {"model": str(model_dir), "original": str(original)}
        self._tables = describe(model_dir)["tables"]
        self._originals = {}
        for name, tensor in _original_tensors(original, model_dir).items():
            table, tensor = self.model.tbe.tables[name], tensor.as_matrix()
            if table.pruning:
                raise InvalidInput(f"table {shown(name)} is pruned, so its rows cannot be matched with the original's")
            if tensor.dtype not in FLOAT_TYPES or tensor.shape != (table.rows, table.dim):
                raise CheckpointError(
                    f"{tensor} is not the float original of table {shown(name)}, which is [{table.rows}, {table.dim}]"
                )
            self._originals[name] = OriginalTable(name, tensor, TableConfig())

    @property
    def values(self) -> int:
        return sum(table.rows * table.dim for table in self._originals.values())

    def compare(
        self,
        data: str,
        limit: int,
        label: str | None,
        output: str | None = None,
        advance: Advance = lambda values: None,
    ) -> Comparison:
        """Over one `output`, or else all that the model gives by default. The labels go with the first of those."""
        definition = self.model.definition
        names = [output] if output else list(self.model.default_outputs) if definition.head else []
        if output and output not in self.model.outputs:
            raise unknown("output", output, self.model.outputs)
        sample = read_sample(data, self.model.encoder, self._originals, definition, limit, labelled=True, label=label)
        excerpts, tables = [], {}
        for name, original in self._originals.items():
            tally = ErrorTally(original.dim)
            blocks = _tallied(original.floats(advance), self.model.tbe.tables[name], tally)
            ids = sample.ids.get(name, np.empty(0, np.int64))
            excerpts.append(take_excerpt(name, original.rows, blocks, ids).table())
            tables[name] = self._tables[name] | {"quantization": original.record(tally)}
        described = self.model.describe()
        layers = {"int8_layers": list(described.int8_layers), "int16_layers": list(described.int16_layers)}
        exact = replace(definition, head=definition.head.with_integer_layers()) if definition.head else definition
        originals, converted = (sample.results(model, names) for model in (Model(excerpts, exact), self.model))
        before, after = side_by_side(originals, converted)
        has_head = definition.head is not None
        facts: dict[str, Any] = self._names | {"data": data, "rows": sample.size, "row_limit": limit}
        facts |= {"outputs": "score" if has_head else "embedding", "tables": msgspec.to_builtins(tables)}
        facts |= {"drift": _drift(before, after)} | layers
        facts["drift_by_output"] = {name: _drift(*as_numbers(originals[name], converted[name])) for name in names}
        facts["layer_drift"] = (
            _drift(*side_by_side(originals, sample.results(Model(excerpts, definition), names)))
            if any(layers.values())
            else None
        )
        is_score = has_head and originals[names[0]].shape[1] == 1 and originals[names[0]].dtype.kind == "f"
        labels = sample.labels if is_score else None
        if labels is not None:
            before, after = originals[names[0]].ravel(), converted[names[0]].ravel()
        for key, metric in (("auc", auc), ("log_loss", log_loss)):
            both = {"original": metric(labels, before), "model": metric(labels, after)} if labels is not None else {}
            facts[key] = both if both and None not in both.values() else None
        return Comparison(facts, before, after, labels)


def _drift(before: Floats, after: Floats) -> dict[str, float]:
    drift = np.abs(after - before)
    return {
        "mean": float(drift.mean(dtype=np.float64)),
        "rms": float(np.sqrt(np.square(drift, dtype=np.float64).mean())),
        "p99": float(np.percentile(drift, 99)),
        "max": float(drift.max()),
    }


def _decoded(table: Table, rows: slice) -> Floats:
    return table.codec.format.decode(table.store.read(table, rows), table.dim)


def _tallied(blocks: Iterator[Floats], table: Table, tally: ErrorTally) -> Iterator[Floats]:
    start = 0
    for block in blocks:
        tally.add(block, _decoded(table, slice(start, start + len(block))))
        start += len(block)
        yield block


def _original_tensors(original: Path, model_dir: Path) -> dict[str, StoredTensor]:
    """From a checkpoint, or from another snapshot."""
    if (original / MANIFEST).is_file():
        outside: dict[str, StoredTensor] = {}
        tensors = {
            name: _as_tensor(table) for name, table in with_vocabularies(Model.load(original)).tbe.tables.items()
        }
    elif is_onnx(original):
        from cpu_tbe_quant.onnx_import.source import open_source
        from cpu_tbe_quant.onnx_import.tables import as_floats

        source = open_source(original)
        outside, tensors = {}, {name: as_floats(source, name) for name in source.tensors}
    else:
        checkpoint = open_checkpoint(original)
        tensors, outside = checkpoint.tensors, checkpoint.outside
    found, manifest = {}, read_manifest(model_dir)
    for name, record in manifest.tables.items():
        if any(made.table == name for made in manifest.vectors):
            continue
        key = record.quantization.tensor if record.quantization else None
        recorded = (outside | tensors).get(key or "")
        found[name] = recorded or find_tensor(name, tensors, f"{original}, table {shown(name)}")
    return found


def _as_tensor(table: Table) -> StoredTensor:
    def read() -> Iterator[Floats]:
        return (_decoded(table, rows) for rows in row_blocks(table.stored_rows, table.dim))

    return StoredTensor(table.name, "float32", (table.stored_rows, table.dim), table.nbytes, read)


def drift_line(drift: dict[str, float]) -> str:
    return "mean {mean:.1e}, RMS {rms:.1e}, 99th percentile {p99:.1e}, max {max:.1e}".format(**drift)


def drift_details(facts: dict[str, Any]) -> list[str]:
    """A line for each of several outputs, and one for the integer layers."""
    by_output = facts["drift_by_output"] if len(facts["drift_by_output"]) > 1 else {}
    lines = [f"of {shown(name)}: {drift_line(drift)}" for name, drift in by_output.items()]
    if facts["layer_drift"]:
        format = "int8" if facts["int8_layers"] else "int16"
        count = len(facts[f"{format}_layers"])
        lines.append(f"from {format} layers alone ({count} of them): {drift_line(facts['layer_drift'])}")
    return lines


def rows_text(facts: dict[str, Any]) -> str:
    return f"{'the first ' if facts['rows'] == facts['row_limit'] else ''}{facts['rows']:,} rows"


def metric_rows(facts: dict[str, Any]) -> list[list[str]]:
    """Cells under METRIC_COLUMNS."""
    known = [(name, facts[key]) for name, key in (("AUC", "auc"), ("log-loss", "log_loss")) if facts[key]]
    return [
        [name, f"{pair['original']:.6f}", f"{pair['model']:.6f}", f"{pair['model'] - pair['original']:+.6f}"]
        for name, pair in known
    ]
