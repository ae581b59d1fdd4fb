"""Swapping in another snapshot while requests go on, when asked or when the watcher finds one.

A refresh has two halves: the snapshot is loaded and verified, and then it takes over. A canary is served in between.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from cpu_tbe.errors import Error, InvalidInput, SnapshotError
from cpu_tbe.live import item_vectors, positions, rewriting
from cpu_tbe.live.errors import CanaryRefused, NoCanary, ReplayConflict, RevisionMismatch, UnknownSnapshot
from cpu_tbe.live.history import Base, History, storage_errors
from cpu_tbe.live.interface import CanarySet, CanaryStatus, Refreshed, logger
from cpu_tbe.live.loading import LoadedSnapshot, Loader
from cpu_tbe.live.pending import check_revision
from cpu_tbe.live.state import LiveState
from cpu_tbe.live.update_log import Record, RecordInfo, RecordLocation
from cpu_tbe.model.files import WEIGHTS, read_id_rules
from cpu_tbe.model.id_rules import IdRules
from cpu_tbe.snapshot.folder import load_tensors, map_verified
from cpu_tbe.snapshot.position import Position
from cpu_tbe.snapshot.root import Root, Snapshot
from cpu_tbe.system.arrays import MAX_INT64, as_count
from cpu_tbe.system.background import in_background
from cpu_tbe.system.descriptors import naming_lack_of_descriptors


class RefreshPlan(NamedTuple):
    """What becomes of the updates when a snapshot takes over."""

    pinned: bool = False
    discard: bool = False
    replays: bool = False  # those that the snapshot says it lacks
    rolls_back: bool = False
    restored: History | None = None  # what it had when it was last served
    replace_items: bool = False  # even if that undoes additions and deletions

    @classmethod
    def of(cls, history: History, snapshot: Snapshot, discard: bool = False, pinned: bool = False) -> "RefreshPlan":
        goes_back = snapshot.number < history.base.snapshot
        superseded = None if discard else history.superseded(snapshot)
        restored = history.read(superseded) if superseded else None
        if history.follows_stream:  # it reads on, so nothing stays rolled back
            restored = restored if restored and restored.latest.position else None
        rolls_back = not history.follows_stream and (goes_back or (discard and is_base(history, snapshot)))
        return cls(pinned, discard, not (discard or goes_back), rolls_back, restored)


class Joining(Protocol):
    def finish(self) -> None:
        """Just before the models commit. It may still refuse."""

    def take_over(self) -> None: ...


class Dependent(Protocol):
    """A recommender, which must be ready for a model's next snapshot before that takes over."""

    name: str

    def joining(self, loaded: Mapping[str, LoadedSnapshot]) -> contextlib.AbstractContextManager[Joining]:
        """`loaded` goes by the names of the models that change."""


class _Swap(NamedTuple):
    refresher: "Refresher"
    snapshot: Snapshot
    pinned: bool
    discard: bool
    if_revision: int | None
    replace_items: bool = False


_Moving: TypeAlias = tuple[_Swap, RefreshPlan, list[LoadedSnapshot]]


