"""A PyTorch model with synthetic weights and inputs, ready to export.

Columns that start with "u" belong to the user, and are the same for all the candidates of one request.
"""

import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from cpu_tbe.bench.cases import make_ids
from cpu_tbe.system.arrays import Array


class Column(NamedTuple):
    rows: int  # of the table that its ids are for; 0 for floats
    shape: tuple[int, ...] = ()
    padding: Literal["left", "right"] | None = None  # where a history has its zeros


Columns = dict[str, Array]
Built = tuple[Any, dict[str, Column]]  # a module that takes {column: tensor}, and its columns


class Module(torch.nn.Module):  # type: ignore[misc]
    """PyTorch's, which the type checker does not see."""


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
    def __init__(self, build: Callable[[int], Built], rows: int, seed: int = 0) -> None:
        torch.manual_seed(seed)
        with quietly():
            self.module, self.columns = build(rows)
        with torch.no_grad():  # torch-rechub starts embeddings near zero, which would hide mistakes
            for part in self.module.eval().modules():
                if isinstance(part, torch.nn.Embedding):
                    part.weight.normal_(0, 0.15)
                elif isinstance(part, torch.nn.BatchNorm1d):
                    part.running_mean.normal_(0, 0.1)
                    part.running_var.uniform_(0.1, 0.4)

    def sample(self, batch: int, users: int, rng: np.random.Generator, ids: str = "uniform") -> Columns:
        """Each user has an equal run of the rows. A history's true length is uniform, from 1 to its whole width."""
        share, columns = rng.random((users, 1)), {}
        for name, (rows, shape, padding) in self.columns.items():
            size = (users if name[0] == "u" else batch, *shape)
            x = 1 + make_ids(rows - 1, ids, math.prod(size), rng).astype(np.int64) if rows else rng.random(size, "f4")
            x = x.reshape(size)
            if padding:
                x *= np.arange(shape[0])[:: 1 if padding == "right" else -1] <= share * shape[0]
            columns[name] = x.repeat(batch // len(x), 0)
        return columns

    def scores(self, columns: Columns) -> Array:
        """With one more row, as some models squeeze a batch of one away and then fail."""
        longer = (torch.from_numpy(np.concatenate([values, values[:1]])) for values in columns.values())
        with torch.no_grad():
            return np.asarray(_Positional(self.module, [*columns])(*longer))[:-1]


def with_context(columns: Columns) -> tuple[Columns, Columns]:
    """One user's rows, as candidates and a context."""
    user = {name: x[0] for name, x in columns.items() if name[0] == "u"}
    return {name: x for name, x in columns.items() if name not in user}, user


def export(module: Any, example: Columns, path: Path, dynamo: bool) -> None:
    """The whole model, tables included, by either of PyTorch's exporters. Every first axis may vary."""
    batch = len([*example.values()][-1])
    axes = {name: {0: "batch" if len(x) == batch else name + "_length"} for name, x in example.items()}
    shapes = {"dynamic_shapes": ((*axes.values(),),)} if dynamo else {"dynamic_axes": axes | {"score": {0: "batch"}}}
    arguments = _Positional(module, [*example]).eval(), tuple(map(torch.from_numpy, example.values())), path
    with quietly():
        torch.onnx.export(
            *arguments, input_names=[*axes], output_names=["score"], dynamo=dynamo, verbose=False, **shapes
        )


class _Positional(Module):
    def __init__(self, module: Any, names: list[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *values: Any) -> Any:
        result = self.module(dict(zip(self.names, values, strict=True)))
        return result[0] if isinstance(result, tuple) else result  # DIEN adds a loss
