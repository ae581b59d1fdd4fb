"""What a live model refuses, each with its HTTP status."""

from cpu_tbe.errors import Error


class LiveError(Error):
    status = 409


class RevisionMismatch(LiveError):
    """A write whose `if_revision` is not the current revision."""

    code = "revision_mismatch"


class SequenceConflict(LiveError):
    """A sequence that is neither above its producer's highest nor a remembered update sent again."""

    code = "sequence_conflict"


class WrongBase(LiveError):
    """A delta made for other weights."""

    code = "wrong_base"


class ReplayConflict(LiveError):
    """A refresh that would lose updates which its snapshot says it lacks."""

    code = "replay_conflict"


class IsReplica(LiveError):
    """A direct write to a server that follows a stream."""

    code = "replica"


class OutOfTurn(LiveError):
    """A stream's entry that no longer comes next: the one before it failed, or a refresh has moved on."""

    code = "out_of_turn"


class CannotRollBack(LiveError):
    code = "cannot_roll_back"


class UnknownSnapshot(LiveError):
    code, status = "unknown_snapshot", 404


class ReadOnly(LiveError):
    """A write with nowhere to keep it."""

    code, status = "read_only", 403


class StorageFailed(LiveError):
    """A full or failing disk."""

    code, status = "storage_failed", 507


class NotEnoughMemory(LiveError):
    code, status = "not_enough_memory", 507


class Unavailable(LiveError):
    """The server is stopping, or could not start its workers."""

    code, status = "unavailable", 503


class StateError(Error):
    """A state folder that a server cannot start from."""

    code = "bad_state"
