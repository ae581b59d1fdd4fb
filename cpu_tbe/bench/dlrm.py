"""Synthetic DLRMs with Criteo's columns: a random TorchRec checkpoint, and both engines' models of it."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpu_tbe.bench import SEED
from cpu_tbe.bench.cases import make_ids, pooled_in_float64
from cpu_tbe.bench.timing import Contender
from cpu_tbe.embedding.table import Table
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.config import DenseConfig, FeatureConfig, InputConfig
from cpu_tbe.system.arrays import Array, Floats

TABLE_KEY = "sparse_arch.embedding_bag_collection.embedding_bags.{}.weight"


@dataclass(frozen=True)
class Shape:
    name: str
    rows: int
    bottom: tuple[int, ...]  # the last is the tables' dim
    top: tuple[int, ...]
    sparse: int = 26
    dense: int = 13

    @property
    def dim(self) -> int:
        return self.bottom[-1]

    @property
    def tables(self) -> dict[str, str]:
        """The table of each feature."""
        return {f"C{number + 1}": f"t_cat_{number}" for number in range(self.sparse)}

    def layers(self) -> dict[str, tuple[str, int, int]]:
        """For each layer of our head: TorchRec's key, inputs and outputs."""
        interaction = self.dim + self.sparse * (self.sparse + 1) // 2
        layers = {}
        for number, sizes in enumerate(itertools.pairwise((self.dense, *self.bottom))):
            layers[f"bottom.{number}"] = (f"dense_arch.model._mlp.{number}._linear", *sizes)
        for number, sizes in enumerate(itertools.pairwise((interaction, *self.top))):
            key = "over_arch.model.1" if number == len(self.top) - 1 else f"over_arch.model.0._mlp.{number}._linear"
            layers[f"top.{number}"] = (key, *sizes)
        return layers

    def draw(self, batch: int, distribution: str, rng: np.random.Generator) -> tuple[Floats, Array, Array]:
        """Dense values, and the ids and offsets of one id for each feature."""
        dense, bags = rng.random((batch, self.dense), np.float32), self.sparse * batch
        return dense, make_ids(self.rows, distribution, bags, rng), np.arange(bags + 1, dtype=np.int32)

    def inputs(self, raw: bool = True) -> InputConfig:
        """Criteo's `raw` values, or else row numbers and floats as the layers take them."""
        dense = [f"I{number + 1}" for number in range(self.dense)]
        if not raw:
            features = {name: FeatureConfig(table=table) for name, table in self.tables.items()}
            return InputConfig(dense=DenseConfig(columns=dense), features=features)
        return InputConfig(
            columns=["label", *dense, *self.tables],
            dense=DenseConfig(columns=dense, missing=0, log_shift=4),
            features={name: FeatureConfig(table=table, ids="hex", missing=0) for name, table in self.tables.items()},
        )


SHAPES = {
    "small": Shape("small", 1000, (64, 16), (64, 32, 1)),
    "large": Shape("large", 100_000, (512, 256, 64), (512, 512, 256, 1)),
}


def random_state(shape: Shape, seed: int = SEED) -> dict[str, Floats]:
    """Untrained weights under TorchRec's keys, scaled so that scores spread out."""
    rng = np.random.default_rng(seed)

    def normal(deviation: float, *size: int) -> Floats:
        return rng.standard_normal(size, np.float32) * np.float32(deviation)

    state = {
        TABLE_KEY.format(table): normal(shape.dim**-0.25, shape.rows, shape.dim) for table in shape.tables.values()
    }
    for key, inputs, outputs in shape.layers().values():
        state |= {f"{key}.weight": normal(inputs**-0.5, outputs, inputs), f"{key}.bias": normal(0.05, outputs)}
    return state


def our_model(
    shape: Shape, state: Mapping[str, Floats] | None = None, threads: int | None = None, raw: bool = True
) -> Model:
    state = state or random_state(shape)
    tables = [Table.from_float(name, state[TABLE_KEY.format(name)], "int8") for name in shape.tables.values()]
    head = {
        f"{layer}.{part}": state[f"{key}.{part}"]
        for layer, (key, _, _) in shape.layers().items()
        for part in ("weight", "bias")
    }
    return Model(tables, Definition(shape.inputs(raw), head=Head("dlrm", head)), threads)


def scores_in_float64(
    shape: Shape, state: Mapping[str, Floats], model: Model, dense: Floats, ids: Array, offsets: Array
) -> Array:
    pooled = pooled_in_float64(list(model.tbe.tables.values()), ids, offsets)
    x: Array = dense.astype(np.float64)
    for name, (key, _, outputs) in shape.layers().items():
        if name == "top.0":
            vectors = np.stack([x, *pooled], axis=1)
            x = np.hstack([x, (vectors @ vectors.transpose(0, 2, 1))[:, *np.triu_indices(shape.sparse + 1, 1)]])
        x = x @ state[f"{key}.weight"].T + state[f"{key}.bias"]
        x = np.maximum(x, 0) if outputs > 1 else 1 / (1 + np.exp(-x))
    return x.ravel()


def torchrec_model(shape: Shape, state: Mapping[str, Floats]) -> Any:
    """TorchRec's DLRM with int8 tables: model(dense, KeyedJaggedTensor) gives logits. Row counts follow `state`."""
    import torch
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.inference.modules import quantize_inference_model
    from torchrec.models.dlrm import DLRM

    configs = [
        EmbeddingBagConfig(len(state[TABLE_KEY.format(table)]), shape.dim, table, feature_names=[feature])
        for feature, table in shape.tables.items()
    ]
    model = DLRM(EmbeddingBagCollection(configs), shape.dense, list(shape.bottom), list(shape.top))
    model.load_state_dict({key: torch.from_numpy(value) for key, value in state.items()})
    return quantize_inference_model(model.eval().requires_grad_(False))


def torchrec_contenders(shape: Shape, state: Mapping[str, Floats], threads: int) -> dict[str, Contender]:
    import torch
    from torchrec import KeyedJaggedTensor
    from torchrec.fx import symbolic_trace

    torch.set_num_threads(threads)
    eager = torchrec_model(shape, state)

    def convert(dense: Floats, ids: Array, offsets: Array) -> list[Any]:
        values, bounds = torch.from_numpy(ids), torch.from_numpy(offsets)
        sparse = KeyedJaggedTensor(list(shape.tables), values, lengths=bounds.diff(), offsets=bounds)
        return [torch.from_numpy(dense), sparse.sync()]

    def contender(module: Any) -> Contender:
        return Contender(torch.inference_mode()(lambda *batch: module(*batch).sigmoid().ravel()), convert)

    # Tracing needs the order of the features, which the model learns from its first call.
    offsets = np.arange(shape.sparse + 1, dtype="i4")
    eager(*convert(np.zeros((1, shape.dense), "f4"), np.zeros(shape.sparse, "i4"), offsets))
    scripted = torch.jit.script(symbolic_trace(eager, leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"]))
    return {"peer eager": contender(eager), "peer TorchScript": contender(scripted)}
