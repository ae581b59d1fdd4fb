"""Stand-ins, during an export, for what ONNX has no good form of: bags, and TorchRec's jagged tensors.

Each key of a jagged batch becomes [batch, length] ids, filled up with -1, and a bag becomes a masked sum, which the
importer then recognises. Functions are intercepted, so the module itself is not touched.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cpu_tbe.errors import InvalidInput
from cpu_tbe.torch.attention import STAND_INS

NO_ID = -1


@dataclass(frozen=True)
class PaddedKey:
    column: str
    ids: torch.Tensor
    weights: torch.Tensor | None
    spare_row: int = 0  # which padding reads before it is masked


def padded(values: torch.Tensor, lengths: torch.Tensor, width: int, filler: int) -> torch.Tensor:
    """[batch, width], from the values of all the lists. Longer ones lose their ends."""
    steps = torch.arange(width, device=values.device)
    places = ((lengths.cumsum(0) - lengths)[:, None] + steps).clamp(max=len(values))
    return torch.where(steps < lengths[:, None], functional.pad(values, (0, 1))[places], filler)


def jagged_batch(keys: Mapping[str, PaddedKey]) -> Any:
    """TorchRec's own, without the padding."""
    from torchrec import KeyedJaggedTensor

    kept = [(key, key.ids != NO_ID) for key in keys.values()]
    weights = [key.weights[mask] for key, mask in kept if key.weights is not None]
    return KeyedJaggedTensor(
        keys=list(keys),
        values=torch.cat([key.ids[mask] for key, mask in kept]),
        lengths=torch.cat([mask.sum(1) for _, mask in kept]),
        weights=torch.cat(weights) if weights else None,
    )


class _JaggedBatch:
    """What TorchRec's collections, and most models, ask of a KeyedJaggedTensor."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts

    def __getitem__(self, key: str) -> Any:
        return self._parts[key]

    def to_dict(self) -> dict[str, Any]:
        return dict(self._parts)

    def keys(self) -> list[str]:
        return list(self._parts)

    def stride(self) -> Any:
        return next(iter(self._parts.values())).lengths().shape[0]

    def inverse_indices_or_none(self) -> None:
        return None

    def to(self, *_args: object, **_kwargs: object) -> "_JaggedBatch":
        return self


class PaddedBags(TorchFunctionMode):  # type: ignore[misc]
    """Also notes how each column is used. Only the keys in `may_be_short` can have padding outside a bag."""

    def __init__(self, columns: Mapping[str, torch.Tensor], may_be_short: Callable[[str], bool]) -> None:
        super().__init__()
        self._columns, self._may_be_short = columns, may_be_short
        self._keys: list[tuple[torch.Tensor, PaddedKey]] = []  # by the tensors that stand for their values or lengths
        self.bags: set[str] = set()
        self.has_offsets = False  # whether some bag takes the whole batch's ids in one list
        self.looked_up: set[str] = set()  # keys whose rows are taken one by one
        self.dense_lengths: dict[str, int] = {}  # to which a key's rows are then padded or cut

    def stand_in(self, keys: Mapping[str, PaddedKey]) -> _JaggedBatch:
        from torchrec import JaggedTensor

        parts = {}
        for name, key in keys.items():
            values, lengths = key.ids.reshape(-1), (key.ids != NO_ID).sum(1)
            self._keys += [(values, key), (lengths, key)]
            weights = None if key.weights is None else key.weights.reshape(-1)
            parts[name] = JaggedTensor(values, weights, lengths)
        return _JaggedBatch(parts)

    def _key(self, tensor: object) -> PaddedKey | None:
        return next((key for known, key in self._keys if known is tensor), None)

    def __torch_function__(
        self, function: Any, _types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function in (functional.embedding, functional.embedding_bag) and kwargs.get("max_norm") is not None:
            raise InvalidInput(
                "an embedding with max_norm rewrites its rows as it reads them; renormalise its weight once, with "
                "weight.data.renorm_(2, 0, max_norm), and set max_norm to None"
            )
        if function is functional.embedding_bag and (args[0].dim() == 2 or self._key(args[0])):
            return self._bag(*args, **kwargs)
        self.has_offsets |= function is functional.embedding_bag
        if function is functional.embedding and (key := self._key(args[0])):
            self.looked_up.add(key.column)
            ids = args[0]
            if self._may_be_short(key.column):
                ids = torch.where(ids == NO_ID, key.spare_row, ids) if key.spare_row else ids.clamp(min=0)
            return function(ids, *args[1:], **kwargs)
        if name == "asynchronous_complete_cumsum" and self._key(args[0]):
            return args[0]  # the lengths stand for the offsets too
        if name == "jagged_to_padded_dense" and (key := self._key(args[1][0])):
            return self._dense(key, args[0], args[2][0], *args[3:], **kwargs)
        if name == "jagged_2d_to_dense":
            given = dict(zip(("values", "offsets", "max_sequence_length"), args, strict=False)) | dict(kwargs)
            if key := self._key(given["offsets"]):
                return self._dense(key, given["values"], given["max_sequence_length"])
        return STAND_INS.get(function, function)(*args, **kwargs)

    def _bag(self, ids: torch.Tensor, weight: torch.Tensor, **options: Any) -> torch.Tensor:
        key, weights, padding = self._key(ids), options["per_sample_weights"], options["padding_idx"]
        ids, kept = key.ids if key else ids, None
        self.bags.update(name for name, column in self._columns.items() if column is ids)
        if key:
            kept, ids = ids != NO_ID, ids.clamp(min=0)
        if padding is not None:
            kept = (ids != padding % weight.shape[0]) if kept is None else kept & (ids != padding % weight.shape[0])
        rows = functional.embedding(ids, weight)
        if weights is not None:
            rows = rows * weights.reshape(ids.shape).unsqueeze(-1)
        if kept is None:
            return {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[options["mode"]](rows, 1)
        mask = kept.unsqueeze(-1).to(rows.dtype)
        if options["mode"] == "max":
            return torch.where(mask.sum(1) > 0, torch.where(mask > 0, rows, -torch.inf).amax(1), 0)
        return (rows * mask).sum(1) / mask.sum(1).clamp(min=1) if options["mode"] == "mean" else (rows * mask).sum(1)

    def _dense(self, key: PaddedKey, values: torch.Tensor, length: int, padding_value: float = 0.0) -> torch.Tensor:
        self.dense_lengths[key.column] = max(int(length), self.dense_lengths.get(key.column, 0))
        rows, kept = values.reshape(*key.ids.shape, *values.shape[1:]), key.ids != NO_ID
        filler = padding_value if rows.is_floating_point() else int(padding_value)
        rows = torch.where(kept.reshape(*kept.shape, *[1] * (values.dim() - 1)), rows, filler)[:, :length]
        if (lacking := int(length) - int(rows.shape[1])) > 0:
            return functional.pad(rows, (*[0, 0] * (values.dim() - 1), 0, lacking), value=filler)
        return rows
