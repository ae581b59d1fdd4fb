"""The interface of a served recommender. `RecommenderWriter` implements it, and in a worker `WorkerRecommender`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import msgspec

from cpu_tbe.live.interface import Refreshed, StreamStatus
from cpu_tbe.recommender.config import RecommenderConfig
from cpu_tbe.recommender.messages import ItemsUpdated, RecommenderInfo

if TYPE_CHECKING:  # a server without a recommender does not import Arrow
    from cpu_tbe.catalogue.changes import ItemChange
    from cpu_tbe.recommender.reading import Catalogued

POSITION, STREAM_STATE = 1, 2  # in the lock's spare words
NOT_A_REPLICA, CURRENT, STALE = range(3)


@dataclass(frozen=True)
class RecommenderSettings:
    name: str
    path: Path  # of its TOML file
    config: RecommenderConfig
    models: Mapping[str, str]  # the name under which each part's model is served
    state_dir: Path | None = None  # None: beside the TOML file, if that place is writable
    log_bytes: int = 1 << 30
    follow: str | None = field(default=None, repr=False)


class RecommenderStatus(RecommenderInfo, frozen=True, kw_only=True):
    writable: bool
    why_not_writable: str | None
    state_dir: str | None
    log_bytes: int
    stream: StreamStatus | None
    updates: int  # since the server started
    updated_items: int


class CatalogueExported(msgspec.Struct, frozen=True):
    revision: int
    items: int
    path: str  # inside the state folder


class LiveRecommender(Protocol):
    """Every method is thread-safe, and may block an event loop."""

    name: str

    @property
    def readers(self) -> "Catalogued": ...

    def update(
        self, change: "ItemChange", producer: str | None, sequence: int | None, if_revision: int | None
    ) -> ItemsUpdated:
        """Returns once the items are on disk and every worker serves them."""

    def check(self, change: "ItemChange") -> int | None:
        """Raise what `update` would, and change nothing. Returns a replica's position."""

    def refresh(self, numbers: Mapping[str, int | None], discard_updates: bool) -> dict[str, Refreshed]:
        """Each part's snapshot of that number, or its newest, all at once."""

    def export(self) -> CatalogueExported: ...

    def status(self) -> RecommenderStatus: ...

    def close(self) -> None: ...
