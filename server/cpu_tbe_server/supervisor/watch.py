"""A worker's watch on its supervisor."""

import multiprocessing
import os
import threading
from multiprocessing.process import BaseProcess

# Checks are counted, not seconds, so that a pause of the whole server, or a profiler's short one, raises no alarm.
_CHECK_SECONDS, _STOPPED_CHECKS = 0.25, 4


class SupervisorWatch:
    """Ends this process with the supervisor, and notices while the supervisor is stopped by a signal or a debugger."""

    def __init__(self) -> None:
        supervisor = multiprocessing.parent_process()
        assert supervisor is not None
        self._stopped_checks = 0
        self._stat = os.open(f"/proc/{supervisor.pid}/stat", os.O_RDONLY)  # kept open, as descriptors may run out
        threading.Thread(target=self._watch, args=(supervisor,), name="supervisor watch", daemon=True).start()

    def why_stopped(self) -> str | None:
        if self._stopped_checks < _STOPPED_CHECKS:
            return None
        return "the supervisor process is stopped, so the weights cannot change and no worker can be replaced"

    def _watch(self, supervisor: BaseProcess) -> None:
        try:
            while supervisor.is_alive():
                state = os.pread(self._stat, 1024, 0).rpartition(b")")[2].split()[0]
                self._stopped_checks = self._stopped_checks + 1 if state in (b"T", b"t") else 0
                supervisor.join(_CHECK_SECONDS)
        finally:  # an orphan would hold the port, and answer from weights that a new server has since changed
            os._exit(1)
