"""Whole DLRMs, from row numbers and dense floats to scores, beside TorchRec's int8 model."""

import importlib.util
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cpu_tbe.bench import Run
from cpu_tbe.bench.cases import Distribution, make_ids
from cpu_tbe.bench.checks import pooled_in_float64, require_close
from cpu_tbe.bench.dlrm import Shape, our_model, random_state, torchrec_model
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import Contender, race, versus
from cpu_tbe.embedding.plan import checked_inputs
from cpu_tbe.model.batch import Batch
from cpu_tbe.model.model import SCORE, Model
from cpu_tbe.system.arrays import Array, Floats


def measure(shapes: Sequence[Shape], batches: Sequence[int], distribution: Distribution, run: Run) -> Report:
    report = Report(f"DLRM, ids to scores, int8 tables, {distribution} ids, {run.threads} thread(s)")
    with_peer = run.peer and importlib.util.find_spec("torchrec") is not None
    for shape in shapes:
        state = random_state(shape, run.seed)
        start = time.perf_counter()
        model = our_model(shape, state, run.threads)
        model.warm()
        seconds = time.perf_counter() - start
        contenders = {"us": _ours(model)} | (_theirs(shape, state, run.threads) if with_peer else {})
        for batch in batches:
            row = _measure_batch(shape, state, model, contenders, batch, distribution, run)
            report.rows.append(row | {"quantize and compile ms": seconds * 1e3})
    report.summarize("speedup")
    report.notes.append(
        "TorchRec: its quantized model in inference mode, the faster of eager and TorchScript, given a ready batch."
        if with_peer
        else "TorchRec was not run."
    )
    return report


def _ours(model: Model) -> Contender:
    features = tuple(range(len(model.tbe.features)))

    def score(dense: Floats, ids: Array, offsets: Array) -> Floats:
        batch = Batch(len(dense), features, None, *checked_inputs(ids, offsets, None), dense)
        return model.run(batch, [SCORE]).outputs[SCORE]

    return Contender(score)


def _theirs(shape: Shape, state: Mapping[str, Floats], threads: int) -> dict[str, Contender]:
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
    eager(
        *convert(
            np.zeros((1, shape.dense), "f4"), np.zeros(shape.sparse, "i4"), np.arange(shape.sparse + 1, dtype="i4")
        )
    )
    scripted = torch.jit.script(symbolic_trace(eager, leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"]))
    return {"peer eager": contender(eager), "peer TorchScript": contender(scripted)}


def _in_float64(shape: Shape, state: Mapping[str, Floats], dense: Floats, pooled: list[Array]) -> Array:
    x: Array = dense.astype(np.float64)
    for name, (key, _, outputs) in shape.layers().items():
        if name == "top.0":
            vectors = np.stack([x, *pooled], axis=1)
            x = np.hstack([x, (vectors @ vectors.transpose(0, 2, 1))[:, *np.triu_indices(shape.sparse + 1, 1)]])
        x = x @ state[f"{key}.weight"].T + state[f"{key}.bias"]
        x = np.maximum(x, 0) if outputs > 1 else 1 / (1 + np.exp(-x))
    return x.ravel()


def _measure_batch(
    shape: Shape,
    state: Mapping[str, Floats],
    model: Model,
    contenders: Mapping[str, Contender],
    batch: int,
    distribution: Distribution,
    run: Run,
) -> dict[str, Any]:
    rng, bags = np.random.default_rng(run.seed), shape.sparse * batch

    def make_input() -> tuple[Floats, Array, Array]:
        dense = rng.random((batch, shape.dense), np.float32)
        return dense, make_ids(shape.rows, distribution, bags, rng), np.arange(bags + 1, dtype=np.int32)

    dense, ids, offsets = sample = make_input()
    pooled = pooled_in_float64(list(model.tbe.tables.values()), ids, offsets, [batch] * shape.sparse)
    for name, contender in contenders.items():
        found = np.asarray(contender.call(*contender.convert(*sample)))
        require_close(name, found, _in_float64(shape, state, dense, pooled), 1e-5)
    timings = race(contenders, make_input, run.seconds)
    return {"case": f"{shape.name}, {shape.rows} rows a table, batch {batch}", **versus(timings, "TorchRec")}
