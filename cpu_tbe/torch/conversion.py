"""A live module to a snapshot, in one call."""

import logging
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.snapshot.folder import require_new
from cpu_tbe.system.arrays import Array
from cpu_tbe.torch.branches import Frozen
from cpu_tbe.torch.dataflow import Dataflow, Dropout
from cpu_tbe.torch.fixed_tensors import with_fixed_tensors
from cpu_tbe.torch.flat_module import FlatModule, evaluating
from cpu_tbe.torch.managed_collisions import (
    ManagedTable,
    check_ids_only_find_rows,
    managed_tables,
    with_row_numbers,
    without_maps,
)
from cpu_tbe.torch.padded_bags import NO_ID
from cpu_tbe.torch.sources import refuse_unsupported_parts
from cpu_tbe.torch.state import identity
from cpu_tbe_quant.tables.managed_collisions import IdMap

if TYPE_CHECKING:
    from cpu_tbe_quant.config.model_config import ModelConfig
    from cpu_tbe_quant.onnx_import.proof import Module
    from cpu_tbe_quant.precision.original import Original

_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def convert(
    module: torch.nn.Module,
    path: str | os.PathLike[str],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    format: str = "int8",
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    dense_format: str | None = None,
    dynamic: Sequence[str] = (),
) -> None:
    """Write the whole module as a new snapshot, once it is proven to give what the module gives.

    `args` and `kwargs` are an example batch. Its tensors become columns, named after their dict keys or parameters.
    `dynamic` names the columns whose length varies; the others keep the example's.
    `config` is a model.toml, or a dict of its sections. The module is read in evaluation mode, and left as it was.
    """
    from cpu_tbe_quant.config.model_config import config_of, read_config
    from cpu_tbe_quant.conversion import Options, write_model

    if not isinstance(module, torch.nn.Module):
        raise InvalidInput(f"expected a torch.nn.Module, not a {type(module).__name__}")
    options = Options(format, dense_format=dense_format)
    settings = (
        config_of(config) if isinstance(config, Mapping) else read_config(None if config is None else Path(config))
    )
    require_new(Path(path))
    managed = managed_tables(module)
    refuse_unsupported_parts(module, but=[table.collection for table in managed])
    example = tuple(args) if type(args) in (tuple, list) else (args,), dict(kwargs or {})
    maps, varying = [table.id_map() for table in managed], [dynamic] if isinstance(dynamic, str) else list(dynamic)
    if managed:
        check_ids_only_find_rows(module, managed, example, maps)
        example = with_row_numbers(managed, example)
    with without_maps(managed):
        original = _imported(module, *example, settings, list(zip(managed, maps, strict=True)), varying)
    original.check_vocabularies(settings)
    written = write_model(original, Path(path), options)
    for note in written.notes:
        logging.getLogger("cpu_tbe").info("%s", note)
    print(*written.precision, sep="\n", file=sys.stderr)


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    while isinstance(module, _WRAPPERS) or hasattr(module, "_orig_mod"):
        module = module.module if isinstance(module, _WRAPPERS) else module._orig_mod
    return module


def _array(tensor: torch.Tensor) -> Array:
    array: Array = (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).cpu().numpy()
    return array


def _reference(flat: FlatModule) -> "Module":
    from cpu_tbe_quant.onnx_import.proof import Module
    from cpu_tbe_quant.onnx_import.reference import SourceFailed

    def run(tensors: Mapping[str, Array]) -> list[Array]:
        columns = {name: torch.from_numpy(tensors[name]).to(like) for name, like in flat.example.items()}
        try:
            with warnings.catch_warnings(action="ignore"):
                return list(map(_array, flat.call(columns)))
        except Exception as error:  # a model refuses a generated row in whatever way it likes
            raise SourceFailed(f"{type(error).__name__}: {error}") from None

    coarsest = max((torch.finfo(x.dtype).eps for x in flat.parameters() if x.is_floating_point()), default=0.0)
    return Module(run, {name: _array(x) for name, x in flat.example.items()}, 4 * coarsest)


def _refuse_dropout(flat: FlatModule) -> None:
    with evaluating(flat.module), Dataflow({}, {}) as flow:
        outputs = flat.call(flat.example)
    if found := sorted(source.description for source in flow.sources(outputs) if isinstance(source, Dropout)):
        raise InvalidInput(f"the module cannot be converted. {found[0]}")


def _imported(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    config: "ModelConfig",
    managed: Sequence[tuple[ManagedTable, IdMap]],
    dynamic: Sequence[str],
) -> "Original":
    """By the first exporter whose graph passes the proof."""
    from cpu_tbe.torch.exporting import EXPORTERS, ExportFailed, source_of
    from cpu_tbe_quant.errors import CheckpointError, VerificationError
    from cpu_tbe_quant.onnx_import.importer import Origin, import_source

    maps = {identity(table.weight): id_map for table, id_map in managed}
    spare_rows = {key: x.unknown for table, x in managed for key in table.features if isinstance(x.unknown, int)}
    with evaluating(module):
        flat = FlatModule(_unwrapped(module), args, kwargs, spare_rows, dynamic)
    _refuse_dropout(flat)
    defaults = {name: {"pad": "right", "padding": NO_ID} for name in flat.short_keys}
    defaults |= {name: defaults[name] | {"keep": "first"} for name in flat.dense_lengths}
    failures, named = [], module.named_parameters(remove_duplicate=False)
    by_key = {key: maps[identity(weight)] for key, weight in named if identity(weight) in maps}
    for name, export in EXPORTERS.items():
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
            return with_fixed_tensors(original, module, flat)
        except (ExportFailed, Frozen, CheckpointError, VerificationError) as error:
            failures.append((name, error))
    reasons = {str(error): name for name, error in reversed(failures)}
    told = [f"With {name}: {reason}" for reason, name in reversed(reasons.items())] if len(reasons) > 1 else reasons
    raise InvalidInput("the module cannot be converted. " + ". ".join(told))
