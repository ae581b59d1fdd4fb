"""The `cpu-tbe` command. Each module here adds commands, and imports what they need only when they run."""

import atexit
import gc
import importlib
import logging
import pkgutil
import sys

import cpu_tbe
from cpu_tbe.cli.app import app


class _StandardError(logging.Handler):
    """Whatever that is at the moment, as a progress bar takes it over."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or record.name == "cpu_tbe.compiling":
            print(self.format(record), file=sys.stderr, flush=True)


def main() -> None:
    """Run a command. A refusal is one line on standard error and exit status 1, never a traceback."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    app.registered_commands.sort(key=lambda command: getattr(command.callback, "__name__", ""))
    logging.basicConfig(handlers=[_StandardError()], format="%(message)s")  # the server sets up its own
    logging.getLogger("cpu_tbe").setLevel(logging.INFO)
    atexit.register(gc.freeze)  # or Python spends a tenth of a second looking for garbage that nobody will miss
    try:
        app(prog_name="cpu-tbe")
    except (cpu_tbe.Error, OSError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
