"""Judges what clients saw of a server, knowing nothing of how it works.

An answered write names its revision. One whose answer was lost may fill any revision that none names, so the
judge follows every order that is possible and drops those which a read contradicts.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from tests.embedding.keyed import DictTable

KEYS = 24  # that writers choose from


def first_keys(snapshot):
    """Each row's key in that snapshot's keyed tables, and their capacity. Row 1 is the fallback row."""
    keys = [(5 * snapshot + 7 * row) % KEYS for row in range(4 + snapshot % 4)]
    return [keys[0], None, *keys[1:]], 10 + snapshot % 3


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
    keys: tuple = ()  # that an update writes
    deleted: tuple = ()
    towers: tuple = ()  # whose biases an update writes
    revision: int | None = None
    applied_by: float = math.inf  # a retry was told that it had been applied, at this revision or before


@dataclass(frozen=True)
class Read:
    after: int
    revision: int
    snapshot: int
    values: dict  # {(table, row): its values}
    by_key: list  # for each keyed table, each key's row: a value, the key that it was written for, and the value
    biases: dict = field(default_factory=dict)  # {tower: the values that its bias had, over the batch}


@dataclass(frozen=True)
class World:
    snapshot: int  # whose rows all hold minus its number
    updates: dict  # for each revision since the last refresh, the updates in effect
    keyed: dict  # and the keyed table
    used: frozenset = frozenset()
    earlier: tuple = ()  # the snapshot before this one, with its last updates and keyed table

    @classmethod
    def of(cls, snapshot, revision, updates=(), used=frozenset(), earlier=()):
        keys, capacity = first_keys(snapshot)
        table = DictTable(keys, [-snapshot] * len(keys), capacity, "oldest", {1})
        for update in updates:
            table = table.after(update.keys, [update.value] * len(update.keys), update.deleted)
        return cls(snapshot, {revision: updates}, {revision: table}, used, earlier)

    def _with(self, revision, updates, table, used):
        return World(
            self.snapshot, self.updates | {revision: updates}, self.keyed | {revision: table}, used, self.earlier
        )

    def then(self, write, revision, unanswered):
        used = self.used | {write} if unanswered else self.used
        updates = self.updates[revision - 1]
        if write.kind == "update":
            table = self.keyed[revision - 1].after(write.keys, [write.value] * len(write.keys), write.deleted)
            return self._with(revision, (*updates, write), table, used)
        if write.kind == "rollback":
            found = self.updates.get(write.value)
            return None if found is None else self._with(revision, found, self.keyed[write.value], used)
        if self.earlier and write.value == self.earlier[0]:
            return World(write.value, {revision: self.earlier[1]}, {revision: self.earlier[2]}, used)
        earlier = self.snapshot, updates, self.keyed[revision - 1]
        later = tuple(u for u in updates if u.sequence > write.includes.get(u.producer, math.inf))
        return World.of(write.value, revision, later, used, earlier) if write.value > self.snapshot else None

    def explains(self, reads, revision):
        values = {row: update.value for update in self.updates[revision] for row in update.rows} if reads else {}
        return all(
            read.snapshot == self.snapshot
            and all(set(found) == {values.get(row, -self.snapshot)} for row, found in read.values.items())
            for read in reads
        )

    def explains_keys(self, reads, revision):
        held, fallback = self.keyed[revision].values if reads else {}, [-self.snapshot, -1, -self.snapshot]
        rows = [[held[key], key, held[key]] if key in held else fallback for key in range(KEYS)]
        return all(found == rows for read in reads for found in read.by_key)

    def explains_head(self, reads, revision):
        biases = {tower: update.value for update in self.updates[revision] for tower in update.towers} if reads else {}
        return all(found == {biases.get(t, -self.snapshot)} for read in reads for t, found in read.biases.items())


def judge(writes, reads):
    """Raise unless one order of the writes explains every answer. A fault that shows in rows alone is named first."""
    for in_full in (False, True):
        _judge(writes, reads, in_full)


def _judge(writes, reads, in_full):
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
    worlds = [World.of(1, 0)]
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
        worlds = [world for world in worlds if not in_full or world.explains_keys(reads_at[revision], revision)]
        if not worlds:
            raise Violation(f"wrong keys: a read has other keys than revision {revision}, or other rows for them")
        worlds = [world for world in worlds if not in_full or world.explains_head(reads_at[revision], revision)]
        if not worlds:
            raise Violation(f"wrong head: a read has the rows of revision {revision} and the head of another")
        if len(worlds) > 1:
            worlds = list(
                {
                    (world.snapshot, tuple(world.updates.items()), world.used, world.earlier[:2]): world
                    for world in worlds
                }.values()
            )
