"""A benchmark's or the demo's scratch folder and servers, which all go when it ends."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cpu_tbe import TBE, Client, Model, Table
from cpu_tbe.bench import CannotMeasure
from cpu_tbe.bench.serve_load import HOST, free_port
from cpu_tbe.bench.timing import no_collections

COMMAND = [sys.executable, "-m", "cpu_tbe"]
_START_SECONDS, _STOP_SECONDS = 300, 20


def _without_our_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("CPU_TBE_")}


@contextlib.contextmanager
def running(
    command: Sequence[Any], is_ready: Callable[[bytes], bool], core: int | None = None, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """A server with default settings, once it `is_ready`, which is given its log. The options go to Popen."""
    words = [*map(str, [] if core is None else ["taskset", "-c", core]), *map(str, command)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(words, stdout=log, stderr=log, env=_without_our_settings(), **options) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not is_ready(said := Path(log.name).read_bytes()):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise CannotMeasure(f"{command[0]} did not start:\n{said.decode(errors='replace')[-3000:]}")
                time.sleep(0.01)
            yield process
        finally:
            process.kill()


def output_of(command: Sequence[Any], **options: Any) -> str:
    """Run a program to its end. The options go to `subprocess.run`."""
    options.setdefault("env", _without_our_settings())
    if (done := subprocess.run([*map(str, command)], capture_output=True, text=True, **options)).returncode:
        raise CannotMeasure(f"{' '.join(done.args)} failed:\n{done.stderr[-3000:]}")
    return str(done.stdout)


@dataclass(frozen=True)
class Server:
    port: int
    process: subprocess.Popen[bytes]
    client: Client  # of its first model
    start_seconds: float

    def stop(self) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_SECONDS)


class Lab(contextlib.ExitStack):
    def __init__(self, parent: Path | None = None, apart: bool = False) -> None:
        """With `apart`, the servers have one core, and this process and the load that it starts have the others."""
        super().__init__()
        self.core: int | None = None
        if apart:
            cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
            if len(cores) < 2 or not shutil.which("wrk") or not shutil.which("taskset"):
                raise CannotMeasure("this benchmark needs Linux, two cores, and the programs wrk and taskset")
            import resource

            most_files, self.core = resource.getrlimit(resource.RLIMIT_NOFILE)[1], min(cores)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
            self.callback(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, cores - {self.core})
            self.enter_context(no_collections())
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="cpu-tbe-", dir=parent))).resolve()

    def save(self, name: str, model: Model | Sequence[Table]) -> Path:
        (model if isinstance(model, Model) else Model.from_tbe(TBE(model, threads=1))).save(self.folder / name)
        return self.folder / name

    def start(self, command: Sequence[Any], is_ready: Callable[[bytes], bool], **options: Any) -> Any:
        return self.enter_context(running(command, is_ready, **{"core": self.core} | options))

    def serve(self, model: Path, *arguments: object, prefix: Sequence[str] = (), **options: Any) -> Server:
        """`cpu-tbe serve`, started through the command `prefix`."""
        port, began = free_port(), time.perf_counter()
        command = [*prefix, *COMMAND, "serve", model, *arguments, "--port", port]
        process = self.start(command, lambda log: b'"message": "ready"' in log, **options)
        seconds, client = time.perf_counter() - began, Client(f"http://{HOST}:{port}", model.name, timeout=600)
        self.callback((server := Server(port, process, client, seconds)).stop)
        self.enter_context(client)
        return server
