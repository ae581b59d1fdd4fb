"""Proof that a converted model gives the scores that its owner expects."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cpu_tbe.datafiles.reading import read_batches
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.model.model import SCORE, Model
from cpu_tbe.snapshot.config import DenseConfig, InputConfig
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.errors import VerificationError
from cpu_tbe_quant.importers.numpy_files import open_npy
from cpu_tbe_quant.original import Original
from cpu_tbe_quant.sample import read_batches_for
from cpu_tbe_quant.unused import Doubts, describe_doubts


@dataclass
class Verification:
    rows: str
    expected: Array
    tolerance: float
    doubts: Doubts
    largest: float = 0.0

    def check_inputs(self, original: Original) -> None:
        """Finds what it can before the conversion, which may take minutes."""
        if original.definition.head is None:
            raise InvalidInput("--verify compares scores, but this model has no head")
        count = sum(batch.size for _, batch in read_batches_for(self.rows, original.encoder()))
        if count != len(self.expected):
            raise VerificationError(f"{self.rows} has {count:,} rows, but --expect has {len(self.expected):,} scores")

    def approve(self, snapshot: Path) -> None:
        """Scores with the files as they were written, and raises if any score is too far off."""
        model = Model.load(snapshot)
        batches = (batch for _, batch in read_batches_for(self.rows, model.encoder))
        scores = np.concatenate([model.run(batch, [SCORE], check=False).outputs[SCORE] for batch in batches])
        gaps = np.nan_to_num(np.abs(scores - self.expected), nan=np.inf)
        self.largest, worst = float(gaps.max()), int(gaps.argmax())
        if self.largest > self.tolerance:
            raise VerificationError(
                f"{(gaps > self.tolerance).sum():,} of {len(gaps):,} scores differ from the expected ones by more than "
                f"{self.tolerance:g}; the worst is row {worst} (from 0): {scores[worst]:.7g}, not "
                f"{self.expected[worst]:.7g}. No model was written. {self._advice(scores)}"
            )

    def _advice(self, scores: Array) -> str:
        if scores.min() >= 0 and scores.max() <= 1 and (self.expected.min() < 0 or self.expected.max() > 1):
            return "The expected scores are not probabilities; if they are logits, apply a sigmoid"
        if self.doubts:
            return f"The likely cause: {describe_doubts(self.doubts)}"
        return (
            "If --format fp32 passes, quantization is the cause: choose a wider format or --tolerance. "
            "If not, check the order of [features], the transforms and the head"
        )


def read_scores(source: str, column: str) -> Array:
    """A .npy array, a column of a data file, or one number on each line."""
    if source.lower().endswith(".npy"):
        tensor = open_npy(Path(source))
        return tensor.floats(2 if tensor.shape[1:] == (1,) else 1).ravel().astype(np.float64)
    scores, config = [], InputConfig(features={}, dense=DenseConfig(columns=[column]), columns=[column])
    try:
        for rows in read_batches(source, config):
            values = rows.columns[column]
            for row, value in enumerate(values if isinstance(values, list) else values.to_pylist()):
                scores.append(number := _number(value))
                if not np.isfinite(number):
                    raise rows.reject(row, column, f"{shown(value)} is not a score").error()
    except InvalidInput as error:
        cause = f"{source} has no column {shown(column)}" if "--columns" in str(error) else error  # a flag of `score`
        raise InvalidInput(f"--expect: {cause} (--expect-column names the column of scores)") from None
    if not scores:
        raise InvalidInput(f"--expect: {source} has no scores")
    return np.array(scores)


def _number(value: str | float) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return np.nan
