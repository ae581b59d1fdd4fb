"""The server's gRPC on the small synthetic DLRM, beside MLServer's with TorchRec."""

import asyncio
import contextlib
import itertools
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import grpc
import numpy as np
import uvloop

from cpu_tbe.bench import SEED
from cpu_tbe.bench.checks import require_close
from cpu_tbe.bench.dlrm import SHAPES, our_model, random_state
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.serve import PEER, US, Tensors, draw_requests, start_mlserver
from cpu_tbe.bench.serve_load import HOST, SERVE, Throughput, free_port, running, separate_cores
from cpu_tbe.system.arrays import Array
from cpu_tbe_server.protocols.grpc.messages import MESSAGES, encode

_SHAPE, _NAME = SHAPES["small"], "dlrm"
_INFER = "/inference.GRPCInferenceService/ModelInfer"
_OPTIONS = [("grpc.enable_http_proxy", 0)]


def _request(arrays: Tensors, raw: bool) -> bytes:
    inputs = []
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
        command = [*SERVE, folder / _NAME, "--port", port, "--grpc-port", ports[US]]
        stack.enter_context(running(command, port, core))
        if mlserver:
            ports[PEER] = free_port()
            stack.enter_context(start_mlserver(mlserver, folder / "mlserver", free_port(), ports[PEER], core))
        for batch in (1, 100):
            forms, expected = draw_requests(model, state, batch, rng)
            for server, packed, raw in itertools.product(ports, forms, (True, False)):
                requests = cases[server, batch, packed, raw] = [_request(sample, raw) for sample in forms[packed]]
                require_close(server, _scores(ports[server], requests[0]), expected, 1e-5)
        found = defaultdict(list)

        async def in_turns() -> None:  # so that a drifting machine affects all alike
            for _, (case, requests) in itertools.product(range(rounds), cases.items()):
                found[case].append(await _load(ports[case[0]], requests, callers, seconds))

        uvloop.run(in_turns())
    return _report({case: Throughput.median(each) for case, each in found.items()}, callers)


def _report(results: dict[tuple[str, int, bool, bool], Throughput], callers: int) -> Report:
    report = Report(f"gRPC on the small synthetic DLRM: one worker on one core, {callers} callers")
    for (server, batch, packed, raw), result in results.items():
        name = f"{server}, batch {batch}, {'3 packed' if packed else '27'} tensors, {'raw' if raw else 'typed'}"
        row = {"case": name, **result.columns()}
        peers = [other.per_second for case, other in results.items() if case[:2] == (PEER, batch)]
        report.rows.append(row | ({"speedup": result.per_second / max(peers)} if peers and server == US else {}))
    has_peer = any(case[0] == PEER for case in results)
    report.notes.append(
        "speedup: over MLServer's fastest form at that batch size."
        if has_peer
        else "MLServer was not run; see --mlserver."
    )
    return report
