"""Stored pickles name classes by the module that they were in. This finds them where they are now."""

import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

# A module in a pickle -> each name that pickles take from it -> where that is now. A parent package needs an entry too.
_MOVED: dict[str, dict[str, str]] = {
    "cpu_tbe.feature": {"Feature": "cpu_tbe.embedding.feature:Feature"},
    "cpu_tbe.pruning": {"Pruning": "cpu_tbe.embedding.pruning:Pruning"},
    "cpu_tbe.table": {"_rebuild": "cpu_tbe.embedding.table:_rebuild"},
    "cpu_tbe.tbe": {"_rebuild": "cpu_tbe.embedding.tbe:_rebuild"},
    "cpu_tbe.model.config": {
        name: f"cpu_tbe.snapshot.config:{name}" for name in ("DenseConfig", "FeatureConfig", "InputConfig")
    },
    "cpu_tbe.model.inputs": {},
    "cpu_tbe.model.inputs.vocabulary": {"Vocabulary": "cpu_tbe.inputs.vocabulary:Vocabulary"},
    "cpu_tbe.model.storage": {"Parts": "cpu_tbe.model.definition:Definition"},
    "cpu_tbe.ssd": {},
    "cpu_tbe.ssd.settings": {"SSD": "cpu_tbe.backends.ssd.settings:SSD"},
}


class _Finder(Loader):
    def find_spec(self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update({name: pkgutil.resolve_name(home) for name, home in _MOVED[module.__name__].items()})


def install() -> None:
    sys.meta_path.insert(0, _Finder())
