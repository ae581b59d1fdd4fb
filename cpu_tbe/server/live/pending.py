"""An update on its way to the log: checked and quantized by its caller's thread, then judged against the history."""

import time

import numpy as np
import xxhash

from cpu_tbe import updates
from cpu_tbe.arrays import UINT8, as_count
from cpu_tbe.errors import Error, InvalidInput, shown
from cpu_tbe.model.model import Model
from cpu_tbe.model.root import MAX_NUMBER
from cpu_tbe.server.live.errors import OutOfTurn, RevisionMismatch, WrongBase
from cpu_tbe.server.live.exports import exported_digest
from cpu_tbe.server.live.history import History
from cpu_tbe.server.live.interface import Change, Updated
from cpu_tbe.server.live.positions import position_at
from cpu_tbe.server.live.weights import Weights
from cpu_tbe.store.delta import Delta, read_delta, wire_rows
from cpu_tbe.store.update_log import Entry, Record, Rows
from cpu_tbe.stream import PRODUCER, Position
from cpu_tbe.table import check_name


def check_revision(expected: int | None, revision: int) -> None:
    if expected is not None and as_count(expected, "if_revision", 0, MAX_NUMBER) != revision:
        raise RevisionMismatch(f"if_revision is {expected}, but the model is at revision {revision}")


def _content_hash(delta: Delta) -> str:
    """The same for the same rows, whether they come as JSON or binary and in whatever order of tables."""
    digest = xxhash.xxh3_128()
    for name in sorted(delta.tables):
        ids, rows = delta.tables[name][0], wire_rows(name, delta.tables[name][1])
        digest.update(ascii((name, len(ids), rows.shape, rows.dtype.name)).encode())
        digest.update(ids.astype(np.int64, copy=False).data)
        digest.update(rows.reshape(-1).data)
    return digest.hexdigest()


class Pending:
    def __init__(self, change: Change, producer: str | None, sequence: int | None, if_revision: int | None) -> None:
        if (producer is None) != (sequence is None):
            raise InvalidInput("producer and sequence go together; give both or neither")
        self.producer = None if producer is None else check_name("producer", producer)
        self.sequence = as_count(0 if sequence is None else sequence, "sequence", 0, MAX_NUMBER)
        self.if_revision = if_revision
        binary = isinstance(change, bytes | bytearray | memoryview)
        self.delta = read_delta(np.frombuffer(change, UINT8)) if binary else Delta.of(change)  # type: ignore[arg-type]
        self.content = _content_hash(self.delta) if producer else ""
        self.position: Position | None = None  # of the entry that it is, in a stream
        self.after = ""  # the token of the entry before it
        self.outcome: Updated | BaseException | None = None
        self.prepared: list[updates.TableUpdate] = []
        self._rows: list[Rows] = []
        self._prepared_for: Model | None = None

    def _prepare(self, model: Model) -> None:
        """Fit the rows to the model's tables, unless that is done."""
        if self._prepared_for is model:
            return
        tables = model.tbe.tables
        for name, format in self.delta.formats.items():
            if name in tables and tables[name].format != format:
                raise InvalidInput(f"table {name!r} is {tables[name].format}, but the delta's rows are {shown(format)}")
        for name, rule in self.delta.id_rules.items():
            model.id_rules.check(name, self.delta.tables[name][0].astype(np.int64, copy=False), rule)
        self.prepared = updates.prepare(tables, self.delta.tables)
        # Pruned rows are logged too, for a replay onto a snapshot that keeps them.
        self._rows = [
            Rows(own.table.name, own.table.format, own.table.dim, own.ids, own.packed_by_id)
            for own in self.prepared
            if len(own.ids)
        ]
        self._prepared_for = model

    def try_to_prepare(self, model: Model) -> None:
        """A refusal is left for the commit to repeat: a retry is a duplicate even if it no longer fits."""
        try:
            self._prepare(model)
        except Error:
            self._prepared_for = None

    def admit(self, history: History, tip: Entry, weights: Weights) -> Record | None:
        """Its record as the update that follows `tip`, or None for a duplicate."""
        if self.producer and history.producers.is_duplicate(self.producer, self.sequence, self.content):
            return None
        check_revision(self.if_revision, tip.revision)
        if self.position:
            at = position_at(tip, weights.snapshot.manifest)
            if self.position.number != at.number + 1 or at.token not in ("", self.after):
                raise OutOfTurn(f"entry {self.position.number} does not follow entry {at.number}")
        assert history.folder is not None
        base = self.delta.base
        if base is not None and base != tip.digest and base != exported_digest(history.folder, tip.revision):
            now = f"has digest {tip.digest}" if tip.digest else "has had other updates since it equalled a snapshot"
            now = "already equals its result" if tip.digest and tip.digest == self.delta.result else now
            raise WrongBase(f"the delta applies to the weights with digest {shown(base)}, but the model {now}")
        self._prepare(weights.model)
        return self._record_after(tip)

    def _record_after(self, tip: Entry) -> Record:
        if self.delta.base and self.delta.result:
            digest: str | None = self.delta.result
        else:
            digest = None if self._rows else tip.digest
        entry = Entry(
            kind="update",
            revision=tip.revision + 1,
            updates=tip.updates + 1,
            digest=digest,
            position=self.position and str(self.position),
            time=time.time(),
            producer=PRODUCER if self.position else self.producer,
            sequence=self.position.number if self.position else self.sequence,
            content=self.content,
        )
        return Record(entry, self._rows)

    def result(self) -> Updated:
        outcome, self.outcome = self.outcome, None
        # A traceback may keep this object, and these would keep the tables.
        self.prepared, self._prepared_for = [], None
        if isinstance(outcome, BaseException):
            try:
                raise outcome
            finally:
                del outcome
        assert outcome is not None
        return outcome
