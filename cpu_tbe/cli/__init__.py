"""The `cpu-tbe` command. Each module here adds commands, and imports what they need only when they run."""

import importlib
import pkgutil
import sys
from typing import Annotated

import typer

import cpu_tbe

app = typer.Typer(
    name="cpu-tbe",
    help="Quantize, serve, update and score the embedding tables of recommendation models on CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"cpu-tbe {cpu_tbe.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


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
