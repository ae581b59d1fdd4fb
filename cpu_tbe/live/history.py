"""A model's changes since its snapshot was loaded: a checkpoint, then the segments of a write-ahead log.

An update commits when its record is synced, and a refresh or compaction when the checkpoint is renamed.
A refresh leaves the files that it supersedes in place, as a history that is only read, for going back.
Callers let one thread write at a time. Compaction, which reads only full segments, may run beside `append`.
"""

import contextlib
import errno
import itertools
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from cpu_tbe.live.errors import ReplayConflict, StateError, StorageFailed
from cpu_tbe.live.interface import logger
from cpu_tbe.live.producers import Producers, SeenUpdate
from cpu_tbe.live.room import Room
from cpu_tbe.live.state_folder import CHECKPOINT, StateFolder
from cpu_tbe.live.update_log import DRAFT_SUFFIX, LogError, LogFile, Record, RecordInfo, RecordLocation
from cpu_tbe.snapshot.folder import sync_folder
from cpu_tbe.snapshot.root import Snapshot

_SEGMENT = re.compile(r"log-(\d{12,})-(\d{12,})")  # the revision of the last refresh, and of the first record
_SUPERSEDED = re.compile(rf"{CHECKPOINT}-(\d{{12,}})")  # likewise the revision of its refresh
KEPT_HISTORIES = 2
_SEGMENTS_PER_LOG = 8
_LEAST_RECORD_COST = 8192  # replaying a record takes about as long as replaying this many bytes of rows


class Superseded(NamedTuple):
    """An earlier history whose files are kept."""

    refreshed_at: int
    snapshot: int
    snapshot_digest: str

    @property
    def checkpoint(self) -> str:
        return f"{CHECKPOINT}-{self.refreshed_at:012}"


class Base(msgspec.Struct, frozen=True, kw_only=True):
    """What a checkpoint says besides its rows: which snapshot they apply to, and what producers have sent."""

    root: str
    snapshot: int
    snapshot_digest: str
    refreshed_at: int  # the revision at which the snapshot took over
    pinned: bool = False
    # Each producer's highest sequence that is in effect, but merged into other rows, so that it cannot be replayed.
    merged: dict[str, int] = msgspec.field(default_factory=dict)
    seen_updates: list[SeenUpdate] = msgspec.field(default_factory=list, name="sent")  # for recognising retries
    id_rules: dict[str, str] | None = None  # the snapshot's, for a replay after it has been deleted
    superseded: tuple[Superseded, ...] = ()  # oldest first
    rolled_back_at: int = -1  # the revision of the last roll-back, unless the log has a later one
    resumed_at: int = -1  # the last such revision after which publishers were told to go on


def _cost(file: LogFile) -> int:
    return max(file.size, len(file.locations) * _LEAST_RECORD_COST)


@contextlib.contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (OSError, LogError) as error:
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        way_out = "; free some room, or refresh with discard_updates, which deletes all updates" * is_full
        raise StorageFailed(f"cannot {doing}: {getattr(error, 'strerror', None) or error}{way_out}") from None


