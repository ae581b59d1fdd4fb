"""A model's changes since its snapshot was loaded: a checkpoint, then the segments of a write-ahead log.

An update commits when its record is synced, and a refresh or compaction when the checkpoint is renamed.
Callers let one thread write at a time. Compaction, which reads only full segments, may run beside `append`.
"""

import contextlib
import itertools
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from cpu_tbe.live.errors import StateError, StorageFailed
from cpu_tbe.live.interface import logger
from cpu_tbe.live.producers import Producers, SeenUpdate
from cpu_tbe.live.state_folder import CHECKPOINT, StateFolder
from cpu_tbe.live.update_log import DRAFT_SUFFIX, LogError, LogFile, Record, RecordInfo, RecordLocation
from cpu_tbe.snapshot.folder import sync_folder

_SEGMENT = re.compile(r"log-(\d{12,})-(\d{12,})")  # the revision of the last refresh, and of the first record
_SEGMENTS_PER_LOG = 8
_LEAST_RECORD_COST = 8192  # replaying a record takes about as long as replaying this many bytes of rows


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


def _cost(file: LogFile) -> int:
    return max(file.size, len(file.locations) * _LEAST_RECORD_COST)


@contextlib.contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (OSError, LogError) as error:
        raise StorageFailed(f"cannot {doing}: {getattr(error, 'strerror', None) or error}") from None


class History:
    base: Base
    oldest: RecordInfo  # of the checkpoint's revision, the oldest that can be rolled back to
    latest: RecordInfo  # of the last committed revision

    def __init__(self, state: StateFolder | None, log_bytes: int) -> None:
        """Check what the folder holds. Without a folder, refreshes are tracked in memory and nothing is appended."""
        self._state, self._limit = state, log_bytes
        self.folder = folder = state.path if state else None
        self.producers = Producers()
        self.follows_stream = False
        self.failure: str | None = None  # why nothing more may be written
        self._checkpoint: LogFile | None = None
        self._segments: list[LogFile] = []
        self._listing = threading.Lock()  # guards the set of files
        try:
            self.is_new = folder is None or not self._recover(folder)
        except (OSError, LogError, msgspec.DecodeError) as error:
            raise StateError(
                f"{error}. Restore the state folder {folder} from a backup, or move it away to serve the snapshot "
                "without its updates"
            ) from None

    def _recover(self, folder: Path) -> bool:
        names = {path: match for path in folder.iterdir() if (match := _SEGMENT.fullmatch(path.name))}
        if not (folder / CHECKPOINT).exists():
            if any(LogFile.scan(path).locations for path in names):
                raise LogError(f"{folder / CHECKPOINT} is missing")
            return False
        self._checkpoint = checkpoint = LogFile.scan(folder / CHECKPOINT)
        if not checkpoint.locations or checkpoint.locations[-1].info.kind != "checkpoint":
            raise LogError(f"{checkpoint.path} is cut short")
        self.oldest = self.latest = checkpoint.locations[-1].info
        self.base = msgspec.json.decode(checkpoint.locations[-1].read().state, type=Base)
        self.producers = Producers(self.base.seen_updates)
        found = sorted((int(name[2]), path) for path, name in names.items() if int(name[1]) == self.base.refreshed_at)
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
            live = {segment.path for segment in self._segments}
            for path in self.folder.iterdir():
                name = path.name.removesuffix(DRAFT_SUFFIX)
                if (_SEGMENT.fullmatch(name) and path not in live) or path.name == CHECKPOINT + DRAFT_SUFFIX:
                    path.unlink()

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
        with storage_errors("write to the update log"):
            last, version = self._segments[-1], max(record.change.format_version for record in records)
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

    def restart(self, base: Base, oldest: RecordInfo, records: Iterable[Record]) -> None:
        """Begin again from another snapshot, with `records` on top of it."""
        old = self._segments
        if self.folder is not None:
            self.require_intact()
            with storage_errors("record the refresh"):
                segment = self._draft_segment(base, oldest.revision + 1).publish()
                sync_folder(self.folder)
                self._write_checkpoint(base, oldest, records)
            self._segments = [segment]
        self.base, self.oldest, self.latest, self.producers = base, oldest, oldest, Producers(base.seen_updates)
        self._remove(old)

    def pin(self, pinned: bool) -> None:
        base = msgspec.structs.replace(self.base, pinned=pinned)
        if self.folder is not None:
            self.require_intact()
            with storage_errors("record the pin"):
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
            old.locations = []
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
            segment.close()
            segment.locations = []  # they point back to it
            with contextlib.suppress(OSError):  # the next start tries again
                segment.path.unlink()
