"""A live module to a snapshot, in one call."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from cpu_tbe.errors import InvalidInput
from cpu_tbe.snapshot.folder import require_new
from cpu_tbe.torch.managed_collisions import check_ids_only_find_rows, managed_tables, with_row_numbers, without_maps
from cpu_tbe.torch.sources import refuse_unsupported_parts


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
    """Write `module` as a new snapshot at `path`, once that is proven to give what the module gives.

    `args` and `kwargs` are an example batch, of two rows or more if some argument has no batch axis. Its tensors become
    columns, named after their dict keys or parameters, and may be inside dicts, lists, named tuples and dataclasses.
    Other values are fixed as they are. `dynamic` names the columns whose length varies. That is the first axis beside
    the batch's, and must be 2 or more in the example.

    `format` is the tables', `dense_format` the wide layers', and `config` is a model.toml or a dict of its sections.
    The module is read in evaluation mode, through DDP and `torch.compile`, and left as it was. The drift is printed,
    and notes go to the `cpu_tbe` logger. A refusal raises a `cpu_tbe.Error`, and writes nothing.
    """
    from cpu_tbe.torch.importing import import_module  # which needs onnx, as the rest of this package does not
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
        original = import_module(module, *example, settings, list(zip(managed, maps, strict=True)), varying)
    original.check_vocabularies(settings)
    written = write_model(original, Path(path), options)
    for note in written.notes:
        logging.getLogger("cpu_tbe").info("%s", note)
    print(*written.precision, sep="\n", file=sys.stderr)
