"""The interface of a live model. `Writer` implements it, and in a worker process `WorkerModel` does."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import msgspec

from cpu_tbe.backends.choose import StoreOptions
from cpu_tbe.backends.ssd import SSD
from cpu_tbe.embedding.change import Change, Updates
from cpu_tbe.errors import InvalidInput
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.delta import Delta
from cpu_tbe.system.arrays import MAX_INT64, as_count

MIN_LOG_BYTES = 1 << 16
Update: TypeAlias = Updates | Change | Delta

logger = logging.getLogger("cpu_tbe.live")


@dataclass(frozen=True)
class LiveSettings:
    name: str
    root: Path
    state_dir: Path | None = None  # None: beside the snapshots, if that place is writable
    threads: int | None = None
    watch_seconds: float = 0.0  # 0: do not watch the root
    log_bytes: int = 1 << 30  # past this, the log's older half is compacted
    storage: Mapping[str, SSD] = field(default_factory=dict)  # the tables that stay on disk
    follow: str | None = field(default=None, repr=False)  # the URL of a broker; it may hold a password
    ray_shards: str | None = None  # the address of a Ray cluster for a sharded model's shards
    in_recommender: bool = False  # which must first agree to any other snapshot, and then starts its jobs

    def __post_init__(self) -> None:
        as_count(self.log_bytes, "the log's size in bytes", MIN_LOG_BYTES, MAX_INT64)
        StoreOptions(self.storage, ray_address=self.ray_shards)  # refuses what cannot be combined
        if not 0 <= self.watch_seconds < math.inf:
            raise InvalidInput(f"the seconds between looks at the root must be 0 or more, not {self.watch_seconds}")


class Serving(NamedTuple):
    model: Model
    snapshot: int  # its number


class _Result(msgspec.Struct, frozen=True):
    snapshot: int
    revision: int


class Updated(_Result, frozen=True, omit_defaults=True):
    rows: int
    skipped_rows: int  # pruned
    duplicate: bool
    inserted_keys: int | None = None  # these three only if it changed a keyed table
    deleted_keys: int | None = None
    evicted_keys: int | None = None


class Checked(_Result, frozen=True):
    id_rules: dict[str, str]  # of the rows that it names by number
    formats: dict[str, str]
    position: int | None  # a replica's, if the update might not fit after any later entry


class Refreshed(_Result, frozen=True):
    changed: bool
    pinned: bool
    superseded_updates: int
    replayed_updates: int
    restored_updates: int = 0  # that the snapshot had when it was last served


class CanarySet(_Result, frozen=True):
    """`snapshot` and `revision` are the stable version's."""

    canary: int | None  # its snapshot; None once it is dropped
    changed: bool
    pinned: bool


class RolledBack(_Result, frozen=True):
    rows: int
    undone_updates: int


class Resumed(_Result, frozen=True):
    changed: bool


class Exported(_Result, frozen=True):
    path: str  # inside the state folder
    digest: str


class StreamStatus(msgspec.Struct, frozen=True):
    position: int
    lag: int  # in entries, as of the last contact with the broker
    stale: bool
    problem: str | None


class CanaryStatus(_Result, frozen=True):
    """Its revision counts from 0, which is the snapshot as it is on disk."""

    digest: str | None
    resident_bytes: int | None = None
    huge_page_bytes: int | None = None


class Status(_Result, frozen=True):
    """The counts are for the whole server, since it started."""

    oldest_revision: int
    pinned: bool
    snapshots: list[int]
    digest: str | None
    log_bytes: int
    last_update_time: float | None
    refresh_error: str | None
    writable: bool
    why_not_writable: str | None
    state_dir: str | None
    stream: StreamStatus | None = None
    updates: int = 0
    updated_rows: int = 0
    skipped_rows: int = 0
    refreshes: int = 0
    failed_refreshes: int = 0
    compactions: int = 0
    resident_bytes: int | None = None  # of the snapshot, when it was loaded; None where the system does not tell
    huge_page_bytes: int | None = None
    inserted_keys: int = 0
    deleted_keys: int = 0
    evicted_keys: int = 0
    canary: CanaryStatus | None = None  # until it is promoted or dropped
    rolled_back: int | None = None  # the revision of the last roll-back, until `resume`


class LiveModel(Protocol):
    """Every method is thread-safe. All but `current`, `canary` and `why_not_ready` may block an event loop."""

    name: str

    def current(self) -> Serving:
        """What one request should use. Keeping it for longer keeps replaced weights in memory."""

    def canary(self) -> Serving | None:
        """As `current`, for a request to the canary. After its promotion the two are the same."""

    def why_not_ready(self) -> str | None:
        """Why reads would fail now, as when a shard is dead."""

    def update(
        self,
        change: Update,
        *,
        producer: str | None = None,
        sequence: int | None = None,
        if_revision: int | None = None,
    ) -> Updated:
        """Returns once the rows are on disk and every worker serves them."""

    def check(self, change: Update) -> Checked:
        """Raise what `update` would, and change nothing."""

    def refresh(
        self,
        snapshot: int | None = None,
        *,
        discard_updates: bool = False,
        replace_items: bool = False,
        if_revision: int | None = None,
    ) -> Refreshed:
        """Serve the snapshot of that number, or the newest. Only `replace_items` lets it undo changes to items."""

    def load_canary(self, snapshot: int | None = None, *, if_revision: int | None = None) -> CanarySet:
        """The first half of a refresh: serve that snapshot, or the newest, beside this one. It takes no updates."""

    def promote(
        self, *, discard_updates: bool = False, replace_items: bool = False, if_revision: int | None = None
    ) -> Refreshed:
        """The second half: the canary takes over."""

    def drop_canary(self, *, if_revision: int | None = None) -> CanarySet: ...

    def rollback(self, revision: int, *, if_revision: int | None = None) -> RolledBack:
        """Bring back the rows of an earlier revision, as a new one."""

    def resume(self, *, if_revision: int | None = None) -> Resumed:
        """Tell publishers to go on after a roll-back."""

    def export(self, *, if_revision: int | None = None) -> Exported:
        """Write the current revision as a snapshot in the state folder. Updates wait meanwhile."""

    def status(self) -> Status:
        """Never waits for a write."""

    def close(self) -> None: ...
