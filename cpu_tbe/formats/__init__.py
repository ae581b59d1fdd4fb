"""Row formats. Any module here that defines `FORMATS` adds to them; nothing else needs to change."""

import importlib
import pkgutil

from cpu_tbe.errors import unknown
from cpu_tbe.formats.base import DEFAULT_METHOD, MAX_DIM, Format

__all__ = ["BY_NAME", "DEFAULT_METHOD", "MAX_DIM", "Format", "format_named"]


def _discover() -> dict[str, Format]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    found = [format for module in modules for format in getattr(module, "FORMATS", ())]
    return {format.name: format for format in sorted(found, key=lambda format: (-format.bits, format.name))}


BY_NAME = _discover()


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in BY_NAME:
        raise unknown("format", name, BY_NAME)
    return BY_NAME[name]
