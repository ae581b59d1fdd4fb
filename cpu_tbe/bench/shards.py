"""What sharding costs a request: a synthetic DLRM whole, in local shards, and in Ray actors."""

import contextlib
import dataclasses
import importlib.util
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from cpu_tbe.backends.choose import StoreOptions, open_store
from cpu_tbe.backends.sharding.actors import RayShards
from cpu_tbe.backends.sharding.planner import plan_layout
from cpu_tbe.backends.sharding.store import ShardedStore
from cpu_tbe.batch.on_ray import connected
from cpu_tbe.bench import RunOptions, dlrm
from cpu_tbe.bench.checks import require_close
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import Contender, race
from cpu_tbe.embedding.plan import NO_WEIGHTS
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.model import Model
from cpu_tbe.model.reshard import reshard
from cpu_tbe.snapshot.folder import read_verified
from cpu_tbe.snapshot.manifest import read_manifest
from cpu_tbe.system.arrays import Floats

REQUESTS = ((1, 1), (100, 1), (100, 20))  # samples, and ids in each bag
_CPU_CALLS = 100


def measure(
    ways: Sequence[str], shards: int, rows: int, on_ray: bool, address: str | None, folder: Path | None, run: RunOptions
) -> Report:
    shape = dataclasses.replace(dlrm.SHAPES["large"], rows=rows)
    on_ray = on_ray and importlib.util.find_spec("ray") is not None
    title = f"A request's lookup in {shards} shards: {shape.sparse} synthetic int8 tables, {rows:,} x {shape.dim}"
    report = Report(title, plotted="local p50 us")
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        dlrm.our_model(shape, dlrm.random_state(shape, run.seed)).save(root / "whole")
        whole = Model.load(root / "whole", threads=run.threads, verify=True)
        if on_ray:
            stack.enter_context(connected(address, None))
        for by in ways:
            reshard(root / "whole", root / by, plan_layout(read_manifest(root / "whole").tables, shards, by))
            models = {"whole": whole, "local": Model.load(root / by, threads=run.threads, verify=True)}
            actors = None
            if on_ray:
                store = open_store(root / by, read_manifest(root / by), StoreOptions(ray_address=address or "auto"))
                actors = cast(RayShards, cast(ShardedStore, store).shards)
                models["Ray"] = Model.open(store, read_verified, run.threads)
            for samples, bag in REQUESTS:
                make = partial(_request, shape, samples, bag, np.random.default_rng(run.seed))
                row = _measure_case(models, actors, make, run.seconds)
                report.rows.append({"case": f"{by}, {samples} x {bag} ids", **row})
    where = "on the given cluster" if address else "on this machine, over loopback"
    report.notes += [
        "A case is the way of sharding, then samples x uniform ids in each bag.",
        "Front CPU is that of all threads of the calling process; shard CPU is the sum over the actors' processes.",
        f"Ray ran {where}." if on_ray else "Ray was not measured.",
    ]
    return report


def _request(shape: dlrm.Shape, samples: int, bag: int, rng: np.random.Generator) -> tuple[Batch]:
    count, dense = shape.sparse * samples * bag, rng.random((samples, shape.dense), np.float32)
    ids, offsets = rng.integers(0, shape.rows, count), np.arange(0, count + 1, bag)
    return (Batch(samples, tuple(range(shape.sparse)), (), ids, offsets, NO_WEIGHTS, dense, tuple(range(shape.dense))),)


def _lookup(model: Model, batch: Batch) -> Floats:
    return np.hstack([*model.run(batch, embeddings=True).embeddings.values()])


def _measure_case(
    models: Mapping[str, Model], actors: RayShards | None, make: Callable[[], tuple[Batch]], seconds: float
) -> dict[str, Any]:
    whole, (batch,) = models["whole"], make()
    expected = _lookup(whole, batch)
    for name, model in models.items():
        require_close(name, _lookup(model, batch), expected, 1e-4)
    contenders = {name: Contender(partial(_lookup, models[name])) for name in reversed(list(models))}  # slowest first
    timings = race(contenders, make, seconds)
    row = {f"{name} p50 us": timings[name].p50 * 1e6 for name in models}
    if actors:
        batches = [make()[0] for _ in range(_CPU_CALLS)]
        theirs, ours = actors.cpu_seconds(), time.process_time()
        for batch in batches:
            _lookup(models["Ray"], batch)
        ours, theirs = time.process_time() - ours, actors.cpu_seconds() - theirs
        row["Ray p99 us"] = timings["Ray"].p99 * 1e6
        row |= {"front CPU us": ours / _CPU_CALLS * 1e6, "shard CPU us": theirs / _CPU_CALLS * 1e6}
    return row
