"""A live module as a proven `Original`, by way of ONNX."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.graph.definition import MixesSamples
from cpu_tbe.model.heads.imported import Imported
from cpu_tbe.system.arrays import Array
from cpu_tbe.torch import exporting
from cpu_tbe.torch.branches import Frozen, line_for_each_row
from cpu_tbe.torch.dataflow import Dataflow, Dropout
from cpu_tbe.torch.exporting import ExportFailed, source_of
from cpu_tbe.torch.flat_module import FlatModule, evaluating
from cpu_tbe.torch.managed_collisions import ManagedTable
from cpu_tbe.torch.padded_bags import NO_ID
from cpu_tbe.torch.state import ModuleState, digest, identity
from cpu_tbe_quant.checkpoints.checkpoint import plain_key
from cpu_tbe_quant.config.model_config import ModelConfig
from cpu_tbe_quant.errors import CheckpointError, VerificationError
from cpu_tbe_quant.onnx_import.importer import Origin, import_source
from cpu_tbe_quant.onnx_import.proof import Module
from cpu_tbe_quant.onnx_import.reference import SourceFailed
from cpu_tbe_quant.precision.original import Original
from cpu_tbe_quant.tables.managed_collisions import IdMap

_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    while isinstance(module, _WRAPPERS) or hasattr(module, "_orig_mod"):
        module = module.module if isinstance(module, _WRAPPERS) else module._orig_mod
    return module


def _array(tensor: torch.Tensor) -> Array:
    return np.asarray((tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).cpu())


def _reference(flat: FlatModule) -> Module:
    def run(tensors: Mapping[str, Array]) -> list[Array]:
        columns = {name: torch.from_numpy(tensors[name]).to(like) for name, like in flat.example.items()}
        try:
            with warnings.catch_warnings(action="ignore"):
                return list(map(_array, flat.call(columns)))
        except Exception as error:  # a model refuses a generated row in whatever way it likes
            raise SourceFailed(f"{type(error).__name__}: {error}") from None

    coarsest = max((torch.finfo(x.dtype).eps for x in flat.parameters() if x.is_floating_point()), default=0.0)
    return Module(run, {name: _array(x) for name, x in flat.example.items()}, 4 * coarsest)


def import_module(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    config: ModelConfig,
    managed: Sequence[tuple[ManagedTable, IdMap]],
    dynamic: Sequence[str],
) -> Original:
    """By the first exporter whose graph passes the proof."""
    maps = {identity(table.weight): id_map for table, id_map in managed}
    spare_rows = {key: x.unknown for table, x in managed for key in table.features if isinstance(x.unknown, int)}
    with evaluating(module):
        flat = FlatModule(_unwrapped(module), args, kwargs, spare_rows, dynamic)
    with evaluating(module), Dataflow(tensors := ModuleState(module).tensors, flat.example) as reads:
        outputs = flat.call(flat.example)
    if found := sorted(source.description for source in reads.sources(outputs) if isinstance(source, Dropout)):
        raise InvalidInput(f"the module cannot be converted. {found[0]}")
    defaults = {name: {"pad": "right", "padding": NO_ID} for name in flat.short_keys}
    defaults |= {name: defaults[name] | {"keep": "first"} for name in flat.dense_lengths}
    failures, named = [], module.named_parameters(remove_duplicate=False)
    by_key = {key: maps[identity(weight)] for key, weight in named if identity(weight) in maps}
    for name, export in exporting.EXPORTERS.items():
        try:
            with evaluating(module):
                source, state = source_of(export(flat), flat, module)
            id_maps = {state[key]: id_map for key, id_map in by_key.items() if key in state}
            with evaluating(module):
                original = import_source(source, config, Origin(_reference(flat), flat.bags, defaults, state, id_maps))
            for column, feature in original.definition.inputs.features.items():
                if column in dynamic and feature.length and not config.given(column).get("length"):
                    raise ExportFailed(
                        f"dynamic names {shown(column)}, but the export takes it only at the example's length. Name "
                        "every column that shares that length, or leave it out if the module's layers fix it"
                    )
            return _with_fixed_tensors(original, tensors, reads)
        except (ExportFailed, Frozen, CheckpointError, VerificationError) as error:
            failures.append((name, error))
        except MixesSamples:
            if line := line_for_each_row(flat):
                raise MixesSamples(
                    f"the module cannot be converted. {line} runs once for each row, and an export would keep the "
                    "example's number of rows. Work on the whole batch at once, with gather, scatter or torch.where"
                ) from None
            raise
    reasons = {str(error): name for name, error in reversed(failures)}
    told = [f"With {name}: {reason}" for reason, name in reversed(reasons.items())] if len(reasons) > 1 else reasons
    raise InvalidInput("the module cannot be converted. " + ". ".join(told))


def _with_fixed_tensors(original: Original, tensors: Mapping[str, torch.Tensor], reads: Dataflow) -> Original:
    """Its head takes no updates to the tensors that an export fixes, and has their digests for a publisher to check.

    Some never become weights, such as a buffer of integers. Others are also read in a way that an exporter takes for a
    constant, such as `float(temperature)`. The proof cannot see that, as it runs the module with the weights it has.
    """
    head = original.definition.head
    assert head is not None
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
