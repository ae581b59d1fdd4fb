"""Imported models through each interface that users call, beside `Model.predict` on the same requests."""

import http.client
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from typer import BadParameter

from cpu_tbe.batch.job import Job, JobOptions
from cpu_tbe.batch.local import run_locally
from cpu_tbe.bench import has
from cpu_tbe.bench.lab import Lab
from cpu_tbe.bench.options import Run, Zoo
from cpu_tbe.bench.report import Report, Row
from cpu_tbe.bench.serve_load import HOST, free_port, json_request
from cpu_tbe.bench.timing import Contender, race, require_close
from cpu_tbe.system.arrays import Array

if TYPE_CHECKING:
    from cpu_tbe.bench.zoo_race import Imported

_MOST_ROWS = 100_000  # in a file
_TOLERANCE = 1e-3  # a score may differ a little when its user's part is computed apart


def interfaces(run: Run, zoo: Zoo) -> Report:
    """Today's models through `:predict`, `Client`, gRPC and `cpu-tbe score`, beside `Model.predict`."""
    if not has("torch_rechub", "grpc"):
        raise BadParameter("this benchmark needs torch-rechub, and the `torch` and `grpc` extras")
    from cpu_tbe.bench.zoo_race import Imported, models_of

    notes = [
        "Each figure is a time over `Model.predict`'s, for one caller. JSON and gRPC requests are encoded beforehand.",
        "A file is Parquet, in which neighbouring rows repeat their user. Loading the model is not timed.",
        "Two callers: the time for a call when two threads call `Model.predict`, each for other users. 0.5 is ideal.",
    ]
    report = Report(f"Interfaces: int8 tables, {zoo.layers} layers, {run.threads} thread(s)", notes, plotted="JSON")
    for name in models_of(zoo, "modern"):
        with Lab() as lab:
            report.rows += _measure(Imported(name, zoo, run, lab.folder), lab, run)
    return report


def _measure(imported: "Imported", lab: Lab, run: Run) -> Iterator[Row]:
    from cpu_tbe.bench import serve_grpc

    name, model, grpc_port = imported.name, imported.model, free_port()
    server = lab.serve(imported.snapshot.parent, "--threads", run.threads, "--grpc-port", grpc_port)
    infer, connection = lab.enter_context(serve_grpc.caller(grpc_port)), http.client.HTTPConnection(HOST, server.port)
    lab.callback(connection.close)

    def as_json(users: int, columns: dict[str, Array]) -> list[Any]:
        connection.close()  # the server drops an idle one; the turn's first call, which is not timed, opens another
        parts = ({key: x.tolist() for key, x in part.items()} for part in imported.arguments(users, columns))
        return [json_request(f"/v1/models/{name}:predict", dict(zip(("inputs", "context"), parts, strict=False)))]

    def post(request: Any) -> Any:
        connection.request("POST", request.path, request.body, dict(request.headers))
        return json.load(connection.getresponse())["outputs"]

    def as_tensors(users: int, columns: dict[str, Array]) -> list[bytes]:
        candidates, context, *_ = *imported.arguments(users, columns), {}
        used = candidates | {key: columns[key][:1] for key in context}
        tensors = {key: x.astype(np.int32) if x.dtype.kind == "i" else x for key, x in used.items()}
        return [serve_grpc.request(name, tensors, raw=True, context=",".join(context))]

    for request, (batch, users) in imported.requests().items():
        library = Contender(model.predict, partial(imported.arguments, users))
        contenders = {
            "library": library,
            "JSON": Contender(post, partial(as_json, users)),
            "Client": replace(library, call=lambda *given: server.client.predict(*given).predictions),
            "gRPC": Contender(infer, partial(as_tensors, users)),
            "two callers": replace(library, callers=2),
        }
        timings = race(contenders, partial(imported.draw, batch, users), run.seconds, library.result, _TOLERANCE)
        alone = timings.pop("library").p50
        row = {"case": f"{name}, {request}", "Model.predict us": alone * 1e6}
        count = max(2, min(int(2 * run.seconds / alone), _MOST_ROWS // batch))
        row["file"] = _file_seconds(imported, lab.folder / request, batch, users, count) / alone
        yield row | {interface: timing.p50 / alone for interface, timing in timings.items()}


def _file_seconds(imported: "Imported", folder: Path, batch: int, users: int, count: int) -> float:
    """For each of `count` requests. The clock starts after a small first file, for which the model is made ready."""
    (folder / "rows").mkdir(parents=True)
    for number, size in enumerate((2, count)):
        (columns,) = imported.arguments(_MOST_ROWS, *imported.draw(batch * size, users * size))
        table = pa.table({name: x if x.ndim == 1 else list(x) for name, x in columns.items()})
        pq.write_table(table, folder / f"rows/{number}.parquet")
    job, times = Job(JobOptions(imported.snapshot, str(folder / "rows"), str(folder / "scores.parquet"))), {}
    job.run(partial(run_locally, threads=1), lambda _, rows: times.update({rows: time.perf_counter()}))
    seconds, found = time.perf_counter() - times[2 * batch], pq.read_table(folder / "scores.parquet")[0][-batch:]
    expected = imported.model.predict({name: x[-batch:] for name, x in columns.items()})
    require_close("the file", np.asarray(found), expected, _TOLERANCE)
    return float(seconds / count)
