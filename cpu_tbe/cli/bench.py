"""`cpu-tbe bench`. A benchmark is a function in `cpu_tbe.bench`, whose parameters are its options."""

import importlib
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from cpu_tbe.cli.app import app
from cpu_tbe.cli.option_groups import with_groups

# The module of each.
_MODULES = {
    "client": "client",
    "convert": "convert",
    "grpc": "serve",
    "headerless": "headerless",
    "interfaces": "interfaces",
    "keys": "keys",
    "live": "live",
    "lookup": "lookup",
    "model": "model",
    "recommend": "recommend",
    "replicas": "replicas",
    "score": "score",
    "search": "search",
    "serve": "serve",
    "shards": "shards",
    "soak": "soak",
    "ssd": "ssd",
    "startup": "startup",
    "update": "lookup",
    "vbe": "lookup",
    "workers": "workers",
}


def _is_svg(path: Path | None) -> Path | None:
    if path and path.suffix != ".svg":
        raise typer.BadParameter("a plot is an SVG file, so end its name in .svg")
    return path


@dataclass
class _Output:
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False
    plot: Annotated[Path | None, typer.Option(callback=_is_svg, help="Also draw the results in this .svg.")] = None


class _Benchmarks(TyperGroup):
    """Imports a benchmark only when it is asked for, so that other commands do not wait for them."""

    def list_commands(self, ctx: Any) -> list[str]:
        return [*_MODULES]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _MODULES:
            return None
        measure = getattr(importlib.import_module(f"cpu_tbe.bench.{_MODULES[cmd_name]}"), cmd_name)

        def command(output: _Output, **options: Any) -> None:
            report = measure(**options)
            report.show(output.as_json)
            if output.plot:
                output.plot.write_text(report.svg(), "utf-8")

        last = inspect.Parameter("output", inspect.Parameter.KEYWORD_ONLY, annotation=_Output)
        command.__signature__ = inspect.Signature([*inspect.signature(measure).parameters.values(), last])  # type: ignore[attr-defined]
        alone = typer.Typer(add_completion=False)
        alone.command(cmd_name, help=measure.__doc__)(with_groups(command))
        return typer.main.get_command(alone)


_HELP = "Measure speed and memory, beside the peers where they are installed."
app.add_typer(typer.Typer(cls=_Benchmarks, help=_HELP, no_args_is_help=True), name="bench")
