"""Every released command, flag, default and flag variable stands, and so does what commands write for programs."""

import enum
import json
import typing
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
from typer.core import TyperGroup

from tests.released.models import CASES, convert
from tests.released.pins import assert_kept, command, pinned, types_only


def observe_flags():
    """{command: {flag, or an argument's position: description}}, from the parser that `python -m cpu_tbe` builds."""
    with mock.patch.object(TyperGroup, "main", autospec=True) as main:
        command()
    return dict(_commands("cpu-tbe", main.call_args.args[0]))


def _commands(path, parser):
    types = typing.get_type_hints(parser.callback) if parser.callback else {}
    arguments = [parameter for parameter in parser.params if parameter.param_type_name == "argument"]
    found = {f"argument {number}": _describe(argument, types) for number, argument in enumerate(arguments, 1)}
    for option in parser.params:
        if option not in arguments:
            found |= dict.fromkeys([*option.opts, *option.secondary_opts], _describe(option, types))
    if path.startswith("cpu-tbe bench"):  # a benchmark's workload may change
        found = {flag: entry | {"default": "any"} if "default" in entry else entry for flag, entry in found.items()}
    yield path, found
    for name in sorted(parser.list_commands(None)) if isinstance(parser, TyperGroup) else ():
        yield from _commands(f"{path} {name}", parser.get_command(None, name))


def _choices(kind):
    if isinstance(kind, enum.EnumType):
        return {member.value for member in kind}
    inner = typing.get_args(kind)
    return set(inner) if typing.get_origin(kind) is typing.Literal else set().union(*map(_choices, inner))


def _describe(parameter, types):
    default = str(parameter.default) if isinstance(parameter.default, enum.StrEnum | Path) else parameter.default
    found = {} if parameter.required else {"default": default}
    found["takes"] = "nothing" if getattr(parameter, "is_flag", False) else "a value"
    extras = {
        "repeats": parameter.multiple or parameter.nargs == -1,
        "choices": _choices(types[parameter.name]),
        "variable": parameter.envvar,
    }
    limits = {key: limit for key in ("min", "max") if (limit := getattr(parameter, key, None)) is not None}
    return found | {key: value for key, value in extras.items() if value} | limits


def test_commands_and_flags():
    released, today = pinned("flags"), observe_flags()
    for path in released.keys() & today.keys():
        for flag, new in today[path].items():
            if (old := released[path].get(flag)) is None:
                assert "default" in new, f"{path} now needs {flag}"
                continue
            for key, wider in (("min", min), ("max", max)):  # a range may widen, but not narrow
                if key in new:
                    assert key in old and wider(old[key], new[key]) == new[key], f"{path} {flag} has a tighter {key}"
                old.pop(key, None)
    assert_kept(released, today)


def observe_outputs(folder):
    model, raw = convert("dlrm", folder), CASES["dlrm"][2]
    rows = [dict(zip(raw, values, strict=True)) for values in zip(*raw.values(), strict=True)]
    rows = [row | {"label": number % 2} for number, row in enumerate(rows)]
    for name, content in (("good.jsonl", rows), ("bad.jsonl", [*rows, rows[0] | {"city": "Rome"}])):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in content))
    command("score", model, folder / "bad.jsonl", folder / "stopped.csv", status=1)
    command("score", model, folder / "bad.jsonl", folder / "out.csv", "--no-such-flag", status=2)
    both = "--emit", "both", "--feature", "genres", "--keep", "city"
    command("score", model, folder / "bad.jsonl", folder / "out.parquet", *both, "--rejects", folder / "rejects.jsonl")
    command("score", model, folder / "good.jsonl", folder / "out.csv", *both)
    command("shard", model, folder / "sharded", "--shards", 2, "--by", "row")
    scored, metadata = pq.read_table(folder / "out.parquet"), pq.read_metadata(folder / "out.parquet").metadata
    described = json.loads(command("inspect", model, "--json"))
    report = json.loads(command("report", model, folder / "dlrm.safetensors", folder / "good.jsonl", "--json"))
    found = {
        "--version": command("--version").split()[0],
        "inspect --json": described | {"bytes": f"<{type(described['bytes']).__name__}>"},
        "inspect --weights-spec": json.loads(command("inspect", folder / "sharded", "--weights-spec")),
        "report --json": report | {key: Path(report[key]).name for key in ("model", "original", "data")},
        "score to Parquet": {
            "types": [f"{field.name}: {field.type}" for field in scored.schema],
            "values": scored.to_pydict(),
            "metadata": {key.decode() for key in metadata if key.startswith(b"cpu_tbe.")},
        },
        "score to CSV": (folder / "out.csv").read_text().splitlines()[0],
        "score --rejects": json.loads((folder / "rejects.jsonl").read_text()),
    }
    return types_only(found, {"digest", "file", "problem", "format_version"})


def test_what_commands_write(tmp_path):
    assert_kept(pinned("outputs"), observe_outputs(tmp_path))
