"""The live model in the one process that writes. It logs each change, and then lets readers see it."""

import contextlib
import dataclasses
import functools

from cpu_tbe.live import exports, positions, rewriting
from cpu_tbe.live.errors import IsReplica, ReadOnly
from cpu_tbe.live.group_commit import GroupCommit
from cpu_tbe.live.history import History, storage_errors
from cpu_tbe.live.interface import (
    CanarySet,
    Checked,
    Exported,
    LiveSettings,
    Refreshed,
    Resumed,
    RolledBack,
    Serving,
    Status,
    Update,
    Updated,
    logger,
)
from cpu_tbe.live.jobs import SHARD_CHECK_SECONDS, BackgroundJob, ShardRecovery, Watcher
from cpu_tbe.live.loading import Loader
from cpu_tbe.live.pending import PendingUpdate, check_revision
from cpu_tbe.live.refreshing import Refresher
from cpu_tbe.live.replica import ModelFollower, Replica
from cpu_tbe.live.startup import start_from
from cpu_tbe.live.state import LiveState
from cpu_tbe.live.state_folder import claim_state_folder, default_state_dir
from cpu_tbe.snapshot.position import STREAM, Position
from cpu_tbe.snapshot.root import Root
from cpu_tbe.system.arrays import MAX_INT64, as_count
from cpu_tbe.system.background import in_background

_FOLLOWING = "this server follows a stream, so it takes no update or roll-back of its own; publish to the stream"


def open_live(settings: LiveSettings) -> "Writer":
    """Verify, load, replay and warm a model that this process alone will serve."""
    return Writer(settings, Loader(settings.threads))


