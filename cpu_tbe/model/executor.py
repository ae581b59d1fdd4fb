"""The one way to read a model: keys become rows, and then outputs and embeddings are computed, all in one revision."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpu_tbe.embedding.plan import Plan
from cpu_tbe.errors import BadId, InvalidInput
from cpu_tbe.graph.ir.arithmetic import RETRY
from cpu_tbe.graph.network import Network, RequestKind
from cpu_tbe.graph.program import Program, Ran
from cpu_tbe.graph.tracing.trace import values_per_step
from cpu_tbe.inputs.batch import Batch, Fault, by_row
from cpu_tbe.inputs.encoder import Encoder
from cpu_tbe.inputs.padding import Padding
from cpu_tbe.kernels.sequence import TORN, begin_read, end_read
from cpu_tbe.kernels.threads import workers_for
from cpu_tbe.model.embeddings import Embeddings
from cpu_tbe.model.faults import fault_of, not_finite
from cpu_tbe.model.head_versions import HeadVersions
from cpu_tbe.model.requests import NO_HEAD, kind_of
from cpu_tbe.system.arrays import Array, Floats

_TRIES_WITHOUT_THE_LOCK = 2


class Result(NamedTuple):
    outputs: dict[str, Array]  # each [batch], or [batch, k] where k > 1
    embeddings: dict[str, Floats]  # by feature, each [batch, dim]
    revision: int  # that all of it comes from
    unknown_keys: int = 0  # how many took their feature's rule for unknown values
    faults: Sequence[Fault] = ()  # the batch's, with those that its keys and the model's own checks led to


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
        self._head, self._padding, self._lock = head, padding, plan.lock
        self._numbers = {name: number for number, name in enumerate(encoder.config.features)}
        self._keyed = frozenset(self._numbers[name] for name in encoder.key_maps)

    @property
    def head(self) -> HeadVersions:
        if self._head is None:
            raise InvalidInput(NO_HEAD)
        return self._head

    @property
    def network(self) -> Network:
        return self.head.network

    def run(self, batch: Batch, outputs: tuple[str, ...], embeddings: bool, check: bool, keep_faults: bool) -> Result:
        """As `Model.run`. It takes no lock unless writes keep overtaking it."""
        program = self.network.program(kind_of(batch, outputs)) if outputs else None
        counters, read = self._lock.address, None
        for _ in range(_TRIES_WITHOUT_THE_LOCK):
            if (sequence := begin_read(counters)) & 1:
                break
            try:
                read = self._read(batch, program, embeddings or not outputs, keep_faults, sequence)
            except InvalidInput:
                if end_read(counters, sequence) != TORN:  # or else a torn read may have caused it
                    raise
            if read:
                break
        if read is None:
            with self._lock.without_writers():
                read = self._read(batch, program, embeddings or not outputs, keep_faults, begin_read(counters))
                assert read
        result, is_finite = read
        if result.unknown_keys:
            self._encoder.count_unknown(result.unknown_keys)
        if check and not is_finite and (error := not_finite(result.embeddings, result.outputs)):
            raise error
        return result

    def _read(
        self, batch: Batch, program: Program | None, embeddings: bool, keep_faults: bool, sequence: int
    ) -> tuple[Result, bool] | None:
        """And whether all of it is surely finite. None if a write overtook it."""
        unknown_keys, named, is_finite = 0, dict[str, Floats](), True
        if self._keyed and not self._keyed.isdisjoint(batch.features):
            batch = self._encoder.with_rows(batch, keep_faults)
            unknown_keys = batch.unknown_values
        if embeddings:
            named, _, is_finite = self._embeddings.pool(batch)
        if program is None:
            revision = end_read(self._lock.address, sequence)
            return None if revision == TORN else (Result({}, named, revision, unknown_keys, batch.faults), is_finite)
        try:
            ran = self._compute(self._padding.removed_from(batch) if self._padding else batch, program, sequence)
        except BadId:
            if self._padding:
                self._embeddings.check_ids(batch)  # raises too, with the id's position before padding was left out
            raise
        if ran.revision == TORN:
            return None
        faults = self._faults(batch, program, ran, keep_faults) if ran.faults else batch.faults
        return Result(ran.outputs, named, ran.revision, unknown_keys, faults), is_finite and ran.is_finite

    def _compute(self, batch: Batch, program: Program, sequence: int, plain: bool = False) -> Ran:
        rows, threads, head = batch.size, self._threads, self.head
        _, _, weights, network, _ = head.current()
        if network is not head.network:
            program = network.program(kind_of(batch, program.outputs))
        bags = program.shared_bags + (len(batch.features) - program.shared_bags) * rows
        if batch.dense.shape != (rows, len(batch.dense_columns)) or len(batch.offsets) != bags + 1:
            raise InvalidInput(f"the batch's arrays do not fit its {rows} rows")
        workers = 1 if threads == 1 or rows <= 1 else workers_for(self._cost(batch, program)[1], min(threads, rows))
        arrays = batch.ids, batch.offsets, batch.weights, batch.dense
        ran = program.run(weights, arrays, self._plan, sequence, workers, threads, plain)
        if not ran.faults or ran.revision == TORN:
            return ran
        again = [row for row, (problem, _) in ran.faults.items() if problem is RETRY]
        if rows in again:
            return self._compute(batch, program, sequence, plain=True)
        if not again:
            return ran
        other = self._compute(batch.take(np.array(again)), program, sequence, plain=True)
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

    def _cost(self, batch: Batch, program: Program) -> tuple[float, float]:
        lengths = {}
        for given in program.given if self.network.graph.lengths else ():
            if given.length and given.length.name not in lengths:
                offsets = batch.offsets_of(self._numbers[str(given.input.feature)])
                steps = np.diff(offsets) / values_per_step(given.input)
                lengths[given.length.name] = int(np.sqrt(np.mean(steps * steps))) + 1
        return program.cost.nanoseconds(batch.size, lengths)

    def nanoseconds(self, batch: Batch, outputs: tuple[str, ...], as_if_ready: bool) -> float:
        """A rough cost of the head, which is infinite while there is still something to compile."""
        if as_if_ready:
            return sum(self._cost(batch, self.network.program(kind_of(batch, outputs))))
        version = self.head.current_if_ready()
        program = version and version.network.compiled(kind_of(batch, outputs))
        if not version or not program or not program.is_prepared(version.weights, batch.size):
            return math.inf
        return sum(self._cost(batch, program))

    def prepare(self, request: RequestKind, for_every_row: bool = False) -> None:
        """Compile and pack for batches of any size. Rows that attend to nothing have a plan of their own."""
        version = self.head.current()
        program = version.network.program(request)
        for plain in [False, True][: 1 + (for_every_row and program.may_retry)]:
            program.prepare(version.weights, self._threads, plain)
