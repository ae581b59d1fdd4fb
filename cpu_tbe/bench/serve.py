"""The server on the small synthetic DLRM, beside MLServer with TorchRec and an empty FastAPI route."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI, Response

import cpu_tbe
from cpu_tbe.bench import SEED
from cpu_tbe.bench.checks import require_close
from cpu_tbe.bench.dlrm import SHAPES, our_model, random_state, scores_in_float64
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.serve_load import HOST, SERVE, Request, Throughput, free_port, running, separate_cores, wrk
from cpu_tbe.bench.serve_overload import measure_overload
from cpu_tbe.bench.serve_stress import NAME, WIDE, measure_stresses, wide_model
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import Array, Floats

_SHAPE, _NAME = SHAPES["small"], NAME
_JSON_LENGTH, _PACKED = "Inference-Header-Content-Length", "id_list_features"
_DISTINCT_REQUESTS = 32
US, PEER, EMPTY = "cpu-tbe", "MLServer", "FastAPI"
Tensors = dict[str, Array]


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
        return Throughput.median(self.rounds)


def draw_requests(
    model: Model, state: Mapping[str, Floats], batch: int, rng: np.random.Generator
) -> tuple[dict[bool, list[Tensors]], Array]:
    """The tensors of some requests, with their ids packed or not; and the scores that the first must get."""
    drawn = [_SHAPE.draw(batch, "zipf", rng) for _ in range(_DISTINCT_REQUESTS)]
    forms: dict[bool, list[Tensors]] = {False: [], True: []}
    for dense, ids, _ in drawn:
        forms[False].append({"dense": dense} | dict(zip(_SHAPE.tables, np.split(ids, _SHAPE.sparse), strict=True)))
        forms[True].append({"dense": dense, f"{_PACKED}__values": ids, f"{_PACKED}__lengths": np.ones_like(ids)})
    return forms, scores_in_float64(_SHAPE, state, model, *drawn[0])


def _infer_request(arrays: Tensors, binary: bool) -> Request:
    inputs = [
        {"name": name, "datatype": "FP32" if name == "dense" else "INT32", "shape": array.shape}
        | ({"parameters": {"binary_data_size": array.nbytes}} if binary else {"data": array.ravel().tolist()})
        for name, array in arrays.items()
    ]
    path = f"/v2/models/{_NAME}/infer"
    options = {"inputs_are": "transformed"} | ({"binary_data_output": True} if binary else {})
    head = json.dumps({"inputs": inputs, "parameters": options}, separators=(",", ":")).encode()
    if not binary:
        return Request(path, head)
    return Request(path, b"".join([head, *map(np.ndarray.tobytes, arrays.values())]), ((_JSON_LENGTH, str(len(head))),))


def _scores(request: Request, port: int) -> Array:
    response = request.send(port).raise_for_status()
    if length := response.headers.get(_JSON_LENGTH):
        return np.frombuffer(response.content[int(length) :], np.float32)
    return np.array(response.json()["outputs"][0]["data"])


def start_mlserver(
    venv: Path, folder: Path, port: int, grpc_port: int, core: int
) -> contextlib.AbstractContextManager[Any]:
    """At its best for one core: inference in the server's process, and no metrics, compression or access log."""
    folder.mkdir()
    settings = {"host": HOST, "http_port": port, "grpc_port": grpc_port, "parallel_workers": 0, "debug": False}
    (folder / "settings.json").write_text(json.dumps(settings | {"metrics_endpoint": None, "gzip_enabled": False}))
    runtime = {"name": _NAME, "implementation": "cpu_tbe.bench.serve_mlserver.TorchRecDlrm"}
    (folder / "model-settings.json").write_text(json.dumps(runtime))
    (folder / "path").mkdir()
    (folder / "path/cpu_tbe").symlink_to(Path(cpu_tbe.__file__).parent)  # our package, without its neighbours
    command = ["env", f"PYTHONPATH={folder / 'path'}", venv.absolute() / "bin/mlserver", "start", folder]
    return running(command, port, core, Request(f"/v2/models/{_NAME}/ready", method="GET"), cwd=folder)


def measure(
    mlserver: Path | None, connections: int, seconds: int, rounds: int, overload_seconds: float, stress_seconds: float
) -> Report:
    state, rng = random_state(_SHAPE), np.random.default_rng(SEED)
    model = our_model(_SHAPE, state)
    with contextlib.ExitStack() as stack:
        folder, core = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack.enter_context(separate_cores())
        model.save(folder / _NAME)
        wide_model(rng).save(folder / WIDE)
        ports = {US: free_port()}
        command = [*SERVE, folder / _NAME, folder / WIDE, "--port", ports[US]]
        ours = stack.enter_context(running(command, ports[US], core))
        ports[EMPTY] = free_port()
        command = [sys.executable, "-m", "uvicorn", "--factory", f"{__name__}:empty_app", "--port", ports[EMPTY]]
        command += ["--host", HOST, "--no-access-log", "--no-proxy-headers", "--no-server-header"]
        stack.enter_context(running(command, ports[EMPTY], core, Request("/")))
        if mlserver:
            ports[PEER] = free_port()
            stack.enter_context(start_mlserver(mlserver, folder / "mlserver", ports[PEER], free_port(), core))

        cases = [_Case(EMPTY, "empty route", 0, False, [Request("/")])]
        for encoding, batch in (("JSON", 1), ("JSON", 100), ("binary", 100)):
            forms, expected = draw_requests(model, state, batch, rng)
            for server in [US, PEER] if mlserver and encoding == "JSON" else [US]:
                for packed, samples in forms.items():
                    requests = [_infer_request(sample, encoding == "binary") for sample in samples]
                    require_close(server, _scores(requests[0], ports[server]), expected, 1e-5)
                    cases.append(_Case(server, encoding, batch, packed, requests))
        for _ in range(rounds):  # in turns, so that a drifting machine affects all alike
            for case in cases:
                case.rounds.append(wrk(ports[case.server], case.requests, connections, seconds))

        report = Report(f"Serving the small synthetic DLRM: one worker on one core, {connections} connections")
        report.rows = [_row(case, cases) for case in cases]
        if overload_seconds:
            report.summary |= measure_overload(ports[US], ours.pid, connections, overload_seconds, rng)
        if stress_seconds:
            report.rows += measure_stresses(ports[US], ours.pid, stress_seconds)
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
    row = {"case": name, **result.columns()}
    if case.server == US:
        if peers := [other.result.per_second for other in cases if (other.server, other.batch) == (PEER, case.batch)]:
            row["speedup"] = result.per_second / max(peers)
        if case.batch == 1:
            row["% of empty route"] = 100 * result.per_second / cases[0].result.per_second
    return row
