"""Every documented name can be imported as the docs say, and called as it was."""

import importlib
import inspect

from tests.released.pins import assert_kept, pinned

_PACKAGES = ("cpu_tbe", "cpu_tbe.batch", "cpu_tbe.client", "cpu_tbe.torch")
_INTERNAL = {"Model": "__init__", "Pruning": "__init__ native_fields", "Table": "__init__"}
_SPECIAL_METHODS = ("__call__", "__enter__", "__exit__")


def observe():
    """{package: {name: description}}, for the release to record."""
    packages = map(importlib.import_module, _PACKAGES)
    return {each.__name__: {name: _describe(getattr(each, name)) for name in each.__all__} for each in packages}


def _describe(value):
    if not inspect.isclass(value):
        return {"arguments": _arguments(value)}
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
    modules = {module: names for module, names in pinned("names").items() if (".torch" in module) == with_torch}
    return [(module, name, entry) for module, names in modules.items() for name, entry in names.items()]


def assert_name_is_kept(module, name, entry):
    package = importlib.import_module(module)
    assert name in package.__all__
    value = getattr(package, name)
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
