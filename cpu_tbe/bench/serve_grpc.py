"""The server's gRPC on the small synthetic DLRM, beside MLServer's with TorchRec."""

import asyncio
import contextlib
import itertools
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import uvloop

from cpu_tbe.bench import SEED
from cpu_tbe.bench.cases import make_ids
from cpu_tbe.bench.checks import pooled_in_float64, require_close
from cpu_tbe.bench.dlrm import SHAPES, our_model, random_state, scores_in_float64
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.serve import PEER, US, start_mlserver
from cpu_tbe.bench.serve_load import HOST, Throughput, free_port, running, separate_cores
from cpu_tbe.system.arrays import Array, Floats
from cpu_tbe_server.protocols.grpc.messages import MESSAGES, encode

_SHAPE, _NAME = SHAPES["small"], "dlrm"
_INFER = "/inference.GRPCInferenceService/ModelInfer"
_OPTIONS = [("grpc.enable_http_proxy", 0)]
_DISTINCT_REQUESTS = 32


def _request(dense: Floats, ids: Array, packed: bool, raw: bool) -> bytes:
    sparse = {"id_list_features__values": ids, "id_list_features__lengths": np.ones_like(ids)}
    by_feature = dict(zip(_SHAPE.tables, np.split(ids, _SHAPE.sparse), strict=True))
    arrays, inputs = {"dense": dense} | (sparse if packed else by_feature), []
    for name, array in arrays.items():
        datatype, field = ("FP32", "fp32_contents") if name == "dense" else ("INT32", "int_contents")
        contents = [] if raw else [encode("Contents", **{field: array.ravel().tolist()})]
        inputs.append(encode("InputTensor", name=name, datatype=datatype, shape=array.shape, contents=contents))
    values = [array.tobytes() for array in arrays.values()] if raw else []
    said = [encode("Parameter", key="inputs_are", value={"string_param": "transformed"})]
    return encode("InferRequest", name=_NAME, parameters=said, inputs=inputs, raw_input_contents=values)


def _scores(port: int, request: bytes) -> Array:
    with grpc.insecure_channel(f"{HOST}:{port}", _OPTIONS) as channel:
        reply = channel.unary_unary(_INFER)(request, timeout=60, wait_for_ready=True)
    if raw := MESSAGES["InferReply"].FromString(reply).raw_output_contents:
        return np.frombuffer(raw[0], np.float32)
    output = MESSAGES["InputTensor"].FromString(MESSAGES["InferRequest"].FromString(reply).inputs[0])  # the same fields
    return np.array(MESSAGES["Contents"].FromString(output.contents[0]).fp32_contents)


async def _load(port: int, requests: Sequence[bytes], callers: int, seconds: float) -> Throughput:
    """Each caller sends its next request as soon as the last is answered. A refusal raises."""
    async with grpc.aio.insecure_channel(f"{HOST}:{port}", _OPTIONS) as channel:
        call, following, latencies = channel.unary_unary(_INFER), itertools.cycle(requests), list[float]()
        await call(requests[0])
        start = time.perf_counter()

        async def caller() -> None:
            while (sent := time.perf_counter()) < start + seconds:
                await call(next(following))
                latencies.append(time.perf_counter() - sent)

        await asyncio.gather(*(caller() for _ in range(callers)))
        return Throughput(len(latencies) / (time.perf_counter() - start), *np.percentile(latencies, [50, 99]).tolist())


def measure(mlserver: Path | None, callers: int, seconds: float, rounds: int) -> Report:
    state, rng = random_state(_SHAPE), np.random.default_rng(SEED)
    model, cases = our_model(_SHAPE, state), {}
    with contextlib.ExitStack() as stack:
        folder, core = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack.enter_context(separate_cores())
        model.save(folder / _NAME)
        ports, port = {US: free_port()}, free_port()
        command = [sys.executable, "-m", "cpu_tbe", "serve", folder / _NAME, "--port", port, "--grpc-port", ports[US]]
        stack.enter_context(running(command, port, core))
        if mlserver:
            ports[PEER] = free_port()
            stack.enter_context(start_mlserver(mlserver, folder / "mlserver", free_port(), ports[PEER], core))
        for batch in (1, 100):
            samples = [
                (
                    rng.random((batch, _SHAPE.dense), np.float32),
                    make_ids(_SHAPE.rows, "zipf", _SHAPE.sparse * batch, rng),
                )
                for _ in range(_DISTINCT_REQUESTS)
            ]
            (dense, ids), tables = samples[0], list(model.tbe.tables.values())
            pooled = pooled_in_float64(tables, ids, np.arange(len(ids) + 1), [batch] * _SHAPE.sparse)
            for server, packed, raw in itertools.product(ports, (False, True), (True, False)):
                requests = cases[server, batch, packed, raw] = [_request(*sample, packed, raw) for sample in samples]
                require_close(
                    server, _scores(ports[server], requests[0]), scores_in_float64(_SHAPE, state, dense, pooled), 1e-5
                )
        found = defaultdict(list)

        async def in_turns() -> None:  # so that a drifting machine affects all alike
            for _, (case, requests) in itertools.product(range(rounds), cases.items()):
                found[case].append(await _load(ports[case[0]], requests, callers, seconds))

        uvloop.run(in_turns())
    return _report({case: Throughput(*np.median(each, axis=0).tolist()) for case, each in found.items()}, callers)


def _report(results: dict[tuple[str, int, bool, bool], Throughput], callers: int) -> Report:
    report = Report(f"gRPC on the small synthetic DLRM: one worker on one core, {callers} callers")
    for (server, batch, packed, raw), result in results.items():
        name = f"{server}, batch {batch}, {'3 packed' if packed else '27'} tensors, {'raw' if raw else 'typed'}"
        row: dict[str, Any] = {"case": name, "requests/s": result.per_second}
        row |= {"p50 ms": result.p50 * 1e3, "p99 ms": result.p99 * 1e3}
        peers = [other.per_second for case, other in results.items() if case[:2] == (PEER, batch)]
        report.rows.append(row | ({"speedup": result.per_second / max(peers)} if peers and server == US else {}))
    has_peer = any(case[0] == PEER for case in results)
    report.notes.append(
        "speedup: over MLServer's fastest form at that batch size."
        if has_peer
        else "MLServer was not run; see --mlserver."
    )
    return report
