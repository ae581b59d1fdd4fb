"""A module's arguments as named columns, and its result as named outputs."""

import copy
import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from cpu_tbe.errors import InvalidInput

Path: TypeAlias = tuple[str | int, ...]  # the keys, fields and positions that lead to a value


def is_jagged_batch(value: object) -> bool:
    """TorchRec's KeyedJaggedTensor."""
    return hasattr(value, "inverse_indices_or_none") and hasattr(value, "to_dict")


def mapped(value: Any, function: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of some nested containers, with `function`'s result for each tensor and jagged batch."""
    if isinstance(value, torch.Tensor) or is_jagged_batch(value):
        return function(path, value)
    if isinstance(value, Mapping):
        result: Any = copy.copy(value) if isinstance(value, dict) else {}
        for key, item in value.items():
            result[key] = mapped(item, function, (*path, key if isinstance(key, int) else str(key)))
        return result
    if isinstance(value, list | tuple):
        fields = getattr(value, "_fields", None)
        items = [mapped(item, function, (*path, fields[at] if fields else at)) for at, item in enumerate(value)]
        return type(value)(*items) if fields else items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(result, field.name, mapped(getattr(value, field.name), function, (*path, field.name)))
        return result
    return value


def leaves(value: Any) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    mapped(value, found.setdefault)
    return found


def names_for(paths: Sequence[Path], unnamed: str) -> list[str]:
    """The last key of each, with any positions after it; or the whole path, where two would be alike."""

    def short(path: Path) -> str:
        last = max((at for at, part in enumerate(path) if isinstance(part, str)), default=None)
        return "_".join(map(str, (unnamed, *path) if last is None else path[last:]))

    uses = Counter(map(short, paths))
    names = [short(path) if uses[short(path)] == 1 else ".".join(map(str, path)) for path in paths]
    if len(set(names)) < len(names):
        raise InvalidInput(f"two of the module's {unnamed}s would have one name, among {names}")
    return names


def parameter_names(module: torch.nn.Module, count: int) -> list[Path]:
    """For so many positional arguments."""
    if isinstance(module, torch.jit.ScriptModule):
        return [(argument.name,) for argument in module.forward.schema.arguments[1 : count + 1]]
    names: list[Path] = []
    for parameter in inspect.signature(module.forward).parameters.values():
        if parameter.kind == parameter.VAR_POSITIONAL:
            names += [(parameter.name, number) for number in range(count)]
        elif parameter.kind != parameter.VAR_KEYWORD:
            names.append((parameter.name,))
    if len(names) < count:
        raise InvalidInput(f"the module takes {len(names)} arguments, but the example has {count}")
    return names[:count]


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    is_keyed = hasattr(result, "length_per_key") and hasattr(result, "to_dict")  # TorchRec's KeyedTensor
    found = leaves(result.to_dict() if is_keyed else result)
    if not found:
        raise InvalidInput(f"the module returns a {type(result).__name__}, in which there is no tensor")
    return dict(zip(["score"] if () in found else names_for(list(found), "output"), found.values(), strict=True))