class Writer:
    """Implements `LiveModel`."""

    def __init__(self, settings: LiveSettings, loader: Loader) -> None:
        self.name, self.root = name, root = settings.name, Root(settings.root)
        root.newest()  # before a state folder is made for a mistyped path
        with contextlib.ExitStack() as cleanup:
            claimed = claim_state_folder(default_state_dir(root), settings.state_dir)
            read_only = claimed if isinstance(claimed, str) else None
            folder = None if isinstance(claimed, str) else cleanup.enter_context(contextlib.closing(claimed))
            history = cleanup.enter_context(contextlib.closing(History(folder, settings.log_bytes)))
            if history.is_new and history.folder:
                exports.set_aside(history.folder)
            if settings.follow:
                if read_only:
                    raise ReadOnly(f"there is nowhere to keep writes: {read_only}")
                positions.require_followable(history)
                history.follows_stream = True
            loader.options = dataclasses.replace(
                loader.options, ssd=settings.storage, overlay_folder=history.folder, ray_address=settings.ray_shards
            )
            loaded, passed_over = start_from(settings, history, root, loader)
            self.state = state = LiveState(name, history, loaded, read_only)
            self.commits, self.refresher = GroupCommit(state), Refresher(state, root, loader, passed_over)
            self._replica = Replica(settings.follow, ModelFollower(state, self.commits)) if settings.follow else None
            loader.activate(loaded)
            rewriting.warm_rewriting()
            self._cleanup = cleanup.pop_all()
        if read_only:
            logger.warning("%s: updates will be refused: %s", name, read_only)
        else:
            count = history.latest.updates
            logger.info("%s: updates are kept in %s, which holds %d for this snapshot", name, history.folder, count)
        self._settings, self._jobs = settings, list[BackgroundJob]()
        if not settings.in_recommender:
            self.start_jobs()

    def start_jobs(self) -> None:
        state, settings = self.state, self._settings
        self.compactor = BackgroundJob(f"{self.name}: compaction", self.compact)
        state.start_compaction = self.compactor.wake
        self.compactor.wake()
        self._jobs = [self.compactor]
        if self._replica:
            self._cleanup.callback(self._replica.stream.close)
            self._jobs.append(BackgroundJob(f"{self.name}: stream", self._replica.poll, 0))
        if settings.ray_shards:
            self._jobs.append(BackgroundJob(f"{self.name}: shards", ShardRecovery(state).check, SHARD_CHECK_SECONDS))
        if settings.watch_seconds:
            watcher = Watcher(self.root, lambda: state.history.base.snapshot, self.refresher.take_watched)
            self._jobs.append(BackgroundJob(f"{self.name}: watching", watcher.check, settings.watch_seconds))

    def current(self) -> Serving:
        return self.state.loaded.serving

    def canary(self) -> Serving | None:
        return canary.serving if (canary := self.state.canary) else None

    def why_not_ready(self) -> str | None:
        return self.state.loaded.store.why_unavailable()

    def update(
        self,
        change: Update,
        *,
        producer: str | None = None,
        sequence: int | None = None,
        if_revision: int | None = None,
    ) -> Updated:
        self._require_direct_writes()
        return self.commits.commit([PendingUpdate(change, producer, sequence, if_revision)])

    def check(self, change: Update) -> Checked:
        update = PendingUpdate(change, None, None, None)
        return in_background(self._check, update) if update.change.head else self._check(update)

    def _check(self, update: PendingUpdate) -> Checked:
        state, changes = self.state, update.change.tables
        update.try_to_prepare(state.loaded)
        with state.writes.exclusive():
            state.require_open()
            placed = update.check(state.history.latest, state.loaded)
            (model, snapshot), revision, position = self.current(), state.history.latest.revision, state.position()
        tables = {name: model.tbe.tables[name] for name in changes}
        may_fill = any(changes[name].keys and t.key_map and not t.key_map.settings.evict for name, t in tables.items())
        may_go_stale = not update.change.allow_stale and (
            placed.stale is not None or (placed.vectors and placed.head_write)
        )
        return Checked(
            snapshot,
            revision,
            {name: model.id_rules.describe(name, t.ids.astype("int64")) for name, t in changes.items() if len(t.ids)},
            {name: table.format for name, table in tables.items()},
            position.number if self._replica and (may_fill or may_go_stale or update.change.base) else None,
        )

    def refresh(
        self,
        snapshot: int | None = None,
        *,
        discard_updates: bool = False,
        replace_items: bool = False,
        if_revision: int | None = None,
    ) -> Refreshed:
        return self.refresher.refresh(snapshot, discard_updates, replace_items, if_revision)

    def load_canary(self, snapshot: int | None = None, *, if_revision: int | None = None) -> CanarySet:
        return self.refresher.load_canary(snapshot, if_revision)

    def promote(
        self, *, discard_updates: bool = False, replace_items: bool = False, if_revision: int | None = None
    ) -> Refreshed:
        return self.refresher.promote(discard_updates, replace_items, if_revision)

    def drop_canary(self, *, if_revision: int | None = None) -> CanarySet:
        return self.refresher.drop_canary(if_revision)

    def rollback(self, revision: int, *, if_revision: int | None = None) -> RolledBack:
        state, target = self.state, as_count(revision, "revision", 0, MAX_INT64)
        with state.paused():
            self._require_direct_writes()
            check_revision(if_revision, state.history.latest.revision)
            with storage_errors("read the update log"):
                record = rewriting.rolled_back(state.history, state.loaded, target)
            undone = max(0, state.history.latest.updates - record.info.updates)
            prepared, snapshot = state.loaded.prepare(record.change).place(), state.loaded.snapshot.number
            state.log([record])
            revision = state.apply(prepared, record)
        logger.info("%s: revision %d rolls back to revision %d", self.name, revision, target)
        return RolledBack(snapshot, revision, prepared.rows, undone)

    def resume(self, *, if_revision: int | None = None) -> Resumed:
        state, history = self.state, self.state.history
        with state.maintenance.exclusive():
            state.require_open()
            check_revision(if_revision, history.latest.revision)
            if changed := history.rolled_back is not None:
                history.resume_publishers()
            return Resumed(history.base.snapshot, history.latest.revision, changed)

    def export(self, *, if_revision: int | None = None) -> Exported:
        state, history = self.state, self.state.history
        with state.writes.exclusive():  # a writer that waited for the sequence lock would hold up readers as well
            state.require_writable()
            check_revision(if_revision, history.latest.revision)
            history.require_folder()  # with a failed log, an export is the way to save the updates
            assert history.folder is not None
            included: dict[str, int | str] = {**history.producers.highest()}
            if self._replica or STREAM in included:
                included[STREAM] = str(state.position() if self._replica else Position(int(included[STREAM])))
            return exports.export(history.folder, state.loaded, included)

    def compact(self) -> None:
        state, history = self.state, self.state.history
        with state.maintenance.exclusive():
            if due := history.due_for_compaction():
                with state.writes.exclusive():
                    seen = history.producers.seen_updates({})
                compact = functools.partial(rewriting.compact, history, due, state.loaded, seen)
                if history.compaction_is_behind:
                    compact()
                else:
                    in_background(compact)
                state.counts["compactions"] += 1

    def status(self) -> Status:
        history, (model, snapshot) = self.state.history, self.current()
        revision, replica = model.revision, self._replica
        why_not = self.state.read_only or (
            "the server is stopping" if self.state.closed else history.why_not_writable()
        )
        why_not = why_not or (_FOLLOWING if replica else None)
        return Status(
            snapshot=snapshot,
            revision=revision,
            oldest_revision=min(history.oldest.revision, revision),
            pinned=history.base.pinned,
            rolled_back=history.rolled_back,
            snapshots=self.root.complete_numbers(),
            digest=history.latest.digest,
            log_bytes=history.log_bytes,
            last_update_time=history.latest.time,
            refresh_error=self.refresher.last_error,
            writable=why_not is None,
            why_not_writable=why_not,
            state_dir=str(history.folder) if history.folder else None,
            stream=replica.status(positions.stream_fields(model, revision)["position"]) if replica else None,
            canary=self.refresher.canary_status(),
            **(memory._asdict() if (memory := self.state.loaded.memory) else {}),
            **self.state.counts,
        )

    def close(self) -> None:
        for job in self._jobs:
            job.stop()
        with self.state.paused():
            self.state.closed = True
            self._cleanup.close()

    def _require_direct_writes(self) -> None:
        if self._replica:
            raise IsReplica(_FOLLOWING)
        self.state.require_writable()
