"""What a worker knows of the server's other processes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from cpu_tbe_server.service.counts import COUNTS_BYTES, Counts


@dataclass(frozen=True)
class Peers:
    """The defaults are for a server that has one process. Neither function waits."""

    counts: Sequence[Counts] = field(default_factory=lambda: [Counts(np.zeros(COUNTS_BYTES, np.uint8))])
    number: int = 0  # of this worker's counts
    why_no_supervisor: Callable[[], str | None] = lambda: None
    why_workers_fail: Callable[[], str | None] = lambda: None
