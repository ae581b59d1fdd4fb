"""The errors of a live model."""

from cpu_tbe.errors import Error


class LiveError(Error):
    """Unless a subclass says otherwise, a write that does not fit the model's state, and changed nothing."""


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


class CatalogueConflict(ReplayConflict):
    """A refresh to a model that cannot read a recommender's catalogue."""

    code = "catalogue_conflict"


class IsReplica(LiveError):
    """A direct write to a server that follows a stream."""

    code = "replica"


class OutOfOrder(LiveError):
    """A stream's entry that no longer comes next: the one before it failed, or a refresh has moved on."""

    code = "out_of_turn"


class CannotRollBack(LiveError):
    code = "cannot_roll_back"


class NoCanary(LiveError):
    """A promotion with nothing to promote."""

    code = "no_canary"


class CanaryRefused(LiveError):
    """A canary of the snapshot that is already served, or on a server that cannot hold one."""

    code = "canary_refused"


class UnknownSnapshot(LiveError):
    code = "unknown_snapshot"


class ReadOnly(LiveError):
    """A write with nowhere to keep it."""

    code = "read_only"


class StorageFailed(LiveError):
    """A full or failing disk."""

    code = "storage_failed"


class NotEnoughMemory(LiveError):
    code = "not_enough_memory"


class Unavailable(LiveError):
    """The server is stopping, or could not start its workers."""

    code = "unavailable"


class StateError(Error):
    """A state folder that a server cannot start from."""

    code = "bad_state"
