"""From a chunk of a file to the bytes of its output. Both engines run this, so their files are equal."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cpu_tbe.backends.choose import StoreOptions
from cpu_tbe.batch.compute import Computed, compute
from cpu_tbe.batch.for_users import UserRecommender
from cpu_tbe.batch.metrics import NOT_A_LABEL, label_problem, parse_labels
from cpu_tbe.batch.outputs import Outputs, as_arrow
from cpu_tbe.batch.pinned import PinnedModel
from cpu_tbe.batch.recommending import ITEM, Best, TableSearch
from cpu_tbe.datafiles.json_lines import RAW_JSON
from cpu_tbe.datafiles.reading import rows_of
from cpu_tbe.datafiles.rows import BadFile, BadRow, Chunk, Faults, Reject, Rows
from cpu_tbe.datafiles.writing import OutputFormat, as_text, formulas
from cpu_tbe.errors import InvalidInput
from cpu_tbe.snapshot.root import Snapshot
from cpu_tbe.system.arrays import Array, as_floats

REJECTS = pa.schema(
    {"file": pa.string(), "line": pa.int64(), "column": pa.string(), "problem": pa.string(), "row": pa.string()}
)


class Label(NamedTuple):
    """A column of 0s and 1s that measures one output."""

    output: str
    column: str
    required: bool  # otherwise it is read where a file has it, and as far as it holds labels


def label_parts(number: int) -> tuple[str, str]:
    """The files of the draft that hold one output's scores for the rows with each label."""
    suffix = f"-{number}" if number else ""
    return f"positives{suffix}", f"negatives{suffix}"


@dataclass(frozen=True)
class OutputSettings:
    """What to write for each row."""

    outputs: Outputs
    format: OutputFormat
    keep: tuple[str, ...] = ()
    labels: tuple[Label, ...] = ()
    keep_going: bool = False  # past bad rows

    def empty_schema(self) -> pa.Schema:
        return pa.schema([*((name, pa.string()) for name in self.keep), *self.outputs.fields])


class Counts(msgspec.Struct, forbid_unknown_fields=True):
    scored: int = 0
    rejected: int = 0
    skipped: int = 0
    formulas: int = 0
    unknown_values: int = 0
    not_labels: int = 0
    unmatched: int = 0  # keys to exclude that the table does not hold
    first_unmatched: str = ""

    def add(self, other: "Counts") -> None:
        for name in self.__struct_fields__:
            mine, theirs = getattr(self, name), getattr(other, name)
            setattr(self, name, mine or theirs if isinstance(mine, str) else mine + theirs)


@dataclass
class ScoredChunk:
    schema: pa.Schema
    counts: Counts
    fraction_read: float
    parts: dict[str, bytes] = field(default_factory=dict)  # what to append to each file of the draft


class ChunkScorer:
    def __init__(self, snapshot: Snapshot, copy: bool, store: StoreOptions, settings: OutputSettings) -> None:
        self._settings, outputs = settings, settings.outputs
        self._scorer = UserRecommender(outputs.users) if outputs.users else PinnedModel(snapshot, copy, store)
        self._search = None
        if outputs.search and isinstance(self._scorer, PinnedModel):
            self._search = TableSearch(self._scorer.model, outputs.search)

    def _compute(self, chunk: Chunk) -> tuple[Rows, Computed, Best | None]:
        scorer = self._scorer
        if isinstance(scorer, UserRecommender):
            rows, faults = rows_of(chunk, scorer.known_texts), Faults()
            return rows, Computed({}, faults, 0), scorer.best(rows, faults)
        rows = rows_of(chunk, scorer.model.encoder.known_texts)
        try:
            computed = compute(self._settings.outputs, scorer, rows.columns)
        except InvalidInput as error:
            raise BadFile(f"{rows.file}: {error}") from None
        if self._search is None:
            return rows, computed, None
        (queries,) = (as_floats(x if x.ndim > 1 else x[:, None], "queries", 2) for x in computed.values.values())
        return rows, computed, self._search.best(rows, queries, computed.faults)

    def __call__(self, chunk: Chunk) -> ScoredChunk:
        settings, (rows, (values, faults, unknown_values), best) = self._settings, self._compute(chunk)
        labels = {
            n: _labels(label, rows, faults) for n, label in enumerate(settings.labels) if label.column in rows.extra
        }
        if not settings.keep_going:  # describe only the first
            faults = dict(sorted(faults.items())[:1])
        rejects = rows.rejects + [rows.reject(row, *fault) for row, fault in faults.items()]
        rejects.sort(key=lambda reject: reject.line)
        if rejects and not settings.keep_going:
            raise BadRow(f"{rejects[0].error()} (--rejects FILE sets bad rows aside)")
        kept = {name: self._kept(rows.extra[name]) for name in settings.keep}
        good: Any = slice(None)
        if faults:
            good = np.ones(rows.size, bool)
            good[list(faults)] = False
        if best:
            made = {f.name: pa.array(x, f.type) for f, x in zip(settings.outputs.fields, best.results, strict=True)}
            batch = pa.RecordBatch.from_pydict({name: column.take(best.rows) for name, column in kept.items()} | made)
        else:
            batch = pa.RecordBatch.from_pydict(kept | {name: as_arrow(array) for name, array in values.items()})
            batch = batch.filter(good) if faults else batch
        counts = Counts(
            rows.size - len(faults), len(rejects), rows.skipped, self._count_formulas(batch), unknown_values
        )
        counts.unmatched, counts.first_unmatched = best[2:] if best else (0, "")
        result = ScoredChunk(batch.schema, counts, chunk.fraction_read)
        result.parts["output"] = settings.format.encode(batch, settings.outputs.vectors)
        if rejects:
            result.parts["rejects"] = OutputFormat("parquet").encode(_as_batch(rejects), frozenset())
        unusable = np.zeros(len(batch), bool)
        for number, found in labels.items():
            scores, found = values[settings.outputs.head[settings.labels[number].output].name][good], found[good]
            result.parts |= {
                part: scores[found == label].tobytes() for part, label in zip(label_parts(number), (1, 0), strict=True)
            }
            unusable |= found == NOT_A_LABEL
        counts.not_labels = int(unusable.sum())
        return result

    def _kept(self, column: pa.Array) -> pa.Array:
        return as_text(column) if column.type == RAW_JSON and self._settings.format.kind != "jsonl" else column

    def _count_formulas(self, batch: pa.RecordBatch) -> int:
        if not self._settings.format.separator:
            return 0
        columns = [batch.column(name) for name in (*self._settings.keep, *[ITEM] * bool(self._settings.outputs.search))]
        texts = [as_text(column) for column in columns if not pa.types.is_primitive(column.type)]
        return sum(pc.sum(risky).as_py() for risky in map(formulas, texts) if risky is not None)


def _labels(label: Label, rows: Rows, faults: Faults) -> Array:
    found = parse_labels(rows.extra[label.column])
    for row in np.flatnonzero(found == NOT_A_LABEL).tolist() if label.required else ():
        faults.setdefault(row, (label.column, label_problem(rows.extra[label.column], row)))
    return found


def _as_batch(rejects: Sequence[Reject]) -> pa.RecordBatch:
    columns = zip(*((r.file, r.line, r.column, r.problem, r.text) for r in rejects), strict=True)
    return pa.RecordBatch.from_arrays(list(columns), schema=REJECTS)
