"""The weights spec, in the terms of TorchRec's `sharded_tbes_weights_spec`."""

import os
from dataclasses import dataclass
from pathlib import Path

from cpu_tbe.formats import format_named
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.manifest import read_complete_manifest
from cpu_tbe.snapshot.shard_layout import ShardLayout, whole

_HALF_BYTES = 2  # TorchRec counts a scale's or a bias's columns in bytes


@dataclass(frozen=True)
class WeightSpec:
    fqn: str  # the tensor's name in the unsharded model
    shard_offsets: list[int]  # row, column
    shard_sizes: list[int]  # rows, columns
    sharding_type: str


def weights_spec(model: Model | str | os.PathLike[str], module: str = "ebc") -> dict[str, WeightSpec]:
    """Where each shard's tensors belong, for a model or a snapshot folder. An unsharded model is one shard.

    Keys are `<module>.tbes.<shard>.<place in the shard>.<table>.weight`, and the same with `_qscale` and `_qbias`
    for the formats that have them.
    """
    if isinstance(model, Model):
        tables = {name: (table.format, table.stored_rows, table.dim) for name, table in model.tbe.tables.items()}
        layout = model.manifest.sharding if model.manifest else None
    else:
        manifest = read_complete_manifest(Path(model))
        tables = {name: (table.format, table.rows, table.dim) for name, table in manifest.tables.items()}
        layout = manifest.sharding
    layout = layout or ShardLayout(
        shards=1, tables={name: whole(rows, dim, 0) for name, (_, rows, dim) in tables.items()}
    )
    spec = {}
    for shard in range(layout.shards):
        for place, (name, piece) in enumerate(layout.on(shard).items()):
            key, fqn = f"{module}.tbes.{shard}.{place}.{name}.weight", f"{module}.embedding_bags.{name}.weight"
            kind = layout.tables[name].type
            spec[key] = WeightSpec(fqn, list(piece.offsets), list(piece.sizes), kind)
            for part in ("_qscale", "_qbias") if format_named(tables[name][0]).header_bytes else ():
                spec[key + part] = WeightSpec(fqn + part, [piece.offsets[0], 0], [piece.sizes[0], _HALF_BYTES], kind)
    return spec
