"""The server on the small synthetic DLRM, beside MLServer with TorchRec and an empty FastAPI route."""

import asyncio
import contextlib
import json
import resource
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import uvloop
from fastapi import FastAPI, Response

import cpu_tbe
from cpu_tbe.bench import SEED
from cpu_tbe.bench.cases import make_ids
from cpu_tbe.bench.checks import pooled_in_float64, require_close
from cpu_tbe.bench.dlrm import SHAPES, our_model, random_state, scores_in_float64
from cpu_tbe.bench.memory import resident_megabytes
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.serve_load import (
    HOST,
    READY,
    Outcome,
    Request,
    Throughput,
    free_port,
    open_loop,
    running,
    separate_cores,
    wrk,
)
from cpu_tbe.system.arrays import Array, Floats

_SHAPE, _NAME = SHAPES["small"], "dlrm"
_JSON_LENGTH = "Inference-Header-Content-Length"
_DISTINCT_REQUESTS = 32
_CANDIDATES = 2000  # in an overload request, which must be dear enough for one core to send ten times too many
_HEALTH_CHECKS_PER_SECOND = 20
US, PEER, EMPTY = "cpu-tbe", "MLServer", "FastAPI"


def empty_app() -> FastAPI:
    app = FastAPI()

    @app.post("/")
    async def empty() -> Response:
        return Response()

    return app


@dataclass
class _Case:
    server: str
    encoding: str
    batch: int
    packed: bool
    requests: list[Request]
    rounds: list[Throughput] = field(default_factory=list)

    @property
    def result(self) -> Throughput:
        return Throughput(*np.median(self.rounds, axis=0).tolist())


def _infer_request(dense: Floats, ids: Array, binary: bool, packed: bool) -> Request:
    sparse = {"id_list_features__values": ids, "id_list_features__lengths": np.ones_like(ids)}
    arrays = {"dense": dense} | (
        sparse if packed else dict(zip(_SHAPE.tables, np.split(ids, _SHAPE.sparse), strict=True))
    )
    inputs = [
        {"name": name, "datatype": "FP32" if name == "dense" else "INT32", "shape": array.shape}
        | ({"parameters": {"binary_data_size": array.nbytes}} if binary else {"data": array.ravel().tolist()})
        for name, array in arrays.items()
    ]
    path, options = f"/v2/models/{_NAME}/infer", {"parameters": {"binary_data_output": True}} if binary else {}
    head = json.dumps({"inputs": inputs} | options, separators=(",", ":")).encode()
    if not binary:
        return Request(path, head)
    return Request(path, b"".join([head, *map(np.ndarray.tobytes, arrays.values())]), ((_JSON_LENGTH, str(len(head))),))


def _scores(request: Request, port: int) -> Array:
    response = request.send(port).raise_for_status()
    if length := response.headers.get(_JSON_LENGTH):
        return np.frombuffer(response.content[int(length) :], np.float32)
    return np.array(response.json()["outputs"][0]["data"])


def _start_mlserver(venv: Path, folder: Path, port: int, core: int) -> contextlib.AbstractContextManager[Any]:
    """At its best for one core: inference in the server's process, and no metrics, compression or access log."""
    folder.mkdir()
    settings = {"host": HOST, "http_port": port, "grpc_port": free_port(), "parallel_workers": 0, "debug": False}
    (folder / "settings.json").write_text(json.dumps(settings | {"metrics_endpoint": None, "gzip_enabled": False}))
    runtime = {"name": _NAME, "implementation": "cpu_tbe.bench.serve_mlserver.TorchRecDlrm"}
    (folder / "model-settings.json").write_text(json.dumps(runtime))
    (folder / "path").mkdir()
    (folder / "path/cpu_tbe").symlink_to(Path(cpu_tbe.__file__).parent)  # our package, without its neighbours
    command = ["env", f"PYTHONPATH={folder / 'path'}", venv.absolute() / "bin/mlserver", "start", folder]
    return running(command, port, core, Request(f"/v2/models/{_NAME}/ready", method="GET"), cwd=folder)


