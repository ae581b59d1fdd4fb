"""What sharding costs a request: a synthetic DLRM whole, in local shards, and in Ray actors."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import partial
from typing import Annotated, Any, cast

import numpy as np
from typer import Option

from cpu_tbe import Model
from cpu_tbe.backends.choose import StoreOptions, open_store
from cpu_tbe.backends.sharding.actors import RayShards
from cpu_tbe.backends.sharding.planner import plan_layout
from cpu_tbe.backends.sharding.store import ShardedStore
from cpu_tbe.batch.on_ray import connected
from cpu_tbe.bench import SEED, dlrm, has
from cpu_tbe.bench.lab import Lab
from cpu_tbe.bench.options import Folder, Seconds, Seed
from cpu_tbe.bench.report import Report, Row
from cpu_tbe.bench.timing import Contender, race
from cpu_tbe.embedding.plan import NO_WEIGHTS
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.reshard import reshard
from cpu_tbe.snapshot.folder import read_verified
from cpu_tbe.snapshot.manifest import read_manifest
from cpu_tbe.system.arrays import Floats

REQUESTS = ((1, 1), (100, 1), (100, 20))  # samples, and ids in each bag
_CPU_CALLS = 100
Way = StrEnum("Way", ["auto", "table", "row", "column"])


def shards(
    shards: Annotated[int, Option(min=2, max=64, help="How many.")] = 2,
    by: Annotated[list[Way] | None, Option(help="Repeatable. Default: table, row and column.")] = None,
    rows: Annotated[int, Option(min=1, help="In each of the 26 tables.")] = 100_000,
    ray: Annotated[bool, Option(help="Also put the shards in Ray actors, if Ray is installed.")] = True,
    ray_address: Annotated[str | None, Option(help="Of a running cluster, whose nodes all see --folder.")] = None,
    folder: Folder = None,
    seconds: Seconds = 1.0,
    seed: Seed = SEED,
) -> Report:
    """The time and CPU that shards add to a request, in this process and in Ray actors."""
    shape, on_ray = dataclasses.replace(dlrm.SHAPES["large"], rows=rows), ray and has("ray")
    where = "on the given cluster" if ray_address else "on this machine, over loopback"
    notes = [
        "A case is the way of sharding, then samples x uniform ids in each bag.",
        "Front CPU is that of all threads of the calling process; shard CPU is the sum over the actors' processes.",
        f"Ray ran {where}." if on_ray else "Ray was not measured.",
    ]
    title = f"A request's lookup in {shards} shards: {shape.sparse} synthetic int8 tables, {rows:,} x {shape.dim}"
    report = Report(title, notes, plotted="local p50 us")
    with Lab(folder) as lab:
        source = lab.save("whole", dlrm.our_model(shape, dlrm.random_state(shape, seed)))
        whole = Model.load(source, threads=1)
        if on_ray:
            lab.enter_context(connected(ray_address, None))
        for way in dict.fromkeys(by or [Way.table, Way.row, Way.column]):
            reshard(source, split := lab.folder / way, plan_layout(read_manifest(source).tables, shards, way))
            models, actors = {"whole": whole, "local": Model.load(split, threads=1)}, None
            if on_ray:
                store = open_store(split, read_manifest(split), StoreOptions(ray_address=ray_address or "auto"))
                actors = cast(RayShards, cast(ShardedStore, store).shards)
                models["Ray"] = Model.open(store, read_verified, 1)
            for samples, bag in REQUESTS:
                make = partial(_request, shape, samples, bag, np.random.default_rng(seed))
                report.rows.append({"case": f"{way}, {samples} x {bag} ids"} | _measure(models, actors, make, seconds))
    return report


def _request(shape: dlrm.Shape, samples: int, bag: int, rng: np.random.Generator) -> tuple[Batch]:
    count, dense = shape.sparse * samples * bag, rng.random((samples, shape.dense), np.float32)
    ids, offsets = rng.integers(0, shape.rows, count), np.arange(0, count + 1, bag)
    return (Batch(samples, tuple(range(shape.sparse)), (), ids, offsets, NO_WEIGHTS, dense, tuple(range(shape.dense))),)


def _lookup(model: Model, batch: Batch) -> Floats:
    return np.hstack([*model.run(batch, embeddings=True).embeddings.values()])


def _measure(models: Mapping[str, Model], actors: RayShards | None, make: Callable[[], Any], seconds: float) -> Row:
    contenders = {name: Contender(partial(_lookup, models[name])) for name in reversed(list(models))}  # slowest first
    if actors:  # reading their clocks is an empty call to each
        contenders["empty Ray calls"] = Contender(lambda _: actors.cpu_seconds(), tolerance=np.inf)
    timings = race(contenders, make, seconds, contenders["whole"].call, 1e-4)
    row = {f"{name} p50 us": timing.p50 * 1e6 for name, timing in reversed(timings.items())}
    if actors:
        batches = [make()[0] for _ in range(_CPU_CALLS)]
        theirs, ours = actors.cpu_seconds(), time.process_time()
        for batch in batches:
            _lookup(models["Ray"], batch)
        ours, theirs = time.process_time() - ours, actors.cpu_seconds() - theirs
        row["Ray p99 us"] = timings["Ray"].p99 * 1e6
        row |= {"front CPU us": ours / _CPU_CALLS * 1e6, "shard CPU us": theirs / _CPU_CALLS * 1e6}
    return row
