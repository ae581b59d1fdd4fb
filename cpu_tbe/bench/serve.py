"""The server on the small synthetic DLRM, over HTTP and gRPC, beside MLServer with TorchRec and an empty route."""

import asyncio
import itertools
import json
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import uvloop
from fastapi import FastAPI, Response
from typer import BadParameter, Option

import cpu_tbe
from cpu_tbe.bench import SEED, has
from cpu_tbe.bench.dlrm import SHAPES, our_model, random_state, scores_in_float64
from cpu_tbe.bench.lab import Lab
from cpu_tbe.bench.options import Rounds
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.serve_load import HOST, JSON_LENGTH, Request, Throughput, free_port, infer_request, wrk
from cpu_tbe.bench.serve_overload import measure_overload
from cpu_tbe.bench.serve_stress import NAME, WIDE, measure_stresses, wide_model
from cpu_tbe.bench.timing import in_turns, require_close
from cpu_tbe.system.arrays import Array, Floats

_SHAPE, _PACKED, _DISTINCT_REQUESTS = SHAPES["small"], "id_list_features", 32
_US, _PEER, _EMPTY = "cpu-tbe", "MLServer", "FastAPI"

MlServer = Annotated[Path | None, Option(exists=True, file_okay=False, help="A venv with MLServer and TorchRec.")]
Case = tuple[str, str, int, str]  # server, encoding, batch, layout of the tensors
Loads = dict[Case, Callable[[], Throughput]]


def empty_app() -> FastAPI:
    app = FastAPI()

    @app.post("/")
    async def empty() -> Response:
        return Response()

    return app


def _start_mlserver(lab: Lab, venv: Path, port: int, grpc_port: int) -> None:
    """At its best for one core: inference in the server's process, and no metrics, compression or access log."""
    ((folder := lab.folder / "mlserver") / "path").mkdir(parents=True)
    settings = {"host": HOST, "http_port": port, "grpc_port": grpc_port, "parallel_workers": 0, "debug": False}
    (folder / "settings.json").write_text(json.dumps(settings | {"metrics_endpoint": None, "gzip_enabled": False}))
    runtime = {"name": NAME, "implementation": "cpu_tbe.bench.serve_mlserver.TorchRecDlrm"}
    (folder / "model-settings.json").write_text(json.dumps(runtime))
    (folder / "path/cpu_tbe").symlink_to(Path(cpu_tbe.__file__).parent)  # our package, without its neighbours
    command = ["env", f"PYTHONPATH={folder / 'path'}", venv.absolute() / "bin/mlserver", "start", folder]
    lab.start(command, lambda _: Request(f"/v2/models/{NAME}/ready", method="GET").is_answered(port), cwd=folder)


def _tensors(layout: str, dense: Floats, ids: Array, _offsets: Array) -> dict[str, Array]:
    if layout == "3 packed":
        return {"dense": dense, f"{_PACKED}__values": ids, f"{_PACKED}__lengths": np.ones_like(ids)}
    return {"dense": dense} | dict(zip(_SHAPE.tables, np.split(ids, _SHAPE.sparse), strict=True))


def _loads(
    ports: Mapping[str, int], encoding: str, batch: int, encode: Any, scores: Callable[..., Array], load: Any
) -> Loads:
    """For each server and layout, a round of `load(port, requests)`. `scores(port, request)` is checked first."""
    state, rng, loads = random_state(_SHAPE), np.random.default_rng(SEED), Loads()
    drawn = [_SHAPE.draw(batch, "zipf", rng) for _ in range(_DISTINCT_REQUESTS)]
    expected = scores_in_float64(_SHAPE, state, our_model(_SHAPE, state), *drawn[0])
    for (server, port), layout in itertools.product(ports.items(), ("27", "3 packed")):
        requests = [encode(_tensors(layout, *each)) for each in drawn]
        require_close(server, scores(port, requests[0]), expected, 1e-5)
        loads[server, encoding, batch, layout] = partial(load, port, requests)
    return loads


