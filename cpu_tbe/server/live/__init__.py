"""A model that changes while it is served: durable updates, refresh, roll-back and export."""

from cpu_tbe.server.live.errors import LiveError
from cpu_tbe.server.live.interface import (
    Exported,
    LiveModel,
    LiveSettings,
    Refreshed,
    RolledBack,
    Serving,
    Status,
    Updated,
)
from cpu_tbe.server.live.keeper import open_live
from cpu_tbe.server.live.state_folder import state_dirs

__all__ = [
    "Exported",
    "LiveError",
    "LiveModel",
    "LiveSettings",
    "Refreshed",
    "RolledBack",
    "Serving",
    "Status",
    "Updated",
    "open_live",
    "state_dirs",
]
