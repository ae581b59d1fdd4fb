"""Small models, as torch-rechub defines them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models import matching, multi_task, ranking

from cpu_tbe.bench.zoo import Built, Column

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


def _built(builder: "_Builder", rows: int) -> Built:
    module, features = builder(_Features(rows))
    kinds = {SparseFeature: Column(rows), DenseFeature: Column(0), SequenceFeature: Column(rows, (_HISTORY,), "right")}
    return module, {feature.name: kinds[type(feature)] for feature in features}


# Each gives the module and the features that it reads.
_Builder = Callable[[_Features], tuple[Any, list[Any]]]
_SIX: dict[str, _Builder] = {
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
_OTHERS: dict[str, _Builder] = {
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
SIX, OTHERS = ({name: partial(_built, builder) for name, builder in group.items()} for group in (_SIX, _OTHERS))
