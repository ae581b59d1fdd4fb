"""From a batch to a head's outputs: choosing its programs, and running them a few megabytes of rows at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from cpu_tbe.codegen.jit import warm
from cpu_tbe.embedding.plan import Plan
from cpu_tbe.errors import BadValue, InvalidInput, unknown
from cpu_tbe.graph.definition import Input
from cpu_tbe.graph.kernels.base import BLOCK
from cpu_tbe.graph.lookups import RequestKind, Sources, warm_lookups
from cpu_tbe.graph.network import Network
from cpu_tbe.graph.one_call import GIVE_UP, fetch_and_run
from cpu_tbe.graph.program import Program
from cpu_tbe.graph.weights import Weights
from cpu_tbe.inputs.batch import Batch, Fault
from cpu_tbe.model.head_versions import HeadVersions
from cpu_tbe.system.arrays import Array, Floats, Ints

_FEW_IDS = 4096
_ONNX_NANOSECONDS = 100_000  # for a call; and as a guess, for each sample
_NANOSECONDS_PER_LENGTH = 100_000  # to pick out the samples of one length among several


class LengthGroup(NamedTuple):
    """Samples that one program runs together."""

    rows: Ints | None  # None: the whole batch
    request: RequestKind


class NeededProgram(NamedTuple):
    longest: int  # of its lengths that vary, or 0
    prepare: Callable[[], None]  # compiles it for batches of any size, unless that is done


class HeadRunner:
    def __init__(self, network: Network, versions: HeadVersions, sources: Sources, plan: Plan, threads: int) -> None:
        self.network, self.versions = network, versions
        self._plan, self._threads, self._names = plan, threads, sources.features
        self._all_here = type(plan) is Plan and not network.onnx  # tables in memory, and native code
        self._numbers = {name: number for number, name in enumerate(sources.features)}
        self._raw = [input for input in network.graph.inputs if input.kind != "pooled"] if network.onnx else []
        # The inputs whose length varies: each one's feature, the length's name, and its values for each step.
        self._sequences = [
            (self._numbers[str(input.feature)], size, math.prod(n for n in input.shape if isinstance(n, int)))
            for input in network.graph.inputs
            for size in input.shape
            if isinstance(size, str)
        ]

    @property
    def has_sequences(self) -> bool:
        """Whether some input's length varies."""
        return bool(self._sequences)

    def check_names(self, outputs: Sequence[str]) -> None:
        for name in outputs:
            if name not in self.network.widths:
                raise unknown("output", name, self.network.widths)

    def needs(self, outputs: Sequence[str]) -> tuple[set[int], set[int]]:
        """The features and the dense columns whose values the outputs depend on."""
        inputs = self.network.inputs_for(outputs)
        features = {self._numbers[input.feature] for input in inputs if isinstance(input.feature, str)}
        return features, {input.feature for input in inputs if isinstance(input.feature, int)}

    def _lengths(self, batch: Batch) -> tuple[dict[str, Ints], list[Fault]]:
        """Each row's sequence lengths, and the rows whose columns disagree about one."""
        lengths: dict[str, Ints] = {}
        first_column, faults = dict[str, str](), dict[int, Fault]()
        for feature, name, step in self._sequences:
            if feature in batch.features:
                column, counts = self._names[feature], np.broadcast_to(np.diff(batch.offsets_of(feature)), batch.size)
                known, first = lengths.setdefault(name, counts // step), first_column.setdefault(name, column)
                for row in np.flatnonzero((counts != known * step) | (counts == 0)).tolist():
                    wanted = (
                        f"{known[row] * step}, to match {first!r}"
                        if first != column
                        else f"a multiple of {step}"
                        if step > 1
                        else "one or more"
                    )
                    faults[row] = Fault(
                        row, column, f"it has {counts[row]} values, and the model takes {wanted}", InvalidInput
                    )
        return lengths, [faults[row] for row in sorted(faults)]

    def length_faults(self, batch: Batch) -> list[Fault]:
        return self._lengths(batch)[1] if self._sequences else []

    def groups(self, batch: Batch, outputs: tuple[str, ...]) -> list[LengthGroup]:
        """The samples of each length. Rows with faults are left out where lengths vary."""
        if not self._sequences:
            return [LengthGroup(None, RequestKind(batch.features, batch.shared, batch.dense_columns, (), outputs))]
        if not batch.faults and (common := self._common_lengths(batch)) is not None:
            return [LengthGroup(None, RequestKind(batch.features, batch.shared, batch.dense_columns, common, outputs))]
        (lengths, faults), skipped = self._lengths(batch), {fault.row for fault in batch.faults}
        for fault in faults:
            if fault.row not in skipped:
                raise fault.error()
        rows = np.setdiff1d(np.arange(batch.size), list(skipped)) if skipped else np.arange(batch.size)
        if not len(rows):
            return []
        kinds = np.zeros(len(rows), np.int64)
        for length in lengths.values():
            kinds = np.unique(kinds * (length.max() + 1) + length[rows], return_inverse=True)[1]
        request = RequestKind(batch.features, batch.shared, batch.dense_columns, (), outputs)
        return [
            LengthGroup(
                group, request._replace(lengths=tuple((name, int(each[group[0]])) for name, each in lengths.items()))
            )
            for group in np.split(rows[kinds.argsort(kind="stable")], np.bincount(kinds).cumsum()[:-1])
        ]

    def _common_lengths(self, batch: Batch) -> tuple[tuple[str, int], ...] | None:
        """If all rows have the same lengths, and sound ones, as most requests do."""
        lengths: dict[str, int] = {}
        for feature, name, step in self._sequences:
            if feature in batch.features:
                offsets = batch.offsets_of(feature)
                count = int(offsets[-1] - offsets[0]) // max(1, len(offsets) - 1)
                if not count or count != lengths.setdefault(name, count // step) * step:
                    return None
                if len(offsets) > 2 and (offsets[1:] - offsets[:-1] != count).any():
                    return None
        return tuple(lengths.items())

    def one_program(self, batch: Batch, outputs: tuple[str, ...]) -> Program | None:
        """If the whole batch can run at once."""
        request = (batch.features, batch.shared, batch.dense_columns, (), outputs)  # a plain tuple is faster
        if self._sequences or not (program := self.network.compiled(cast(RequestKind, request))):
            groups = self.groups(batch, outputs)
            if len(groups) != 1 or groups[0].rows is not None:
                return None
            program = self.network.program(groups[0].request)
        return program if batch.size <= program.rows_at_once else None

    def pieces(self, batch: Batch, groups: Sequence[LengthGroup]) -> Iterator[tuple[Ints | slice, Batch, Program]]:
        for rows, request in groups:
            program = self.network.program(request)
            step = program.rows_at_once
            if rows is None and batch.size <= step:
                yield slice(None), batch, program
                continue
            rows = np.arange(batch.size) if rows is None else rows
            yield from (
                (rows[at : at + step], batch.take(rows[at : at + step]), program) for at in range(0, len(rows), step)
            )

    def in_one_call(self, program: Program, weights: Weights, batch: Batch) -> tuple[Floats, int] | None:
        """The outputs side by side, all finite, and their revision. None if it takes `fetch` and `compute`."""
        plan, rows, lookups = self._plan, batch.size, program.lookups
        if rows > BLOCK or len(batch.ids) > _FEW_IDS or not self._all_here or not plan.tuner.can_skip_notice():
            return None
        lookups.check_shapes(rows, batch.offsets, batch.dense)
        out = np.empty((rows, program.width), np.float32)
        sources, instructions, sizes = lookups.arguments
        revision = fetch_and_run(
            plan.descriptors, plan.lock.address, sources, instructions, sizes, *program.arguments(weights, rows),
            batch.ids, batch.offsets, batch.weights, batch.dense, out,
        )  # fmt: skip
        return None if revision == GIVE_UP else (out, revision)

    def fetch(self, program: Program, batch: Batch) -> tuple[Floats, Floats, int]:
        """The rows that the program reads, the floats that it is given, and the revision of the rows."""
        call, floats = program.lookups.call(batch.size, batch.ids, batch.offsets, batch.weights, batch.dense)
        pooled = self._plan.new_output(1, program.pooled_sizes[0] + batch.size * program.pooled_sizes[1])
        return pooled[0], floats, self._plan.run(*call, pooled) if pooled.size else self._plan.lock.revision

    def compute(
        self, program: Program, weights: Weights, batch: Batch, outputs: Sequence[str], pooled: Floats, floats: Floats
    ) -> tuple[Floats, int]:
        """The outputs side by side, and the first row that has one that is not finite, or -1."""
        raw = {input.name: self._raw_values(input, batch) for input in self._raw}
        return self.network.finish(program, weights, self._threads, outputs, batch.size, pooled, floats, raw)

    def _raw_values(self, input: Input, batch: Batch) -> Array:
        """[rows, 1, *a sample's shape], for onnxruntime."""
        shape = [-1 if isinstance(size, str) else size for size in input.shape]
        if isinstance(input.feature, int):
            return batch.dense[:, batch.dense_columns.index(input.feature)].reshape(batch.size, 1, *shape)
        offsets = batch.offsets_of(self._numbers[input.feature])
        if -1 not in shape and (wrong := (offsets[1:] - offsets[:-1] != math.prod(shape)).nonzero()[0]).size:
            raise InvalidInput(
                f"column {input.feature!r}, row {wrong[0]}: the model takes exactly {math.prod(shape)} values"
            )
        values: Array = batch.ids[offsets[0] : offsets[-1]].reshape(len(offsets) - 1, 1, *shape)
        values = values.astype(np.int32).view(np.float32) if input.kind == "float" else values
        return values if len(values) == batch.size else np.broadcast_to(values, (batch.size, *values.shape[1:]))

    def split(self, values: Floats, outputs: Sequence[str]) -> dict[str, Floats]:
        """Each is [batch], or [batch, k] where k > 1."""
        widths, named, start = self.network.widths, {}, 0
        for name in outputs:
            part = values[:, start] if widths[name] == 1 else values[:, start : start + widths[name]]
            named[name], start = part if len(outputs) == 1 else np.ascontiguousarray(part), start + widths[name]
        return named

    def nanoseconds(self, batch: Batch, outputs: tuple[str, ...]) -> float:
        """A rough cost, which is infinite while there is still something to compile."""
        request = cast(RequestKind, (batch.features, batch.shared, batch.dense_columns, (), outputs))
        try:
            groups = self.groups(batch, outputs) if self._sequences else [(None, request)]
        except InvalidInput:
            return 0.0
        if (version := self.versions.current_if_ready()) is None:
            return math.inf
        total = _ONNX_NANOSECONDS * (len(groups) + batch.size / BLOCK) if self.network.onnx else 0.0
        for rows, request in groups:
            program = self.network.compiled(request)
            size = batch.size if rows is None else len(rows)
            if program is None or not program.is_prepared(version.weights, size):
                return math.inf
            total += program.shared_nanoseconds + size * program.nanoseconds
        return total + _NANOSECONDS_PER_LENGTH * (len(groups) - 1)

    def programs_for(self, batch: Batch, outputs: tuple[str, ...]) -> list[NeededProgram]:
        return [
            NeededProgram(max(dict(request.lengths).values(), default=0), partial(self._prepare, request))
            for _, request in self.groups(batch, outputs)
        ]

    def _prepare(self, request: RequestKind) -> None:
        self.network.program(request).prepare(self.versions.current().weights, self._threads)

    def warm(self, request: RequestKind) -> None:
        warm_lookups()
        warm(*[fetch_and_run] * self._all_here)
        request = request._replace(
            lengths=tuple(
                (name, self.network.graph.lengths[name])
                for name in dict.fromkeys(name for _, name, _ in self._sequences)
            )
        )
        self.network.usual = request
        self._prepare(request)
        if self.network.onnx:
            self.network.onnx.session(self.versions.current().weights, self._threads)


def overflow(row: int, what: str) -> BadValue:
    """Finite inputs and weights can still overflow float32 on the way."""
    return BadValue(f"row {row}: the {what} overflows float32")


def first_not_finite(named: Mapping[str, Floats]) -> tuple[int, str] | None:
    bad = [(int(np.argwhere(~np.isfinite(x))[0, 0]), name) for name, x in named.items() if not np.isfinite(x).all()]
    return min(bad, default=None)
