"""What careless and slow callers do to a server, and the latency of small requests meanwhile.

Each kind runs in a process of its own at the lowest priority, so that it does not hold up the small requests' sender.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from subprocess import PIPE

import numpy as np
import uvloop

from cpu_tbe import Model, Table
from cpu_tbe.bench import CannotMeasure
from cpu_tbe.bench.dlrm import SHAPES
from cpu_tbe.bench.memory import reset_peak, resident_peak_megabytes
from cpu_tbe.bench.report import Row
from cpu_tbe.bench.serve_load import (
    HOST,
    Outcome,
    ask,
    json_request,
    open_loop,
    p99_ms,
)
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig

NAME, WIDE = "dlrm", "wide"
_PREDICT, _MAX_BATCH, _WIDE_TABLES = f"/v1/models/{NAME}:predict", 65_536, 150
_INPUTS = SHAPES["small"].inputs()
_INSTANCE = dict.fromkeys(_INPUTS.dense_columns, 1) | dict.fromkeys(_INPUTS.features, "68fd1e64")
_SMALL_PER_SECOND, _SMALL_CONNECTIONS, _SETTLING_SECONDS = 200, 16, 0.2
Round = Callable[[int], Awaitable[object]]  # takes the port


def wide_model(rng: np.random.Generator) -> Model:
    tables = [Table.from_float(f"t{n}", rng.normal(0, 0.1, (100, 64)), "fp32") for n in range(_WIDE_TABLES)]
    inputs = InputConfig(features={table.name: FeatureConfig(table=table.name) for table in tables})
    weights = {"mlp.0.weight": rng.normal(0, 0.1, (1, 64 * _WIDE_TABLES)), "mlp.0.bias": np.zeros(1)}
    tensors = {name: array.astype(np.float32) for name, array in weights.items()}
    return Model(
        tables, Definition(inputs, head=Head("mlp", tensors, {"activation": "none", "inputs": [*inputs.features]}))
    )


def _crowd(wires: Sequence[Sequence[bytes | memoryview]], reads: bool, seconds: float) -> Round:
    """Each sends its pieces, and stays for so long."""

    async def caller(port: int, pieces: Sequence[bytes | memoryview]) -> None:
        reader, writer = await asyncio.open_connection(HOST, port)
        with contextlib.suppress(OSError, TimeoutError), contextlib.closing(writer):
            async with asyncio.timeout(seconds):
                for piece in pieces:
                    writer.write(piece)
                    await writer.drain()
                while reads and await reader.read(1 << 20):
                    pass
                await asyncio.sleep(seconds)
        writer.transport.abort()

    return lambda port: asyncio.gather(*(caller(port, pieces) for pieces in wires))


def _stalled_uploads() -> Round:
    zeros, wires = memoryview(bytes(1 << 20)), list[list[bytes | memoryview]]()
    for size in np.geomspace(60 << 20, 500, 18).astype(int).repeat(12).tolist():
        head = b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (_PREDICT.encode(), size)
        wires.append([head, *(zeros[: size - 1 - at] for at in range(0, size - 1, len(zeros)))])
    return _crowd(wires, reads=False, seconds=20)


def _unread_replies() -> Round:
    content = {"instances": [{"C1": "1"}] * 1500, "context": dict.fromkeys([*_INPUTS.features][1:], "1")}
    return _crowd([[json_request(f"/v1/models/{NAME}:lookup", content).wire()]] * 100, reads=False, seconds=20)


def _header_floods() -> Round:
    return _crowd([[b"GET /v2 HTTP/1.1\r\n" + b"a:b\r\n" * 12_500]] * 500, reads=True, seconds=1)


def _pipelines() -> Round:
    return _crowd([[json_request(_PREDICT, {"instances": [_INSTANCE]}).wire() * 1000]] * 100, reads=True, seconds=20)


def _one_after_another(path: str, content: object, statuses: Sequence[int] = (200,)) -> Round:
    wire = json_request(path, content).wire()

    async def send(port: int) -> None:
        if (status := await ask(port, wire)) not in statuses:
            raise CannotMeasure(f"a large request to {path} got the status {status}")

    return send


def _wide_context() -> Round:
    context = {f"t{number}": 1 for number in range(1, _WIDE_TABLES)}
    return _one_after_another(
        f"/v1/models/{WIDE}:predict", {"instances": [{"t0": 10}] * _MAX_BATCH, "context": context}
    )


STRESSES: dict[str, Callable[[], Round]] = {
    "216 uploads that stop a byte short": _stalled_uploads,
    "100 unread replies of 12 MB": _unread_replies,
    "500 floods of 12,500 headers": _header_floods,
    "100 pipelines of 1,000 requests": _pipelines,
    "3 million unknown keys": lambda: _one_after_another(
        _PREDICT, {"instances": [{f"k{number}": 1 for number in range(3_000_000)}]}, (400, 413)
    ),
    "a batch of 65,536": lambda: _one_after_another(_PREDICT, {"instances": [_INSTANCE] * _MAX_BATCH}),
    "the same, its keys in two orders": lambda: _one_after_another(
        _PREDICT, {"instances": [_INSTANCE, dict(reversed(_INSTANCE.items()))] * (_MAX_BATCH // 2)}
    ),
    "65,536 candidates, 149 tables in context": _wide_context,
}


@contextlib.contextmanager
def _prepared(name: str, port: int) -> Iterator[Callable[[], None]]:
    """Yields the function that starts the stress."""
    with subprocess.Popen([sys.executable, "-m", __name__, name, str(port)], stdin=PIPE, stdout=PIPE) as stress:
        try:
            assert stress.stdin and stress.stdout
            stress.stdout.readline()
            yield stress.stdin.close
            if stress.poll() is not None:
                raise CannotMeasure(f"the load of {name} failed; its error is above")
        finally:
            stress.kill()


def measure_stresses(port: int, pid: int, seconds: float) -> list[Row]:
    """For a server that has the small DLRM as `NAME` and `wide_model` as `WIDE`."""
    small = [json_request(_PREDICT, {"instances": [_INSTANCE]})]
    uvloop.run(open_loop(port, small, _SMALL_PER_SECOND, 0.5))
    rows: list[Row] = []

    async def small_requests(start_stress: Callable[[], object]) -> list[Outcome]:
        asyncio.get_running_loop().call_later(_SETTLING_SECONDS, start_stress)
        return await open_loop(port, small, _SMALL_PER_SECOND, seconds, _SETTLING_SECONDS, _SMALL_CONNECTIONS)

    for name in [None, *STRESSES]:
        reset_peak(pid)
        with _prepared(name, port) if name else contextlib.nullcontext(lambda: None) as start:
            outcomes = uvloop.run(small_requests(start))
        p99 = p99_ms(outcomes)
        row: Row = {"case": f"small requests, beside {name or 'nothing'}", "p99 ms": p99}
        row["refused"] = sum(outcome.status != 200 for outcome in outcomes)
        row["p99 over idle"] = p99 / rows[0]["p99 ms"] if rows and p99 else None
        rows.append(row | {"peak MB": resident_peak_megabytes(pid)})
        # The server finishes what the stress left behind.
        uvloop.run(ask(port, json_request(_PREDICT, {"instances": [_INSTANCE] * 5000}).wire()))
    return rows


async def _repeat(name: str, port: int) -> None:
    one_round = STRESSES[name]()
    os.nice(19)
    print("ready", flush=True)
    sys.stdin.read()
    while True:
        await one_round(port)


if __name__ == "__main__":
    uvloop.run(_repeat(sys.argv[1], int(sys.argv[2])))
