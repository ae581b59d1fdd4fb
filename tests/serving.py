"""A real `cpu-tbe serve` process on a free loopback port.

with serving(root, "--workers", 2, env={"CPU_TBE_WRITE_TOKEN": "t"}) as server:
    server.http.post("/v1/models/ctr:predict", json=...)
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

START_SECONDS = 400  # the first start compiles every kernel
_READY = re.compile(r'"message": "ready".*"url": "((https?)://[^"]+:(\d+))"')


class Server:
    """`start` may be called again after `stop` or `kill`; it then takes the same port."""

    def __init__(self, *arguments, env=None, command=(sys.executable, "-m", "cpu_tbe")):
        self._command = [*command, "serve", *map(str, arguments)]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CPU_TBE_")}
        sources = os.pathsep.join(str(Path(__file__).parents[1] / folder) for folder in ("", "server", "quant"))
        self._env = inherited | {"PYTHONPATH": sources} | (env or {})
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.port, self.url, self.process, self.http = 0, None, None, None

    def start(self):
        already = len(self.log())
        self.process = subprocess.Popen(
            [*self._command, "--port", str(self.port)],
            env=self._env,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        deadline = time.monotonic() + START_SECONDS
        while not (ready := _READY.search(self.log(), already)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"the server did not start:\n{self.log()[already:]}")
            time.sleep(0.05)
        self.url, self.port = ready[1], int(ready[3])
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        return self

    @property
    def grpc_address(self):
        return re.findall(r'"grpc": "([^"]+)"', self.log())[-1]

    def log(self):
        """All that it has written, over every start."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def stop(self):
        """SIGTERM, and the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.kill()

    def kill(self):
        """SIGKILL, for the workers too."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        if self.http:
            self.http.close()


@contextlib.contextmanager
def serving(*arguments, **options):
    server = Server(*arguments, **options).start()
    try:
        yield server
    finally:
        server.stop()
