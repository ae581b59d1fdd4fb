"""Proof that an imported model's float form gives what its source gives, and that no row depends on its batch mates.

Random inputs alone would miss what the trained weights happen to hide: a branch whose weights are still zero, a
padding row of zeros, a saturated sigmoid. An update could bring any of those out. So there is a second round, with
other weights and rows, and without the last sigmoid.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from cpu_tbe.embedding.pruning import Pruning
from cpu_tbe.errors import BadId, InvalidInput, shown
from cpu_tbe.graph.definition import MixesSamples
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import Array, Floats, Ints
from cpu_tbe_quant.errors import VerificationError
from cpu_tbe_quant.onnx_import.dataflow import notable_numbers, whole_numbers_near
from cpu_tbe_quant.onnx_import.examples import Examples, joined
from cpu_tbe_quant.onnx_import.features import Features
from cpu_tbe_quant.onnx_import.heads import HeadPlan
from cpu_tbe_quant.onnx_import.reference import Reference, SourceFailed
from cpu_tbe_quant.onnx_import.signature import Samples, Signature, count_of, taken
from cpu_tbe_quant.onnx_import.source import Source
from cpu_tbe_quant.onnx_import.variants import JITTER, jittered, other_rows, other_weights, without_last_squash
from cpu_tbe_quant.precision.rows_read import RowRecorder
from cpu_tbe_quant.precision.sample import Excerpt, Sample
from cpu_tbe_quant.tables.original_table import OriginalTable

Runner: TypeAlias = Callable[[Mapping[str, Array]], Sequence[Any]]  # the source: its inputs -> its outputs, in order
Excerpts: TypeAlias = dict[str, tuple[Ints, Floats]]  # by tensor: some ids, and their rows

_ORDINARY, _UNUSUAL, _FEWEST_COMPARED, _FOR_DRIFT = 51, 96, 8, 512  # rows
_MOST_VALUES = 1 << 24  # of the inputs and the outputs of the rows of one length
_LONGEST = 200
_SHARING = 4  # rows have one value of an input that has no batch axis
# A value may be off by the first, plus the second times the largest of its row's output, plus the third times what
# rounding is seen to do to that output.
_ABSOLUTE, _RELATIVE, _ROUNDINGS = 1e-5, 2e-5, 20
_LOOSEST = 1e-2  # of those allowances, for a row to count


class Mismatch(VerificationError):
    """An imported model that does not give what its source gives."""


@dataclass(frozen=True)
class Module:
    """What the ONNX model was exported from."""

    run: Runner
    example: Mapping[str, Array]
    rounding: float = 0.0  # relative, where it computes in fewer bits than float32


@dataclass
class _Case:
    signature: Signature
    samples: Samples


class Proof:
    def __init__(
        self,
        source: Source,
        gathers: Mapping[str, str],
        plan: HeadPlan,
        features: Features,
        tables: Mapping[str, OriginalTable],
    ) -> None:
        self._source, self._plan, self._features, self._tables = source, plan, features, tables
        self._signature, self._outputs = plan.sizes.signature, plan.sizes.outputs
        # Whatever gather does not become a lookup reads its whole tensor, here as in the head.
        self._lookups = {out: tensor for out, tensor in gathers.items() if tensor in plan.tables}
        self._reference = self._reference_of(source)
        self._numbers = notable_numbers(source, source.nodes)
        self._edges = np.cumsum([0, *(output.width for output in self._outputs.values())])
        self.rows, self._failure = 0, ""

    def _reference_of(self, source: Source) -> Reference:
        return Reference(source, self._signature, self._lookups, list(source.outputs.values()))

    def _batch(self, run: Runner, signature: Signature, samples: Samples) -> Array:
        """The source's outputs side by side for one batch, which repeats its rows if it must be larger."""
        count = count_of(samples)
        size = signature.batch or max(2, count)
        results = run(signature.tensors(taken(samples, np.arange(size) % count)))
        parts = []
        for result, output in zip(results, self._outputs.values(), strict=True):
            if result.size != size * output.width:
                raise SourceFailed(f"an output has shape {list(result.shape)} for {size} rows")
            parts.append(np.moveaxis(np.atleast_1d(result), output.batch_axis, 0).reshape(size, -1)[:count])
        return np.hstack(parts, dtype=np.float64)

    def _in_groups(self, run: Runner, case: _Case, size: int, order: Ints | None = None) -> Array:
        """NaN for the rows of a batch that fails."""
        count, size = count_of(case.samples), min(size, case.signature.batch or size)
        order, found = np.arange(count) if order is None else order, np.full((count, self._edges[-1]), np.nan)
        shared = [case.samples[name].reshape(count, -1) for name in case.signature.shared]
        kinds = np.unique(np.hstack([np.zeros((count, 1)), *shared]), return_inverse=True, axis=0)[1].ravel()
        alike = [order[kinds[order] == kind] for kind in np.unique(kinds)]  # only these can be in one batch
        for rows in (part for each in alike for part in np.split(each, range(size, len(each), size))):
            try:
                found[rows] = self._batch(run, case.signature, taken(case.samples, rows))
            except SourceFailed as error:
                self._failure = str(error)
        return found

    def _columns(self, signature: Signature, samples: Samples) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for column in self._features.columns:
            values = column.of(samples).reshape(count_of(samples), -1)
            values = values.astype(np.int64 if column.kind == "int" else np.float32)
            if offsets := signature.inputs[column.input].offsets:
                columns[column.name] = [
                    bag[:count].tolist() for bag, count in zip(values, samples[offsets], strict=True)
                ]
            else:
                columns[column.name] = values[:, 0] if column.length == 1 else values
        return columns

    def _encoded(self, model: Model, signature: Signature, samples: Samples) -> Batch:
        return model.encode(self._columns(signature, samples), outputs=list(self._outputs))

    def _ours(self, model: Model, batch: Batch) -> Array:
        try:
            outputs = model.run(batch, list(self._outputs), check=False).outputs
        except InvalidInput as error:
            raise Mismatch(f"the converted model fails where its source does not: {error}") from None
        return np.hstack([values.reshape(batch.size, -1) for values in outputs.values()])

    def _examples(self, signature: Signature) -> Examples:
        def accepts(samples: Samples) -> bool:
            case = _Case(signature, samples)
            self._failure = ""
            self._in_groups(self._reference, case, count_of(samples))
            return not self._failure

        return Examples(signature, self._features, self._numbers, self._plan.sizes.filler, accepts)

    def _signatures(self) -> Iterator[Signature]:
        """The usual lengths, the shortest, and the longest that a constant of the graph suggests and that works."""
        yield (usual := self._signature)
        longer = [
            n
            for n in whole_numbers_near([*self._numbers, 20])
            if max(usual.lengths.values(), default=0) < n <= _LONGEST
        ]
        for lengths in ([1], sorted(longer, reverse=True)) if usual.lengths else ():
            for length in lengths:
                signature = replace(usual, lengths=dict.fromkeys(usual.lengths, length))
                try:
                    self._batch(self._reference, signature, signature.filled(2, self._plan.sizes.filler))
                except SourceFailed:
                    continue
                yield signature
                break

    def _taken_by_us(self, signature: Signature, samples: Samples) -> Samples:
        """Without the rows that we refuse aloud, such as a negative id, which ONNX would count from the end."""
        for name in signature.shared:
            samples[name] = samples[name][np.arange(count_of(samples)) // _SHARING * _SHARING]

        def passing(rows: Ints) -> list[int]:
            try:
                self._recorder.run(self._encoded(self._recorder.model, signature, taken(samples, rows)))
            except InvalidInput as error:
                self._failure = str(error)
                if len(rows) > 1:
                    return [row for half in np.array_split(rows, 2) for row in passing(half)]
                return [] if isinstance(error, BadId) else list(rows)
            return list(rows)

        if not (rows := passing(np.arange(count_of(samples)))):
            raise Mismatch(f"the converted model refuses every generated row: {self._failure}")
        return taken(samples, np.array(rows))

    def _count(self, signature: Signature, wanted: int) -> int:
        values = self._edges[-1] + sum(values.size for values in signature.filled(1).values())
        return int(np.clip(_MOST_VALUES // values, 2 * _FEWEST_COMPARED, wanted))

    def _cases(self) -> list[_Case]:
        cases = []
        for signature in self._signatures():
            examples = self._examples(signature)
            parts = [
                examples.ordinary(self._count(signature, _ORDINARY)),
                examples.unusual(self._count(signature, _UNUSUAL)),
            ]
            cases.append(_Case(signature, self._taken_by_us(signature, joined(parts))))
        return cases

    def _example(self, module: Module) -> _Case:
        """All its rows, which the recorder then knows. None may be refused."""
        case = _Case(self._signature, self._signature.samples(module.example))
        try:
            self._recorder.run(self._encoded(self._recorder.model, case.signature, case.samples))
        except InvalidInput as error:
            raise Mismatch(f"the converted model refuses the example: {error}") from None
        return case

    def _compare_example(self, model: Model, module: Module, case: _Case, allowed: Array) -> None:
        """With what the module gives for the example as it came: one batch, in its own types."""
        ours = self._ours(model, self._encoded(model, case.signature, case.samples))
        for (name, output), result, first in zip(
            self._outputs.items(), module.run(module.example), self._edges, strict=False
        ):
            if result.size != len(ours) * output.width:
                raise Mismatch(f"the module's {shown(name)} has shape {list(result.shape)} for {len(ours)} rows")
            expected = np.moveaxis(np.atleast_1d(result), output.batch_axis, 0).reshape(len(ours), -1)
            found, limit = ours[:, first : first + output.width], allowed[:, first : first + output.width]
            if expected.dtype.kind == "f":
                wrong = ~(np.abs(found - expected) <= limit) & np.isfinite(expected).all(axis=1, keepdims=True)
            else:
                wrong = found.astype(object) != expected.astype(object)  # Python compares floats and integers exactly
            for row, at in np.argwhere(wrong)[:1]:
                raise Mismatch(
                    f"on row {row} of the example, {shown(name)} is {found[row, at].item():.9g}, but the module gives "
                    f"{expected[row, at]}"
                )

    def _allowed(self, reference: Reference, excerpts: Excerpts, case: _Case, rounding: float = 0.0) -> Array:
        """What rounding does to each output is measured, by moving every weight and row in its last bits."""
        count, weights, rng = count_of(case.samples), reference.weights, np.random.default_rng(0)
        size = count if np.isfinite(exact := self._in_groups(reference, case, count)).any() else 1
        exact, moved = exact if size == count else self._in_groups(reference, case, 1), []
        for _ in range(3):
            reference.weights = {name: jittered(values, rng) for name, values in weights.items()}
            reference.use_rows({name: (ids, jittered(rows, rng)) for name, (ids, rows) in excerpts.items()})
            moved.append(np.abs(self._in_groups(reference, case, size) - exact))
        reference.weights = weights
        reference.use_rows(excerpts)
        seen = np.maximum(_ROUNDINGS, rounding / JITTER) * np.nan_to_num(np.max(moved, axis=0), posinf=0)
        each = seen + max(_RELATIVE, rounding) * np.nan_to_num(np.abs(exact), posinf=0)
        return np.repeat(_ABSOLUTE + np.maximum.reduceat(each, self._edges[:-1], axis=1), np.diff(self._edges), axis=1)

    def _worst(self, found: Array, expected: Array, allowed: Array) -> tuple[str, float, float] | None:
        excess = np.nan_to_num(np.abs(found - expected) / allowed, nan=np.inf)
        if not excess.size or excess.max() <= 1:
            return None
        row, column = np.unravel_index(excess.argmax(), excess.shape)
        name = list(self._outputs)[int(self._edges.searchsorted(column, "right")) - 1]
        return name, float(found[row, column]), float(expected[row, column])

    def _compare(self, model: Model, run: Runner, case: _Case, allowed: Callable[[_Case], Array], source: str) -> _Case:
        """Returns the rows that count: the source has an answer for them, which rounding does not blur."""
        alone = self._in_groups(run, case, 1)
        valid = np.flatnonzero(np.isfinite(alone).all(axis=1))
        case, alone, count = _Case(case.signature, taken(case.samples, valid)), alone[valid], len(valid)
        if not count:
            return case
        batch, limit = self._encoded(model, case.signature, case.samples), allowed(case)
        first = _Case(case.signature, taken(case.samples, slice(_FEWEST_COMPARED)))
        if not np.allclose(self._in_groups(run, first, 1), alone[:_FEWEST_COMPARED], _RELATIVE, _ABSOLUTE):
            raise VerificationError(
                f"{source} gives different results for the same inputs; it draws random numbers, or keeps a state"
            )
        ours, stable = self._ours(model, batch), np.ones(count, bool)
        for size, order in ((count, None), (5, np.random.default_rng(0).permutation(count))):
            together = self._in_groups(run, case, size, order)
            # A row that we refuse to score, as for a position beyond its list, may do what it likes.
            judged = np.isfinite(ours).all(axis=1) & np.isfinite(together).all(axis=1)
            if worst := self._worst(together[judged], alone[judged], limit[judged]):
                raise MixesSamples(f"a row's {shown(worst[0])} is {worst[2]:.7g} alone, but {worst[1]:.7g} in a batch")
            stable &= ~(np.abs(together - alone) > limit).any(axis=1)
        lone = np.concatenate([self._ours(model, batch.take(np.array([row]))) for row in range(count)])
        for found in (ours, lone):
            if worst := self._worst(found[stable], alone[stable], limit[stable]):
                raise Mismatch(
                    f"on a generated row, {shown(worst[0])} is {worst[1]:.7g}, but {source} gives {worst[2]:.7g}"
                )
        is_telling = (limit <= _LOOSEST * np.maximum(1, np.abs(alone).max(axis=1, keepdims=True))).all(axis=1)
        return _Case(case.signature, taken(case.samples, np.flatnonzero(stable & is_telling)))

    def _in_context(self, model: Model, case: _Case) -> None:
        """With every other column shared by all rows, which compiles to another program."""
        rows = np.arange(min(count_of(case.samples), 20))
        columns = self._columns(case.signature, taken(case.samples, rows))
        in_bags = {name for bag in self._features.bags.values() if bag.weights for name in (bag.ids, bag.weights)}
        shared = [name for name in list(columns)[:-1:2] if name not in in_bags]
        context = {name: columns[name][0] for name in shared}
        repeated = columns | {name: [np.asarray(value).tolist()] * len(rows) for name, value in context.items()}
        try:
            whole = model.encode(repeated, outputs=list(self._outputs))
            expected = self._ours(model, whole)
        except (InvalidInput, Mismatch):  # these values do not go together
            return
        rest = {name: values for name, values in columns.items() if name not in context}
        found = self._ours(model, model.encode(rest, context, list(self._outputs)))
        valid = np.isfinite(expected).all(axis=1)
        limit = 1e-3 * np.abs(expected[valid]).max(initial=1) + np.zeros_like(expected[valid])
        if worst := self._worst(found[valid], expected[valid], limit):
            raise Mismatch(f"with a context, {shown(worst[0])} is {worst[1]:.7g}, but {worst[2]:.7g} without one")

    def _round(
        self, head: Head, reference: Reference, excerpts: Excerpts, cases: Sequence[_Case], source: str
    ) -> tuple[Model, list[_Case]]:
        tables = []
        for tensor, (ids, rows) in excerpts.items():
            table = self._tables[self._plan.tables[tensor]]
            tables.append(Excerpt(table.name, rows, Pruning.from_kept(ids, table.rows)).table())
        model = Model(tables, Definition(self._features.plain, head=head), threads=1)
        reference.use_rows(excerpts)
        compared = [
            self._compare(model, reference, case, lambda case: self._allowed(reference, excerpts, case), source)
            for case in cases
        ]
        return model, compared

    def check(self, head_of: Callable[[Source], Head], module: Module | None) -> None:
        """`head_of` makes the head of the source, or of a variant of it."""
        head = head_of(self._source)
        self._recorder = RowRecorder(self._tables, Definition(self._features.plain, head=head))
        cases, example = self._cases(), module and self._example(module)
        cases += [_Case(example.signature, taken(example.samples, slice(_ORDINARY)))] if example else []
        read = self._recorder.ids()
        excerpts = {
            tensor: (read[table], self._tables[table].rows_at(read[table]))
            for tensor, table in self._plan.tables.items()
        }
        model, compared = self._round(head, self._reference, excerpts, cases, "onnxruntime")
        self.rows = sum(count_of(case.samples) for case in compared)
        if count_of(compared[0].samples) < _FEWEST_COMPARED:
            raise Mismatch(
                f"the source has a finite, steady result for only {count_of(compared[0].samples)} of "
                f"{count_of(cases[0].samples)} generated rows, too few to prove anything. {self._failure}"
            )
        if self._plan.engine.reason is None:
            self._in_context(model, compared[0])
        if module and example:

            def allowed(case: _Case) -> Array:
                return self._allowed(self._reference, excerpts, case, module.rounding)

            counts = [count_of(self._compare(model, module.run, case, allowed, "the module").samples) for case in cases]
            self._compare_example(model, module, example, allowed(example))
            if counts[0] < _FEWEST_COMPARED and module.rounding < _RELATIVE:
                raise Mismatch(f"the module takes too few of the generated rows to prove anything. {self._failure}")
        rng, variant = np.random.default_rng(0), without_last_squash(self._source)
        variant = variant.with_arrays({name: other_weights(x) for name, x in self._reference.weights.items()})
        others = {tensor: (ids, other_rows(rows, rng)) for tensor, (ids, rows) in excerpts.items()}
        self._round(
            head_of(variant), self._reference_of(variant), others, compared[:1], "with other weights, onnxruntime"
        )

    def sample(self) -> Sample:
        """Ordinary rows, on which to measure what an approximation costs."""
        signature = self._signature
        samples = self._examples(signature).ordinary(self._count(signature, _FOR_DRIFT))
        batch = self._encoded(self._recorder.model, signature, self._taken_by_us(signature, samples))
        return Sample([batch], None, self._recorder.ids())
