"""Models as torch-rechub defines them, with synthetic weights and inputs.

Columns that start with "u" belong to the user, and are the same for all the candidates of one request.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models import matching, multi_task, ranking

from cpu_tbe.bench.cases import Distribution, make_ids
from cpu_tbe.system.arrays import Array

_DIM, _HISTORY = 16, 50
_TASKS = ["classification"] * 2


class _Features:
    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.user = [SparseFeature(f"u{n}", rows, _DIM) for n in range(16)]
        self.item = [SparseFeature(f"i{n}", rows, _DIM) for n in range(10)]
        self.dense = [DenseFeature(f"d{n}") for n in range(13)]
        self.sparse, self.all = self.user + self.item, self.user + self.item + self.dense
        self.history, self.pooled = self.sequences("uh", "concat"), self.sequences("uh", "mean")[:1]
        # Sequence models compare the first two of the item's features with their histories.
        self.compared, self.rest = self.item[:2], self.user + self.item[2:]

    def sequences(self, prefix: str, pooling: str) -> list[Any]:
        return [
            SequenceFeature(f"{prefix}{n}", self.rows, _DIM, pooling=pooling, shared_with=f"i{n}", padding_idx=0)
            for n in range(2)
        ]


def _mlp(*dims: int) -> dict[str, Any]:
    return {"dims": list(dims), "dropout": 0.1, "activation": "relu"}


def _towers() -> list[dict[str, Any]]:
    return [_mlp(64), _mlp(64)]


def _field_aware(f: _Features, kind: Any, *settings: int) -> tuple[Any, list[Any]]:
    fields = f.user[:5] + f.item[:5]
    linear = [SparseFeature(field.name, f.rows, 1) for field in fields]
    crossed = [SparseFeature(field.name, f.rows * len(fields), 10) for field in fields]
    return kind(linear, crossed, 10, *settings, _mlp(256, 128)), fields


def _dien(f: _Features) -> tuple[Any, list[Any]]:
    unseen = f.sequences("un", "concat")
    return ranking.DIEN(f.rest, f.history, unseen, f.compared, {"dims": [200, 80]}), f.sparse + f.history + unseen


# Each gives the module and the features that it reads.
_Builder = Callable[[_Features], tuple[Any, list[Any]]]
SIX: dict[str, _Builder] = {
    "deepfm": lambda f: (ranking.DeepFM(f.all, f.sparse, _mlp(400, 400, 400)), f.all),
    "dcn_v2": lambda f: (ranking.DCNv2(f.all, 3, _mlp(256, 128), use_low_rank_mixture=False), f.all),
    "mmoe": lambda f: (multi_task.MMOE(f.all, _TASKS, 4, _mlp(256, 128), _towers()), f.all),
    "din": lambda f: (
        ranking.DIN(f.rest, f.history, f.compared, {"dims": [200, 80]}, {"dims": [36], "use_softmax": True}),
        f.sparse + f.history,
    ),
    "bst": lambda f: (ranking.BST(f.rest, f.history, f.compared, _mlp(256, 128), nhead=2), f.sparse + f.history),
    "dssm": lambda f: (
        matching.DSSM(f.user + f.pooled, f.item, _mlp(256, 128, 64), _mlp(256, 128, 64)),
        f.sparse + f.pooled,
    ),
}
OTHERS: dict[str, _Builder] = {
    "wide_deep": lambda f: (ranking.WideDeep(f.dense, f.sparse, _mlp(256, 128)), f.all),
    "dcn": lambda f: (ranking.DCN(f.all, 3, {"dims": [256, 128]}), f.all),
    "dcn_mix": lambda f: (ranking.DCNv2(f.all, 3, _mlp(256, 128)), f.all),
    "edcn": lambda f: (ranking.EDCN(f.sparse, 2, _mlp(256, 128)), f.sparse),
    "afm": lambda f: (ranking.AFM(f.sparse, _DIM), f.sparse),
    "fibinet": lambda f: (ranking.FiBiNet(f.sparse, _mlp(256, 128)), f.sparse),
    "deep_ffm": lambda f: _field_aware(f, ranking.DeepFFM),
    "fat_deep_ffm": lambda f: _field_aware(f, ranking.FatDeepFFM, 2),
    "autoint": lambda f: (ranking.AutoInt(f.sparse, f.dense, mlp_params=_mlp(256, 128)), f.all),
    "dien": _dien,
    "shared_bottom": lambda f: (multi_task.SharedBottom(f.all, _TASKS, _mlp(256), _towers()), f.all),
    "esmm": lambda f: (multi_task.ESMM(f.user, f.item, _mlp(128, 64), _mlp(128, 64)), f.sparse),
    "ple": lambda f: (multi_task.PLE(f.all, _TASKS, 2, 2, 1, _mlp(128), _towers()), f.all),
    "aitm": lambda f: (multi_task.AITM(f.all, 2, _mlp(128, 64), _towers()), f.all),
}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Exporters and quantizers have much to say."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


class ZooModel:
    def __init__(self, name: str, rows: int, seed: int = 0) -> None:
        torch.manual_seed(seed)
        with quietly():
            module, features = (SIX | OTHERS)[name](_Features(rows))
        self.module, self._features, self._rows = module.eval(), features, rows
        with torch.no_grad():  # the library starts embeddings near zero, which would hide mistakes
            for part in module.modules():
                if isinstance(part, torch.nn.Embedding):
                    part.weight.normal_(0, 0.15)
                elif isinstance(part, torch.nn.BatchNorm1d):
                    part.running_mean.normal_(0, 0.1)
                    part.running_var.uniform_(0.1, 0.4)

    def sample(self, batch: int, rng: np.random.Generator, distribution: Distribution = "uniform") -> dict[str, Array]:
        """Histories have 1 to 50 items, and are padded with 0."""
        seen, columns = np.arange(_HISTORY) < rng.integers(1, _HISTORY + 1, (batch, 1)), dict[str, Array]()
        for feature in self._features:
            shape = seen.shape if isinstance(feature, SequenceFeature) else (batch,)
            if isinstance(feature, DenseFeature):
                columns[feature.name] = rng.random(batch, np.float32)
            else:
                ids = 1 + make_ids(self._rows - 1, distribution, int(np.prod(shape)), rng).astype(np.int64)
                columns[feature.name] = ids.reshape(shape) * seen if len(shape) > 1 else ids
        return columns

    def scores(self, columns: dict[str, Array]) -> Array:
        """With one more row, as some models squeeze a batch of one away and then fail."""
        longer = (torch.from_numpy(np.concatenate([values, values[:1]])) for values in columns.values())
        with torch.no_grad():
            return np.asarray(_Positional(self.module, [*columns])(*longer))[:-1]

    def export(self, path: Path, dynamo: bool) -> None:
        """The whole model, tables included, by either of PyTorch's exporters."""
        example, batch = self.sample(3, np.random.default_rng(0)), {0: "batch"}
        shapes: dict[str, Any] = {"dynamic_shapes": ((batch,) * len(example),)}
        shapes = shapes if dynamo else {"dynamic_axes": dict.fromkeys([*example, "score"], batch)}
        module, values = _Positional(self.module, [*example]).eval(), tuple(map(torch.from_numpy, example.values()))
        with quietly():
            torch.onnx.export(
                module, values, path, input_names=[*example], output_names=["score"], dynamo=dynamo, verbose=False,
                **shapes,
            )  # fmt: skip


class _Positional(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, names: list[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *values: Any) -> Any:
        result = self.module(dict(zip(self.names, values, strict=True)))
        return result[0] if isinstance(result, tuple) else result  # DIEN adds a loss
