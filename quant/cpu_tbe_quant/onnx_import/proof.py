"""Proof that an imported model's float form gives what its source gives. It checks the import, and decides nothing.

Random inputs alone would miss what the trained weights happen to hide: a branch whose weights are still zero, a
padding row of zeros, a saturated sigmoid. An update could bring any of those out. So there is a second round, with
other weights and rows, and without the last sigmoid.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import msgspec
import numpy as np

from cpu_tbe.embedding.pruning import Pruning
from cpu_tbe.errors import shown
from cpu_tbe.graph.definition import Graph, MixesSamples
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import Array, Ints
from cpu_tbe_quant.errors import VerificationError
from cpu_tbe_quant.onnx_import.dataflow import notable_numbers, whole_numbers_near
from cpu_tbe_quant.onnx_import.examples import Examples, joined
from cpu_tbe_quant.onnx_import.features import Features
from cpu_tbe_quant.onnx_import.reference import Reference, SourceFailed
from cpu_tbe_quant.onnx_import.signature import Samples, Signature, count_of, taken
from cpu_tbe_quant.onnx_import.sizes import Sizes
from cpu_tbe_quant.onnx_import.source import Source
from cpu_tbe_quant.onnx_import.variants import JITTER, jittered, other_rows, other_weights, without_last_squash
from cpu_tbe_quant.precision.rows_read import RowRecorder
from cpu_tbe_quant.precision.sample import Excerpt, Sample
from cpu_tbe_quant.tables.original_table import OriginalTable

Runner: TypeAlias = Callable[[Mapping[str, Array]], Sequence[Any]]  # the source: its inputs -> its outputs, in order
Excerpts: TypeAlias = dict[str, tuple[Ints, Array]]  # by tensor: some ids, and their rows

_ORDINARY, _UNUSUAL, _FEWEST_COMPARED, _FOR_DRIFT = 51, 96, 8, 512  # rows
_MOST_VALUES = 1 << 24  # of the inputs and the outputs of the rows of one length
_LONGEST, _LONG_BAG, _BATCH = 200, 2048, 16
_SHARING = 4  # rows have one value of an input that has no batch axis
# A float may be off by the first, plus the second times the largest of its row's output, plus the third times what
# rounding is seen to do to that output.
_ABSOLUTE, _RELATIVE, _ROUNDINGS = 1e-5, 2e-5, 20
_LOOSEST = 1e-2  # of those allowances, for a row to count
_WAY_OUT = "So the export or its import is at fault; try another exporter, or name other `outputs` in a config"


@dataclass(frozen=True)
class Module:
    """What the ONNX model was exported from."""

    run: Runner
    example: Mapping[str, Array]
    rounding: float = 0.0  # relative, where it computes in fewer bits than float32


@dataclass(frozen=True)
class _Case:
    signature: Signature
    samples: Samples

    def __len__(self) -> int:
        return count_of(self.samples)

    def __getitem__(self, rows: Array | slice) -> "_Case":
        return _Case(self.signature, taken(self.samples, rows))


class Proof:
    """`tables` go by their tensors. Outputs are compared side by side, with NaN for a row that fails."""

    def __init__(
        self, source: Source, sizes: Sizes, features: Features, tables: Mapping[str, OriginalTable], head: Head
    ) -> None:
        self._source, self._sizes, self._features, self._tables, self._head = source, sizes, features, tables, head
        self._outputs = msgspec.json.decode(head.tensors["graph"].data, type=Graph).outputs
        self._reference = Reference(source, sizes.signature, tables)
        self._recorder = RowRecorder({x.name: x for x in tables.values()}, Definition(features.plain, head=head))
        self._numbers, widths = notable_numbers(source, source.nodes), [x.width for x in sizes.outputs.values()]
        self._edges = np.cumsum([0, *widths])
        self._is_float = np.repeat([x.dtype.startswith("float") for x in sizes.outputs.values()], widths)
        self._dtype = np.float64 if self._is_float.all() else np.longdouble  # which holds any int64
        self.rows, self._failure, self._refusal = 0, "", ""

    def _side_by_side(self, results: Sequence[Array], count: int) -> Array:
        parts = []
        for result, (name, output) in zip(results, self._outputs.items(), strict=True):
            if result.size != count * self._sizes.outputs[name].width:
                raise SourceFailed(f"{shown(name)} has shape {list(result.shape)} for {count} rows")
            parts.append(np.moveaxis(np.atleast_1d(result), output.batch_axis, 0).reshape(count, -1))
        return np.hstack(parts, dtype=self._dtype)

    def _batch(self, run: Runner, case: _Case) -> Array:
        """It repeats its rows if it must be larger, and is halved if it fails."""
        size = case.signature.batch or max(2, len(case))
        try:
            results = run(case.signature.tensors(case[np.arange(size) % len(case)].samples))
            return self._side_by_side(results, size)[: len(case)]
        except SourceFailed as error:
            self._failure, half = str(error), len(case) // 2
        if not half:
            return np.full((1, self._edges[-1]), np.nan, self._dtype)
        return np.vstack([self._batch(run, case[:half]), self._batch(run, case[half:])])

    def _theirs(self, run: Runner, case: _Case) -> Array:
        size, found = case.signature.batch or _BATCH, np.empty((len(case), self._edges[-1]), self._dtype)
        shared = [case.samples[name].reshape(len(case), -1) for name in case.signature.shared]
        kinds = np.unique(np.hstack([np.zeros((len(case), 1)), *shared]), return_inverse=True, axis=0)[1].ravel()
        for alike in (np.flatnonzero(kinds == kind) for kind in np.unique(kinds)):  # only these can be in one batch
            for rows in np.split(alike, range(size, len(alike), size)):
                found[rows] = self._batch(run, case[rows])
        return found

    def _columns(self, case: _Case) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for column in self._features.columns:
            values = column.of(case.samples).reshape(len(case), -1).astype(column.dtype)
            if offsets := case.signature.inputs[column.input].offsets:
                columns[column.name] = [bag[:n].tolist() for bag, n in zip(values, case.samples[offsets], strict=True)]
            else:
                columns[column.name] = values[:, 0] if column.length == values.shape[1] == 1 else values
        return columns

    def _encoded(self, model: Model, case: _Case, shared: Sequence[str] = ()) -> Batch:
        columns = self._columns(case)
        context = {name: columns.pop(name)[0] for name in shared}
        return model.encode(columns, context, list(self._outputs), keep_faults=True)

    def _ours(self, model: Model, case: _Case, shared: Sequence[str] = ()) -> tuple[Array, Array]:
        """Also which rows are taken. Some that ONNX takes are not, such as a negative id."""
        result = model.run(self._encoded(model, case, shared), list(self._outputs), check=False, keep_faults=True)
        is_taken = np.ones(len(case), bool)
        for fault in result.faults:
            is_taken[fault.row], self._refusal = False, str(fault.error())
        return np.hstack([x.reshape(len(case), -1) for x in result.outputs.values()], dtype=self._dtype), is_taken

    def _examples(self, signature: Signature) -> Examples:
        def accepts(samples: Samples) -> bool:
            self._failure = ""
            self._theirs(self._reference, _Case(signature, samples))
            return not self._failure

        return Examples(signature, self._features, self._numbers, self._sizes.filler, accepts)

    def _signatures(self) -> Iterator[Signature]:
        """The usual lengths, the shortest, and the longest that a constant of the graph suggests and that works."""
        yield (usual := self._sizes.signature)
        most = max(usual.lengths.values(), default=0)
        longer = [n for n in whole_numbers_near([*self._numbers, 20]) if most < n <= _LONGEST]
        for lengths in ([1], sorted(longer, reverse=True)) if usual.lengths else ():
            for length in lengths:
                signature, self._failure = replace(usual, lengths=dict.fromkeys(usual.lengths, length)), ""
                self._batch(self._reference, _Case(signature, signature.filled(1, self._sizes.filler)))
                if not self._failure:
                    yield signature
                    break

    def _recorded(self, signature: Signature, samples: Samples) -> _Case:
        """Without the rows that we refuse aloud. The recorder then knows what the others read."""
        for name in signature.shared:
            samples[name] = samples[name][np.arange(count_of(samples)) // _SHARING * _SHARING]
        case = _Case(signature, samples)
        return case[self._ours(self._recorder.model, case)[1]]

    def _count(self, signature: Signature, wanted: int) -> int:
        values = self._edges[-1] + sum(values.size for values in signature.filled(1).values())
        return int(np.clip(_MOST_VALUES // values, 2 * _FEWEST_COMPARED, wanted))

    def _case(self, signature: Signature) -> _Case:
        examples, counts = self._examples(signature), [self._count(signature, n) for n in (_ORDINARY, _UNUSUAL)]
        return self._recorded(signature, joined([examples.ordinary(counts[0]), examples.unusual(counts[1])]))

    def _allowed(self, reference: Reference, excerpts: Excerpts, case: _Case, rounding: float) -> Array:
        """What rounding does to each output is measured, by moving every weight and row in its last bits."""
        exact, weights, rng, moved = self._theirs(reference, case), reference.weights, np.random.default_rng(0), []
        for _ in range(3):
            reference.weights = {name: jittered(values, rng) for name, values in weights.items()}
            reference.use_rows({name: (ids, jittered(rows, rng)) for name, (ids, rows) in excerpts.items()})
            moved.append(np.abs(self._theirs(reference, case) - exact))
        reference.weights = weights
        reference.use_rows(excerpts)
        seen = np.maximum(_ROUNDINGS, rounding / JITTER) * np.nan_to_num(np.max(moved, axis=0), posinf=0)
        each = seen + self._is_float * max(_RELATIVE, rounding) * np.nan_to_num(np.abs(exact), posinf=0)
        return np.repeat(_ABSOLUTE + np.maximum.reduceat(each, self._edges[:-1], axis=1), np.diff(self._edges), axis=1)

    def _compare(
        self,
        model: Model,
        run: Runner,
        case: _Case,
        allowed: Callable[[_Case], Array],
        source: str,
        expected: Any = None,
    ) -> _Case:
        """Returns the rows that count: both have an answer for them, and rounding did not have to excuse it."""
        (ours, is_taken), which = (
            self._ours(model, case),
            "a generated row" if expected is None else "row {} of the example",
        )
        expected = self._theirs(run, case) if expected is None else expected
        is_judged = is_taken & np.isfinite(expected).all(axis=1)
        with np.errstate(invalid="ignore"):
            errors = np.abs(ours - expected)
            usual = _ABSOLUTE + self._is_float * _RELATIVE * np.abs(expected)
        counts = is_judged & (errors <= usual).all(axis=1)
        if len(rows := np.flatnonzero(is_judged & ~counts)):
            limit = allowed(case[rows])
            for at, column in np.argwhere(~(errors[rows] <= limit))[:1]:
                row, name = rows[at], shown(list(self._outputs)[int(self._edges.searchsorted(column, "right")) - 1])
                alone, again = (self._batch(run, case[row : row + 1])[0, column] for _ in range(2))
                found, wanted = (
                    f"{x[row, column]:.8g}" if self._is_float[column] else int(x[row, column]) for x in (ours, expected)
                )
                if abs(alone - again) > limit[at, column]:
                    raise VerificationError(
                        f"{source} varies for the same inputs; it draws random numbers, or keeps a state"
                    )
                if abs(alone - expected[row, column]) > limit[at, column]:
                    raise MixesSamples(f"a row's {name} is {alone:.8g} alone, but {wanted} in a batch")
                raise VerificationError(
                    f"on {which.format(row)}, {name} is {found}, but {source} gives {wanted}. {_WAY_OUT}"
                )
            counts[rows] = (limit <= _LOOSEST * np.maximum(1, np.abs(expected[rows]).max(axis=1, keepdims=True))).all(1)
        return case[counts]

    def _in_context(self, model: Model, case: _Case) -> None:
        """With every other column shared by all rows, which is another plan."""
        together = {name for bag in self._features.bags.values() if bag.weights for name in bag.inputs}
        inputs, case = case.signature.inputs, case[np.arange(min(len(case), _BATCH))]
        shared = [x for x in self._features.columns[:-1:2] if x.name not in together and not inputs[x.input].offsets]
        for column in shared:
            column.of(case.samples)[...] = column.of(case.samples)[0]
        (expected, is_taken), (found, _) = self._ours(model, case), self._ours(model, case, [x.name for x in shared])
        valid = is_taken[:, None] & np.isfinite(expected) & self._is_float
        if not (np.abs(found[valid] - expected[valid]) <= 1e-3 * np.abs(expected[valid]).max(initial=1)).all():
            raise VerificationError("the converted model gives other results with a context than without one")

    def _with_other_lengths(self, model: Model, module: Module, case: _Case) -> None:
        """An EmbeddingBag takes a list of any length, but the rest of the module may have used the example's."""
        inputs, features = case.signature.inputs, self._features.inputs.features
        names = {x for name, bag in self._features.bags.items() if not features[name].length for x in bag.inputs}
        names -= {x for name, bag in self._features.bags.items() if features[name].length for x in bag.inputs}
        names = {name for name in names if isinstance(inputs[name].shape[0], int)}
        for length in (1, _LONG_BAG) if names and len(case) and module.rounding < _RELATIVE else ():
            lists = {name: x[:, np.arange(length) % x.shape[1]] for name, x in case.samples.items() if name in names}
            other = _Case(case.signature, case.samples | lists)[:_FEWEST_COMPARED]
            found, expected = self._ours(model, other)[0], self._theirs(module.run, other)
            if (np.abs(found - expected) > _LOOSEST * (np.abs(expected).max(axis=1, keepdims=True) + _LOOSEST)).any():
                raise VerificationError(
                    f"the module uses the length of {' or '.join(map(shown, sorted(names)))}, which the export fixes "
                    "as in the example. Name that column in `dynamic`"
                )

    def _model(self, head: Head, excerpts: Excerpts) -> Model:
        tables = [
            Excerpt(table.name, rows.astype(np.float32), Pruning.from_kept(ids, table.rows)).table()
            for table, (ids, rows) in zip(self._tables.values(), excerpts.values(), strict=True)
        ]
        return Model(tables, Definition(self._features.plain, head=head), threads=1)

    def _require_enough(self, compared: _Case, source: str) -> None:
        if len(compared) < _FEWEST_COMPARED:
            raise VerificationError(
                f"{source} and the converted model both have a finite, steady result for only {len(compared)} "
                f"generated rows, too few to prove anything. {self._failure or self._refusal}"
            )

    def check(self, module: Module | None) -> None:
        cases = list(filter(None, map(self._case, self._signatures())))
        if not cases:
            raise VerificationError(f"the converted model refuses every generated row: {self._refusal}")
        example = module and _Case(self._sizes.signature, self._sizes.signature.samples(module.example))
        if example and not self._ours(self._recorder.model, example)[1].all():
            raise VerificationError(f"the converted model refuses the example: {self._refusal}")
        read, self._excerpts = self._recorder.ids(), dict[str, tuple[Ints, Array]]()
        for tensor, table in self._tables.items():
            rows = table.rows_at(ids := read[table.name])
            self._excerpts[tensor] = (
                ids,
                table.tensor.rows(ids).reshape(rows.shape) if table.tensor.dtype == "float64" else rows,
            )
        model = self._model(self._head, self._excerpts)
        self._reference.use_rows(self._excerpts)
        allowed = partial(self._allowed, self._reference, self._excerpts, rounding=0.0)
        compared = [self._compare(model, self._reference, case, allowed, "onnxruntime") for case in cases]
        self.rows, self._usual = sum(map(len, compared)), compared[0]
        self._require_enough(self._usual, "onnxruntime")
        self._in_context(model, self._usual)
        if module and example:
            allowed = partial(allowed, rounding=module.rounding)
            compared = [self._compare(model, module.run, case, allowed, "the module") for case in cases]
            try:  # as it came: one batch, in its own types
                expected = self._side_by_side(module.run(module.example), len(example))
            except SourceFailed as error:
                raise VerificationError(f"on the example, the module's {error}") from None
            self._compare(model, module.run, example, allowed, "the module", expected)
            self._with_other_lengths(model, module, compared[0])
            if module.rounding < _RELATIVE:
                self._require_enough(compared[0], "the module")

    def check_variant(self, source: Source, head_of: Callable[[Source], Head]) -> None:
        """The second round. In `source`, no tensor is a copy of a table that the head reads from the table."""
        rng, variant = np.random.default_rng(0), without_last_squash(source)
        variant = variant.with_arrays({name: other_weights(x) for name, x in self._reference.weights.items()})
        others = {
            tensor: (ids, other_rows(rows.astype(np.float32), rng) if source.is_float(tensor) else rows)
            for tensor, (ids, rows) in self._excerpts.items()
        }
        reference = Reference(variant, self._sizes.signature, self._tables)
        reference.use_rows(others)
        allowed = partial(self._allowed, reference, others, rounding=0.0)
        self._compare(
            self._model(head_of(variant), others), reference, self._usual, allowed, "with other weights, onnxruntime"
        )

    def sample(self) -> Sample:
        """Ordinary rows, on which to measure what an approximation costs."""
        signature = self._sizes.signature
        case = self._recorded(signature, self._examples(signature).ordinary(self._count(signature, _FOR_DRIFT)))
        return Sample([self._encoded(self._recorder.model, case)], None, self._recorder.ids())
