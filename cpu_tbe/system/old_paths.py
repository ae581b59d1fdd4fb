"""The module paths of release 0.1.0, for the programs and the pickles that use them."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# An old module -> the modules that now hold its names.
MOVED: dict[str, tuple[str, ...]] = {
    "cpu_tbe.feature": ("cpu_tbe.embedding.feature",),
    "cpu_tbe.pruning": ("cpu_tbe.embedding.pruning",),
    "cpu_tbe.table": ("cpu_tbe.embedding.table", "cpu_tbe.embedding.codec"),
    "cpu_tbe.tbe": ("cpu_tbe.embedding.tbe",),
    "cpu_tbe.model.config": ("cpu_tbe.snapshot.config",),
    "cpu_tbe.model.inputs": ("cpu_tbe.inputs",),
    "cpu_tbe.model.inputs.vocabulary": ("cpu_tbe.inputs.vocabulary",),
    "cpu_tbe.ssd": ("cpu_tbe.backends.ssd",),
    "cpu_tbe.ssd.settings": ("cpu_tbe.backends.ssd.settings",),
    "cpu_tbe.sharding": ("cpu_tbe.backends.sharding",),
    "cpu_tbe.sharding.spec": ("cpu_tbe.model.weights_spec",),
    "cpu_tbe.server": ("cpu_tbe_server",),
    "cpu_tbe.server.live": tuple(f"cpu_tbe.live.{name}" for name in ("errors", "interface", "writer", "state_folder")),
    "cpu_tbe.server.live.errors": ("cpu_tbe.live.errors",),
    "cpu_tbe.server.live.interface": ("cpu_tbe.live.interface",),
    "cpu_tbe.server.live.keeper": ("cpu_tbe.live.writer",),
    "cpu_tbe.server.live.state_folder": ("cpu_tbe.live.state_folder",),
    "cpu_tbe.model.storage": ("cpu_tbe.model.files", "cpu_tbe.model.definition"),
}
RENAMED = {"Parts": "Definition"}


class _OldPaths(Loader):
    def find_spec(self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        names: dict[str, Any] = {}
        for home in MOVED[module.__name__]:
            names |= {name: value for name, value in vars(importlib.import_module(home)).items() if name[:2] != "__"}
        names |= {old: names[new] for old, new in RENAMED.items() if new in names}
        vars(module).update(names, __all__=[name for name in names if name[0] != "_"])


def install() -> None:
    sys.meta_path.insert(0, _OldPaths())
