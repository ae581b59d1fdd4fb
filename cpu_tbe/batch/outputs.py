"""Which scores and embeddings to emit, and computing them with bad rows listed, not raised."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa

from cpu_tbe.batch.pinned import PinnedModel
from cpu_tbe.errors import InvalidInput, unknown
from cpu_tbe.model.inputs.columns import Column
from cpu_tbe.model.model import SCORE
from cpu_tbe.snapshot.config import InputConfig
from cpu_tbe.snapshot.manifest import Manifest
from cpu_tbe.system.arrays import Floats

_EMITS = ("scores", "embeddings", "both")
_POOLED_BYTES = 16 << 20  # of one chunk
_ROWS_PER_CHUNK = (16, 16384)  # least and most


@dataclass(frozen=True)
class Outputs:
    config: InputConfig  # what must be read for them
    score: str | None  # the name of its column
    dims: dict[str, int]  # of the features whose embeddings are emitted
    rows_per_chunk: int

    @classmethod
    def of(cls, manifest: Manifest, emit: str | None, features: Sequence[str] = (), score: str = "score") -> "Outputs":
        config = manifest.inputs
        emit = emit or ("scores" if manifest.head and not features else "embeddings")
        if emit not in _EMITS:
            raise unknown("output", emit, _EMITS)
        if emit != "embeddings" and not manifest.head:
            raise InvalidInput("this model has no head, so it gives no scores; emit its embeddings")
        if emit == "scores" and features:
            raise InvalidInput("features choose among embeddings, so emit embeddings or both")
        for name in features:
            if name not in config.features:
                raise unknown("feature", name, config.features)
        dims = {name: manifest.tables[feature.table].dim for name, feature in config.features.items()}
        chosen = {} if emit == "scores" else {name: dims[name] for name in features or dims}
        if emit == "embeddings":
            selected = {name: config.features[name] for name in chosen}
            config = msgspec.structs.replace(config, features=selected, dense=None)
        rows = _POOLED_BYTES // (4 * sum(dims[name] for name in config.features))
        rows = min(max(rows, _ROWS_PER_CHUNK[0]), _ROWS_PER_CHUNK[1])
        return cls(config, None if emit == "embeddings" else score, chosen, rows)

    @property
    def fields(self) -> list[pa.Field]:
        vectors = [pa.field(f"{name}_embedding", pa.list_(pa.float32(), dim)) for name, dim in self.dims.items()]
        return [pa.field(self.score, pa.float32()), *vectors] if self.score else vectors

    @property
    def vectors(self) -> frozenset[str]:
        return frozenset(f"{name}_embedding" for name in self.dims)

    def compute(
        self, pinned: PinnedModel, columns: dict[str, Column]
    ) -> tuple[dict[str, Floats], dict[int, tuple[str | None, str]], int]:
        """Each output column; {bad row: (column, problem)}; and how many values were outside a vocabulary."""
        model = pinned.model
        outputs = [SCORE] if self.score else []
        batch = model.encode(columns if outputs else self._with_empty_bags(columns), None, outputs, keep_faults=True)
        result = model.run(batch, outputs, embeddings=bool(self.dims), check=False)
        values = {self.score: result.outputs[SCORE]} if self.score else {}
        values |= {f"{name}_embedding": result.embeddings[name] for name in self.dims}
        pinned.check_unchanged()
        faults: dict[int, tuple[str | None, str]] = {fault.row: (fault.column, fault.problem) for fault in batch.faults}
        for name, array in values.items():
            if not np.isfinite(array).all():
                for row in np.nonzero(~np.isfinite(array))[0].tolist():
                    faults.setdefault(row, (None, f"its {name} overflows float32"))
        return values, faults, batch.unknown_values

    def _with_empty_bags(self, named: dict[str, Column]) -> dict[str, Column]:
        """A lookup leaves out a feature that has no column, but every chunk's output must have it."""
        for name, feature in self.config.features.items():
            needed = self.config.columns_of(name)
            if feature.optional and needed[0] not in named:
                named = dict.fromkeys(needed, [()] * len(next(iter(named.values())))) | named
        return named


def as_arrow(values: Floats) -> pa.Array:
    flat = pa.Array.from_buffers(pa.float32(), values.size, [None, pa.py_buffer(values.reshape(-1))])
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
