"""Raw candidates through `Client` and a real server, beside the same call on the `Model` itself."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
from typer import Option

from cpu_tbe import Model
from cpu_tbe.bench import SEED
from cpu_tbe.bench.dlrm import SHAPES, our_model
from cpu_tbe.bench.lab import Lab
from cpu_tbe.bench.options import Seconds
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import Contender, race, require_close

_SHAPE = SHAPES["small"]
_CANDIDATE_COLUMNS = 10  # where the others are in the context
_DISTINCT_INPUTS = 16

Columns = dict[str, list[Any]]


def _with_context(columns: Columns) -> tuple[Any, Any]:
    names = list(columns)
    shared, varying = names[:-_CANDIDATE_COLUMNS], names[-_CANDIDATE_COLUMNS:]
    return {name: columns[name] for name in varying}, {name: columns[name][0] for name in shared}


def _as_numpy(columns: Columns) -> tuple[Any, Any]:
    dense = {name: np.array(columns[name], np.float32) for name in _SHAPE.inputs().dense_columns}
    return dense | {name: np.array([int(text, 16) for text in columns[name]]) for name in _SHAPE.tables}, None


# Each case's kind of ids, and its columns and context.
_CASES: dict[str, tuple[str, Callable[[Columns], tuple[Any, Any]]]] = {
    "lists": ("hex", lambda columns: (columns, None)),
    "records": ("hex", lambda columns: (pa.table(columns).to_pylist(), None)),
    "an Arrow table": ("hex", lambda columns: (pa.table(columns), None)),
    "NumPy columns, with integer ids": ("int", _as_numpy),
    f"{_CANDIDATE_COLUMNS} lists and a context": ("hex", _with_context),
}


def client(
    candidates: Annotated[int, Option(min=1, max=65_536, help="In each request.")] = 500, seconds: Seconds = 2
) -> Report:
    """Raw columns through `Client` and a real server, beside the same call on the `Model`."""
    rng, hashed, config = np.random.default_rng(SEED), our_model(_SHAPE, threads=1), _SHAPE.inputs()
    drawn = [
        {name: rng.integers(1000, size=candidates).tolist() for name in config.dense_columns}
        | {name: [f"{id:08x}" for id in rng.integers(2**32, size=candidates)] for name in _SHAPE.tables}
        for _ in range(_DISTINCT_INPUTS)
    ]
    features = {name: msgspec.structs.replace(feature, ids="int") for name, feature in config.features.items()}
    definition = replace(hashed.definition, inputs=msgspec.structs.replace(config, features=features))
    models = {"hex": hashed, "int": Model(hashed.tbe.tables.values(), definition, 1)}
    report = Report(f"{candidates:,} raw candidates on the small synthetic DLRM", plotted="times the model's")
    with Lab(apart=True) as lab:
        clients = {ids: lab.serve(lab.save(ids, model)).client for ids, model in models.items()}
        for case, (ids, form) in _CASES.items():
            inputs, there, here = [form(columns) for columns in drawn], clients[ids].predict, models[ids].predict
            require_close("the client", there(*inputs[0]).predictions, here(*inputs[0]), 0)
            contenders = {"client": Contender(there), "model": Contender(here)}
            ours, alone = race(contenders, itertools.cycle(inputs).__next__, seconds).values()
            row = {"columns as": case, "Client p50 us": ours.p50 * 1e6, "Client p99 us": ours.p99 * 1e6}
            report.rows.append(row | {"Model p50 us": alone.p50 * 1e6, "times the model's": ours.p50 / alone.p50})
    return report
