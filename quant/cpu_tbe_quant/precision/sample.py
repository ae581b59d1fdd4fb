"""The user's rows, and small models that hold only the table rows that they read.

Such a model scores the sample exactly as the whole one would, so formats can be tried on a checkpoint of any size.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpu_tbe.batch.metrics import NO_LABEL, NOT_A_LABEL, USUAL_LABEL, label_problem, parse_labels
from cpu_tbe.datafiles.reading import read_batches
from cpu_tbe.datafiles.rows import BadFile, BadRow, Rows
from cpu_tbe.embedding.pruning import Pruning
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput
from cpu_tbe.formats import DEFAULT_METHOD
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.inputs.encoder import Encoder
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import Array, Floats, Ints
from cpu_tbe_quant.precision.rows_read import Shapes, rows_read


@dataclass(frozen=True)
class Sample:
    batches: list[Batch]
    labels: Array | None
    ids: dict[str, Ints]  # by table: the rows that are read, sorted

    @property
    def size(self) -> int:
        return sum(batch.size for batch in self.batches)

    def results(self, model: Model, names: Sequence[str] = (), check: bool = True) -> dict[str, Array]:
        """These outputs or the usual ones, each [rows, its width]; or, without a head, the pooled embeddings."""
        names = names or (model.default_outputs if model.definition.head else ())
        runs = [model.run(batch, names, embeddings=not names, check=check) for batch in self.batches]
        parts = [run.outputs or run.embeddings for run in runs]
        return {name: np.concatenate([part[name] for part in parts]).reshape(self.size, -1) for name in parts[0]}


def as_numbers(expected: Array, found: Array) -> tuple[Array, Array]:
    """An output of two models, such that it can be subtracted. An id or a boolean is off by 1 wherever it differs."""
    if expected.dtype.kind == "f":
        return expected, found
    return np.zeros(expected.shape, np.float32), (found != expected).astype(np.float32)


def side_by_side(expected: Mapping[str, Array], found: Mapping[str, Array]) -> tuple[Array, Array]:
    """The values of all the outputs of floats, or if there is none, of the others `as_numbers`."""
    names = [name for name, values in expected.items() if values.dtype.kind == "f"] or list(expected)
    before, after = zip(*(as_numbers(expected[name], found[name]) for name in names), strict=True)
    return np.hstack(before).ravel(), np.hstack(after).ravel()


def read_batches_for(source: str, encoder: Encoder, **options: Any) -> Iterator[tuple[Rows, Batch]]:
    """A file's rows, encoded. A bad one is named by its line."""
    try:
        for rows in read_batches(source, encoder.config, known_texts=encoder.known_texts, **options):
            batch = encoder.encode(rows.columns, None, encoder.everything, keep_faults=True)
            rows.raise_first(batch.faults)
            yield rows, batch
    except (BadFile, BadRow) as error:
        if " --" not in str(error):
            raise
        advice = "only `cpu-tbe score` takes such flags; here, give Parquet or JSON Lines"
        raise type(error)(f"{error} ({advice})") from None


def read_sample(
    source: str,
    encoder: Encoder,
    shapes: Shapes,
    definition: Definition,
    limit: int,
    labelled: bool = False,
    label: str | None = None,
) -> Sample:
    """The first `limit` rows. If `labelled`, a `label` that is named must be there, and the default one may be."""
    batches, labels = [], []
    extra, optional = [label] if label else [], [USUAL_LABEL] if labelled and not label else []
    for rows, batch in read_batches_for(source, encoder, extra=extra, optional=optional, limit=limit):
        batches.append(batch)
        column = rows.extra.get(label or USUAL_LABEL)
        labels.append(np.full(rows.size, NO_LABEL, np.int8) if column is None else parse_labels(column))
        for row in np.flatnonzero(labels[-1] == NOT_A_LABEL)[:1].tolist() if label else ():
            raise rows.reject(row, label, label_problem(column, row)).error()
    if not any(batch.size for batch in batches):
        raise InvalidInput(f"{source} has no rows")
    known = np.concatenate(labels)
    are_labels = (known >= 0).any() and NOT_A_LABEL not in known  # the usual column may hold ratings
    return Sample(batches, known if are_labels else None, rows_read(shapes, definition, batches))


@dataclass(frozen=True)
class Excerpt:
    """Some rows of a table, under their original ids."""

    name: str
    values: Floats
    pruning: Pruning

    def table(self, format: str = "fp32", method: str = DEFAULT_METHOD) -> Table:
        return Table.from_float(self.name, self.values, format, method=method, pruning=self.pruning)


def take_excerpt(name: str, rows: int, blocks: Iterable[Floats], ids: Ints) -> Excerpt:
    """The rows `ids`. Each block's extreme rows follow, so that a format too narrow for the table is refused."""
    wanted, extremes, start = [], [], 0
    for block in blocks:
        low, high = np.searchsorted(ids, [start, start + len(block)])
        wanted.append(block[ids[low:high] - start])
        extremes.append(block[np.array([block.argmin(), block.argmax()]) // block.shape[1]])
        start += len(block)
    return Excerpt(name, np.concatenate(wanted + extremes), Pruning.from_kept(ids, rows))
