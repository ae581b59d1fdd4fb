"""The application that each command adds itself to."""

from typing import Annotated

import typer

import cpu_tbe
from cpu_tbe.codegen.ahead import compiling_ahead

# The modules with the longest compiles that each command will need, for other cores to start on.
# Their order keeps a helper off what the command is about to compile itself.
COMPILED_AHEAD = {
    "score": (
        "cpu_tbe.datafiles.tokenizer",
        "cpu_tbe.graph.runtime",
        "cpu_tbe.inputs.native_pass",
        "cpu_tbe.batch.sharing",
    ),
    "serve": (
        "cpu_tbe.inputs.native_pass",
        "cpu_tbe_server.protocols.v2.tensors",
        "cpu_tbe.graph.runtime",
        "cpu_tbe_server.service.merging",
        "cpu_tbe.inputs.from_python",
    ),
}

app = typer.Typer(
    name="cpu-tbe",
    help="Quantize, serve, update and score the embedding tables of recommendation models on CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    context.with_resource(compiling_ahead(COMPILED_AHEAD.get(context.invoked_subcommand or "", ())))
    if version:
        print(f"cpu-tbe {cpu_tbe.__version__}")
        raise typer.Exit
