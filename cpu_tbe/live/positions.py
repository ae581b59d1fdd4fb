"""A replica's position in its stream: in its history, across a refresh, and in replies.

A replica's weights are always its snapshot plus the entries after the one that the snapshot records. That is
what lets replicas be compared by position alone.
"""

from typing import Any

from cpu_tbe.live.errors import ReplayConflict, StateError
from cpu_tbe.live.history import History
from cpu_tbe.live.update_log import RecordInfo, RecordLocation
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.manifest import Manifest
from cpu_tbe.snapshot.position import STREAM, Position

# Kept beside the sequence lock's counter, in memory that every worker sees. Each revision of one snapshot is one
# entry, so a reply's position is its revision plus a constant. A canary has none until it is promoted.
_STATE, _OFFSET, _FIRST_REVISION = range(3)
_NOT_A_REPLICA, _CURRENT, _STALE = range(3)


def position_at(latest: RecordInfo, served: Manifest) -> Position:
    return served.position if latest.position is None else Position.parse(latest.position)


def require_followable(history: History) -> None:
    if not history.is_new and history.latest.position is None and history.latest.updates:
        raise StateError(
            f"the state folder {history.folder} holds updates that came from no stream, so it cannot follow one; "
            "export them and start from that snapshot, or choose another --state-dir"
        )


def after_refresh(
    history: History, new: Manifest, restored: History | None, keep: bool
) -> tuple[Position, list[RecordLocation]]:
    """The position once `new` takes over with the entries that it had before, and the logged ones to replay on it."""
    recorded = position_at(restored.latest, new) if restored else new.position
    if history.is_new or history.latest.position is None:
        return recorded, []
    applied = Position.parse(history.latest.position)
    if STREAM not in new.producers and not restored and applied.number and keep:
        raise ReplayConflict(
            "a replica's new snapshot must record the last entry of the stream that it includes: convert it with "
            f"--includes {STREAM}=N:TOKEN, or refresh with discard_updates to apply the whole stream to it"
        )
    if not keep or recorded.number > applied.number:
        return recorded, []
    for seen in (Position.parse(info.position) for info in history.revisions() if info.position):
        if seen.number == recorded.number and seen.token and recorded.token not in ("", seen.token):
            raise ReplayConflict(
                f"the snapshot includes another entry {seen.number} than this replica applied: the broker lost data, "
                "or this is another stream; refresh with discard_updates to read on from the snapshot's"
            )
    later = [p for p in history.in_effect(history.latest.revision) if p.info.sequence > recorded.number]
    if len(later) != applied.number - recorded.number:
        raise ReplayConflict(
            f"the snapshot includes the stream up to entry {recorded.number}, but the entries from there to "
            f"{applied.number} are not all in this replica's log; refresh with discard_updates to read them again"
        )
    return applied, later


def share(model: Model, position: Position | None = None, stale: bool = False) -> None:
    """Set what `stream_fields` reports. Give `position`, that of the current revision, only before it takes over."""
    words = model.tbe.plan.lock.spare
    if position is not None:
        words[_OFFSET], words[_FIRST_REVISION] = position.number - model.revision, model.revision
    words[_STATE] = _STALE if stale else _CURRENT


def stream_fields(model: Model, revision: int) -> dict[str, Any]:
    """What a replica adds to a reply that names this revision."""
    words = model.tbe.plan.lock.spare
    if words[_STATE] == _NOT_A_REPLICA or revision < words[_FIRST_REVISION]:
        return {}
    return {"position": revision + words[_OFFSET], "stale": words[_STATE] == _STALE}
