"""All that has happened since a snapshot was loaded: a checkpoint, then log segments. The one commit point.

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
from cpu_tbe.live.producers import Producers, Sent
from cpu_tbe.live.state_folder import CHECKPOINT, StateFolder
from cpu_tbe.live.update_log import DRAFT_SUFFIX, Entry, LogError, LogFile, Record, RecordLocation
from cpu_tbe.snapshot.folder import sync_folder

_SEGMENT = re.compile(r"log-(\d{12,})-(\d{12,})")  # the revision of the last refresh, and of the first record
_SEGMENTS_PER_LOG = 8
_LEAST_RECORD_COST = 8192  # replaying a record takes about as long as replaying this many bytes of rows


class Base(msgspec.Struct, frozen=True, kw_only=True):
    """What a checkpoint says besides its rows."""

    root: str
    snapshot: int
    snapshot_digest: str
    refreshed_at: int  # the revision at which the snapshot took over
    pinned: bool = False
    # Each producer's highest sequence that is in effect, but no longer a record of its own that could be replayed.
    merged: dict[str, int] = msgspec.field(default_factory=dict)
    sent: list[Sent] = msgspec.field(default_factory=list)
    id_rules: dict[str, str] | None = None  # the snapshot's, for a replay after it has been deleted


def _cost(file: LogFile) -> int:
    return max(file.size, len(file.locations) * _LEAST_RECORD_COST)


def read(location: RecordLocation) -> Record:
    return location.file.read(location)


@contextlib.contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (OSError, LogError) as error:
        raise StorageFailed(f"cannot {doing}: {getattr(error, 'strerror', None) or error}") from None


class History:
    base: Base
    start: Entry  # the checkpoint's
    tip: Entry

    def __init__(self, state: StateFolder | None, log_bytes: int) -> None:
        """Check what the folder holds. Without a folder, refreshes are tracked in memory and nothing is appended."""
        self._state, self._limit = state, log_bytes
        self.folder = folder = state.path if state else None
        self.producers = Producers()
        self.follows_stream = False
        self.broken: str | None = None  # why nothing more may be written
        self._checkpoint: LogFile | None = None
        self._segments: list[LogFile] = []
        self._listing = threading.Lock()  # guards changes to which files there are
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
        if not checkpoint.locations or checkpoint.locations[-1].entry.kind != "checkpoint":
            raise LogError(f"{checkpoint.path} is cut short")
        self.start = self.tip = checkpoint.locations[-1].entry
        self.base = msgspec.json.decode(read(checkpoint.locations[-1]).state, type=Base)
        self.producers = Producers(self.base.sent)
        own = sorted((int(name[2]), path) for path, name in names.items() if int(name[1]) == self.base.refreshed_at)
        own = [(first, path) for first, path in own if first > self.start.revision]
        for first, path in own:
            if first != self.tip.revision + 1:
                raise LogError(f"the log in {folder} lacks revision {self.tip.revision + 1}")
            self._segments.append(LogFile.scan(path, may_be_torn=path == own[-1][1]))
            self._note(location.entry for location in self._segments[-1].locations)
        if not own:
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
        """The checkpoint's records of rows, which turn the snapshot into revision `start`."""
        return self._checkpoint.locations[:-1] if self._checkpoint else []

    def logged(self) -> list[RecordLocation]:
        """One record for each revision after `start`."""
        return [location for segment in self._segments for location in segment.locations]

    def in_effect(self, revision: int, logged: Sequence[RecordLocation]) -> list[RecordLocation]:
        """The update records that are not rolled back as of `revision`, oldest first."""
        found = []
        while revision > self.start.revision:
            location = logged[revision - self.start.revision - 1]
            if location.entry.kind == "update":
                found.append(location)
            revision = location.entry.target if location.entry.kind == "rollback" else revision - 1
        return [location for location in self.checkpointed() if location.entry.kind == "update"] + found[::-1]

    def append(self, records: Sequence[Record]) -> None:
        self.require_intact()
        with storage_errors("write to the update log"):
            last = self._segments[-1]
            if _cost(last) >= self._limit // _SEGMENTS_PER_LOG:
                last.open_at_end()  # only the last segment may end in a failed write
                segment = self._new_segment(self.base, self.tip.revision + 1)
                last.close()
                with self._listing:
                    self._segments = [*self._segments, segment]
                self._sync_names()
            self._segments[-1].append(records)
            if not self._segments[-1].is_in_place():  # deleted just now, with these records
                self.require_intact()
        self._note(record.entry for record in records)

    def restart(self, base: Base, start: Entry, records: Iterable[Record]) -> None:
        """Begin again from another snapshot, with `records` on top of it."""
        old = self._segments
        if self.folder is not None:
            self.require_intact()
            with storage_errors("record the refresh"):
                segment = self._new_segment(base, start.revision + 1)
                sync_folder(self.folder)
                self._write_checkpoint(base, start, records)
            self._segments = [segment]
        self.base, self.start, self.tip, self.producers = base, start, start, Producers(base.sent)
        self._remove(old)

    def pin(self, pinned: bool) -> None:
        base = msgspec.structs.replace(self.base, pinned=pinned)
        if self.folder is not None:
            self.require_intact()
            with storage_errors("record the pin"):
                self._write_checkpoint(base, self.start, map(read, self.checkpointed()))
        self.base = base

    def due_for_compaction(self) -> list[LogFile]:
        """The oldest segments, once the log has outgrown both its limit and the checkpoint that must be rewritten."""
        segments = [segment for segment in self._segments if segment.locations]
        excess = sum(map(_cost, segments))
        if self._checkpoint is None or self.broken or excess <= max(self._limit, self._checkpoint.size):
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
        last = due[-1].locations[-1].entry
        start = Entry(
            kind="checkpoint",
            revision=last.revision,
            updates=last.updates,
            digest=last.digest,
            position=last.position,
            time=last.time,
        )
        with storage_errors("compact the update log"):
            self._write_checkpoint(base, start, records)
        with self._listing:
            self.base, self.start, self._segments = base, start, self._segments[len(due) :]
        self._remove(due)

    def close(self) -> None:
        for segment in self._segments:
            segment.close()

    def _note(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.revision != self.tip.revision + 1:
                raise LogError(f"the log has revision {entry.revision} after {self.tip.revision}")
            if entry.producer is not None:
                self.producers.remember(entry.producer, entry.sequence, entry.content)
            self.tip = entry

    def _new_segment(self, base: Base, first: int) -> LogFile:
        assert self.folder is not None
        return LogFile.draft(self.folder / f"log-{base.refreshed_at:012}-{first:012}").publish()

    def _write_checkpoint(self, base: Base, start: Entry, records: Iterable[Record]) -> None:
        assert self.folder is not None
        last = Record(start, state=msgspec.json.encode(base))
        draft = LogFile.draft(self.folder / CHECKPOINT, itertools.chain(records, [last]))
        with self._listing:  # or `require_intact` could take the new file for a stranger's
            old, self._checkpoint = self._checkpoint, draft.publish()
        if old:
            old.locations = []
        self._sync_names()

    def _sync_names(self) -> None:
        assert self.folder is not None
        try:
            sync_folder(self.folder)
        except OSError as error:
            # A rename may or may not last. Either way the folder is sound, but only while nothing builds on it.
            self.broken = f"the state folder could not be synced ({error.strerror}); check the disk, then restart"
            raise

    def require_folder(self) -> None:
        with storage_errors("reach the state folder"):
            if self._state and not self._state.is_held():
                self.broken = (
                    "the state folder was deleted or moved while the server ran, or a link to it now points elsewhere; "
                    "put it back to keep its updates, and restart"
                )
                raise StorageFailed(self.broken)

    def require_intact(self) -> None:
        """Raise unless a restart would find everything that has been acknowledged."""
        self.require_folder()
        with storage_errors("reach the update log"), self._listing:
            for file in filter(None, [self._checkpoint, *self._segments]):
                if not self.broken and not file.is_in_place():
                    self.broken = (
                        f"{file.path.name} in the state folder was deleted, replaced or cut while the server ran; to "
                        "keep its updates, export them and restart from that snapshot with a new state folder"
                    )
        if self.broken:
            raise StorageFailed(self.broken)

    def _remove(self, segments: Iterable[LogFile]) -> None:
        for segment in segments:
            segment.close()
            segment.locations = []  # they point back to it
            with contextlib.suppress(OSError):  # the next start tries again
                segment.path.unlink()
