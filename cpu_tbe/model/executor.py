"""The one way to read a model: keys become rows, and then outputs and embeddings are computed, all in one revision."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from cpu_tbe.embedding.plan import Plan
from cpu_tbe.errors import BadId, InvalidInput
from cpu_tbe.graph import runtime
from cpu_tbe.graph.ir.arithmetic import RETRY
from cpu_tbe.graph.network import RequestKind
from cpu_tbe.graph.program import Program, Ran
from cpu_tbe.graph.tracing.trace import values_per_step
from cpu_tbe.graph.weights import Weights
from cpu_tbe.inputs.batch import Batch, Fault, by_row
from cpu_tbe.inputs.encoder import Encoder
from cpu_tbe.inputs.padding import Padding
from cpu_tbe.kernels.sequence import TORN, begin_read, end_read
from cpu_tbe.kernels.threads import workers_for
from cpu_tbe.model.embeddings import Embeddings
from cpu_tbe.model.faults import fault_of, not_finite
from cpu_tbe.model.head_versions import HeadVersions
from cpu_tbe.model.requests import kind_of, of_head
from cpu_tbe.system.arrays import Array, Floats
from cpu_tbe.system.stages import HEAD, LOOKUP, mark

_TRIES_WITHOUT_THE_LOCK = range(2)


class Result(msgspec.Struct):
    outputs: dict[str, Array]  # each [batch], or [batch, k] where k > 1
    embeddings: dict[str, Floats]  # by feature, each [batch, dim]
    revision: int  # that all of it comes from
    unknown_keys: int = 0  # how many took their feature's rule for unknown values
    faults: Sequence[Fault] = ()  # the batch's, with those that its keys and the model's own checks led to
    is_finite: bool = False  # True where that is certain


class Executor:
    """`head` is None for a model that only has embeddings. `padding` is that of the bags that the head takes pooled."""

    def __init__(
        self,
        encoder: Encoder,
        embeddings: Embeddings,
        plan: Plan,
        threads: int,
        head: HeadVersions | None,
        padding: Padding,
    ) -> None:
        self._encoder, self._embeddings, self._plan, self._threads = encoder, embeddings, plan, threads
        self._head, self._padding, self._lock = head, padding or None, plan.lock
        self._numbers = {name: number for number, name in enumerate(encoder.config.features)}
        self._keyed = frozenset(self._numbers[name] for name in encoder.key_maps)

    def run(
        self,
        batch: Batch,
        outputs: tuple[str, ...],
        embeddings: bool = False,
        check: bool = True,
        keep_faults: bool = False,
    ) -> Result:
        """As `Model.run`. It takes no lock unless writes keep overtaking it."""
        counters, result = self._lock.address, None
        for _ in _TRIES_WITHOUT_THE_LOCK:
            if (sequence := begin_read(counters)) & 1:
                break
            try:
                result = self._read(batch, outputs, embeddings, keep_faults, sequence)
            except InvalidInput:
                if end_read(counters, sequence) != TORN:  # or else a torn read may have caused it
                    raise
            if result is not None:
                break
        if result is None:
            if outputs:  # now, so that no writer waits for that
                version = of_head(self._head).current()
                version.network.program(kind_of(batch, outputs)).prepare(
                    version.weights, self._threads, rows=batch.size
                )
            with self._lock.without_writers():
                result = self._read(batch, outputs, embeddings, keep_faults, begin_read(counters))
                assert result is not None
        if result.unknown_keys:
            self._encoder.count_unknown(result.unknown_keys)
        if check and not result.is_finite and (error := not_finite(result.embeddings, result.outputs)):
            raise error
        return result

    def _read(
        self, batch: Batch, outputs: tuple[str, ...], embeddings: bool, keep_faults: bool, sequence: int
    ) -> Result | None:
        """None if a write overtook it."""
        named: dict[str, Floats] = {}
        unknown_keys, is_finite = 0, True
        if has_keys := self._keyed and not self._keyed.isdisjoint(batch.features):
            mark(LOOKUP)
            batch = self._encoder.with_rows(batch, keep_faults)
            unknown_keys = batch.unknown_values
        if embeddings or not outputs:
            mark(LOOKUP)
            named, revision, is_finite = self._embeddings.pool(batch)
        if not outputs:
            if has_keys:  # without them the pooling was the whole read, and it keeps to one revision by itself
                revision = end_read(self._lock.address, sequence)
            return None if revision == TORN else Result({}, named, revision, unknown_keys, batch.faults, is_finite)
        mark(HEAD)
        version = of_head(self._head).current()
        program, padding = version.network.program(kind_of(batch, outputs)), self._padding
        try:
            ran = self._compute(padding.removed_from(batch) if padding else batch, program, version.weights, sequence)
        except BadId:
            if padding:
                self._embeddings.check_ids(batch)  # raises too, with the id's position before padding was left out
            raise
        if ran.revision == TORN:
            return None
        faults = self._faults(batch, program, ran, keep_faults) if ran.faults else batch.faults
        return Result(ran.outputs, named, ran.revision, unknown_keys, faults, is_finite and ran.is_finite)

    def _compute(self, batch: Batch, program: Program, weights: Weights, sequence: int, plain: bool = False) -> Ran:
        rows, threads = batch.size, self._threads
        bags = program.shared_bags + (len(batch.features) - program.shared_bags) * rows
        if batch.dense.shape != (rows, len(batch.dense_columns)) or len(batch.offsets) != bags + 1:
            raise InvalidInput(f"the batch's arrays do not fit its {rows} rows")
        workers = (1, 1) if threads == 1 else self._workers(batch, program)
        ran = program.run(weights, batch, self._plan, sequence, workers, threads, plain)
        if not ran.faults or ran.revision == TORN:
            return ran
        again = [row for row, (problem, _) in ran.faults.items() if problem is RETRY]
        if rows in again:
            return self._compute(batch, program, weights, sequence, plain=True)
        if not again:
            return ran
        other = self._compute(batch.take(np.array(again)), program, weights, sequence, plain=True)
        for name, values in other.outputs.items():
            ran.outputs[name][again] = values
        faults = {row: fault for row, fault in ran.faults.items() if fault[0] is not RETRY}
        faults |= {[*again, rows][row]: fault for row, fault in other.faults.items()}
        return Ran(ran.outputs, other.revision, False, faults)

    def _faults(self, batch: Batch, program: Program, ran: Ran, keep: bool) -> list[Fault]:
        """Raises for the first that the batch did not have already, unless they are to be kept."""
        known = {fault.row for fault in batch.faults}
        limits = {table.name: table.rows for table in self._plan.tables}
        found = []
        for row, (problem, value) in sorted(ran.faults.items()):
            if row not in known:
                found.append(fault := fault_of(problem, value, batch, row, program.given, self._numbers, limits))
                if not keep or fault.shared:
                    raise fault.error()
        return by_row(batch.faults, found)

    def _workers(self, batch: Batch, program: Program) -> tuple[int, int]:
        """For the context, and for the rows."""
        _, row, shared, lone = self._cost(batch, program)
        of_rows = lone // 2 if batch.size == 1 else row * batch.size
        return workers_for(shared // 2, self._threads), workers_for(of_rows, self._threads)

    def _nanoseconds(self, batch: Batch, program: Program) -> int:
        shared, row, *_ = self._cost(batch, program)
        return shared + batch.size * row

    def _cost(self, batch: Batch, program: Program) -> list[int]:
        if program.fixed_cost:
            return program.fixed_cost
        lengths = {}
        for given in program.given:
            if given.length and given.length.name not in lengths:
                offsets = batch.offsets_of(self._numbers[str(given.input.feature)])
                steps = np.diff(offsets) / values_per_step(given.input)
                lengths[given.length.name] = int(np.sqrt(np.mean(steps * steps))) + 1
        return program.cost.nanoseconds(lengths)

    def nanoseconds(self, batch: Batch, outputs: tuple[str, ...], as_if_ready: bool) -> float:
        """A rough cost of the head, which is infinite while there is still something to compile."""
        if as_if_ready:
            return self._nanoseconds(batch, of_head(self._head).network.program(kind_of(batch, outputs)))
        version = of_head(self._head).current_if_ready()
        program = version and version.network.compiled(kind_of(batch, outputs))
        if not version or not program or not program.is_prepared(version.weights, batch.size):
            return math.inf
        return self._nanoseconds(batch, program)

    def prepare(self, request: RequestKind, for_every_row: bool = False) -> None:
        """Compile and pack for batches of any size. Rows that attend to nothing have a plan of their own."""
        version = of_head(self._head).current()
        program = version.network.program(request)
        runtime.run.warm(self._threads)
        for plain in [False, True][: 1 + (for_every_row and program.may_retry)]:
            program.prepare(version.weights, self._threads, plain)
