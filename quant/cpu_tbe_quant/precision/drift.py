"""Drift: how far an approximation moves a model's outputs, as a share of how much they vary between rows."""

import copy
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import msgspec
import numpy as np

from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.errors import BadId, BadValue, printable
from cpu_tbe.formats import format_named
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.files import WEIGHTS, read_head
from cpu_tbe.model.heads import Head
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.folder import load_tensors, map_file
from cpu_tbe.snapshot.manifest import read_manifest, table_key
from cpu_tbe.system.arrays import Array, Floats
from cpu_tbe_quant.checkpoints.readers.safetensors_files import open_safetensors
from cpu_tbe_quant.precision.original import Original
from cpu_tbe_quant.precision.rows_read import rows_read
from cpu_tbe_quant.precision.sample import Sample, take_excerpt
from cpu_tbe_quant.tables.original_table import Advance

MAX_DRIFT = 0.05  # so much noise costs about 0.0003 of AUC
_LEAST_SPREAD = 1e-4  # of an output's size; what varies less is a constant with rounding errors
_GENERATED_ROWS = 512

Outputs = Mapping[str, Array]  # by name, each [rows, its width]


def relative_drift(expected: Array, found: Array) -> float:
    """RMS error over standard deviation, for one output. Rows for which no finite value is expected are left out.

    For ids or booleans, which are right or wrong, it is the share that differ.
    """
    if expected.dtype.kind != "f":
        return float(np.mean(found != expected))
    finite = np.isfinite(expected).all(axis=1)
    if not finite.any():
        return np.inf
    wanted = expected[finite].astype(np.float64)
    error, spread, size = (np.linalg.norm(x) for x in (found[finite] - wanted, wanted - wanted.mean(axis=0), wanted))
    scale = spread if spread > _LEAST_SPREAD * size else size
    return 0.0 if error == 0 else float(error / scale) if scale and np.isfinite(error) else np.inf


def generated_sample(original: Original) -> Sample:
    """For a built-in head: one id in each bag, and standard normal numbers after their transform."""
    if original.generate:
        return original.generate()
    rng, inputs = np.random.default_rng(0), original.definition.inputs
    counts = [feature.rows or original.tables[feature.table].rows for feature in inputs.features.values()]
    ids = np.concatenate([rng.integers(count, size=_GENERATED_ROWS) for count in counts])
    dense = rng.standard_normal((_GENERATED_ROWS, len(inputs.dense_columns)), np.float32)
    features, columns = (tuple(range(count)) for count in (len(counts), dense.shape[1]))
    batch = Batch(_GENERATED_ROWS, features, (), ids, np.arange(len(ids) + 1), np.empty(0, np.float32), dense, columns)
    return Sample([batch], None, rows_read(original.tables, original.definition, [batch]))


class DriftMeter:
    """Scores the user's rows, or generated ones, with small models that hold only the table rows that they read."""

    def __init__(self, original: Original, given: Sample | None, advance: Advance = lambda values: None) -> None:
        self._original, self._sample, self._is_given = original, given or generated_sample(original), given is not None
        self._excerpts = {
            name: take_excerpt(name, table.rows, table.floats(advance), self._sample.ids[name])
            for name, table in original.tables.items()
        }
        self._exact = {name: excerpt.table() for name, excerpt in self._excerpts.items()}
        self._quantized = cache(lambda codec: self._excerpts[codec.table].table(codec.format.name, codec.method))
        # Each head's last uses are kept, so that its programs and packed weights are made only once.
        self._heads = defaultdict[bytes, deque[object]](lambda: deque(maxlen=2))

    @property
    def rows(self) -> str:
        return f"{self._sample.size:,} {'rows' if self._is_given else 'generated rows'}"

    def quicker(self) -> "DriftMeter":
        """With a quarter of the generated rows. A user's rows are all kept."""
        if self._is_given:
            return self
        other, batches = copy.copy(self), [batch.take(np.arange(0, batch.size, 4)) for batch in self._sample.batches]
        other._sample = replace(self._sample, batches=batches)
        vars(other).pop("_expected", None)
        return other

    def model(self, head: Head | None, rows: Mapping[str, Floats] = {}) -> Model:
        """With these values in place of some excerpts'."""
        changed = {name: replace(self._excerpts[name], values=values).table() for name, values in rows.items()}
        model = Model((self._exact | changed).values(), replace(self._original.definition, head=head))
        self._heads[msgspec.json.encode(head and head.settings)].append(model.head_versions)
        return model

    def rounded(self, codecs: Mapping[str, RowCodec]) -> dict[str, Floats]:
        """Some excerpts' values as these formats would give them back. Raises BadValue for one that is too narrow."""
        return {name: self._quantized(codec).to_float() for name, codec in codecs.items()}

    @cached_property
    def _expected(self) -> Outputs:
        """Only the outputs that have a value for some row."""
        results = self._sample.results(self.model(self._original.definition.head), check=False)
        return {name: x for name, x in results.items() if np.isfinite(x).all(1).any()}

    def _outputs(self, rows: Mapping[str, Floats], head: Head | None) -> Outputs:
        try:
            return self._sample.results(self.model(head, rows), check=False)
        except (BadId, BadValue):  # the model refuses what the rounding made of a value
            return {name: np.full(values.shape, np.nan, np.float32) for name, values in self._expected.items()}

    def of_snapshot(self, folder: Path) -> Outputs:
        """With the rows and the head that its files hold. Rows are streamed, as mapped pages would stay resident."""
        manifest, rows = read_manifest(folder), {}
        stored = {tensor.key: tensor for tensor in open_safetensors(folder / WEIGHTS)}
        for name, table in manifest.tables.items():
            if len(ids := self._sample.ids[name]):
                rows[name] = format_named(table.format).decode(stored[table_key(name)].rows(ids), table.dim)
        return self._outputs(rows, read_head(manifest, load_tensors(folder, manifest.files, map_file)))

    def drifts(self, codecs: Mapping[str, RowCodec], head: Head | None) -> dict[str, float]:
        """By output, with only these tables quantized. A format that cannot hold its table has an infinite drift."""
        try:
            rows = self.rounded(codecs)
        except BadValue:
            return dict.fromkeys(self._expected, np.inf)
        found = self._outputs(rows, head)
        return {name: relative_drift(values, found[name]) for name, values in self._expected.items()}

    def of_formats(self, codecs: Mapping[str, RowCodec]) -> float:
        return max(self.drifts(codecs, self._original.definition.head).values(), default=0.0)

    def worst(self, found: Outputs) -> float:
        return max((relative_drift(values, found[name]) for name, values in self._expected.items()), default=0.0)

    def describe(self, found: Outputs) -> list[str]:
        rows, lines = self.rows, []
        for name, values in self._expected.items():
            if values.dtype.kind != "f":
                share = relative_drift(values, found[name])
                lines.append(
                    f"drift of {printable(name)} from the float model, on {rows}: {share:.2%} of values differ"
                )
                continue
            gaps = np.abs(np.subtract(found[name], values, dtype=np.float64))[np.isfinite(values).all(axis=1)]
            rms, share = np.sqrt(np.square(gaps).mean()), relative_drift(values, found[name])
            lines.append(
                f"drift of {printable(name)} from the float model, on {rows}: RMS {rms:.1e} "
                f"({share:.2%} of its spread), at most {gaps.max():.1e}"
            )
        return lines or [f"drift is not known: the float model has no finite result on {rows}; --sample gives others"]
