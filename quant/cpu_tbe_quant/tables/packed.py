"""Rows that a checkpoint holds already quantized: telling their format, and bringing them into our layout."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.errors import ConfigError
from cpu_tbe.formats import BY_NAME, Format
from cpu_tbe.system.arrays import Bytes, Floats
from cpu_tbe_quant.checkpoints.checkpoint import plain_key
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.config.model_config import TableConfig
from cpu_tbe_quant.errors import CheckpointError

TORCHREC_KEY = re.compile(r"(?:.*\.)?(?:embedding_bags|embeddings)\.([^.]+)\.weight")
_ALIGNMENT = 16  # TorchRec pads each row to a multiple of this
_WIDE_TRAILER = 8  # PyTorch's prepacked int8 rows end in an fp32 scale and bias
_ENOUGH_ROWS = 4  # to take columns of zeros for padding


@dataclass(frozen=True)
class PackedRows:
    tensor: StoredTensor
    codec: RowCodec
    layout: str  # "torchrec", "prepack", or "split" for TorchRec's codes with `header` tensors beside them
    header: tuple[StoredTensor, ...] = ()

    def blocks(self) -> Iterator[tuple[Floats, Bytes]]:
        """The values that the checkpoint means, and the same codes in our layout."""
        codec, start = self.codec, 0
        entries = [np.concatenate(list(part.blocks())).view(np.uint8).reshape(-1, 2) for part in self.header]
        for block in self.tensor.blocks():
            wide = None
            if self.layout == "split":
                block = np.hstack([*(part[start : start + len(block)] for part in entries), block])
            elif self.layout == "prepack" and codec.format.bits == 8:
                wide = block[:, codec.dim :].copy().view("<f4")
                with np.errstate(over="ignore"):
                    block = np.hstack([wide.astype("<f2").view(np.uint8), block[:, : codec.dim]])
            elif self.layout == "prepack":
                block = np.roll(block, codec.format.header_bytes, axis=1)
            elif block[:, codec.row_bytes :].any():
                raise CheckpointError(
                    f"{self.tensor} is not {codec.format.name} of dim {codec.dim}: it has data where that has padding"
                )
            packed = np.empty((len(block), codec.row_bytes), np.uint8)
            codec.copy(block[:, : codec.row_bytes], packed, start.__add__)
            start += len(block)
            if wide is None:
                yield codec.format.decode(packed, codec.dim), packed
            else:
                yield packed[:, codec.format.header_bytes :] * wide[:, :1] + wide[:, 1:], packed


def describe_packed(
    name: str,
    tensor: StoredTensor,
    tensors: Mapping[str, StoredTensor],
    config: TableConfig,
    head_dim: int | None,
    asked_format: str | None,
) -> PackedRows:
    """What the config, the head and the checkpoint say about a uint8 tensor. What they leave open is asked for."""
    section = f'[tables."{name}"] (or [tables."*"]) in the config'
    header = tuple(tensors[key] for part in ("_qscale", "_qbias") if (key := tensor.key + part) in tensors)
    if header and (len(header) != 2 or any(part.nbytes != 2 * tensor.shape[0] for part in header)):
        raise CheckpointError(f"{tensor} needs both a _qscale and a _qbias tensor, with one fp16 value for each row")
    by_key = "torchrec" if TORCHREC_KEY.fullmatch(plain_key(tensor.key)) else None
    layout = "split" if header else config.layout or by_key
    if layout is None:
        raise ConfigError(
            f'{tensor} holds quantized rows; under {section}, set their dim, and layout = "torchrec" (scale and bias '
            'first) or "prepack" (last, as from PyTorch\'s embedding_bag_*_prepack)'
        )
    stated = config.packed or tensor.packed_as
    if stated and BY_NAME[stated].block:
        raise ConfigError(f"{tensor} cannot be packed as {stated}, which FBGEMM and PyTorch do not have")
    claimed, dim = stated or config.format or asked_format, config.dim if config.dim is not None else head_dim
    if dim is None and stated and layout != "torchrec" and BY_NAME[stated].scaled:  # no padding hides it
        dim = (tensor.shape[1] - _extra_bytes(BY_NAME[stated], layout)) * BY_NAME[stated].per_unit
    if dim is None:
        raise ConfigError(
            f"{tensor} holds quantized rows, whose shape does not tell their dim; set dim under {section}"
        )
    fitting = [format.name for format in BY_NAME.values() if tensor.shape[1] in _widths(format, dim, layout)]
    if claimed is None and len(fitting) > 1:
        raise ConfigError(
            f"{tensor} holds quantized rows of dim {dim}, which could be {' or '.join(fitting)}; "
            f"say which with --format, or with packed under {section}"
        )
    if not fitting or claimed not in (None, *fitting):
        others = f"that width fits {' or '.join(fitting)}" if fitting else "no format has that width"
        raise CheckpointError(
            f"{tensor} does not hold {claimed or 'packed'} rows of dim {dim}: {others}. "
            f"Give its present format with --format, or set packed and dim under {section}"
        )
    rows = PackedRows(tensor, RowCodec(name, dim, claimed or fitting[0]), layout, header)
    if not stated and layout == "torchrec" and (narrower := _narrower_format(rows, fitting)):
        raise CheckpointError(
            f"{tensor} looks like {narrower} with padding, not {claimed}, as every row ends in zeros; "
            f"give --format {narrower}, or set packed under {section}"
        )
    return rows


def refuse_pruned(tensors: Mapping[str, StoredTensor]) -> None:
    """Without its map, a pruned table would answer every id with some other id's row."""
    for key, tensor in tensors.items():
        if key.endswith((".index_remappings_array", ".index_remapping_hash_table")) and tensor.nbytes:
            raise CheckpointError(
                f"{tensor} is a pruning map, which convert does not import; "
                "build the tables with cpu_tbe.Table.from_packed and cpu_tbe.Pruning"
            )


def _extra_bytes(format: Format, layout: str) -> int:
    return 0 if layout == "split" else _WIDE_TRAILER if format.bits == 8 else format.header_bytes


def _widths(format: Format, dim: int, layout: str) -> tuple[int, ...]:
    if format.block:  # ours alone
        return ()
    if layout == "torchrec":
        return format.row_bytes(dim), -(-format.row_bytes(dim) // _ALIGNMENT) * _ALIGNMENT
    return (format.units(dim) + _extra_bytes(format, layout),) if format.scaled else ()


def _narrower_format(rows: PackedRows, fitting: list[str]) -> str | None:
    """Padding lets two formats share a width, and the wrong one would decode to plausible numbers."""
    block, codec = next(rows.tensor.blocks()), rows.codec
    if np.count_nonzero(block[:, BY_NAME["int8"].header_bytes :].any(axis=1)) < _ENOUGH_ROWS:
        return None
    widths = {BY_NAME[name].row_bytes(codec.dim): name for name in fitting}
    used = int(np.flatnonzero(block.any(axis=0))[-1]) + 1
    narrowest = min((width for width in widths if width >= used), default=codec.row_bytes)
    return widths[narrowest] if narrowest < codec.row_bytes else None
