"""Bringing back shards in Ray actors. Ray restarts a dead one from its file; its updates come from the log."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from cpu_tbe.server.live.history import History, read, storage_errors
from cpu_tbe.server.live.interface import logger
from cpu_tbe.server.live.rewriting import prepare_rows
from cpu_tbe.server.live.weights import Weights

LOOK_SECONDS = 0.25


class Reviver:
    def __init__(
        self,
        name: str,
        history: History,
        serving: Callable[[], Weights],
        still: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Inside `still`, neither the history nor the weights change."""
        self._name, self._history, self._serving, self._still = name, history, serving, still
        self._reported: dict[int, str] = {}

    def look(self) -> None:
        weights = self._serving()
        if weights.shards is None:
            return
        behind, failures = weights.shards.survey()
        for shard, error in failures.items():
            if self._reported.get(shard) != str(error):
                logger.error("%s: %s", self._name, error)
            self._reported[shard] = str(error)
        if behind:
            with self._still(), storage_errors("replay the update log"):
                if self._serving() is not weights:  # a refresh came between
                    return
                places = self._history.checkpointed() + self._history.logged()
                back = weights.shards.catch_up(behind, (prepare_rows(weights, read(place).rows) for place in places))
            for shard in back:
                if self._reported.pop(shard, None):
                    logger.info("%s: shard %d is back, with its updates", self._name, shard)
