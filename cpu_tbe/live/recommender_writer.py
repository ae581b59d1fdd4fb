"""A served recommender in the one process that writes. It logs each change to the items, and follows its models."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from cpu_tbe.catalogue import kernels
from cpu_tbe.catalogue.changes import ItemChange
from cpu_tbe.catalogue.types import CAST_ERRORS
from cpu_tbe.errors import ConfigError, InvalidInput
from cpu_tbe.live import positions
from cpu_tbe.live import recommender as r
from cpu_tbe.live.catalogue_log import CatalogueLog, Settled, State
from cpu_tbe.live.errors import CatalogueConflict, IsReplica, ReadOnly, StateError, StorageFailed, Unavailable
from cpu_tbe.live.history import History, storage_errors
from cpu_tbe.live.interface import Refreshed, logger
from cpu_tbe.live.jobs import BackgroundJob
from cpu_tbe.live.loading import LoadedSnapshot
from cpu_tbe.live.pending import check_revision, checked_producer
from cpu_tbe.live.refreshing import Joining, Refresher
from cpu_tbe.live.replica import Replica
from cpu_tbe.live.state_folder import claim_state_folder, default_state_dir
from cpu_tbe.live.stream import StreamEntry
from cpu_tbe.live.writer import Writer
from cpu_tbe.model.item_tower import TowerChange
from cpu_tbe.recommender.editor import Editor, Incoming, Sharing, empty_vectors
from cpu_tbe.recommender.files import FileWatch, describe, first_items, write_parquet
from cpu_tbe.recommender.messages import ItemsUpdated
from cpu_tbe.recommender.parts import RETRIEVE, Member, Members, Parts
from cpu_tbe.recommender.staging import checked, new_catalogue, with_room
from cpu_tbe.recommender.vectors import Backlog
from cpu_tbe.snapshot.position import Position
from cpu_tbe.snapshot.root import Root
from cpu_tbe.system.memory import allocate_zeros

_MOST_LOG_BYTES = 64 << 20  # unless the catalogue is larger; a restart replays them
_SAVED_BYTES_A_SECOND, _LONGEST_UNSAVED_SECONDS = 2 << 20, 60.0  # of recomputed vectors, which spares the disk
_EXPORT, _EXPORTED_AT = "catalogue.parquet", "cpu_tbe.stream"
_FOLLOWING = "this server follows a stream, so it takes no update of its own; publish to the stream"


class RecommenderWriter:
    """Implements `LiveRecommender`, a model's `Dependent` and a stream's `Follower`."""

    remedy = remedy_if_diverged = "it starts with a new state folder, from another replica's export as its `file`"

    def __init__(self, settings: r.RecommenderSettings, models: Mapping[str, Writer], sharing: Sharing | None) -> None:
        """The models' jobs have yet to start."""
        sharing = sharing or Sharing()
        self.name, self._config, self._key = settings.name, settings.config, settings.config.catalogue.key
        self._models = {part: models[name] for part, name in settings.models.items()}
        self._watch, self._counts = FileWatch(self._config.catalogue.file), Counter[str]()
        self._closed, self._saved_at, self._jobs = False, time.monotonic(), list[BackgroundJob]()
        with contextlib.ExitStack() as cleanup:
            claimed = claim_state_folder(default_state_dir(Root(settings.path)), settings.state_dir)
            self._read_only = claimed if isinstance(claimed, str) else None
            folder = None if isinstance(claimed, str) else cleanup.enter_context(contextlib.closing(claimed))
            self._history = History(folder, min(settings.log_bytes, _MOST_LOG_BYTES))
            cleanup.callback(self._history.close)
            if settings.follow:
                self._require_writable()
                positions.require_followable(self._history)
            self._log, self._tower = CatalogueLog(self._history, self._key), self._name_tower()
            self._editor = (
                self._fill(sharing, bool(settings.follow)) if self._history.is_new else self._restore(sharing)
            )
            cleanup.callback(self._editor.close)
            self.readers, self._replica = (
                self._editor.readers,
                Replica(settings.follow, self) if settings.follow else None,
            )
            for model in dict.fromkeys(self._models.values()):
                model.refresher.dependents.append(self)
            self._finish_refresh()
            self._cleanup = cleanup.pop_all()
        pa.default_memory_pool().release_unused()
        self._start_jobs()

    def _members(self, loaded: Mapping[str, LoadedSnapshot] | None = None) -> Members:
        return {p: Member(*(loaded or {}).get(m.name, m.state.loaded).serving) for p, m in self._models.items()}

    def _name_tower(self) -> str:
        if (settings := self._config.retrieve) is None:
            return ""
        base = self._models[RETRIEVE].state.history.base
        return f"{base.snapshot_digest}:{base.refreshed_at}:{settings.format}:{settings.item}"

    def _fill(self, sharing: Sharing, follows: bool) -> Editor:
        editor = Editor.of(
            self._config, members := self._members(), items := first_items(self._config, members), sharing
        )
        info = self._log.next_info("checkpoint", **{"position": self._exported_position()} if follows else {})
        self._log.restart(info, editor.parts, State(items.file, self._tower, self._settled(editor)))
        editor.unsaved[:] = 0
        return editor

    def _exported_position(self) -> str:
        with contextlib.suppress(*CAST_ERRORS, OSError, KeyError):  # any other file starts the stream
            return str(
                Position.parse(pq.read_schema(self._config.catalogue.file).metadata[_EXPORTED_AT.encode()].decode())
            )
        return str(Position(0))

    def _restore(self, sharing: Sharing) -> Editor:
        config, log, members, settled = self._config, self._log, self._members(), self._log.state.settled
        self._history.resume()
        if (catalogue := log.empty_catalogue(sharing.allocate)).key != self._key:
            raise StateError(
                f"the catalogue in {self._history.folder} has the key {catalogue.key!r}, not {self._key!r}; to start "
                "again from the file, delete that folder"
            )
        kept = settled if settled and settled.tower == self._tower else None
        if settled and not kept:  # its vectors miss what changes from now on, should that tower come back
            log.append(log.next_info("merged"), tower=self._tower, settled=None, refreshing=log.state.refreshing)
        vectors = empty_vectors(config, catalogue, members, sharing) if kept else None
        log.replay(editor := Editor(Parts(config, catalogue, members, vectors), sharing), self._tower if kept else "")
        if config.retrieve and kept:
            editor.follow(backlog := Backlog(members[RETRIEVE].model, config.retrieve.item))
            backlog.add(TowerChange(self._has_changed_since(kept, backlog.tower.tables)))
        elif config.retrieve:
            logger.info("%s: computing the vectors of %d items for another model", self.name, catalogue.key_map.count)
            editor.take(members, [RETRIEVE], strict=False)
        if self._watch.differs_from(log.state.file):
            message = "%s: %s has changed since it filled the catalogue; `cpu-tbe push --replace` loads it"
            logger.warning(message, self.name, describe(editor.readers, self._watch, "").file)
        return editor

    def _has_changed_since(self, settled: Settled, tables: Sequence[str]) -> bool:
        history = self._models[RETRIEVE].state.history
        infos = [history.oldest, *(location.info for location in history.logged())]
        if all((info.revision, info.time) != (settled.revision, settled.time) for info in infos):
            return True
        with storage_errors("read the update log"):
            later = (x.read().change for x in history.logged() if x.info.revision > settled.revision)
            return any(change.head or change.tables.keys() & tables for change in later)

    def _finish_refresh(self) -> None:
        """The last process died between two models' commits."""
        wanted, members = self._log.state.refreshing, self._editor.parts.members
        behind = {
            part: number for part, number in wanted.items() if part in members and members[part].snapshot != number
        }
        if 0 < len(behind) < len(wanted):
            Refresher.together({self._models[part].refresher: n for part, n in behind.items()}, False, False)

    def _start_jobs(self) -> None:
        if self._read_only:
            logger.warning("%s: updates will be refused: %s", self.name, self._read_only)
            return
        count = self._editor.parts.catalogue.key_map.count
        logger.info("%s: the catalogue is kept in %s, and has %d items", self.name, self._history.folder, count)
        self._jobs += [BackgroundJob(f"{self.name}: compaction", self._compact, 1.0)]
        self._jobs += [BackgroundJob(f"{self.name}: saving vectors", self._save_when_due, 0.25)]
        if self._replica:
            self.set_stale(True)
            self._cleanup.callback(self._replica.stream.close)
            self._jobs.append(BackgroundJob(f"{self.name}: stream", self._replica.poll, 0))

    def update(
        self, change: ItemChange, producer: str | None, sequence: int | None, if_revision: int | None
    ) -> ItemsUpdated:
        if self._replica:
            raise IsReplica(_FOLLOWING)
        producer, sequence = checked_producer(producer, sequence)
        fields: dict[str, Any] = {"position": None}
        if producer is not None:
            fields["producer"], fields["sequence"] = producer, sequence
            fields["content_hash"] = xxhash.xxh3_128_hexdigest(change.to_bytes(self._key))
        return self._commit(change, fields, if_revision, strict=True)

    def _commit(
        self, change: ItemChange, fields: dict[str, Any], if_revision: int | None, strict: bool
    ) -> ItemsUpdated:
        editor, log, history = self._editor, self._log, self._history

        def is_retry() -> bool:
            self._require_writable()
            sent = [fields[name] for name in ("producer", "sequence", "content_hash") if name in fields]
            if sent and history.producers.is_duplicate(*sent):
                return True
            check_revision(if_revision, history.latest.updates, "catalogue")
            return False

        def restart(parts: Parts) -> int:
            if is_retry():
                raise Unavailable("the same update was being applied; send it again")
            return log.restart(log.next_info("checkpoint", **fields), parts, State(change.file, self._tower))

        with editor.maintenance.exclusive() if change.replaces else contextlib.nullcontext():
            with editor.writes.exclusive():
                if is_retry():
                    return ItemsUpdated(history.latest.updates, duplicate=True)
                if not change.replaces:
                    ready, info = checked(editor.parts, change, strict), log.next_info("update", **fields)
                    done = editor.change(ready, lambda: log.append(info, ready, tower=self._tower))
            if change.replaces:
                done = editor.replace(change, restart, strict)
                self._save_vectors()
        self._counts.update(updates=1, updated_items=done.inserted + done.updated)
        return done

    def check(self, change: ItemChange) -> int | None:
        editor = self._editor
        if change.replaces:
            with editor.maintenance.exclusive():
                members, catalogue = editor.parts.members, new_catalogue(self._key, change, allocate_zeros)
                with Incoming(editor, members, members.keys(), catalogue, strict=True):
                    pass
        with editor.writes.exclusive():
            if not change.replaces:
                ready = checked(editor.parts, change, strict=True)
                with_room(editor.parts, ready, np.empty(0, np.int64), allocate_zeros)  # a wider type may not fit
            return self.position().number if self._replica else None

    def position(self) -> Position:
        return Position.parse(self._history.latest.position or "0")

    def set_stale(self, stale: bool) -> None:
        words, latest = self._editor.lock.spare, self._history.latest
        words[r.POSITION], words[r.STREAM_STATE] = (
            self.position().number - latest.updates,
            r.STALE if stale else r.CURRENT,
        )

    def why_unsafe(self, entry: StreamEntry) -> str | None:
        """Raw values mean the same on every replica."""
        return None

    def commit_entries(self, entries: Sequence[StreamEntry]) -> None:
        """A model's own stream may be behind, so an item that it cannot read yet is taken, without a vector."""
        for entry in entries:
            self._commit(ItemChange.from_bytes(self._key, entry.delta), {"position": str(entry.position)}, None, False)

    def refresh(self, numbers: Mapping[str, int | None], discard_updates: bool) -> dict[str, Refreshed]:
        self._config.check_parts(numbers)
        wanted: dict[Refresher, int | None] = {model.refresher: None for model in self._models.values()}
        for part, model in self._models.items():
            if (number := numbers.get(part)) is not None and wanted[model.refresher] not in (None, number):
                raise InvalidInput("one model both retrieves and ranks, so both parts need the same snapshot")
            wanted[model.refresher] = wanted[model.refresher] if number is None else number
        done = Refresher.together(wanted, discard_updates, False)
        return {part: done[model.name] for part, model in self._models.items()}

    @contextlib.contextmanager
    def joining(self, loaded: Mapping[str, LoadedSnapshot]) -> Iterator[Joining]:
        if self._closed:
            raise Unavailable("the server is stopping")
        editor, changed = self._editor, [part for part, model in self._models.items() if model.name in loaded]
        with editor.maintenance.exclusive():
            try:
                with self._naming_conflicts():
                    incoming = Incoming(editor, self._members(loaded), changed, None, strict=True)
                with incoming, contextlib.ExitStack() as writing:
                    yield _Joining(self, incoming, writing, changed)
            finally:
                members = self._members()
                if behind := [part for part, member in members.items() if member != editor.parts.members[part]]:
                    editor.take(members, behind, strict=False)  # one model's disk failed after the other's commit
                    self._tower = self._name_tower()
            with contextlib.suppress(StorageFailed):  # a restart would compute them again
                self._save_vectors()

    @contextlib.contextmanager
    def _naming_conflicts(self) -> Iterator[None]:
        try:
            yield
        except (InvalidInput, ConfigError) as error:
            raise CatalogueConflict(f"the new snapshot does not fit recommender {self.name!r}: {error}") from None

    def _settled(self, editor: Editor) -> Settled | None:
        """None while some vector is behind."""
        if RETRIEVE not in self._models:
            return None
        state, model = self._models[RETRIEVE].state, editor.parts.members[RETRIEVE].model
        revision, latest = model.revision, state.history.latest  # before the backlog, which a write fills first
        is_quiet = state.loaded.model is model and latest.revision == revision and not editor.is_behind
        return Settled(self._tower, revision, latest.time) if is_quiet else None

    def _save_when_due(self) -> float:
        editor, settled = self._editor, self._log.state.settled
        is_due = editor.has_recomputed or (settled.tower if settled else "") != self._tower
        if not is_due or (editor.is_behind and time.monotonic() < self._saved_at + _LONGEST_UNSAVED_SECONDS):
            return 0
        return min(self._save_vectors() / _SAVED_BYTES_A_SECOND, _LONGEST_UNSAVED_SECONDS)

    def _save_vectors(self) -> int:
        """Log those that no change has carried, so that a restart need not compute them. Returns their bytes."""
        editor, log, size = self._editor, self._log, 0
        if self._read_only or RETRIEVE not in self._models:
            return 0
        for start, stop in editor.parts.catalogue.pieces():
            with editor.writes.exclusive():
                catalogue, vectors, words = editor.parts.catalogue, editor.parts.vectors, slice(start >> 6, stop >> 6)
                rows = catalogue.rows(start, stop)
                if vectors and len(rows := rows[kernels.has_bits(editor.unsaved, rows)]):
                    change = ItemChange(catalogue.key_map.keys_at(rows), {}, vectors=vectors.read(rows))
                    log.append(log.next_info("merged"), change, tower=self._tower)
                    size += len(rows) * vectors.codec.row_bytes
                editor.unsaved[words] = 0
        with editor.writes.exclusive():
            if (settled := self._settled(editor)) and not editor.unsaved.any():
                if settled != log.state.settled:
                    log.append(log.next_info("merged"), settled=settled)
                editor.has_recomputed = False
        self._saved_at = time.monotonic()
        return size

    def _compact(self) -> None:
        if self._history.due_for_compaction():
            with self._editor.maintenance.exclusive():
                self._log.compact(self._editor)
        pa.default_memory_pool().release_unused()  # or it would keep what a large change or a checkpoint took

    def export(self) -> r.CatalogueExported:
        history = self._history
        with self._editor.writes.exclusive():
            self._require_writable()
            history.require_folder()
            assert history.folder
            catalogue, position = self._editor.parts.catalogue, history.latest.position
            with storage_errors("write the export"):
                write_parquet(catalogue, history.folder / _EXPORT, {_EXPORTED_AT: position} if position else {})
            return r.CatalogueExported(history.latest.updates, catalogue.key_map.count, str(history.folder / _EXPORT))

    def status(self) -> r.RecommenderStatus:
        history, replica = self._history, self._replica
        why_not = self._read_only or history.why_not_writable() or (_FOLLOWING if replica else None)
        return r.RecommenderStatus(
            **msgspec.structs.asdict(describe(self.readers, self._watch, self._log.state.file)),
            writable=why_not is None,
            why_not_writable=why_not,
            state_dir=str(history.folder) if history.folder else None,
            log_bytes=history.log_bytes,
            stream=replica.status(self.position().number) if replica else None,
            updates=self._counts["updates"],
            updated_items=self._counts["updated_items"],
        )

    def _require_writable(self) -> None:
        if self._closed:
            raise Unavailable("the server is stopping")
        if self._read_only:
            raise ReadOnly(f"there is nowhere to keep writes: {self._read_only}")

    def close(self) -> None:
        for job in self._jobs:
            job.stop()
        with self._editor.maintenance.exclusive(), self._cleanup, contextlib.suppress(StorageFailed):
            self._closed = True
            self._save_vectors()


class _Joining:
    def __init__(
        self, writer: RecommenderWriter, incoming: Incoming, writing: contextlib.ExitStack, changed: Sequence[str]
    ) -> None:
        self._writer, self._incoming, self._writing, self._changed = writer, incoming, writing, changed

    def finish(self) -> None:
        writer, log = self._writer, self._writer._log
        self._writing.enter_context(writer._editor.writes.exclusive())
        with writer._naming_conflicts():
            self._incoming.finish()
        if not writer._read_only and (len(self._changed) > 1 or log.state.refreshing):
            log.append(
                log.next_info("merged"), refreshing={p: self._incoming.parts.snapshots[p] for p in self._changed}
            )

    def take_over(self) -> None:
        self._incoming.take_over(self._writer._editor.lock.revision)
        self._writer._tower = self._writer._name_tower()
