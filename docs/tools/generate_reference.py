"""Writes the reference pages for commands, settings, routes and metrics from the code. `make reference` runs it."""

import importlib
import inspect
import pkgutil
import textwrap
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any, get_args

import msgspec
import typer

import cpu_tbe.cli
from cpu_tbe.cli.app import app
from cpu_tbe_server.protocols.app import ROUTES
from cpu_tbe_server.service.metrics import Metrics
from cpu_tbe_server.service.peers import Peers

FOLDER = Path(__file__).parents[1] / "reference"
NOTICE = "<!-- Written from the code by `make reference`. -->"
NEEDS = {"OPEN": " It needs no token.", "KEYS": " It needs the write token."}
ORIGIN = {"snapshot", "revision", "position", "stale"}  # in most replies, so the page's first lines name them


def commands() -> dict[str, Any]:
    for module in pkgutil.iter_modules(cpu_tbe.cli.__path__):
        importlib.import_module(f"cpu_tbe.cli.{module.name}")
    return dict(sorted(typer.main.get_command(app).commands.items()))


def summary(text: str | None) -> str:
    return " ".join(inspect.cleandoc(text or "").partition("\n\n")[0].split())


def item(name: str, text: str) -> str:
    """A list item. A backslash in a help text is literal."""
    line = f"- `{name}`: {text}".replace("\\", "\\\\")
    return textwrap.fill(line, 120, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def default_of(option: Any) -> str:
    value = option.default.value if isinstance(option.default, Enum) else option.default
    if not value or "default" in (option.help or "").lower():
        return ""
    if option.metavar == "SIZE" and isinstance(value, int):
        value = f"{value >> 20}MiB"
    return f" Default: `{value}`."


def parameter(option: Any) -> str:
    if option.param_type_name == "argument":
        return item(option.metavar or option.name.upper(), option.help)
    kind = option.type_descriptor.annotation
    choices = [each for each in (kind, *get_args(kind)) if isinstance(each, type) and issubclass(each, Enum)]
    value = "|".join(each.value for each in choices[0]) if choices else option.metavar or ""
    name = "/".join([*option.opts, *option.secondary_opts])
    return item(f"{name} {value}".strip(), f"{option.help or ''}{default_of(option)}")


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield "`cpu-tbe COMMAND --help` prints the same. A refusal goes to standard error, with exit status 1."
    every = commands()
    of_score = [parameter(option) for option in every["score"].params]
    for name, command in every.items():
        arguments = [each.metavar or each.name.upper() for each in command.params if each.param_type_name == "argument"]
        yield f"## {name}"
        yield f"`{' '.join(['cpu-tbe', name, *arguments])}`"
        yield summary(command.help)
        if name == "serve":
            yield "[Settings](settings.md) lists its options."
        elif hasattr(command, "commands"):
            names = ", ".join(f"`{each}`" for each in command.list_commands(None))
            yield f"It has {names}; see each one's `--help`."
        else:
            lines = [parameter(option) for option in command.params if not option.hidden]
            reading = [line for line in lines if name != "score" and line in of_score and line.startswith("- `--")]
            yield "\n".join(line for line in lines if line not in reading)
            if reading:
                yield "It also takes the options with which [`score`](#score) reads its input."


def settings_page() -> Iterator[str]:
    serve = commands()["serve"]
    yield "# Server settings"
    yield "These are the options of `cpu-tbe serve`, which [Serve a model](../guides/serve.md) explains."
    yield inspect.cleandoc(serve.help).partition("\n\n")[2]
    panels: dict[str, list[str]] = {}
    for option in serve.params:
        panels.setdefault(option.rich_help_panel or "General", []).append(parameter(option))
    for panel, lines in panels.items():
        yield f"## {panel}"
        yield "\n".join(lines)


def fields(verb: str, message: Any, but: set[str]) -> str:
    is_struct = isinstance(message, type) and issubclass(message, msgspec.Struct)
    names = [each.encode_name for each in msgspec.structs.fields(message)] if is_struct else []
    listed = ", ".join(f"`{name}`" for name in names if name not in but)
    return f" It {verb} {listed}." if listed else ""


def routes_page() -> Iterator[str]:
    yield "# Routes"
    yield (
        "[The HTTP API](http-api.md) explains these routes, and a running server's `/docs` has their full schemas.\n"
        "Replies about a model also have `snapshot` and `revision`, and a replica's have `position` and `stale`."
    )
    groups: dict[str, list[str]] = {"Reads": [], "Writes": [], "Open Inference Protocol": []}
    for route in ROUTES:
        if "{version}" in route.path or "{label}" in route.path:
            continue
        text = summary(route.handler.__doc__)
        if route.path.startswith("/v2"):  # the protocol specifies their fields
            group = "Open Inference Protocol"
        else:
            group = "Writes" if route.permission.name == "WRITE" else "Reads"
            text += fields("takes", route.request_type, set()) + fields("gives", route.reply_type, ORIGIN)
            text += NEEDS.get(route.permission.name, "")
        groups[group].append(item(f"{route.method} {route.path}", text))
    for group, lines in groups.items():
        yield f"## {group}"
        yield "\n".join(lines)


def metrics_page() -> Iterator[str]:
    yield "# Metrics"
    yield "Any worker answers `/metrics` for all, in Prometheus's format. Each metric has a `model` label."
    groups: dict[str, list[str]] = {}
    for family in Metrics({}, {}, Peers()).registry.collect():
        labels = ",".join(label for label in family._labelnames if label != "model")
        name = family.name + ("_total" if family.type == "counter" else "") + (f"{{{labels}}}" if labels else "")
        groups.setdefault(family.type, []).append(item(name, family.documentation))
    for kind, lines in groups.items():
        yield f"## {kind.title()}s"
        yield "\n".join(lines)


def pages() -> dict[Path, str]:
    every = {"commands": commands_page, "settings": settings_page, "routes": routes_page, "metrics": metrics_page}
    return {FOLDER / f"{name}.md": "\n\n".join([*page(), NOTICE]) + "\n" for name, page in every.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
