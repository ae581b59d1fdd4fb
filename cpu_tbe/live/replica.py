"""Following a stream: apply each entry in turn, and say so when the next one cannot be had or applied."""

import contextlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from cpu_tbe.errors import Error, InvalidInput
from cpu_tbe.live import positions
from cpu_tbe.live.group_commit import GroupCommit
from cpu_tbe.live.interface import StreamStatus, logger
from cpu_tbe.live.state import LiveState
from cpu_tbe.live.stream import READABLE_VERSIONS, Stream, StreamEntry, StreamError
from cpu_tbe.snapshot.delta import read_delta
from cpu_tbe.snapshot.position import Position

_WAIT_SECONDS = 0.25  # for an entry, and after a broker's failure; it bounds how long stopping takes
_HALTED_SECONDS = 1.0
_TIMEOUT_SECONDS = 10.0
_MOST_ENTRIES, _MOST_BYTES = 256, 8 << 20  # in one read, and so in one sync


class Halted(Error):
    code = "stream_halted"


class Follower(Protocol):
    """What a stream's entries are applied to: a model, or a recommender's catalogue."""

    name: str
    remedy: str  # for an entry that cannot be had or applied
    remedy_if_diverged: str

    def position(self) -> Position: ...

    def set_stale(self, stale: bool) -> None: ...

    def why_unsafe(self, entry: StreamEntry) -> str | None: ...

    def commit_entries(self, entries: Sequence[StreamEntry]) -> None: ...


class ModelFollower:
    remedy = "a snapshot that includes it is refreshed to"
    remedy_if_diverged = "a refresh with discard_updates to a snapshot that matches it"

    def __init__(self, state: LiveState, commits: GroupCommit) -> None:
        self.name, self._state, self.position, self.commit_entries = (
            state.name,
            state,
            state.position,
            commits.commit_entries,
        )
        positions.share(state.loaded.model, state.position(), stale=True)

    def set_stale(self, stale: bool) -> None:
        positions.share(self._state.loaded.model, stale=stale)

    def why_unsafe(self, entry: StreamEntry) -> str | None:
        """Its row numbers could mean other values here than they did to its publisher."""
        rules = self._state.loaded.model.id_rules
        with contextlib.suppress(InvalidInput):
            for table, rows in read_delta(np.frombuffer(entry.delta, np.uint8)).tables.items():
                if rows.id_rule is None and len(rows.ids) and rules.translates(table):
                    return (
                        f"entry {entry.position.number} names no id rule for table {table!r}, so upgrade its publisher"
                    )
        return None


class Replica:
    def __init__(self, url: str, follower: Follower) -> None:
        self._follower, self._remedy = follower, f"serving on, stale, until {follower.remedy}"
        self.stream = Stream(url, follower.name, _TIMEOUT_SECONDS)
        self._end, self._count = 0, 1  # the stream's last entry, and how many entries to read next
        self._lost: Position | None = None  # a position that the stream was seen not to have reached
        self._first_seen = Position(0)  # the stream's token for a position that a snapshot gave without one
        self.problem: str | None = f"stream {self.stream.name} has not been read yet"

    def status(self, position: int) -> StreamStatus:
        problem = self.problem
        return StreamStatus(position, max(0, self._end - position), stale=problem is not None, problem=problem)

    def poll(self) -> float:
        """Apply the next entries. Returns how many seconds to pause before the next call."""
        try:
            self._step()
        except Exception as error:
            self._report(str(error) if isinstance(error, Error) else repr(error))
            return _WAIT_SECONDS if isinstance(error, StreamError) else _HALTED_SECONDS
        self._report(None)
        return 0

    def _report(self, problem: str | None) -> None:
        name = self._follower.name
        if problem != self.problem:
            if problem:
                logger.error("%s: %s", name, problem)
            else:
                logger.info("%s: following %s from entry %d", name, self.stream.name, self._follower.position().number)
        self.problem = problem
        self._follower.set_stale(problem is not None)

    def _step(self) -> None:
        at = self._follower.position()
        wait = 0 if self.problem else _WAIT_SECONDS
        end, entries, lagging, checked_from = self.stream.read(at.number, self._count, wait)
        self._end = max([end.number, *(entry.position.number for entry in entries)])
        if lagging and end.number <= at.number:  # a broker that is behind says nothing about later entries
            raise StreamError(lagging)
        if not at.token and at.number >= checked_from:  # only an earlier release's snapshot lacks one
            raise Halted(
                f"the snapshot records entry {at.number} without its token, and this stream may be a rebuilt one; "
                "serving on, stale, until a refresh to a snapshot that records the token"
            )
        if not at.token and end.number == at.number != self._first_seen.number:
            self._first_seen = end
        if not at.token and self._first_seen.number == at.number and self._lost != at:
            at = self._first_seen
        if end.number < at.number and not at.token:  # with no token, a stream that grew again would seem to match
            self._lost = at
        forked = end.number == at.number and at.token not in ("", end.token)
        if end.number < at.number or forked or self._lost == at:
            raise Halted(self._diverged(at))
        if not entries and end.number > at.number:
            raise Halted(self._gap(at))
        following, problem = self._consecutive(at, entries)
        for count, entry in enumerate(following):
            if entry.position.number >= checked_from and (why := self._follower.why_unsafe(entry)):
                following, problem = following[:count], f"{why}; {self._remedy}"
                break
        size = sum(len(entry.delta) for entry in entries)
        self._count = max(1, min(2 * self._count, _MOST_ENTRIES, len(entries) * _MOST_BYTES // size)) if size else 1
        try:
            self._follower.commit_entries(following)
        except Error as error:
            self._count = 1
            number = self._follower.position().number + 1
            raise Halted(f"entry {number} cannot be applied: {error}; {self._remedy}") from None
        if problem:
            raise Halted(problem)
        if lagging:
            raise StreamError(lagging)

    def _gap(self, at: Position) -> str:
        return f"entry {at.number + 1} was trimmed from the stream; {self._remedy}"

    def _diverged(self, at: Position) -> str:
        return (
            f"the stream no longer has the entry {at.number} that this replica includes: the broker lost data, or this "
            f"is another stream; serving on, stale, until {self._follower.remedy_if_diverged}"
        )

    def _consecutive(self, at: Position, entries: Sequence[StreamEntry]) -> tuple[Sequence[StreamEntry], str | None]:
        """The entries that follow on from `at`, and why the next one does not."""
        for count, entry in enumerate(entries):
            if entry.position.number != at.number + 1:
                return entries[:count], self._gap(at)
            if at.token and entry.after != at.token:
                return entries[:count], self._diverged(at)
            if entry.version not in READABLE_VERSIONS:
                return entries[:count], f"entry {entry.position.number} has a format that needs a newer cpu-tbe"
            at = entry.position
        return entries, None