class Refresher:
    def __init__(self, state: LiveState, root: Root, loader: Loader, last_error: str | None) -> None:
        self._state, self._root, self._loader, self.last_error = state, root, loader, last_error
        self.dependents: list[Dependent] = []

    def refresh(
        self, number: int | None, discard_updates: bool, replace_items: bool, if_revision: int | None
    ) -> Refreshed:
        return self.together({self: number}, discard_updates, replace_items, if_revision)[self._state.name]

    @staticmethod
    def together(
        numbers: Mapping["Refresher", int | None], discard: bool, replace_items: bool, if_revision: int | None = None
    ) -> dict[str, Refreshed]:
        """Several models' snapshots take over, all or none. The results go by the models' names."""
        with contextlib.ExitStack() as stack:
            swaps = []
            for each in sorted(numbers, key=lambda refresher: refresher._state.name):
                stack.enter_context(each._maintaining(if_revision))
                stack.enter_context(each._recording_failure())
                chosen = each._choose(numbers[each])
                pinned = numbers[each] is not None and each._needs_pin(chosen)
                swaps.append(_Swap(each, chosen, pinned, discard, if_revision, replace_items))
            return Refresher._swap(swaps)

    def load_canary(self, number: int | None, if_revision: int | None) -> CanarySet:
        history = self._state.history
        if self._loader.options.ray_address:
            raise CanaryRefused("a server with --ray-shards cannot hold a canary; start a second server for it")
        with self._maintaining(if_revision), self._recording_failure():
            chosen, served = self._choose(number), history.base.snapshot
            if chosen.number == served:
                raise CanaryRefused(f"snapshot {served} is already being served; a canary needs another number")
            with self._loading(chosen, True) as held:
                # Or the watcher would promote it.
                if chosen.number > served and not history.base.pinned:
                    history.pin(True)
                return self._set_canary(held[0])

    def promote(self, discard_updates: bool, replace_items: bool, if_revision: int | None) -> Refreshed:
        state = self._state
        with self._maintaining(if_revision):
            if state.canary is None:
                raise NoCanary("there is no canary to promote; a restart drops it, so load it again")
            snapshot = state.canary.snapshot
            if state.canary is state.loaded:  # a retry, which must not discard the updates made since
                return Refreshed(snapshot.number, state.loaded.model.revision, False, state.history.base.pinned, 0, 0)
            with self._recording_failure():
                if not _is_same(_numbered(self._root, snapshot.number), snapshot):  # a restart would need it
                    raise SnapshotError(f"snapshot {snapshot.number} was replaced on disk; load the canary again")
                return self._swap_to(snapshot, self._needs_pin(snapshot), discard_updates, if_revision, replace_items)

    def drop_canary(self, if_revision: int | None) -> CanarySet:
        with self._maintaining(if_revision), self._loading(None, True):
            return self._set_canary(None)

    def canary_status(self) -> CanaryStatus | None:
        if (canary := self._state.waiting_canary()) is None:
            return None
        revision, memory = canary.model.revision, canary.memory._asdict() if canary.memory else {}
        digest = None if revision else canary.snapshot.manifest.digest
        return CanaryStatus(canary.snapshot.number, revision, digest, **memory)

    def take_watched(self, snapshot: Snapshot) -> None:
        history = self._state.history
        with self._state.maintenance.exclusive():
            base, latest, number = history.base, history.latest, snapshot.number
            if base.pinned or number < base.snapshot or is_base(history, snapshot):
                return
            with self._recording_failure():
                replaced = number == base.snapshot
                if replaced and latest.updates:
                    raise ReplayConflict(f"snapshot {number} was replaced on disk; a refresh would drop its updates")
                self._swap_to(snapshot, False, False, latest.revision if replaced else None)

    @contextlib.contextmanager
    def _maintaining(self, if_revision: int | None) -> Iterator[None]:
        with self._state.maintenance.exclusive():
            self._state.require_open()
            check_revision(if_revision, self._state.history.latest.revision)
            yield

    def _choose(self, number: int | None) -> Snapshot:
        if number is not None:
            return _numbered(self._root, as_count(number, "snapshot", 0, MAX_INT64))
        served = self._state.loaded.snapshot
        newest = self._root.newest(served.number)
        return served if newest.number < served.number else newest  # a deletion is no request to go back

    def _needs_pin(self, snapshot: Snapshot) -> bool:
        return snapshot.number < self._state.history.base.snapshot or any(self._root.complete(snapshot.number + 1))

    def _set_canary(self, canary: LoadedSnapshot | None) -> CanarySet:
        state, base, number = self._state, self._state.history.base, canary.snapshot.number if canary else None
        if changed := canary is not state.canary:
            self._serve(state.loaded, canary)
            logger.info("%s: %s", state.name, f"snapshot {number} is the canary" if canary else "the canary is dropped")
        return CanarySet(base.snapshot, state.loaded.model.revision, number, changed, base.pinned)

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        state = self._state
        try:
            with naming_lack_of_descriptors():
                yield
        except (RevisionMismatch, CanaryRefused):
            raise
        except Error as error:
            state.counts["failed_refreshes"] += 1
            self.last_error = str(error)
            logger.error("%s: snapshot %d serves on: %s", state.name, state.history.base.snapshot, error)
            raise
        self.last_error = None

    def _swap_to(
        self, snapshot: Snapshot, pinned: bool, discard: bool, if_revision: int | None, replace_items: bool = False
    ) -> Refreshed:
        return self._swap([_Swap(self, snapshot, pinned, discard, if_revision, replace_items)])[self._state.name]

    @staticmethod
    def _swap(swaps: Sequence[_Swap]) -> dict[str, Refreshed]:
        done, moving = dict[str, Refreshed](), list[_Moving]()
        with contextlib.ExitStack() as stack:
            for swap in swaps:
                if plan := swap.refresher._plan(swap):
                    # A canary's readers must not see the steps by which its earlier updates come back.
                    loading = swap.refresher._loading(swap.snapshot, plan.restored is None)
                    moving.append((swap, plan, stack.enter_context(loading)))
            dependents = {each.name: each for swap, *_ in moving for each in swap.refresher.dependents}
            joining = [
                stack.enter_context(dependents[name].joining({s.refresher._state.name: x[0] for s, _, x in moving}))
                for name in sorted(dependents)
            ]
            for swap, *_ in moving:
                stack.enter_context(swap.refresher._state.writes.exclusive())
                check_revision(swap.if_revision, swap.refresher._state.history.latest.revision)
            Refresher._commit(moving, joining, done)
            for dependent in joining:
                dependent.take_over()
        for state, swap in ((swap.refresher._state, swap) for swap in swaps if swap.refresher._state.name not in done):
            if swap.pinned != state.history.base.pinned:
                state.history.pin(swap.pinned)
            done[state.name] = Refreshed(swap.snapshot.number, state.loaded.model.revision, False, swap.pinned, 0, 0)
        return done

    @staticmethod
    def _commit(moving: Sequence[_Moving], joining: Sequence[Joining], done: dict[str, Refreshed]) -> None:
        """Each commits inside the one before, once nothing but the disk can stop that one."""
        if not moving:
            for dependent in joining:
                dependent.finish()
            return
        (each, *_), plan, held = moving[0]
        result = each._take_over(held[0], plan, lambda: Refresher._commit(moving[1:], joining, done))
        each._state.counts["refreshes"] += 1
        done[each._state.name] = result
        log_refresh(each._state.name, result)

    def _plan(self, swap: _Swap) -> RefreshPlan | None:
        """None if the snapshot is being served as it is wanted."""
        history, snapshot = self._state.history, swap.snapshot
        self._state.require_open()
        if is_base(history, snapshot) and not (swap.discard and (history.records() or history.base.superseded)):
            return None
        plan = RefreshPlan.of(history, snapshot, swap.discard, swap.pinned)._replace(replace_items=swap.replace_items)
        _to_replay(history, snapshot, plan)  # refuse before the long load
        return plan

    @contextlib.contextmanager
    def _loading(self, snapshot: Snapshot | None, may_be_canary: bool) -> Iterator[list[LoadedSnapshot]]:
        """The first half of a refresh. Afterwards, whatever does not serve is released.

        The snapshot comes first in a list that is then emptied, since a traceback would keep a variable's memory.
        """
        state = self._state
        held = [self._load(snapshot, may_be_canary)] if snapshot else []
        held += filter(None, [state.loaded, state.canary])
        try:
            yield held
        finally:
            while held:
                if held[-1] not in (state.loaded, state.canary, *held[:-1]):
                    self._loader.release(held[-1])
                held.pop()

    def _load(self, snapshot: Snapshot, may_be_canary: bool) -> LoadedSnapshot:
        canary = self._state.waiting_canary() if may_be_canary else None
        # A promotion that failed part-way has moved the canary on from revision 0.
        if canary and _is_same(canary.snapshot, snapshot) and canary.model.revision == 0:
            return canary
        try:
            return self._loader.load(snapshot)
        except InvalidInput as error:  # the request is valid
            raise SnapshotError(f"snapshot {snapshot.number} does not suit this server's settings: {error}") from None

    def _take_over(self, loaded: LoadedSnapshot, plan: RefreshPlan, approve: Callable[[], None]) -> Refreshed:
        """The second half."""
        state, history, canary = self._state, self._state.history, self._state.waiting_canary()
        done = commit_refresh(history, self._root, loaded, plan, state.loaded, loaded is canary, approve)
        if history.follows_stream:
            positions.share(loaded.model, stale=positions.stream_fields(state.loaded.model, MAX_INT64)["stale"])
        self._serve(loaded, loaded if canary and canary.snapshot.number == loaded.snapshot.number else canary)
        return done

    def _serve(self, loaded: LoadedSnapshot, canary: LoadedSnapshot | None) -> None:
        self._loader.activate(loaded, canary)
        self._state.loaded, self._state.canary = loaded, canary