class History:
    base: Base
    oldest: RecordInfo  # of the checkpoint's revision, the oldest that can be rolled back to
    latest: RecordInfo  # of the last committed revision

    def __init__(self, state: StateFolder | None, log_bytes: int, checkpoint: str = CHECKPOINT) -> None:
        """Check what the folder holds. Without a folder, refreshes are tracked in memory and nothing is appended."""
        self._state, self._limit = state, log_bytes
        self.folder = folder = state.path if state else None
        self.producers = Producers()
        self.follows_stream = False
        self.rolled_back_at = -1
        self._room = Room(folder) if folder else None
        self.failure: str | None = None  # why nothing more may be written
        self._checkpoint: LogFile | None = None
        self._segments: list[LogFile] = []
        self._listing = threading.Lock()  # guards the set of files
        try:
            self.is_new = folder is None or not self._recover(folder, checkpoint)
        except (OSError, LogError, msgspec.DecodeError) as error:
            raise StateError(
                f"{error}. Restore the state folder {folder} from a backup, or move it away to serve the snapshot "
                "without its updates"
            ) from None

    def _recover(self, folder: Path, name: str) -> bool:
        names = {path: match for path in folder.iterdir() if (match := _SEGMENT.fullmatch(path.name))}
        if not (folder / name).exists():
            if name != CHECKPOINT or any(LogFile.scan(path).locations for path in names):
                raise LogError(f"{folder / name} is missing")
            return False
        self._checkpoint = checkpoint = LogFile.scan(folder / name)
        if not checkpoint.locations or checkpoint.locations[-1].info.kind != "checkpoint":
            raise LogError(f"{checkpoint.path} is cut short")
        self.oldest = self.latest = checkpoint.locations[-1].info
        self.base = msgspec.json.decode(checkpoint.locations[-1].read().state, type=Base)
        self.producers, self.rolled_back_at = Producers(self.base.seen_updates), self.base.rolled_back_at
        found = sorted(
            (int(parts[2]), path) for path, parts in names.items() if int(parts[1]) == self.base.refreshed_at
        )
        segments = [(first, path) for first, path in found if first > self.oldest.revision]
        for first, path in segments:
            if first != self.latest.revision + 1:
                raise LogError(f"the log in {folder} lacks revision {self.latest.revision + 1}")
            self._segments.append(LogFile.scan(path, may_be_torn=path == segments[-1][1]))
            self._advance(location.info for location in self._segments[-1].locations)
        if not segments:
            raise LogError(f"the log in {folder} is missing")
        return True

    def resume(self) -> None:
        """Tidy up after a crash. What is read back after one may not be on disk yet, and is about to be served."""
        assert self.folder is not None
        last = self._segments[-1]
        with storage_errors(f"write to {self.folder}"):
            if torn := last.path.stat().st_size - last.size:
                logger.warning("dropped an unfinished write of %d bytes from the end of %s", torn, last.path)
            last.open_at_end()
            sync_folder(self.folder)
            self._tidy()

    def _tidy(self) -> None:
        """Delete drafts, and the files of every history that is neither the current one nor kept."""
        assert self.folder is not None
        live = {segment.path for segment in self._segments}
        kept = {superseded.refreshed_at for superseded in self.base.superseded}
        for path in self.folder.iterdir():
            name = path.name.removesuffix(DRAFT_SUFFIX)
            found = _SEGMENT.fullmatch(name) or _SUPERSEDED.fullmatch(name)
            is_draft = name != path.name and (found or name == CHECKPOINT)
            if is_draft or (found and path not in live and int(found[1]) not in kept):
                path.unlink()

    def superseded(self, snapshot: Snapshot) -> Superseded | None:
        """The history that this snapshot had when it was last served, if that is kept."""
        wanted = snapshot.number, snapshot.manifest.digest
        return next((each for each in self.base.superseded if (each.snapshot, each.snapshot_digest) == wanted), None)

    def read(self, superseded: Superseded) -> "History":
        try:
            return History(self._state, self._limit, superseded.checkpoint)
        except StateError as error:
            raise ReplayConflict(
                f"the updates that snapshot {superseded.snapshot} had cannot be read: {error.__context__}; refresh "
                "with discard_updates to serve the snapshot as it is"
            ) from None

    @property
    def rolled_back(self) -> int | None:
        """The revision of the last roll-back, until publishers are told to go on."""
        return self.rolled_back_at if self.rolled_back_at > self.base.resumed_at else None

    def why_not_writable(self) -> str | None:
        with contextlib.suppress(StorageFailed):  # it is kept as `failure`
            self.require_intact()
        return self.failure or (self._room.why_none() if self._room else None)

    @property
    def log_bytes(self) -> int:
        return sum(segment.size for segment in self._segments)

    def checkpointed(self) -> list[RecordLocation]:
        """The checkpoint's records of rows, which turn the snapshot into revision `oldest`."""
        return self._checkpoint.locations[:-1] if self._checkpoint else []

    def logged(self) -> list[RecordLocation]:
        """One record for each revision after `oldest`."""
        return [location for segment in self._segments for location in segment.locations]

    def records(self) -> list[RecordLocation]:
        """All that turn the snapshot into the latest revision."""
        return self.checkpointed() + self.logged()

    def revisions(self) -> list[RecordInfo]:
        return [self.oldest, *(location.info for location in self.records())]

    def in_effect(self, revision: int) -> list[RecordLocation]:
        """The update records that are not rolled back as of `revision`, oldest first."""
        found, logged = [], self.logged()
        while revision > self.oldest.revision:
            location = logged[revision - self.oldest.revision - 1]
            if location.info.kind == "update":
                found.append(location)
            revision = location.info.target if location.info.kind == "rollback" else revision - 1
        return [location for location in self.checkpointed() if location.info.kind == "update"] + found[::-1]

    def append(self, records: Sequence[Record]) -> None:
        self.require_intact()
        with storage_errors("write to the update log"), self._taking_room(records):
            last, version = self._segments[-1], max(record.format_version for record in records)
            if _cost(last) >= self._limit // _SEGMENTS_PER_LOG or version > last.version:
                last.open_at_end()  # only the last segment may end in a failed write
                draft = self._draft_segment(self.base, self.latest.revision + 1, version)
                with self._listing:  # an empty one has the same name, and is replaced
                    self._segments = [*self._segments[: None if last.locations else -1], draft.publish()]
                last.close()
                self._sync_names()
            self._segments[-1].append(records)
            if not self._segments[-1].is_in_place():  # deleted just now, with these records
                self.require_intact()
        self._advance(record.info for record in records)

    @contextlib.contextmanager
    def _taking_room(self, records: Sequence[Record]) -> Iterator[None]:
        assert self._room and self._checkpoint
        try:
            self._room.reserve(self._checkpoint.locations[-1].size + self.producers.json_bytes)
            yield
        except OSError:
            self._room.doubted = sum(record.size for record in records)
            raise
        self._room.doubted = 0

    def restart(self, base: Base, oldest: RecordInfo, records: Iterable[Record], discard: bool) -> None:
        """Begin again from another snapshot, with `records` on top of it. Unless `discard`, this history is kept."""
        old = self._segments
        if self.folder is not None and self._room:
            self.require_intact()
            with storage_errors("record the refresh"):
                if discard:
                    self._room.release()
                elif not self.is_new:
                    base = msgspec.structs.replace(base, superseded=self._keep_for(base))
                segment = self._draft_segment(base, oldest.revision + 1).publish()
                sync_folder(self.folder)
                self._write_checkpoint(base, oldest, records)
            with self._listing:
                self._segments = [segment]
        self.base, self.oldest, self.latest, self.producers = base, oldest, oldest, Producers(base.seen_updates)
        self.rolled_back_at, self.is_new = base.rolled_back_at, False
        for segment in old:
            segment.forget()
        if self.folder is not None:
            with contextlib.suppress(OSError):  # the next start tries again
                self._tidy()

    def _keep_for(self, new: Base) -> tuple[Superseded, ...]:
        """Give the checkpoint a second name. Returns the histories to keep once `new` has taken over."""
        assert self.folder is not None and self._checkpoint
        taking_over = new.snapshot, new.snapshot_digest
        kept = [each for each in self.base.superseded if (each.snapshot, each.snapshot_digest) != taking_over]
        if self.latest.updates:
            kept.append(Superseded(self.base.refreshed_at, self.base.snapshot, self.base.snapshot_digest))
            try:
                os.link(self._checkpoint.path, self.folder / kept[-1].checkpoint)
            except OSError:  # a failed refresh has left the name, or the file system has no links
                records = map(RecordLocation.read, self._checkpoint.locations)
                LogFile.draft(self.folder / kept[-1].checkpoint, records).publish()
        return tuple(kept[-KEPT_HISTORIES:])

    def pin(self, pinned: bool) -> None:
        self._amend(msgspec.structs.replace(self.base, pinned=pinned), "record the pin")

    def resume_publishers(self) -> None:
        self._amend(
            msgspec.structs.replace(self.base, resumed_at=self.rolled_back_at), "record the end of the roll-back"
        )

    def _amend(self, base: Base, doing: str) -> None:
        if self.folder is not None:
            self.require_intact()
            with storage_errors(doing):
                self._write_checkpoint(base, self.oldest, map(RecordLocation.read, self.checkpointed()))
        self.base = base

    def due_for_compaction(self) -> list[LogFile]:
        """The oldest segments, once the log has outgrown both its limit and the checkpoint that must be rewritten."""
        segments = [segment for segment in self._segments if segment.locations]
        excess = sum(map(_cost, segments))
        if self._checkpoint is None or self.failure or excess <= max(self._limit, self._checkpoint.size):
            return []
        due = []
        for segment in segments[:-1]:  # so the latest update can always be rolled back, however large
            if excess > self._limit // 2:
                due.append(segment)
                excess -= _cost(segment)
        return due

    @property
    def compaction_is_behind(self) -> bool:
        return self._checkpoint is not None and self.log_bytes > 1.5 * max(self._limit, self._checkpoint.size)

    def compact(self, due: Sequence[LogFile], base: Base, records: Iterable[Record]) -> None:
        """Replace the checkpoint and the segments that are `due` by `records`."""
        self.require_intact()
        last = due[-1].locations[-1].info
        oldest = msgspec.structs.replace(last, kind="checkpoint", producer=None, sequence=0, content_hash="", target=0)
        with storage_errors("compact the update log"):
            self._write_checkpoint(base, oldest, records)
        with self._listing:
            self.base, self.oldest, self._segments = base, oldest, self._segments[len(due) :]
        self._remove(due)

    def close(self) -> None:
        for segment in self._segments:
            segment.close()

    def _advance(self, infos: Iterable[RecordInfo]) -> None:
        for info in infos:
            if info.revision != self.latest.revision + 1:
                raise LogError(f"the log has revision {info.revision} after {self.latest.revision}")
            if info.producer is not None:
                self.producers.remember(info.producer, info.sequence, info.content_hash)
            if info.kind == "rollback":
                self.rolled_back_at = info.revision
            self.latest = info

    def _draft_segment(self, base: Base, first: int, version: int = 1) -> LogFile:
        assert self.folder is not None
        return LogFile.draft(self.folder / f"log-{base.refreshed_at:012}-{first:012}", version=version)

    def _write_checkpoint(self, base: Base, oldest: RecordInfo, records: Iterable[Record]) -> None:
        assert self.folder is not None
        last = Record(oldest, state=msgspec.json.encode(base))
        draft = LogFile.draft(self.folder / CHECKPOINT, itertools.chain(records, [last]))
        with self._listing:  # or `require_intact` could think that the file was replaced
            old, self._checkpoint = self._checkpoint, draft.publish()
        if old:
            old.forget()
        self._sync_names()

    def _sync_names(self) -> None:
        assert self.folder is not None
        try:
            sync_folder(self.folder)
        except OSError as error:
            # A rename may or may not last. Either way the folder is valid, but only until it is written to again.
            self.failure = f"the state folder could not be synced ({error.strerror}); check the disk, then restart"
            raise

    def require_folder(self) -> None:
        with storage_errors("reach the state folder"):
            if self._state and not self._state.is_held():
                self.failure = (
                    "the state folder was deleted or moved while the server ran, or a link to it now points elsewhere; "
                    "put it back to keep its updates, and restart"
                )
                raise StorageFailed(self.failure)

    def require_intact(self) -> None:
        """Raise unless a restart would find everything that has been acknowledged."""
        self.require_folder()
        with storage_errors("reach the update log"), self._listing:
            for file in filter(None, [self._checkpoint, *self._segments]):
                if not self.failure and not file.is_in_place():
                    self.failure = (
                        f"{file.path.name} in the state folder was deleted, replaced or cut while the server ran; to "
                        "keep its updates, export them and restart from that snapshot with a new state folder"
                    )
        if self.failure:
            raise StorageFailed(self.failure)

    def _remove(self, segments: Iterable[LogFile]) -> None:
        for segment in segments:
            segment.forget()
            with contextlib.suppress(OSError):  # the next start tries again
                segment.path.unlink()
