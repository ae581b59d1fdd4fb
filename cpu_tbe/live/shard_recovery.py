"""Bringing back shards in Ray actors. Ray restarts a dead one from its file; its updates come from the log."""

from cpu_tbe.backends.sharding.store import ShardedStore
from cpu_tbe.live.history import storage_errors
from cpu_tbe.live.interface import logger
from cpu_tbe.live.state import LiveState

CHECK_SECONDS = 0.25


class ShardRecovery:
    def __init__(self, state: LiveState) -> None:
        self._state = state
        self._reported: dict[int, str] = {}

    def check(self) -> None:
        state, loaded = self._state, self._state.loaded
        assert isinstance(loaded.store, ShardedStore)
        behind, failures = loaded.store.health_check()
        for shard, error in failures.items():
            if self._reported.get(shard) != str(error):
                logger.error("%s: %s", state.name, error)
            self._reported[shard] = str(error)
        if behind:
            with state.paused(), storage_errors("replay the update log"):
                if state.loaded is not loaded:  # a refresh came between
                    return
                changes = (location.read().change for location in state.history.records())
                back = loaded.store.catch_up(behind, (loaded.prepare(change).writes for change in changes))
            for shard in back:
                if self._reported.pop(shard, None):
                    logger.info("%s: shard %d is back, with its updates", state.name, shard)
