"""The application that each command adds itself to."""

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


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"cpu-tbe {cpu_tbe.__version__}")
        raise typer.Exit
