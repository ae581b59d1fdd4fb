"""Running a batch so that what neighbouring rows repeat, such as a user, is computed once for each run of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numba
import numpy as np

from cpu_tbe.codegen.jit import native, readonly
from cpu_tbe.errors import InvalidInput
from cpu_tbe.inputs.batch import TEXT_KEY, Batch, by_row
from cpu_tbe.kernels.hash_map import SPAN_BITS, SPAN_LENGTH
from cpu_tbe.model.model import Model, Result
from cpu_tbe.system.arrays import Array, Bytes, Ints

_CALL_NANOSECONDS = 150_000  # to cut a run out of the batch, and call the model for it
_LEAST_GAIN = 0.2  # of a batch's time
_TRIED_AT_ONCE, _MOST_CONTEXTS = 3, 8  # each takes a program
_INTS = readonly("int64")

Shared = tuple[int, ...]  # as in a batch


class Sharing:
    def __init__(self, model: Model) -> None:
        self._model, self._planned = model, set[tuple[Shared, tuple[int, ...]]]()

    def run(self, batch: Batch, outputs: Sequence[str], embeddings: bool) -> Result:
        """As `Model.run` without `check` and with `keep_faults`, for a batch that has no context."""

        def run(part: Batch) -> Result:
            return self._model.run(part, outputs, embeddings, check=False, keep_faults=True)

        shared, runs = self._best_runs(batch, outputs) if outputs and batch.size > 1 else ((), [])
        parts, left = [], np.ones(batch.size, bool)
        for rows in (np.arange(*ends) for ends in runs):
            try:
                parts.append((rows, result := run(batch.take(rows, shared=shared))))
            except InvalidInput:  # like any row with a fault, these are run again to be described one by one
                continue
            left[rows] = False
            left[rows[[fault.row for fault in result.faults]]] = True
        if not parts:
            return run(batch)
        faults = []
        if len(rows := np.flatnonzero(left)):
            parts.append((rows, result := run(batch.take(rows))))
            faults = [replace(fault, row=int(rows[fault.row])) for fault in result.faults]
        joined = [
            {name: np.empty((batch.size, *x.shape[1:]), x.dtype) for name, x in each.items()}
            for each in (result.outputs, result.embeddings)
        ]
        for rows, result in parts:
            for whole, part in zip(joined, (result.outputs, result.embeddings), strict=True):
                for name, values in part.items():
                    whole[name][rows] = values
        # An unknown key counts once for each row that has it.
        unknown = self._model.encoder.with_rows(batch, True).unknown_values if self._model.encoder.key_maps else 0
        return Result(joined[0], joined[1], result.revision, unknown, by_row(batch.faults, faults))

    def _best_runs(self, batch: Batch, outputs: Sequence[str]) -> tuple[Shared, Array | list[Ints]]:
        """The context that saves most, and the first row and the end of each run that gains from it."""

        def cost(part: Batch) -> float:
            return self._model.nanoseconds(part, outputs, as_if_ready=True)

        whole = cost(batch)
        best: tuple[Shared, Array | list[Ints]] = (), []
        most, each = _LEAST_GAIN * whole, whole / batch.size
        for shared, starts in self._contexts(batch, int(_CALL_NANOSECONDS / each / 2) + 1):
            lengths = np.diff(starts, append=batch.size)
            if np.maximum((lengths - 1) * each - _CALL_NANOSECONDS, 0).sum() <= most:
                continue  # even if the other rows were free
            self._planned.add((shared, batch.features))
            row = np.full(2, starts[lengths.argmax()])
            one, two = (cost(batch.take(rows, shared=shared)) for rows in (row[:1], row))
            gains = (lengths - 1) * each * (1 - (two - one) / cost(batch.take(row[:1]))) - _CALL_NANOSECONDS
            if (gain := gains[gains > 0].sum()) > most:
                most, best = gain, (shared, np.stack([starts, starts + lengths], 1)[gains > 0])
        return best

    def _contexts(self, batch: Batch, step: int) -> Iterator[tuple[Shared, Ints]]:
        """A few sets of columns that may be a user's, each with the rows where any of them changes.

        A run that could pay spans whole stretches of `step` rows, and most columns change at once in each.
        """
        columns = np.array([*batch.features, *(~number for number in batch.dense_columns)], np.int64)
        places = np.array([*range(len(batch.features)), *(~at for at in range(len(batch.dense_columns)))], np.int64)
        kinds, text = batch.keys or (np.empty(0, np.int64), np.empty(0, np.uint8))
        arrays = batch.ids, batch.offsets, batch.weights.view(np.int32), kinds, text, batch.dense.view(np.int32)
        glance = _changes(places, *arrays, step)
        repeating = (~glance).sum(1) > _LEAST_GAIN / 2 * glance.shape[1]
        if not repeating.any():
            return
        columns, changes = columns[repeating], _changes(places[repeating], *arrays, 1)
        if len(self._planned) >= _MOST_CONTEXTS:
            known = [x for x, features in sorted(self._planned) if features == batch.features and {*x} <= {*columns}]
            choices = [np.isin(columns, x) for x in known]
        else:
            # From the steadiest column on, the number of runs leaps where a user's columns end.
            order = changes.sum(1).argsort(kind="stable")
            counts = np.append(np.logical_or.accumulate(changes[order]).sum(1), batch.size)
            leaps = counts[1:] / counts[:-1]
            choices = [order[: at + 1] for at in np.argsort(-leaps, kind="stable")[:_TRIED_AT_ONCE] if leaps[at] > 1.2]
        for chosen in choices:
            yield tuple(sorted(columns[chosen].tolist())), np.flatnonzero(changes[chosen].any(0))


@native(_INTS, _INTS, _INTS, readonly("int32"), _INTS, readonly("uint8"), readonly("int32", 2), numba.int64)
def _changes(
    places: Ints, ids: Ints, offsets: Ints, weights: Array, kinds: Ints, text: Bytes, dense: Array, step: int
) -> Array:
    """For the features at these places, or dense columns at ~place: whether the bits change anywhere from one
    `step`th row to the next."""
    rows = len(dense)
    changes = np.ones((len(places), (rows + step - 1) // step), np.bool_)
    for number, place in enumerate(places):
        for stretch in range(1, changes.shape[1]):
            row, differs = (stretch - 1) * step, False
            while row < stretch * step and not differs:
                row += 1
                if place < 0:
                    differs = dense[row, ~place] != dense[row - 1, ~place]
                    continue
                bag = place * rows + row
                a, b, end = offsets[bag - 1], offsets[bag], offsets[bag + 1]
                differs = end - b != b - a
                while b < end and not differs:
                    differs = len(weights) > 0 and weights[a] != weights[b]
                    differs |= len(kinds) > 0 and kinds[a] != kinds[b]
                    if len(kinds) and kinds[b] == TEXT_KEY and not differs:
                        differs = ids[a] & SPAN_LENGTH != ids[b] & SPAN_LENGTH
                        for at in range(0 if differs else ids[b] & SPAN_LENGTH):
                            differs |= text[(ids[a] >> SPAN_BITS) + at] != text[(ids[b] >> SPAN_BITS) + at]
                    else:
                        differs |= ids[a] != ids[b]
                    a, b = a + 1, b + 1
            changes[number, stretch] = differs
    return changes
