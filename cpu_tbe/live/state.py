"""What the parts of the writer share: the history, the snapshot being served, and the locks on both.

Locks are taken in this order: `maintenance` for whatever reads or replaces history (refresh, roll-back, compaction),
then `writes` for whatever makes a revision. Lookups take neither.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from cpu_tbe.embedding.updates import Prepared
from cpu_tbe.live import positions
from cpu_tbe.live.errors import ReadOnly, StorageFailed, Unavailable
from cpu_tbe.live.history import History
from cpu_tbe.live.interface import logger
from cpu_tbe.live.loading import LoadedSnapshot
from cpu_tbe.live.update_log import Record
from cpu_tbe.snapshot.position import Position
from cpu_tbe.system.locks import ThreadLock


@dataclass(eq=False)
class LiveState:
    name: str
    history: History
    loaded: LoadedSnapshot
    read_only: str | None  # why there is nowhere to keep writes
    start_compaction: Callable[[], None] = lambda: None
    maintenance: ThreadLock = field(default_factory=ThreadLock)
    writes: ThreadLock = field(default_factory=ThreadLock)
    counts: Counter[str] = field(default_factory=Counter)
    closed: bool = False
    canary: LoadedSnapshot | None = None  # takes no updates; once promoted, it is `loaded`

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Meanwhile neither the history nor the weights change."""
        with self.maintenance.exclusive(), self.writes.exclusive():
            yield

    def waiting_canary(self) -> LoadedSnapshot | None:
        """The canary, unless it has been promoted."""
        canary = self.canary
        return None if canary is self.loaded else canary

    def position(self) -> Position:
        return positions.position_at(self.history.latest, self.loaded.snapshot.manifest)

    def require_open(self) -> None:
        if self.closed:
            raise Unavailable("the server is stopping")

    def require_writable(self) -> None:
        self.require_open()
        if self.read_only:
            raise ReadOnly(f"there is nowhere to keep writes: {self.read_only}")

    def log(self, records: list[Record]) -> None:
        try:
            self.history.append(records)
        except StorageFailed as error:
            logger.error("%s: %s", self.name, error)
            raise
        finally:
            if self.history.due_for_compaction():
                self.start_compaction()

    def apply(self, prepared: Prepared, record: Record) -> int:
        """Serve a logged record. If the lock or memory fails, the log is ahead of the model, so nothing may follow."""
        try:
            return self.loaded.apply(prepared, record.info.revision)
        except Exception as error:
            self.history.failure = f"a logged write could not be served ({error!r}); a restart will apply it"
            raise StorageFailed(self.history.failure) from None
