"""The errors of sharding."""

from cpu_tbe.errors import InvalidInput, StorageError


class DoesNotFit(InvalidInput):
    """Tables that the shards cannot hold under their limit."""

    code = "does_not_fit"


class ShardUnavailable(StorageError):
    """A shard that is dead, loading, slow or behind with updates. Asking again later may succeed."""

    code = "shard_unavailable"


class ShardLoading(ShardUnavailable):
    """It has started, and is reading its file."""


class ShardSilent(ShardUnavailable):
    """Its actor gave no answer at all."""