def _report(title: str, loads: Loads, rounds: int) -> Report:
    results = in_turns(loads, rounds)
    how = "speedup: over MLServer's fastest form at that batch size."
    report = Report(title, [how if any(_PEER in case for case in loads) else "MLServer was not run; see --mlserver."])
    for (server, encoding, batch, layout), (rate, p50, p99) in results.items():
        name = f"{server}, {encoding}" + (f", batch {batch}, {layout} tensors" if layout else "")
        report.rows.append(row := {"case": name, "requests/s": rate, "p50 ms": p50 * 1e3, "p99 ms": p99 * 1e3})
        for other, column, scale in ((_PEER, "speedup", 1), (_EMPTY, "% of empty route", 100)):
            theirs = [figures[0] for case, figures in results.items() if (case[0], case[2]) == (other, batch)]
            if theirs and server == _US:
                row[column] = scale * rate / max(theirs)
    return report


def _http_scores(port: int, request: Request) -> Array:
    response = request.send(port).raise_for_status()
    if length := response.headers.get(JSON_LENGTH):
        return np.frombuffer(response.content[int(length) :], np.float32)
    return np.array(response.json()["outputs"][0]["data"])


def serve(
    mlserver: MlServer = None,
    connections: Annotated[int, Option(min=1, max=256, help="That wrk keeps busy.")] = 16,
    seconds: Annotated[int, Option(min=1, help="For each case in each round.")] = 2,
    rounds: Rounds = 3,
    overload_seconds: Annotated[float, Option(min=0, help="Of ten times the load; 0 skips it.")] = 8,
    stress_seconds: Annotated[float, Option(min=0, help="Of small requests beside each stress; 0 skips.")] = 10,
) -> Report:
    """Requests a second over HTTP, beside MLServer and an empty FastAPI route; then overload and stress. Needs wrk."""
    rng, load = np.random.default_rng(SEED), partial(wrk, connections=connections, seconds=seconds)
    with Lab(apart=True) as lab:
        ours, empty = lab.serve(lab.save(NAME, our_model(_SHAPE)), lab.save(WIDE, wide_model(rng))), free_port()
        command = [sys.executable, "-m", "uvicorn", "--factory", f"{__name__}:empty_app", "--port", empty]
        command += ["--host", HOST, "--no-access-log", "--no-proxy-headers", "--no-server-header"]
        lab.start(command, lambda _: Request("/").is_answered(empty))
        ports = {_US: ours.port}
        if mlserver:
            _start_mlserver(lab, mlserver, ports.setdefault(_PEER, free_port()), free_port())
        loads: Loads = {(_EMPTY, "empty route", 1, ""): partial(load, empty, [Request("/")])}
        for encoding, batch, servers in (("JSON", 1, ports), ("JSON", 100, ports), ("binary", 100, {_US: ours.port})):
            encode = partial(infer_request, NAME, binary=encoding == "binary")
            loads |= _loads(servers, encoding, batch, encode, _http_scores, load)
        report = _report(f"The small synthetic DLRM: one worker on one core, {connections} connections", loads, rounds)
        if overload_seconds:
            report.summary |= measure_overload(ours.port, ours.process.pid, connections, overload_seconds, rng)
        if stress_seconds:
            report.rows += measure_stresses(ours.port, ours.process.pid, stress_seconds)
    return report


def grpc(
    mlserver: MlServer = None,
    callers: Annotated[int, Option(min=1, max=256, help="Each with one call in progress.")] = 16,
    seconds: Annotated[float, Option(min=0.01, help="For each case in each round.")] = 1,
    rounds: Rounds = 3,
) -> Report:
    """Requests a second over gRPC, beside MLServer's. Needs the `grpc` extra."""
    if not has("grpc"):
        raise BadParameter("this benchmark needs gRPC, which the `grpc` extra installs")
    from cpu_tbe.bench import serve_grpc

    with Lab(apart=True) as lab, asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        ports, loads = {_US: free_port()}, Loads()
        lab.serve(lab.save(NAME, our_model(_SHAPE)), "--grpc-port", ports[_US])
        if mlserver:
            _start_mlserver(lab, mlserver, free_port(), ports.setdefault(_PEER, free_port()))

        def load(port: int, requests: list[bytes]) -> Throughput:
            return loop.run(serve_grpc.load(port, requests, callers, seconds))

        for batch, encoding in itertools.product((1, 100), ("raw", "typed")):
            encode = partial(serve_grpc.request, NAME, raw=encoding == "raw")
            loads |= _loads(ports, encoding, batch, encode, serve_grpc.scores, load)
        return _report(f"gRPC on the small synthetic DLRM: one worker on one core, {callers} callers", loads, rounds)
