"""Every released name can be imported from where it was, and called as it was."""

import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import cpu_tbe
from tests.released.pins import assert_kept, pinned

# The installed `cpu-tbe` script imports the first, and `weights_spec` returns the second.
_UNEXPORTED = ["cpu_tbe.cli.main", "cpu_tbe.sharding.spec.WeightSpec"]
# Members that are there for the engine. docs/compatibility.md lists them.
_INTERNAL = {
    "Format": "__init__ encoders unpack emit_load exponent_mask first_non_finite holds per_unit unit_bytes units",
    "Head": "floats parsed",
    "LiveError": "status",
    "LiveModel": "__init__",
    "Model": "__init__",
    "Pruning": "__init__ native_fields",
    "Scorer": "__init__",
    "Table": "__init__",
}
_SPECIAL_METHODS = ("__call__", "__enter__", "__exit__")


def observe():
    """{defining module: {name: description}}, for the release to record."""
    packages = [module.name for module in pkgutil.walk_packages(cpu_tbe.__path__, "cpu_tbe.") if module.ispkg]
    found = {}
    for package in map(importlib.import_module, ["cpu_tbe", *packages]):
        for name in getattr(package, "__all__", ()):
            value = getattr(package, name)
            module = value.__module__ if callable(value) else package.__name__
            entry = found.setdefault(module, {}).setdefault(name, {"exported_by": []} | _describe(value))
            entry["exported_by"].append(package.__name__)
    for path in _UNEXPORTED:
        module, name = path.rsplit(".", 1)
        found.setdefault(module, {})[name] = {"exported_by": []} | _describe(pkgutil.resolve_name(path))
    return dict(sorted(found.items()))


def _describe(value):
    if not inspect.isclass(value):
        return {"arguments": _arguments(value)} if callable(value) else {"value": _constant(value)}
    internal = _INTERNAL.get(value.__name__, "").split()
    ours = [kind for kind in value.__mro__ if kind.__module__.startswith("cpu_tbe.")]
    names = {name for kind in ours for name in [*vars(kind), *inspect.get_annotations(kind)]} - set(internal)
    public = sorted(name for name in names if not name.startswith("_") or name in _SPECIAL_METHODS)
    methods = {name: _arguments(method) for name in public if inspect.isroutine(method := getattr(value, name, None))}
    entry = {"methods": methods, "attributes": [name for name in public if name not in methods]}
    if is_error := issubclass(value, Exception):
        entry |= {"bases": sorted(_bases(value) - {value.__name__}), "code": value.code}
    if "__init__" not in internal and (not is_error or "__init__" in names):
        entry = {"arguments": _arguments(value)} | entry
    return {key: item for key, item in entry.items() if item}


def _constant(value):
    return set(value) if isinstance(value, dict) else value


def _bases(kind):
    return {base.__name__ for base in kind.__mro__} - {"Exception", "BaseException", "object"}


def _arguments(function):
    """As a lambda's. `...` stands for a default that is no literal."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if not isinstance(default, str | int | float | tuple | None) and default is not parameter.empty:
            default = ...
        if not (parameter.name.startswith("_") and parameter.kind is parameter.KEYWORD_ONLY):
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))[1:-1].replace("=Ellipsis", "=...")


def assert_binds(arguments, function):
    """Each released way to call it still gives each value to the same parameter, and has the same defaults."""
    released, today = inspect.signature(eval(f"lambda {arguments}: None")), inspect.signature(function)
    parameters = released.parameters.values()
    open_ended = {p.kind for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    assert open_ended <= {p.kind for p in today.parameters.values()}, f"{function} no longer takes ({arguments})"
    named = [p for p in parameters if p.kind not in open_ended]
    for given in (named, [p for p in named if p.default is p.empty]):
        for by_position in ([], [p.name for p in given if p.kind is p.POSITIONAL_OR_KEYWORD]):
            bound = today.bind(*by_position, **{p.name: p.name for p in given if p.name not in by_position})
            bound.apply_defaults()
            expected = {p.name: p.name if p in given else p.default for p in named}
            expected = {name: value for name, value in expected.items() if value is not ...}
            assert {name: bound.arguments.get(name) for name in expected} == expected, f"{function} took ({arguments})"


def released_names(with_torch):
    modules = {module: names for module, names in pinned("names").items() if (".torch." in module) == with_torch}
    return [(module, name, entry) for module, names in modules.items() for name, entry in names.items()]


def assert_name_is_kept(module, name, entry):
    value = getattr(importlib.import_module(module), name)
    for package in map(importlib.import_module, entry["exported_by"]):
        assert name in package.__all__ and getattr(package, name) is value
    if isinstance(entry.get("value"), int):  # a limit, which may rise
        assert value >= entry["value"]
    elif "value" in entry:
        assert_kept(entry["value"], _constant(value))
    if "arguments" in entry:
        assert_binds(entry["arguments"], value)
    for method, arguments in entry.get("methods", {}).items():
        assert_binds(arguments, getattr(value, method))
    for attribute in entry.get("attributes", ()):
        assert hasattr(value, attribute) or any(attribute in inspect.get_annotations(kind) for kind in value.__mro__)
    if "code" in entry:
        assert_kept([entry.get("bases", []), entry["code"]], [_bases(value), value.code])


def test_names(subtests):
    for module, name, entry in released_names(with_torch=False):
        with subtests.test(f"{module}.{name}"):
            assert_name_is_kept(module, name, entry)


def test_imports_work_in_a_new_process():
    """Here, other tests' imports could hide a path that works only after another has been imported."""
    lines = []
    for module, name, entry in released_names(with_torch=False):
        lines += [f"from {module} import {name}"]
        lines += [f"import {path}; assert {path}.{name} is {name}" for path in [module, *entry["exported_by"]]]
    lines += ["assert isinstance(cpu_tbe.__version__, str)"]
    subprocess.run([sys.executable, "-c", "\n".join(lines)], cwd=Path(__file__).parents[2], check=True)
