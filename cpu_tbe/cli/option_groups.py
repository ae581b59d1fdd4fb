"""Options that several commands share. Typer has no groups of options, so a dataclass stands for its fields."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any


def with_groups(function: Callable[..., None]) -> Callable[..., None]:
    """The command, with each dataclass among its parameters spread out in place."""
    declared = inspect.signature(function).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in declared.items() if is_dataclass(each.annotation)}

    @functools.wraps(function)
    def command(**options: Any) -> None:
        for name, group in groups.items():
            options[name] = group(*(options.pop(field.name) for field in fields(group)))
        function(**options)

    spread = [
        option.replace(kind=option.KEYWORD_ONLY)
        for name, each in declared.items()
        for option in (inspect.signature(groups[name]).parameters.values() if name in groups else [each])
    ]
    command.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
    command.__annotations__ = {option.name: option.annotation for option in spread}
    return command
