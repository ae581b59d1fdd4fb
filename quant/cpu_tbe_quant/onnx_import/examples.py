"""Generated inputs: ordinary ones, and those that chance would not bring."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from cpu_tbe.system.arrays import Array, Ints
from cpu_tbe_quant.onnx_import.columns import Column
from cpu_tbe_quant.onnx_import.dataflow import whole_numbers_near
from cpu_tbe_quant.onnx_import.features import Features, limit_of
from cpu_tbe_quant.onnx_import.signature import Samples, Signature

# Past what float32 holds exactly, int32 holds at all, and float64 holds exactly.
_LARGE = [1_001, 2**24 + 1, 2**31 - 1, 2**32 + 3, 2**53 + 1]
_SMALL = 12


def joined(parts: Sequence[Samples]) -> Samples:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Examples:
    """`accepts` says whether the source runs on some samples, and `filler` is a value that all its inputs take."""

    def __init__(
        self,
        signature: Signature,
        features: Features,
        numbers: Sequence[float],
        filler: int,
        accepts: Callable[[Samples], bool],
    ) -> None:
        self._signature, self._columns, self._filler = signature, features.columns, filler
        self._rng, self._numbers = np.random.default_rng(0), numbers
        self._wholes = list(dict.fromkeys([0, 1, *whole_numbers_near(numbers), -1, *_LARGE]))
        self._padding = {name: feature.padding or 0 for name, feature in features.inputs.features.items()}
        self._padding |= {bag.ids: bag.padding or 0 for bag in features.bags.values()}
        self._choices = {
            column.name: self._accepted(column, accepts)
            for column in self._columns
            if column.kind == "int" and not self._limits(column).all()
        }

    def _limits(self, column: Column, guarded: bool = False) -> Ints:
        """How many ids each of a column's values has, or 0. With `guarded`, also where others may be valid."""
        limits = [limit_of(each) or (guarded and min((x.rows for x in each), default=0)) for each in column.ranges]
        shape = column.of(self._signature.filled(1)).shape[1:]
        return np.resize(np.array(limits, np.int64), shape)

    def _accepted(self, column: Column, accepts: Callable[[Samples], bool]) -> Ints:
        """Of integers whose range is not known."""
        dtype = self._signature.inputs[column.input].dtype
        low, high = (
            (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1 if dtype.kind == "b" else 2**24)
        )
        sizes = [
            size + step for name in self._signature.inputs for size in self._signature.shape(name) for step in (0, -1)
        ]
        drawn = self._rng.integers(max(1, self._limits(column, guarded=True).max()), size=_SMALL).tolist()
        values = [n for n in dict.fromkeys([*range(_SMALL), *sizes, *drawn, *self._wholes]) if low <= n <= high]

        def passing(values: list[int]) -> list[int]:
            samples = self._signature.filled(len(values), self._filler)
            view = column.of(samples)
            view[...] = np.where(self._limits(column), view, np.reshape(values, (-1, *[1] * (view.ndim - 1))))
            if accepts(samples):
                return values
            return passing(values[: len(values) // 2]) + passing(values[len(values) // 2 :]) if values[1:] else []

        return np.array(passing(values) or [self._filler], np.int64)

    def _drawn(self, column: Column, shape: tuple[int, ...], each_row: Callable[[float], Array]) -> Array:
        rng, limits = self._rng, self._limits(column, guarded=column.kind != "int")
        if column.kind == "int":
            choices = self._choices.get(column.name, np.zeros(1, np.int64))
            usual = choices[(choices >= 0) & (choices <= max(_LARGE[0] - 1, self._limits(column, guarded=True).max()))]
            others = rng.choice(usual if len(usual) else choices, shape)
        else:
            others = np.where(each_row(0.6), rng.random(shape), rng.standard_normal(shape))
            others = np.where(each_row(0.15), rng.integers(_SMALL, size=shape), others)
        return np.where(limits, rng.integers(np.maximum(limits, 1), size=shape), others)

    def ordinary(self, count: int) -> Samples:
        """A sample's lists are full, empty, or padded at one end; all alike, as are its masks and its lengths."""
        rng, samples = self._rng, self._signature.filled(count)
        shares, from_end = rng.uniform(-0.1, 1.4, count).clip(0, 1), rng.random(count) < 0.3
        longest = max([1, *(shape[0] for shape in map(self._signature.shape, samples) if shape)])
        styles = rng.random(count)
        for column in self._columns:
            view = column.of(samples)
            upright = (count, *[1] * (view.ndim - 1))

            def each_row(share: float, upright: tuple[int, ...] = upright) -> Array:
                """The same rows for every column, as one negative number may spoil a logarithm."""
                return (styles < share).reshape(upright)

            values, is_id = self._drawn(column, view.shape, each_row), self._limits(column, guarded=True) > 0
            if math.prod(view.shape[1:]) > 1:
                steps = np.arange(view.shape[1])
                kept = np.where(from_end[:, None], steps[::-1], steps) < (shares * len(steps)).round()[:, None]
                kept = kept.reshape(*kept.shape, *upright[2:])
                masks = kept ^ (rng.random(upright) < 0.5)
                others = np.where(rng.random(upright) < 0.3, masks, values)
                values = np.where(is_id, np.where(kept, values, self._padding.get(column.name, 0)), others)
            elif column.name in self._choices and not is_id.any():
                lengths = (shares * longest).round().astype(np.int64).reshape(upright)
                values = np.where(each_row(0.5) & np.isin(lengths, self._choices[column.name]), lengths, values)
            view[...] = values
            if offsets := self._signature.inputs[column.input].offsets:
                view[...] = self._drawn(column, view.shape, each_row)
                samples[offsets] = (shares * view.shape[1]).round().astype(np.int64)
        return samples

    def unusual(self, most: int) -> Samples:
        """Each sample has one notable number wherever it can stand: the last id, a constant, or something large."""
        notable = [math.inf, *dict.fromkeys([*self._wholes[-len(_LARGE) :], -100.5, *self._numbers, *self._wholes])]
        notable = [number for number in notable for _ in range(2)][:most]
        samples = self.ordinary(len(notable))
        for column in self._columns:
            view, limits = column.of(samples), self._limits(column, guarded=column.kind != "int")
            for row, number in enumerate(notable):
                chosen = self._rng.random(limits.shape) < (0.3 if row % 2 else 0.7 if limits.size > 1 else 1)
                if number == math.inf:
                    view[row] = np.where(chosen & (limits > 0), limits - 1, view[row])
                    continue
                # A vast float would only show how each engine overflows.
                is_taken = (
                    number in self._choices.get(column.name, ()) if column.kind == "int" else number not in _LARGE[1:]
                )
                fits = np.where(limits, (number < limits) & (number >= 0) & (number == int(number)), is_taken)
                if (chosen & fits).any():
                    view[row] = np.where(chosen & fits, int(number) if column.kind == "int" else number, view[row])
        return samples
