"""Whole DLRMs: `Model.predict` on NumPy columns of row numbers and floats, beside TorchRec's int8 model."""

import importlib.util
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from cpu_tbe.bench import RunOptions
from cpu_tbe.bench.cases import Distribution
from cpu_tbe.bench.checks import require_close
from cpu_tbe.bench.dlrm import Shape, our_model, random_state, scores_in_float64, torchrec_model
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import Contender, race, versus
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import Array, Floats


def measure(shapes: Sequence[Shape], batches: Sequence[int], distribution: Distribution, run: RunOptions) -> Report:
    report = Report(f"DLRM, ids to scores, int8 tables, {distribution} ids, {run.threads} thread(s)")
    with_peer = run.peer and importlib.util.find_spec("torchrec") is not None
    for shape in shapes:
        report.rows += _measure_shape(shape, batches, distribution, run, with_peer)
    report.summarize("speedup")
    how = "TorchRec: its quantized model in inference mode, the faster of eager and TorchScript, given a ready batch."
    report.notes.append(how if with_peer else "TorchRec was not run.")
    return report


def _measure_shape(
    shape: Shape, batches: Sequence[int], distribution: Distribution, run: RunOptions, with_peer: bool
) -> Iterator[dict[str, Any]]:
    state, start = random_state(shape, run.seed), time.perf_counter()
    model = our_model(shape, state, run.threads, raw=False)
    model.warm()
    start_up = {"quantize and compile ms": (time.perf_counter() - start) * 1e3}
    contenders = {"us": _ours(model)} | (torchrec_contenders(shape, state, run.threads) if with_peer else {})

    for batch in batches:
        make = partial(shape.draw, batch, distribution, np.random.default_rng(run.seed))
        expected = scores_in_float64(shape, state, model, *(sample := make()))
        for name, contender in contenders.items():
            require_close(name, contender.result(*sample), expected, 1e-5)
        timings = versus(race(contenders, make, run.seconds), "TorchRec")
        yield {"case": f"{shape.name}, {shape.rows} rows a table, batch {batch}", **timings, **start_up}


def _ours(model: Model) -> Contender:
    names = model.definition.inputs.used_columns()

    def as_columns(dense: Floats, ids: Array, _offsets: Array) -> list[dict[str, Array]]:
        return [dict(zip(names, [*np.ascontiguousarray(dense.T), *ids.reshape(-1, len(dense))], strict=True))]

    return Contender(model.predict, as_columns)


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
