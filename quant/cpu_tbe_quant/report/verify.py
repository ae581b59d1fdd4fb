"""Proof that a converted model gives the scores that its owner expects."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cpu_tbe.errors import InvalidInput, shown, unknown
from cpu_tbe.inputs.encoder import Encoder
from cpu_tbe.model.description import network_of
from cpu_tbe.model.heads.base import SCORE
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.checkpoints.readers import open_checkpoint
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.errors import VerificationError
from cpu_tbe_quant.heads.unused import describe_doubts
from cpu_tbe_quant.precision.drift import MAX_DRIFT, relative_drift
from cpu_tbe_quant.precision.original import WHICH_POOLING, Original, describe_assumed
from cpu_tbe_quant.precision.sample import read_batches_for

DEFAULT_TOLERANCE = 1e-3
_UNLIKE = 0.25  # of the scores' spread: so large a gap is no match, however small the scores are


@dataclass
class Verification:
    original: Original
    rows: str
    expected: dict[str, Array]  # by output, each [rows, its width]
    tolerance: float | None  # as the user gave it
    largest: float = 0.0

    @classmethod
    def of(
        cls, original: Original, rows: str, scores: str, column: str | None, tolerance: float | None
    ) -> "Verification":
        """Finds what it can before the conversion, which may take minutes."""
        if original.definition.head is None:
            raise InvalidInput("--verify compares scores, but this model has no head")
        network = network_of(original.definition, {name: table.dim for name, table in original.tables.items()})
        widths, types = (network.widths, network.dtypes) if network else ({}, {})
        expected = _read_expected(scores, column, widths if original.is_imported else {SCORE: 1}, types)
        count, listed, names = 0, set[str](), list(original.definition.inputs.features)
        for _, batch in read_batches_for(rows, original.encoder()):
            count += batch.size
            listed.update(names[at] for at in batch.features if (np.diff(batch.offsets_of(at)) > 1).any())
        for values in expected.values():
            if count != len(values):
                raise VerificationError(f"{rows} has {count:,} rows, but --expect has {len(values):,} scores")
        return cls(
            original.with_single_ids(but=[x for x in original.unpooled if x in listed]), rows, expected, tolerance
        )

    @property
    def count(self) -> int:
        return sum(values.size for values in self.expected.values())

    def approve(self, snapshot: Path) -> None:
        """Scores with the files as they were written, and raises if any score is too far off."""
        model, tolerance = Model.load(snapshot), DEFAULT_TOLERANCE if self.tolerance is None else self.tolerance
        for name, scores in self._results(model).items():
            expected = self.expected[name]
            if scores.dtype.kind != "f":
                _check_equal(name, scores, expected)
                continue
            expected = expected.astype(np.float64)
            gaps = np.nan_to_num(np.abs(scores - expected), nan=np.inf)
            self.largest, worst = max(self.largest, float(gaps.max())), divmod(int(gaps.argmax()), gaps.shape[1])
            if self.largest > tolerance:
                raise VerificationError(
                    f"{(gaps > tolerance).sum():,} of {gaps.size:,} "
                    f"{'scores' if name == SCORE else f'values of {shown(name)}'} differ from the expected ones by "
                    f"more than {tolerance:g}; the worst is row {worst[0]} (from 0): {scores[worst]:.7g}, not "
                    f"{expected[worst]:.7g}. No model was written. {self._advice(scores, expected)}"
                )
            self._check_spread(name, scores, expected)
        for feature in self.original.unpooled:
            self._rule_out_mean(model, feature, max(tolerance, 2 * self.largest))

    def _results(self, model: Model) -> dict[str, Array]:
        batches = (batch for _, batch in read_batches_for(self.rows, model.encoder))
        results = [model.run(batch, list(self.expected), check=False).outputs for batch in batches]
        return {name: np.concatenate([x[name] for x in results]).reshape(y.shape) for name, y in self.expected.items()}

    def _rule_out_mean(self, model: Model, feature: str, least: float) -> None:
        """Scores that match a sum prove it only if a mean would be off by more than `least`."""
        inputs = model.definition.inputs
        mean = {feature: msgspec.structs.replace(inputs.features[feature], pooling="mean")}
        definition = replace(model.definition, inputs=msgspec.structs.replace(inputs, features=inputs.features | mean))
        scores = self._results(Model(model.tbe.tables.values(), definition))[SCORE]
        if np.abs(scores - self.expected[SCORE]).max() <= least:
            raise VerificationError(
                f"features.{feature}.pooling is missing, and these rows cannot tell its sum from its mean. No model "
                f"was written. {WHICH_POOLING}"
            )

    def _check_spread(self, name: str, scores: Array, expected: Array) -> None:
        """A tolerance tells nothing about scores that differ from each other by less than it."""
        gap, varies, original = relative_drift(expected, scores), np.ptp(expected, axis=0).any(), self.original
        found = f"{shown(name)} is within the tolerance, but is off by {gap:.0%} of its spread among these rows"
        if (original.assumed or original.doubts) and (gap > MAX_DRIFT or not varies):
            unproven = describe_assumed(original.assumed) or f"{describe_doubts(original.doubts)}; `ignore` excuses it"
            raise VerificationError(
                f"{found if varies else 'the expected scores are all alike'}, which proves nothing about the head. "
                f"No model was written. {unproven}"
            )
        if self.tolerance is None and varies and gap > _UNLIKE:
            raise VerificationError(f"{found}. No model was written. {self._advice(scores, expected)}")

    def _advice(self, scores: Array, expected: Array) -> str:
        if scores.min() >= 0 and scores.max() <= 1 and (expected.min() < 0 or expected.max() > 1):
            return "The expected scores are not probabilities; if they are logits, apply a sigmoid"
        if names := self.original.unpooled:
            return f"A sum was tried for {shown(list(names), 200)}, as `pooling` is missing there. {WHICH_POOLING}"
        if self.original.doubts:
            return f"The likely cause: {describe_doubts(self.original.doubts)}"
        if self.original.assumed:
            return f"The usual choices were tried, and may be the cause. {describe_assumed(self.original.assumed)}"
        suspects = (
            "the transforms" if self.original.is_imported else "the order of [features], the transforms and the head"
        )
        return (
            "If it passes with every table in fp32, quantization is the cause: choose a wider format or --tolerance. "
            f"If not, check {suspects}"
        )


def _check_equal(name: str, found: Array, expected: Array) -> None:
    """Ids and booleans have no tolerance. Python compares even a float and a large integer exactly."""
    if len(wrong := np.argwhere(found.astype(object) != expected.astype(object))):
        first = tuple(wrong[0])
        raise VerificationError(
            f"{len(wrong):,} of {found.size:,} values of {shown(name)} differ from the expected ones, which must match "
            f"exactly; the first is in row {first[0]} (from 0): {found[first]}, not {expected[first]}. No model was "
            "written. If it passes with every table in fp32, quantization is the cause: choose a wider format, or "
            "expect only the outputs of floats"
        )


def _read_expected(
    source: str, column: str | None, widths: Mapping[str, int], types: Mapping[str, np.dtype[Any]]
) -> dict[str, Array]:
    """From NumPy's files, or from a data file. One that has only one array or column stands for the first output."""
    first = next(iter(widths))
    if source.lower().endswith((".npy", ".npz")):
        tensors = open_checkpoint(Path(source)).tensors
        found = {key: _read_array(x) for key, x in tensors.items()}
        if source.lower().endswith(".npy"):
            (values,) = found.values()
            found = {first: values}
            if values.shape[1] == sum(widths.values()):
                found = dict(zip(widths, np.hsplit(values, np.cumsum([*widths.values()])[:-1]), strict=True))
        for name, values in found.items():
            if name not in widths:
                raise InvalidInput(f"--expect: {unknown('output', name, widths)}")
            if values.shape[1] != widths[name]:
                raise InvalidInput(
                    f"--expect has {values.shape[1]} values for each row, but {shown(name)} has {widths[name]}"
                )
        return found
    columns = {name: name for name in widths} if column is None else {column if column in widths else first: column}
    try:
        return {name: _read_column(source, column, widths[name], types[name]) for name, column in columns.items()}
    except InvalidInput as error:
        wanted = " or ".join(map(shown, columns.values()))
        cause = f"{source} has no column {wanted}" if "--columns" in str(error) else error  # a flag of `score`
        raise InvalidInput(f"--expect: {cause} (--expect-column names the column of scores)") from None


def _read_array(tensor: StoredTensor) -> Array:
    if not tensor.nbytes or not tensor.shape or not tensor.dtype.startswith(("float", "int", "uint", "bool")):
        raise InvalidInput(f"--expect: {tensor} must hold numbers, in a row for each row")
    if not np.isfinite(values := tensor.values().reshape(tensor.shape[0], -1)).all():
        raise InvalidInput(f"--expect: {tensor} is not finite in row {np.argwhere(~np.isfinite(values))[0, 0]}")
    return values


def _read_column(source: str, column: str, width: int, dtype: np.dtype[Any]) -> Array:
    """Of a data file, which may also have nothing but one number on each line."""
    feature = FeatureConfig(ids="double" if dtype.kind == "f" else "integer", pooling="none", length=width)
    encoder = Encoder(InputConfig(features={column: feature}, columns=[column]), {}, {})
    bits = np.concatenate([np.empty(0, np.int64), *(batch.ids for _, batch in read_batches_for(source, encoder))])
    return bits.view(np.float64 if dtype.kind == "f" else np.int64).reshape(-1, width)