def measure(mlserver: Path | None, connections: int, seconds: int, rounds: int, overload_seconds: float) -> Report:
    state, rng = random_state(_SHAPE), np.random.default_rng(SEED)
    model = our_model(_SHAPE, state)
    with contextlib.ExitStack() as stack:
        folder, core = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack.enter_context(separate_cores())
        model.save(folder / _NAME)
        ports = {US: free_port()}
        command = [sys.executable, "-m", "cpu_tbe", "serve", folder / _NAME, "--port", ports[US]]
        ours = stack.enter_context(running(command, ports[US], core))
        ports[EMPTY] = free_port()
        command = [sys.executable, "-m", "uvicorn", "--factory", f"{__name__}:empty_app", "--port", ports[EMPTY]]
        command += ["--host", HOST, "--no-access-log", "--no-proxy-headers", "--no-server-header"]
        stack.enter_context(running(command, ports[EMPTY], core, Request("/")))
        if mlserver:
            ports[PEER] = free_port()
            stack.enter_context(_start_mlserver(mlserver, folder / "mlserver", ports[PEER], core))

        cases = [_Case(EMPTY, "empty route", 0, False, [Request("/")])]
        for encoding, batch in (("JSON", 1), ("JSON", 100), ("binary", 100)):
            samples = [
                (
                    rng.random((batch, _SHAPE.dense), np.float32),
                    make_ids(_SHAPE.rows, "zipf", _SHAPE.sparse * batch, rng),
                )
                for _ in range(_DISTINCT_REQUESTS)
            ]
            dense, ids = samples[0]
            pooled = pooled_in_float64(
                list(model.tbe.tables.values()), ids, np.arange(len(ids) + 1), [batch] * _SHAPE.sparse
            )
            for server in [US, PEER] if mlserver and encoding == "JSON" else [US]:
                for packed in (False, True):
                    requests = [_infer_request(*sample, encoding == "binary", packed) for sample in samples]
                    found = _scores(requests[0], ports[server])
                    require_close(server, found, scores_in_float64(_SHAPE, state, dense, pooled), 1e-5)
                    cases.append(_Case(server, encoding, batch, packed, requests))
        for _ in range(rounds):  # in turns, so that a drifting machine affects all alike
            for case in cases:
                case.rounds.append(wrk(ports[case.server], case.requests, connections, seconds))

        report = Report(f"Serving the small synthetic DLRM: one worker on one core, {connections} connections")
        report.rows = [_row(case, cases) for case in cases]
        if overload_seconds:
            report.summary |= _overload(ports[US], ours.pid, connections, overload_seconds, rng)
    report.notes.append(
        "speedup: over the faster of MLServer's two layouts, as JSON, at the same batch size."
        if mlserver
        else "MLServer was not run; see --mlserver."
    )
    return report


def _row(case: _Case, cases: Sequence[_Case]) -> dict[str, Any]:
    name, result = f"{case.server}, {case.encoding}", case.result
    if case.batch:
        name += f", batch {case.batch}, {'3 packed' if case.packed else '27'} tensors"
    row = {"case": name, "requests/s": result.per_second, "p50 ms": result.p50 * 1e3, "p99 ms": result.p99 * 1e3}
    if case.server == US:
        if peers := [other.result.per_second for other in cases if (other.server, other.batch) == (PEER, case.batch)]:
            row["speedup"] = result.per_second / max(peers)
        if case.batch == 1:
            row["% of empty route"] = 100 * result.per_second / cases[0].result.per_second
    return row


def _p99_ms(outcomes: Sequence[Outcome], start: float = 0, stop: float = np.inf) -> float | None:
    accepted = [outcome.latency for outcome in outcomes if outcome.status == 200 and start <= outcome.due < stop]
    return float(np.percentile(accepted, 99)) * 1e3 if accepted else None


def _overload(port: int, pid: int, connections: int, seconds: float, rng: np.random.Generator) -> dict[str, Any]:
    """Half load, ten times the load, and at once half load again, each sent on a schedule."""
    inputs = _SHAPE.inputs()
    context = dict.fromkeys(inputs.dense_columns, 1) | dict.fromkeys(list(inputs.features)[1:], "68fd1e64")
    content = {"instances": [{"C1": f"{id:08x}"} for id in rng.integers(2**32, size=_CANDIDATES)], "context": context}
    requests = [Request(f"/v1/models/{_NAME}:predict", json.dumps(content).encode())]
    capacity = wrk(port, requests, connections, 2).per_second
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def phases() -> dict[str, Any]:
        before = await open_loop(port, requests, capacity / 2, seconds / 4)
        memory = [resident_megabytes(pid)]
        flood = asyncio.gather(
            open_loop(port, requests, 10 * capacity, seconds),
            open_loop(port, [READY], _HEALTH_CHECKS_PER_SECOND, seconds),
        )
        for _ in range(2):
            await asyncio.sleep(seconds / 2)
            memory.append(resident_megabytes(pid))
        recovering = asyncio.ensure_future(open_loop(port, requests, capacity / 2, seconds / 2))
        (during, health), after = await flood, await recovering
        statuses = [outcome.status for outcome in (*before, *during, *after)]
        return {
            "capacity, requests/s": capacity,
            "p99 ms before, at half load": _p99_ms(before),
            "offered, requests/s": len(during) / seconds,
            "accepted, requests/s": sum(outcome.status == 200 for outcome in during) / seconds,
            "accepted p99 ms, first half": _p99_ms(during, 0, seconds / 2),
            "accepted p99 ms, second half": _p99_ms(during, seconds / 2),
            "replies other than 200 and 503": sum(status not in (200, 503) for status in statuses),
            "health p99 ms": _p99_ms(health),
            "failed health checks": sum(outcome.status != 200 for outcome in health),
            "resident MB before, halfway, at the end": ", ".join(f"{value:.0f}" for value in memory),
            "refused afterwards, at half load": sum(outcome.status != 200 for outcome in after),
            "p99 ms afterwards, first half": _p99_ms(after, 0, seconds / 4),
            "p99 ms afterwards, second half": _p99_ms(after, seconds / 4),
        }

    return {f"overload ({_CANDIDATES:,} candidates a request), {key}": v for key, v in uvloop.run(phases()).items()}
