"""The `cpu-tbe` command. Each module here adds commands, and imports what they need only when they run."""

import importlib
import pkgutil
import sys

import cpu_tbe
from cpu_tbe.cli.app import app


def main() -> None:
    """Run a command. A refusal is one line on standard error and exit status 1, never a traceback."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    app.registered_commands.sort(key=lambda command: getattr(command.callback, "__name__", ""))
    try:
        app(prog_name="cpu-tbe")
    except (cpu_tbe.Error, OSError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