def _is_same(one: Snapshot, other: Snapshot) -> bool:
    return (one.number, one.manifest.digest) == (other.number, other.manifest.digest)


def _numbered(root: Root, number: int) -> Snapshot:
    folders = root.folders()
    if number not in folders:
        listed = ", ".join(map(str, list(folders)[-12:])) or "none"
        raise UnknownSnapshot(f"there is no snapshot {number}; the root holds {listed}")
    return Snapshot.at(number, folders[number])


def is_base(history: History, snapshot: Snapshot) -> bool:
    return (snapshot.number, snapshot.manifest.digest) == (history.base.snapshot, history.base.snapshot_digest)


def _to_replay(history: History, snapshot: Snapshot, plan: RefreshPlan) -> tuple[Position | None, list[RecordLocation]]:
    """A replica's position once the snapshot takes over, and the updates that it lacks."""
    if history.follows_stream:
        return positions.after_refresh(history, snapshot.manifest, plan.restored, plan.replays)
    had = plan.restored.producers.highest() if plan.restored else {}
    included = {name: max(sequence, had.get(name, 0)) for name, sequence in snapshot.manifest.producers.items()}
    return None, rewriting.missing_from(history, included) if plan.replays else []


def _digest_after(history: History, digest: str | None, later: list[RecordLocation]) -> str | None:
    """Replayed deltas keep their chain, if they followed one another from the very weights that have `digest`."""
    if not later or not digest:
        return digest
    first, last = later[0].info, later[-1].info
    from_there = any((info.revision, info.digest) == (first.revision - 1, digest) for info in history.revisions())
    return last.digest if from_there and last.revision - first.revision == len(later) - 1 else None


