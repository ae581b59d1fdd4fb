"""An update on its way to the log: quantized in its caller's thread, then checked against the history."""

import contextlib
import time

import numpy as np
import xxhash

from cpu_tbe.embedding.change import Change
from cpu_tbe.embedding.placing import FutureKeys
from cpu_tbe.embedding.updates import Prepared
from cpu_tbe.errors import Error, InvalidInput, check_name, shown
from cpu_tbe.live.errors import OutOfOrder, RevisionMismatch, WrongBase
from cpu_tbe.live.exports import exported_digest
from cpu_tbe.live.history import History
from cpu_tbe.live.interface import Update, Updated
from cpu_tbe.live.item_vectors import stale_now
from cpu_tbe.live.loading import LoadedSnapshot
from cpu_tbe.live.positions import position_at
from cpu_tbe.live.update_log import Record, RecordInfo
from cpu_tbe.snapshot.delta import Delta, key_parts, read_delta
from cpu_tbe.snapshot.position import STREAM, Position
from cpu_tbe.system.arrays import MAX_INT64, UINT8, as_count


def check_revision(expected: int | None, revision: int, of: str = "model") -> None:
    if expected is not None and as_count(expected, "if_revision", 0, MAX_INT64) != revision:
        raise RevisionMismatch(f"if_revision is {expected}, but the {of} is at revision {revision}")


def _content_hash(change: Change) -> str:
    """The same for the same rows, whether they come as JSON or binary and in whatever order of tables."""
    digest = xxhash.xxh3_128()
    for name in sorted(change.tables):
        ids, rows = change.tables[name].ids, change.tables[name].wire_rows(name)
        digest.update(ascii((name, len(ids), rows.shape, rows.dtype.name)).encode())
        digest.update(ids.astype(np.int64, copy=False).data)
        digest.update(rows.reshape(-1).data)
        for part, array in key_parts(change.tables[name]).items():
            if len(array):
                digest.update(ascii((part, len(array))).encode())
                digest.update(array.data)
    for name in sorted(change.head):
        digest.update(ascii((name, change.head[name].shape)).encode())
        digest.update(change.head[name].reshape(-1).data)
    return digest.hexdigest()


def checked_producer(producer: str | None, sequence: int | None) -> tuple[str | None, int]:
    """An update's producer and its sequence, which is 0 without one."""
    if (producer is None) != (sequence is None):
        raise InvalidInput("producer and sequence go together; give both or neither")
    if producer is None:
        return None, 0
    return check_name("producer", producer), as_count(sequence, "sequence", 0, MAX_INT64)


class PendingUpdate:
    def __init__(self, change: Update, producer: str | None, sequence: int | None, if_revision: int | None) -> None:
        self.producer, self.sequence = checked_producer(producer, sequence)
        self.if_revision = if_revision
        self.change = read_delta(np.frombuffer(change, UINT8)) if isinstance(change, Delta) else Change.of(change)
        self.content_hash = _content_hash(self.change) if producer else ""
        self.position: Position | None = None  # in a stream, if it came from one
        self.after = ""  # the token of the stream's entry before it
        self.outcome: Updated | BaseException | None = None
        self.prepared: Prepared | None = None
        self._prepared_for: LoadedSnapshot | None = None

    def _prepare(self, loaded: LoadedSnapshot) -> Prepared:
        """Fit the change to the model. It is done again only if a refresh has come between."""
        if self._prepared_for is not loaded or self.prepared is None:
            for name, rows in self.change.tables.items():
                if rows.id_rule is not None:
                    loaded.model.id_rules.check(name, rows.ids.astype(np.int64, copy=False), rows.id_rule)
            self.prepared, self._prepared_for = loaded.prepare(self.change), loaded
        return self.prepared

    def try_to_prepare(self, loaded: LoadedSnapshot) -> None:
        """An error is left for `to_record` to raise, since a retry is a duplicate even if it no longer fits."""
        with contextlib.suppress(Error):
            self._prepare(loaded)

    def to_record(
        self, history: History, latest: RecordInfo, loaded: LoadedSnapshot, future_keys: dict[str, FutureKeys]
    ) -> Record | None:
        """Its record as the update that follows `latest`, or None for a duplicate.

        `future_keys` has each table's keys as the earlier updates of its group will leave them.
        """
        if self.producer and history.producers.is_duplicate(self.producer, self.sequence, self.content_hash):
            return None
        check_revision(self.if_revision, latest.revision)
        if self.position:
            at = position_at(latest, loaded.snapshot.manifest)
            if self.position.number != at.number + 1 or at.token not in ("", self.after):
                raise OutOfOrder(f"entry {self.position.number} does not follow entry {at.number}")
        assert history.folder is not None
        if self.change.base is not None and self.change.base != exported_digest(history.folder, latest.revision):
            self._check_base(latest, "diff from a new export")
        self.prepared = self._prepare(loaded).place(future_keys, strict=not self.position)  # or a replica halts
        stale = stale_now(loaded.model) if self.prepared.stale is None else self.prepared.stale
        return self._record_after(latest, self.prepared.change, stale)

    def check(self, latest: RecordInfo, loaded: LoadedSnapshot) -> Prepared:
        """Raise unless every replica could apply it after `latest`. An export is a base only where it was written."""
        self._check_base(latest, "use `diff --any-base`")
        return self._prepare(loaded).place(strict=True)

    def _check_base(self, latest: RecordInfo, way_out: str) -> None:
        if (base := self.change.base) is not None and base != latest.digest:
            now = "already equals its result" if latest.digest == self.change.result else f"has digest {latest.digest}"
            now = now if latest.digest else f"has had other updates since it equalled a snapshot; {way_out}"
            raise WrongBase(f"the delta applies to the weights with digest {shown(base)}, but the model {now}")

    def _record_after(self, latest: RecordInfo, packed: Change, stale: tuple[str, ...] | None) -> Record:
        if self.change.base and self.change.result:
            digest: str | None = self.change.result
        else:
            digest = None if packed.tables or packed.head else latest.digest
        info = RecordInfo(
            kind="update",
            revision=latest.revision + 1,
            updates=latest.updates + 1,
            digest=digest,
            position=self.position and str(self.position),
            time=time.time(),
            producer=STREAM if self.position else self.producer,
            sequence=self.position.number if self.position else self.sequence,
            content_hash=self.content_hash,
            stale_vectors=stale,
        )
        return Record(info, packed)

    def result(self) -> Updated:
        outcome, self.outcome = self.outcome, None
        # A traceback may keep this object, and these would keep the tables.
        self.prepared = self._prepared_for = None
        if isinstance(outcome, BaseException):
            try:
                raise outcome
            finally:
                del outcome
        assert outcome is not None
        return outcome
