"""One run of `cpu-tbe score`: checks, the engine's results into a draft, and the finished files."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import DTypeLike

import cpu_tbe
from cpu_tbe.backends.choose import StoreOptions
from cpu_tbe.backends.ssd import parse_storage
from cpu_tbe.batch.draft import Draft, JobError
from cpu_tbe.batch.for_users import Users
from cpu_tbe.batch.local import ScoredChunks, Work
from cpu_tbe.batch.metrics import USUAL_LABEL, auc_of_classes, log_loss_of_classes
from cpu_tbe.batch.outputs import Outputs, split_pair
from cpu_tbe.batch.recommending import TopK
from cpu_tbe.batch.scorer import REJECTS, Counts, Label, OutputSettings, label_parts
from cpu_tbe.datafiles.destination import Destination
from cpu_tbe.datafiles.folders import find_sources
from cpu_tbe.datafiles.reading import data_files
from cpu_tbe.datafiles.rows import BadFile, ReadOptions, WantedColumns
from cpu_tbe.datafiles.sources import Source
from cpu_tbe.datafiles.writing import flat_names, spooled, write_parquet
from cpu_tbe.errors import InvalidInput, printable, shown
from cpu_tbe.recommender.config import is_recommender
from cpu_tbe.snapshot.root import Root

Watcher = Callable[[float | None, int], None]  # takes the fraction done, if the input's size is known, and the rows


@dataclass(frozen=True)
class JobOptions:
    """The arguments of `cpu-tbe score` that do not depend on the engine."""

    model: Path
    input: str
    output: str
    keep: Sequence[str] = ()
    emit: str | None = None
    features: Sequence[str] = ()
    score_name: str = "score"
    label: str | None = None
    rejects: str | None = None
    output_format: str | None = None
    escape_formulas: bool = True
    resume: bool = False
    ignore_table_log: bool = False
    ssd: Sequence[str] = ()
    ray_shards: str | None = None
    reading: ReadOptions = field(default_factory=ReadOptions)
    model_outputs: Sequence[str] = ()
    output_labels: Sequence[str] = ()
    search: TopK | None = None


@dataclass(frozen=True)
class Measures:
    """Of one output, over the rows that have a label for it."""

    rows: int
    auc: float | None
    log_loss: float | None


@dataclass(frozen=True)
class Summary:
    snapshot: Path
    counts: Counts
    resumed_rows: int
    measures: dict[str, Measures]  # by output
    has_one_output: bool
    left_out: list[str]  # the files that are not data


class Job:
    def __init__(self, options: JobOptions) -> None:
        self._resume = options.resume
        users = None
        if is_recommender(options.model):
            if options.emit or options.features or options.model_outputs or options.ssd or options.ray_shards:
                raise InvalidInput("a recommender takes no --emit, --feature, --model-output, --ssd or --ray-shards")
            users = Users.of(options.model, options.search or TopK(""))
        snapshot = [*users.snapshots.values()][-1] if users else Root(options.model).newest()
        store = StoreOptions(parse_storage(options.ssd), ray_address=options.ray_shards, await_restarts=True)
        sources = find_sources(options.input, options.ignore_table_log)
        if users:
            outputs = Outputs.for_users(users, options.score_name)
        elif options.search is None:
            outputs = Outputs.of(snapshot, options.emit, options.features, options.score_name, options.model_outputs)
        elif options.emit or options.features:
            raise InvalidInput("--search writes items and their scores, so it takes no --emit or --feature")
        else:
            outputs = Outputs.to_search(snapshot, options.search, options.score_name, options.model_outputs)
        labels = _labels(options, outputs)
        self._output = Destination.of(options.output, options.output_format, options.escape_formulas)
        self._rejects = Destination.of(options.rejects, None, True) if options.rejects else None
        for target in filter(None, (self._output, self._rejects)):
            target.refuse_overwrite([*sources, *(users.sources if users else ())], snapshot.folder)
        if self._rejects and self._rejects.path == self._output.path:
            raise InvalidInput("the rejects and the output need a file each")
        self._resumable = not self._output.is_stream and all(source.size is not None for source in sources)
        if options.resume and not self._resumable:
            raise InvalidInput("--resume needs files to read and to write, not standard input or output or a pipe")
        keep = tuple(dict.fromkeys(options.keep))
        settings = OutputSettings(outputs, self._output.format, keep, labels, self._rejects is not None)
        schema = settings.empty_schema()
        names = Counter(flat_names(schema, outputs.vectors) if settings.format.separator else schema.names)
        if twice := [name for name, count in names.items() if count > 1]:
            flag = (
                "--score-name renames the scores"
                if len(outputs.head) == 1
                else "--model-output OUTPUT=COLUMN renames one"
            )
            advice = f"; {flag}" * bool(outputs.head and (not outputs.search or twice[0] == options.score_name))
            raise InvalidInput(f"the output would have two columns named {shown(twice[0])}{advice}")
        extra = (*keep, *(label.column for label in labels if label.required))
        extra += (options.search.exclude,) if options.search and options.search.exclude else ()
        optional = tuple(label.column for label in labels if not label.required)
        wanted = WantedColumns(outputs.config, extra, optional, outputs.rows_per_chunk)
        files = data_files(sources, wanted, options.reading)
        self._work, read = Work(snapshot, store, settings, files, wanted, options.reading), {f.name for f in files}
        self._left_out = [source.name for source in sources if source.name not in read]

    def run(self, engine: Callable[[Work], ScoredChunks], watch: Watcher = lambda share, rows: None) -> Summary:
        try:
            return self._run(engine, watch)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            places = [str(target.path or "standard output") for target in (self._output, self._rejects) if target]
            places += [f"the temporary folder {tempfile.gettempdir()}"] * self._output.is_stream
            raise JobError(
                f"cannot write {printable(' or '.join(places))}: {os.strerror(error.errno)}; make room, and run the "
                f"command again{' with --resume' * self._resumable}"
            ) from None

    def _run(self, engine: Callable[[Work], ScoredChunks], watch: Watcher) -> Summary:
        with contextlib.ExitStack() as cleanup:
            for target in (self._output, self._rejects):
                if target and target.path:
                    target.path.parent.mkdir(parents=True, exist_ok=True)
            if self._output.path is None or self._output.is_stream:
                folder = Path(tempfile.mkdtemp(prefix="cpu-tbe-"))
            else:
                folder = self._output.path.with_name(f".{self._output.path.name}.partial")
            labels = self._work.settings.labels
            parts = [part for number in range(len(labels)) for part in label_parts(number)]
            draft = cleanup.enter_context(Draft(folder, self._identity(), parts, self._resume, self._resumable))
            progress, resumed_rows = draft.progress, draft.progress.counts.scored
            if progress.counts.rejected and not self._rejects:
                raise JobError("cannot resume without --rejects: the job has already set rows aside")
            write: Callable[[bytes], object] = lambda data: draft.append("output", data)  # noqa: E731
            if self._output.is_stream and self._output.format.kind != "parquet":
                write = cleanup.enter_context(self._output.stream()).write
            work = replace(self._work, done=(progress.source, progress.chunks))
            schema = self._collect(cleanup.enter_context(contextlib.closing(engine(work))), draft, write, watch)
            self._check_inputs_unchanged()
            pa.default_memory_pool().release_unused()
            head = self._work.settings.outputs.head
            measures = {x.output: _measure(draft, number, head[x.output].dtype) for number, x in enumerate(labels)}
            self._finish(draft, schema)
        has_one_output = len(head) == 1
        return Summary(
            self._work.snapshot.folder, progress.counts, resumed_rows, measures, has_one_output, self._left_out
        )

    def _identity(self) -> dict[str, str]:
        work = self._work
        parts = {
            "version of cpu-tbe": cpu_tbe.__version__ + pa.__version__,
            "snapshot": work.snapshot.manifest.digest,
            "input": [(source.path, source.size, source.modified) for source in work.sources],
            "options": (replace(work.settings, keep_going=False), work.options),
        }
        return {name: xxhash.xxh3_128_hexdigest(ascii(value).encode()) for name, value in parts.items()}

    def _collect(
        self, results: ScoredChunks, draft: Draft, write: Callable[[bytes], object], watch: Watcher
    ) -> pa.Schema:
        progress, settings, sources = draft.progress, self._work.settings, self._work.sources
        schema = pa.ipc.read_schema(pa.py_buffer(progress.schema)) if progress.schema else settings.empty_schema()
        starts = np.cumsum([0, *(source.size or 0 for source in sources)]).tolist()
        header = b"" if progress.sizes else settings.format.header(schema, settings.outputs.vectors)
        for number, result in results:
            if not progress.counts.scored:
                schema, progress.schema = result.schema, result.schema.serialize().to_pybytes()
            elif result.counts.scored and settings.format.kind == "parquet" and result.schema != schema:
                schema = _common_schema(schema, result.schema, sources[number])
                progress.schema = schema.serialize().to_pybytes()
            write(header + result.parts.pop("output"))
            header = b""
            for name, data in result.parts.items():
                draft.append(name, data)
            progress.chunks = progress.chunks + 1 if number == progress.source else 1
            progress.source = number
            progress.counts.add(result.counts)
            draft.checkpoint_if_due()
            position = starts[number] + result.fraction_read * (sources[number].size or 0)
            watch(position / starts[-1] if starts[-1] else None, progress.counts.scored + progress.counts.rejected)
        write(header)
        return schema

    def _check_inputs_unchanged(self) -> None:
        for source in self._work.sources:
            if source.has_changed():
                raise BadFile(f"{source.name} changed while it was being read")

    def _finish(self, draft: Draft, schema: pa.Schema) -> None:
        snapshot, files = self._work.snapshot, []
        if self._rejects:
            format, finished = self._rejects.format, draft.folder / "rejects.finished"
            if format.kind == "parquet":
                write_parquet(spooled(draft.path("rejects")), REJECTS, finished, frozenset())
            else:
                with finished.open("wb") as file:
                    file.write(format.header(REJECTS, frozenset()))
                    file.writelines(format.encode(batch, frozenset()) for batch in spooled(draft.path("rejects")))
            files.append((finished, self._rejects))
        if self._output.format.kind == "parquet":
            record = {
                "cpu_tbe.format_version": "1",
                "cpu_tbe.version": cpu_tbe.__version__,
                "cpu_tbe.snapshot": str(snapshot.folder).encode(errors="backslashreplace"),
                "cpu_tbe.snapshot_digest": snapshot.manifest.digest,
            }
            finished = draft.folder / "output.finished"
            made = self._work.settings.outputs.fields
            floats = frozenset(
                column.name for column in made if pa.types.is_floating(column.type) or column.type.num_fields
            )
            write_parquet(spooled(draft.path("output")), schema.with_metadata(record), finished, floats)
            files.append((finished, self._output))
        elif not self._output.is_stream:
            files.append((draft.path("output"), self._output))
        for finished, target in files:
            if target.is_stream:
                with finished.open("rb") as content, target.stream() as stream:
                    shutil.copyfileobj(content, stream)
        draft.publish([(finished, target.path) for finished, target in files if target.path and not target.is_stream])


def _common_schema(schema: pa.Schema, other: pa.Schema, source: Source) -> pa.Schema:
    """Types that hold both files' kept values exactly: wider integers or text, never floats for integers."""
    for ours, theirs in zip(schema, other, strict=True):
        kinds = (ours.type, theirs.type)
        is_text = all(kind in (pa.string(), pa.large_string()) for kind in kinds)
        if not (kinds[0] == kinds[1] or pa.null() in kinds or is_text or all(map(pa.types.is_signed_integer, kinds))):
            raise BadFile(
                f"{source.name}: kept column {shown(ours.name)} is {theirs.type} here but {ours.type} in earlier "
                "files, and a Parquet column has one type; write CSV or JSON Lines, or score the files apart"
            )
    return pa.unify_schemas([schema, other], promote_options="permissive")


def _labels(options: JobOptions, outputs: Outputs) -> tuple[Label, ...]:
    scores, columns = outputs.scores, {}
    if (options.label or options.output_labels) and not scores:
        raise InvalidInput("a label measures scores, and this job emits only vectors, integers or booleans")
    if options.label:
        if len(scores) > 1 and options.label not in scores:
            raise InvalidInput(f"--label could measure any of {shown(scores)}; give --output-label OUTPUT=COLUMN")
        columns[options.label if options.label in scores else scores[0]] = options.label
    for text in options.output_labels:
        output, column = split_pair(text, scores)
        if output in columns:
            raise InvalidInput(f"output {output!r} is given two labels")
        columns[output] = column or output
    if not columns and len(scores) == 1:
        return (Label(scores[0], USUAL_LABEL, required=False),)
    return tuple(Label(output, column, required=True) for output, column in columns.items())


def _measure(draft: Draft, number: int, dtype: DTypeLike) -> Measures:
    classes = [np.fromfile(draft.path(name), dtype) for name in label_parts(number)]
    return Measures(sum(map(len, classes)), auc_of_classes(*classes), log_loss_of_classes(*classes))