def _base_in(history: History, root: Root) -> Snapshot | None:
    with contextlib.suppress(Error):
        if is_base(history, snapshot := _numbered(root, history.base.snapshot)):
            return snapshot
    return None


def _made_under(history: History, root: Root, served: IdRules | None) -> tuple[rewriting.RuleOf, IdRules | None]:
    """The id rule of the history's updates: from their snapshot's rules if those are at hand, else the checkpoint's."""
    if served is None and (snapshot := _base_in(history, root)):
        with contextlib.suppress(Error):
            files = {WEIGHTS: snapshot.manifest.files[WEIGHTS]}
            served = read_id_rules(snapshot.manifest, load_tensors(snapshot.folder, files, map_verified))
    recorded = history.base.id_rules
    if served:
        return served.describe, served
    return lambda table, _rows: None if recorded is None else recorded.get(table, "{}"), None


def commit_refresh(
    history: History,
    root: Root,
    loaded: LoadedSnapshot,
    plan: RefreshPlan,
    served: LoadedSnapshot | None = None,
    is_canary: bool = False,
    approve: Callable[[], None] = lambda: None,
) -> Refreshed:
    """Commit a loaded snapshot as the next revision. If this raises, the history is as it was.

    `served` is what it replaces, if that is loaded. `approve` is the last to be asked, once the weights are final.
    """
    snapshot, included = loaded.snapshot, loaded.snapshot.manifest.producers
    latest = RecordInfo(kind="checkpoint", revision=-1) if history.is_new else history.latest
    position, later = _to_replay(history, snapshot, plan)
    applied, restored = history.producers.highest(), plan.restored
    merged = {name: min(sequence, applied[name]) for name, sequence in included.items() if name in applied}
    for name, sequence in restored.base.merged.items() if restored else ():
        merged[name] = max(sequence, merged.get(name, 0))
    start = restored.latest if restored else RecordInfo(kind="checkpoint", revision=0, digest=snapshot.manifest.digest)
    base = Base(
        root=ascii(os.path.abspath(root.path)),
        snapshot=snapshot.number,
        snapshot_digest=snapshot.manifest.digest,
        refreshed_at=latest.revision + 1,
        pinned=plan.pinned,
        merged=merged,
        seen_updates=history.producers.seen_updates(included),
        id_rules=loaded.model.id_rules.describe_all(),
        rolled_back_at=latest.revision + 1 if plan.rolls_back else history.rolled_back_at,
        resumed_at=-1 if history.is_new else history.base.resumed_at,
    )
    if restored:
        with storage_errors("read the updates that the snapshot had"):
            in_background(rewriting.restore, restored, loaded)
    oldest = RecordInfo(
        kind="checkpoint",
        revision=latest.revision + 1,
        updates=start.updates + len(later),
        digest=_digest_after(history, start.digest, later),
        position=position and str(position),
        time=latest.time,
        stale_vectors=None if later else item_vectors.stale_now(loaded.model),
    )

    def take_revision() -> None:
        is_ahead = position and latest.position and position.number > Position.parse(latest.position).number
        if not (plan.discard or plan.replace_items or history.is_new or is_ahead):  # later entries may undo those
            item_vectors.require_same_items(history, served.snapshot if served else _base_in(history, root), loaded)
        loaded.lock.write(lambda: None, oldest.revision)
        approve()

    def replayed() -> Iterator[Record]:
        if restored:
            yield from rewriting.as_checkpoint(restored)
        if not later:
            return
        rules = _made_under(history, root, served.model.id_rules if served else None)
        if is_canary:  # it is being served, so a conflict must be found before its first row changes
            for _ in rewriting.replay(later, loaded, *rules, apply=False):
                pass
        yield from rewriting.replay(later, loaded, *rules)
        if loaded.model.definition.vectors:
            item_vectors.mark_replayed(loaded.model, served.model if served else None, later, oldest.digest)
            yield Record(RecordInfo(kind="merged", revision=oldest.revision, stale_vectors=loaded.model.vectors.stale))
        take_revision()

    if later:  # `approve` takes locks that belong to this thread
        history.restart(base, oldest, replayed(), plan.discard)
    else:
        take_revision()
        in_background(history.restart, base, oldest, replayed(), plan.discard)
    if position:
        positions.share(loaded.model, position)
    counts = latest.updates - len(later), len(later), start.updates
    return Refreshed(snapshot.number, oldest.revision, True, plan.pinned, *counts)


def log_refresh(name: str, done: Refreshed) -> None:
    logger.info(
        "%s: serving snapshot %d%s as revision %d; %d updates superseded, %d replayed, %d restored",
        *(name, done.snapshot, " (pinned)" if done.pinned else "", done.revision),
        *(done.superseded_updates, done.replayed_updates, done.restored_updates),
    )
