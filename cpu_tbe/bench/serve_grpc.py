"""Requests and load over gRPC. Needs the `grpc` extra."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import grpc
import numpy as np

from cpu_tbe.bench.serve_load import (
    HOST,
    Throughput,
)
from cpu_tbe.system.arrays import Array
from cpu_tbe_server.protocols.grpc.messages import MESSAGES, encode

_INFER = "/inference.GRPCInferenceService/ModelInfer"
_OPTIONS = [("grpc.enable_http_proxy", 0)]


def request(model: str, arrays: Mapping[str, Array], raw: bool, **parameters: str) -> bytes:
    inputs = []
    for name, array in arrays.items():
        datatype, field = ("FP32", "fp32_contents") if array.dtype.kind == "f" else ("INT32", "int_contents")
        contents = [] if raw else [encode("Contents", **{field: array.ravel().tolist()})]
        inputs.append(encode("InputTensor", name=name, datatype=datatype, shape=array.shape, contents=contents))
    values = [array.tobytes() for array in arrays.values()] if raw else []
    parameters["inputs_are"] = "transformed"
    said = [encode("Parameter", key=key, value={"string_param": text}) for key, text in parameters.items()]
    return encode("InferRequest", name=model, parameters=said, inputs=inputs, raw_input_contents=values)


@contextlib.contextmanager
def caller(port: int) -> Iterator[Callable[[bytes], Array]]:
    """Gives a function from a request to its scores."""
    with grpc.insecure_channel(f"{HOST}:{port}", _OPTIONS) as channel:
        yield partial(channel.unary_unary(_INFER, response_deserializer=_scores_in), timeout=60, wait_for_ready=True)


def scores(port: int, request: bytes) -> Array:
    with caller(port) as call:
        return call(request)


def _scores_in(reply: bytes) -> Array:
    if raw := MESSAGES["InferReply"].FromString(reply).raw_output_contents:
        return np.frombuffer(raw[0], np.float32)
    output = MESSAGES["InputTensor"].FromString(MESSAGES["InferRequest"].FromString(reply).inputs[0])  # the same fields
    return np.array(MESSAGES["Contents"].FromString(output.contents[0]).fp32_contents)


async def load(port: int, requests: Sequence[bytes], callers: int, seconds: float) -> Throughput:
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
