"""Judges what clients saw of a server, knowing nothing of how it works.

An answered write names its revision. One whose answer was lost may fill any revision that none names, so the
judge follows every order that is possible and drops those which a read contradicts.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field


class Violation(AssertionError):
    pass


@dataclass(eq=False)
class Write:
    kind: str  # "update", "refresh" or "rollback"
    after: int  # the highest revision acknowledged when it was first sent
    value: int  # what an update writes, the snapshot of a refresh, or the target of a roll-back
    rows: tuple = ()  # an update's (table, row) pairs
    producer: str | None = None
    sequence: int = 0
    includes: dict = field(default_factory=dict)  # a snapshot's sequences
    revision: int | None = None
    applied_by: float = math.inf  # a retry was told that it had been applied, at this revision or before


@dataclass(frozen=True)
class Read:
    after: int
    revision: int
    snapshot: int
    values: dict  # {(table, row): its values}


@dataclass(frozen=True)
class World:
    snapshot: int  # whose rows all hold minus its number
    updates: dict  # for each revision since the last refresh, the updates in effect
    used: frozenset = frozenset()

    def then(self, write, revision, unanswered):
        used = self.used | {write} if unanswered else self.used
        updates = self.updates[revision - 1]
        if write.kind == "update":
            return World(self.snapshot, self.updates | {revision: (*updates, write)}, used)
        if write.kind == "rollback":
            found = self.updates.get(write.value)
            return None if found is None else World(self.snapshot, self.updates | {revision: found}, used)
        later = tuple(u for u in updates if u.sequence > write.includes.get(u.producer, math.inf))
        return World(write.value, {revision: later}, used) if write.value > self.snapshot else None

    def explains(self, reads, revision):
        values = {row: update.value for update in self.updates[revision] for row in update.rows} if reads else {}
        return all(
            read.snapshot == self.snapshot
            and all(set(found) == {values.get(row, -self.snapshot)} for row, found in read.values.items())
            for read in reads
        )


def judge(writes, reads):
    """Raise unless one order of the writes explains every answer."""
    answered, reads_at = {}, defaultdict(list)
    for write in writes:
        if write.revision is None:
            continue
        if write.revision <= write.after or answered.setdefault(write.revision, write) is not write:
            raise Violation(f"lost: revision {write.revision} was given out twice")
    for read in reads:
        if read.revision < read.after:
            raise Violation(f"lost: a read got revision {read.revision} after {read.after} was acknowledged")
        reads_at[read.revision].append(read)
    unanswered = [write for write in writes if write.revision is None]
    worlds = [World(1, {0: ()})]
    for revision in range(max(0, *answered, *reads_at) + 1):
        if revision in answered:
            worlds = [world.then(answered[revision], revision, False) for world in worlds]
        elif revision:
            possible = [write for write in unanswered if write.after < revision <= write.applied_by]
            worlds = [world.then(w, revision, True) for world in worlds for w in possible if w not in world.used]
        due = {write for write in unanswered if write.applied_by == revision}
        worlds = [world for world in worlds if world and due <= world.used]
        if not worlds:
            raise Violation(f"lost: no order of the writes leads to revision {revision}")
        worlds = [world for world in worlds if world.explains(reads_at[revision], revision)]
        if not worlds:
            raise Violation(f"torn: a read does not match revision {revision}, which it names")
        if len(worlds) > 1:
            worlds = list(
                {(world.snapshot, tuple(world.updates.items()), world.used): world for world in worlds}.values()
            )
