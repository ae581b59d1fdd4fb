"""Health checks, for any transport. Each says why it fails, and none waits or names anything that needs a token."""

from collections.abc import Mapping

from cpu_tbe.live.interface import LiveModel
from cpu_tbe_server.service.peers import Peers


class Health:
    def __init__(self, models: Mapping[str, LiveModel], peers: Peers) -> None:
        self._models, self._peers = models, peers

    def why_not_live(self) -> str | None:
        """A fault that the server cannot mend by itself, and that a restart would."""
        return self._peers.why_no_supervisor()

    def why_not_ready(self, model: str | None = None) -> str | None:
        """Why requests, for this model or for any, had better go to another server."""
        if why := self.why_not_live() or self._peers.why_workers_fail():
            return why
        if model is not None:
            return self._models[model].why_not_ready()
        if any(live.why_not_ready() for live in self._models.values()):
            return "a model cannot reach some of its rows; that model's own readiness route says why"
        return None
