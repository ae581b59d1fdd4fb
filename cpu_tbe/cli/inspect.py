"""`cpu-tbe inspect`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import cpu_tbe
from cpu_tbe.cli.app import app
from cpu_tbe.errors import InvalidInput, printable


@app.command()
def inspect(
    model_dir: Annotated[Path, typer.Argument(help="A snapshot folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    weights_spec: Annotated[
        bool, typer.Option("--weights-spec", help="Print as JSON which rows and columns each shard holds.")
    ] = False,
    plan: Annotated[
        bool,
        typer.Option("--plan", help="Print how the head is computed: what is shared, fused or left to onnxruntime."),
    ] = False,
    context: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="With --plan: for requests with these columns in `context`.")
    ] = None,
    output: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="With --plan: for only this output. Repeatable.")
    ] = None,
) -> None:
    """Show a model's tables, sizes, quantization error, features, columns, outputs and engine."""
    from cpu_tbe_quant.report import summary

    if plan and (as_json or weights_spec):
        raise InvalidInput("--plan prints text of its own, so it cannot go with --json or --weights-spec")
    if not plan and (context or output):
        raise InvalidInput("--context and --output choose a plan; add --plan")
    if plan:
        from cpu_tbe_quant.report.plan import print_plan

        print_plan(model_dir, [name.strip() for name in context.split(",")] if context else [], output or [])
        return
    if weights_spec:
        print(json.dumps({key: vars(spec) for key, spec in cpu_tbe.weights_spec(model_dir).items()}, indent=1))
        return
    description = summary.describe(model_dir) | {"interface": summary.describe_interface(model_dir)}
    if as_json:
        print(json.dumps(description, indent=1))
        return
    print(f"{model_dir}: {summary.headline(description)}\n")
    summary.print_tables(description["tables"])
    print()
    summary.print_features(description)
    print()
    summary.print_interface(description["interface"], description["features"])
    for format in ("int16", "int8"):
        if layers := description["interface"][f"{format}_layers"]:
            print(f"{format} layers: {', '.join(map(printable, layers))}")
    for table, made in description["interface"]["vectors"].items():
        print(printable(f"{table}: {'stale ' * made['stale']}vectors of output {made['output']}"))
