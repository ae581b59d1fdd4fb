"""The tensors of a module whose values an export fixes, so that no update can follow them.

Some never become weights, such as a buffer of integers. Others are also read in a way that an exporter takes for a
constant, such as `float(temperature)`. The proof cannot see that, as it runs the module with the weights that it has.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from cpu_tbe.errors import shown
from cpu_tbe.model.heads.imported import Imported
from cpu_tbe.torch.arguments import leaves
from cpu_tbe.torch.flat_module import FlatModule, evaluating
from cpu_tbe.torch.state import ModuleState, digest, identity
from cpu_tbe_quant.checkpoints.checkpoint import plain_key

if TYPE_CHECKING:
    from cpu_tbe_quant.precision.original import Original

_INPUT = None  # among the keys that a value comes from
_TO_PYTHON = "item tolist numpy equal allclose is_nonzero __array__ __bool__ __contains__ __float__ __index__ __int__"
_AS_CONSTANT = (
    *(getattr(torch.Tensor, name) for name in _TO_PYTHON.split()),
    *(torch.equal, torch.allclose, torch.is_nonzero, torch.tensor, torch.Tensor.data.__get__),
)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value).values() if isinstance(leaf, torch.Tensor)]


class _Reads(TorchFunctionMode):  # type: ignore[misc]
    """Follows each value of one call back to the tensors that it comes from."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.read, self.as_constant = set[str | None](), set[str | None]()
        self._sources = WeakIdKeyDictionary()
        for key, tensor in (*tensors.items(), *((_INPUT, x) for x in inputs.values())):
            self._sources[tensor] = self._sources.get(tensor, set()) | {key}

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        sources = set().union(*(self._sources.get(x, ()) for x in _tensors_in((args, kwargs))))
        if function in _AS_CONSTANT:
            self.read |= sources
            self.as_constant |= set() if _INPUT in sources else sources
        for tensor in _tensors_in(args[0] if function is torch.Tensor.__setitem__ else result):
            self.read |= sources
            self._sources[tensor] = sources
        return result


def with_fixed_tensors(original: "Original", module: torch.nn.Module, flat: FlatModule) -> "Original":
    """Its head takes no updates to those tensors, and has their digests, by which a publisher notices a change."""
    tensors, head = ModuleState(module).tensors, original.definition.head
    assert head is not None
    with evaluating(module), _Reads(tensors, flat.example) as reads:
        flat.call(flat.example)
    settings = head.parsed(Imported)
    constant = {key: name for key, name in settings.state.items() if key in reads.as_constant}
    state = {key: name for key, name in settings.state.items() if key not in constant or name in settings.tables}
    copied = [settings.tables[name] for name in constant.values() if name in settings.tables]
    updatable = {identity(tensors[key]) for key in state}
    fixed = {
        plain_key(key): digest(x) for key, x in tensors.items() if key in reads.read and identity(x) not in updatable
    }
    changed = {"state": state, "copied": list(dict.fromkeys([*settings.copied, *copied])), "fixed": fixed}
    head = replace(head, settings={**head.settings, **changed})
    notes = [f"{shown(key, 200)} is also read by `.data` or as a number, so it takes no updates" for key in constant]
    return replace(original, definition=replace(original.definition, head=head), notes=[*original.notes, *notes])
