"""Inference-only `nn.Module`s over a TBE. Tensors cross in both directions without a copy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack, cast

import numpy as np
import torch
from numpy.typing import ArrayLike

from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.errors import InvalidInput, unknown
from cpu_tbe.system.arrays import UINT8, Array, as_array, as_count, as_integers
from cpu_tbe.torch.sources import Embeddings, TbeOptions, read_module, refuse_unsupported_parts, to_tbe

if TYPE_CHECKING:
    import torchrec

_TORCHREC_ROW_ALIGNMENT = 16


def _tensor(array: Array) -> torch.Tensor:
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _array(tensor: torch.Tensor) -> Any:
    """Quicker than the general conversion, which is left for whatever this cannot take."""
    try:
        return tensor.numpy()
    except (AttributeError, TypeError, RuntimeError):
        return tensor


class TableBatchedEmbeddings(torch.nn.Module):  # type: ignore[misc]
    """Stands in for FBGEMM's `IntNBitTableBatchedEmbeddingBagsCodegen`. Takes a TBE, or what `to_tbe` takes."""

    def __init__(self, module: TBE | Embeddings, format: str | None = None, **options: Unpack[TbeOptions]) -> None:
        super().__init__()
        if isinstance(module, TBE) and (format or options):
            raise InvalidInput("a TBE already has its format and options")
        self.tbe = module if isinstance(module, TBE) else to_tbe(module, format, **options)
        self._row_alignment = getattr(module, "row_alignment", _TORCHREC_ROW_ALIGNMENT)

    def forward(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor,
        per_sample_weights: torch.Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> torch.Tensor:
        """Pool bags as `TBE.lookup` does, or with batch sizes, as `TBE.lookup_variable` does."""
        ids, bounds = _array(indices), _array(offsets)
        if batch_size_per_feature_per_rank is None:
            return _tensor(self.tbe.lookup(ids, bounds, per_sample_weights))
        sizes = as_integers(batch_size_per_feature_per_rank, "batch_size_per_feature_per_rank", 2)
        return _tensor(cast(Array, self.tbe.lookup_variable(ids, bounds, sizes, per_sample_weights)))

    def embedding_inplace_update(
        self,
        update_table_indices: Sequence[int],
        update_row_indices: Sequence[ArrayLike],
        update_weights: Sequence[ArrayLike],
    ) -> None:
        """Overwrite packed rows, with or without padding, all or nothing. Row numbers are those before pruning."""
        if not len(update_table_indices) == len(update_row_indices) == len(update_weights):
            raise InvalidInput("there must be one list of rows, and one matrix, for each table index")
        tables = list(self.tbe.tables.values())
        parts: dict[str, tuple[list[Array], list[Array]]] = {}
        for index, given_ids, given_rows in zip(update_table_indices, update_row_indices, update_weights, strict=True):
            table = tables[as_count(index, "a table index", 0, len(tables) - 1)]
            if not len(ids := as_integers(given_ids, f"table {table.name!r}: ids")):
                continue
            rows, size = as_array(given_rows, f"table {table.name!r}: rows", 2), table.codec.row_bytes
            padded = size + -size % self._row_alignment
            if rows.dtype != UINT8 or rows.shape not in ((len(ids), size), (len(ids), padded)):
                raise InvalidInput(
                    f"table {table.name!r}: rows must be uint8 {(len(ids), size)}, or padded to a multiple of "
                    f"{self._row_alignment}, not {rows.dtype} {rows.shape}"
                )
            all_ids, all_rows = parts.setdefault(table.name, ([], []))
            all_ids.append(ids)
            all_rows.append(rows[:, :size])
        self.tbe.update(
            {
                name: {"ids": np.concatenate(ids), "rows": np.concatenate(rows), "format": self.tbe.tables[name].format}
                for name, (ids, rows) in parts.items()
            }
        )


class _Collection(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, collection: torch.nn.Module, format: str | None, options: TbeOptions, method: str) -> None:
        refuse_unsupported_parts(collection)
        if not hasattr(collection, method):
            raise InvalidInput(f"expected a TorchRec {type(self).__name__}, not a {type(collection).__name__}")
        super().__init__()
        self._configs = list(getattr(collection, method)())
        source = read_module(collection, format)
        self.tbe, self._keys = source.tbe(options), list(source.keys)
        self._names = [feature.name for feature in source.features]

    def _positions(self, keys: list[str]) -> list[int]:
        if absent := [key for key in self._keys if key not in keys]:
            raise InvalidInput(f"the batch lacks a feature: {unknown('key', absent[0], keys)}")
        return [keys.index(key) for key in self._keys]

    def _in_order(self, features: "torchrec.KeyedJaggedTensor") -> "torchrec.KeyedJaggedTensor":
        return features if features.keys() == self._keys else features.permute(self._positions(features.keys()))


class EmbeddingBagCollection(_Collection):
    """Stands in for TorchRec's, float or quantized, and is built from one. Variable strides work."""

    def __init__(self, collection: torch.nn.Module, format: str | None = None, **options: Unpack[TbeOptions]) -> None:
        super().__init__(collection, format, options, "embedding_bag_configs")
        self._weighted = bool(collection.is_weighted())
        self._dims = self.tbe.plan.dims.tolist()

    def embedding_bag_configs(self) -> "list[torchrec.EmbeddingBagConfig]":
        return self._configs

    def is_weighted(self) -> bool:
        return self._weighted

    def forward(self, features: "torchrec.KeyedJaggedTensor") -> "torchrec.KeyedTensor":
        from torchrec import KeyedTensor

        batch = self._in_order(features)
        ids, offsets = _array(batch.values()), _array(batch.offsets())
        if (weights := batch.weights_or_none() if self._weighted else None) is None and self._weighted:
            raise InvalidInput("the collection is weighted, but the batch has no weights")
        sizes = batch.stride_per_key()
        if (inverse := features.inverse_indices_or_none()) is not None:
            picks = inverse[1][self._positions(list(inverse[0]))]
            pooled = cast(Array, self.tbe.lookup_variable(ids, offsets, sizes, weights, inverse_indices=picks))
        elif len(set(sizes)) > 1:
            raise InvalidInput(f"features with the strides {sizes} need inverse_indices to line up in one batch")
        else:
            pooled = self.tbe.lookup(ids, offsets, weights)
        return KeyedTensor(keys=self._names, length_per_key=self._dims, values=_tensor(pooled))


class EmbeddingCollection(_Collection):
    """Stands in for TorchRec's unpooled collection, float or quantized, and is built from one."""

    def __init__(self, collection: torch.nn.Module, format: str | None = None, **options: Unpack[TbeOptions]) -> None:
        super().__init__(collection, format, options, "embedding_configs")
        self._need_indices = bool(collection.need_indices())

    def embedding_configs(self) -> "list[torchrec.EmbeddingConfig]":
        return self._configs

    def forward(self, features: "torchrec.KeyedJaggedTensor") -> "dict[str, torchrec.JaggedTensor]":
        from torchrec import JaggedTensor

        batch = self._in_order(features)
        rows = self.tbe.lookup_variable(_array(batch.values()), _array(batch.offsets()), batch.stride_per_key())
        lengths, ids = batch.lengths().split(batch.stride_per_key()), batch.values().split([len(each) for each in rows])
        return {
            name: JaggedTensor(_tensor(rows[n]), ids[n] if self._need_indices else None, lengths[n])
            for n, name in enumerate(self._names)
        }
