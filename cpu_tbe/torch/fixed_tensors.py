"""The tensors of a module whose values an export fixes, so that no update can follow them.

Some never become weights, such as a buffer of integers. Others are also read in a way that an exporter takes for a
constant, such as `float(temperature)`. The proof cannot see that, as it runs the module with the weights that it has.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from cpu_tbe.errors import shown
from cpu_tbe.model.heads.imported import Imported
from cpu_tbe.torch.dataflow import Dataflow
from cpu_tbe.torch.flat_module import FlatModule, evaluating
from cpu_tbe.torch.state import ModuleState, digest, identity
from cpu_tbe_quant.checkpoints.checkpoint import plain_key

if TYPE_CHECKING:
    from cpu_tbe_quant.precision.original import Original


def with_fixed_tensors(original: "Original", module: torch.nn.Module, flat: FlatModule) -> "Original":
    """Its head takes no updates to those tensors, and has their digests, by which a publisher notices a change."""
    tensors, head = ModuleState(module).tensors, original.definition.head
    assert head is not None
    with evaluating(module), Dataflow(tensors, flat.example) as reads:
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
