"""The service by itself, with no transport."""

import asyncio
import contextlib
import threading

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe.live.interface import LiveSettings
from cpu_tbe.live.writer import open_live
from cpu_tbe_server.errors import Overloaded
from cpu_tbe_server.protocols.v2 import messages
from cpu_tbe_server.protocols.v2.layout import layout_for
from cpu_tbe_server.service.admission import LoopBudget, RequestQueue
from cpu_tbe_server.service.inference import Inference
from cpu_tbe_server.service.merging import Merger
from cpu_tbe_server.service.query import Query
from cpu_tbe_server.service.request import Request
from cpu_tbe_server.service.service import Service
from cpu_tbe_server.service.settings import Settings
from tests.server.models import T, plain, sample, tensor


@pytest.mark.parametrize(("size", "on_the_loop"), [(3, True), (20_000, False)])
def test_raw_tensors_are_answered_without_http_or_json(roots, tmp_path, size, on_the_loop):
    (inputs, want), threads = sample(0, size), []

    def parse(request, model):
        threads.append(threading.current_thread())
        described = [
            messages.InputTensor(
                name, tensor(name, array)["datatype"], array.shape, parameters=messages.InputParameters(array.nbytes)
            )
            for name, array in inputs.items()
        ]
        return layout_for(model, messages.InferRequest(described), request.limits).read(model, (), request.body)

    def encode(result):
        threads.append(threading.current_thread())
        return result.outputs["score"]

    async def infer(service):
        with contextlib.closing(Request(service, "infer", is_write=False)) as request:
            request.select_model("ctr", version="1")
            request.body = b"".join(array.tobytes() for array in inputs.values())
            inference = await Inference.start(request)
            result = await inference.run(await inference.parse(parse, request, inference.model))
            return await inference.encode(encode, result)

    with contextlib.closing(open_live(LiveSettings("ctr", roots["ctr"], tmp_path))) as live:
        np.testing.assert_allclose(asyncio.run(infer(Service({"ctr": live}, Settings()))), want["score"], atol=2e-6)
    assert [thread is threading.current_thread() for thread in threads] == [on_the_loop] * 2


def test_merged_queries_each_get_their_rows_of_every_output():
    class TwoOutputs(cpu_tbe.Model):
        def run(self, batch, outputs, embeddings):
            result = super().run(batch, embeddings=True)
            return result._replace(outputs={"vector": result.embeddings["t"], "first": result.embeddings["t"][:, 0]})

    model, runs, ids = TwoOutputs.from_tbe(plain().tbe), [], [[1], [2, 0], [0, 1, 1]]

    async def together():
        merger = Merger(runs.append)
        queries = [Query(model, model.encode({"t": rows}), ("vector", "first")) for rows in ids]
        return await asyncio.gather(*map(merger.submit, queries))

    for rows, (result, _) in zip(ids, asyncio.run(together()), strict=True):
        assert result.outputs["vector"].tolist() == T[rows].tolist()
        assert result.outputs["first"].tolist() == T[rows, 0].tolist()
    assert runs == [6]


@pytest.mark.parametrize(
    ("seconds_each", "max_wait", "admitted"),
    [
        ([0.0001] * 300, 0.5, 256),
        ([0.0099] * 300, 0.5, 51),
        ([1] * 300, 0.5, 32),
        ([60], 0.5, 256),
        ([1] * 300, 0, 256),
    ],
)
def test_the_queue_is_as_long_as_can_be_served_in_time(monkeypatch, seconds_each, max_wait, admitted):
    now, queue = 0, RequestQueue("reads", 256, 1, max_wait)
    monkeypatch.setattr("cpu_tbe_server.service.admission.perf_counter", lambda: now)
    for seconds in seconds_each:
        now += 5  # idle time does not count
        queue.enter()
        now += seconds
        queue.leave()
    for _ in range(admitted):
        queue.enter()
    with pytest.raises(Overloaded, match="--max-queue" if admitted == 256 else "--max-wait"):
        queue.enter()


def test_each_iteration_of_the_loop_does_a_bounded_share_in_order():
    async def events():
        budget, seen = LoopBudget(), []

        async def work(number):
            await budget.wait_to_spend(4_000_000)
            seen.append(number)

        everything = asyncio.gather(*map(work, range(50)))
        while not everything.done():
            seen.append("iteration")
            await asyncio.sleep(0)
        return seen

    seen = asyncio.run(events())
    assert [event for event in seen if event != "iteration"] == list(range(50))
    assert all("iteration" in seen[at : at + 4] for at in range(len(seen) - 4))
