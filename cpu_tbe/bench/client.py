"""Raw candidates through `Client` and a real server, beside the same call on the `Model` itself."""

import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from cpu_tbe.bench import SEED
from cpu_tbe.bench.checks import require_close
from cpu_tbe.bench.dlrm import SHAPES, our_model, random_state
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.serve_load import HOST, SERVE, free_port, running, separate_cores
from cpu_tbe.bench.timing import Contender, race
from cpu_tbe.client import Client
from cpu_tbe.model.model import Model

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


def _save_models(folder: Path) -> dict[str, Model]:
    model, inputs = our_model(_SHAPE, random_state(_SHAPE)), _SHAPE.inputs()
    for ids in ("hex", "int"):
        features = {name: msgspec.structs.replace(feature, ids=ids) for name, feature in inputs.features.items()}
        definition = replace(model.definition, inputs=msgspec.structs.replace(inputs, features=features))
        Model(model.tbe.tables.values(), definition).save(folder / ids)
    return {ids: Model.load(folder / ids, threads=1, verify=True) for ids in ("hex", "int")}


def measure(candidates: int, seconds: float) -> Report:
    rng = np.random.default_rng(SEED)
    drawn = [
        {name: rng.integers(1000, size=candidates).tolist() for name in _SHAPE.inputs().dense_columns}
        | {name: [f"{id:08x}" for id in rng.integers(2**32, size=candidates)] for name in _SHAPE.tables}
        for _ in range(_DISTINCT_INPUTS)
    ]
    report = Report(
        f"{candidates:,} raw candidates on the small synthetic DLRM, one caller", plotted="times the model's"
    )
    with contextlib.ExitStack() as stack:
        folder, core = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack.enter_context(separate_cores())
        models, port = _save_models(folder), free_port()
        command = [*SERVE, *(folder / ids for ids in models), "--port", port]
        stack.enter_context(running(command, port, core))
        for case, (ids, form) in _CASES.items():
            model, client = models[ids], stack.enter_context(Client(f"http://{HOST}:{port}", ids))
            inputs = [form(columns) for columns in drawn]
            require_close("the client", client.predict(*inputs[0]).predictions, model.predict(*inputs[0]), 0)
            contenders = {"client": Contender(client.predict), "model": Contender(model.predict)}
            timings = race(contenders, lambda: inputs[rng.integers(len(inputs))], seconds)  # noqa: B023
            ours, alone = timings["client"], timings["model"]
            row = {"columns as": case, "Client p50 us": ours.p50 * 1e6, "Client p99 us": ours.p99 * 1e6}
            report.rows.append(row | {"Model p50 us": alone.p50 * 1e6, "times the model's": ours.p50 / alone.p50})
    return report
