"""The service by itself, with no transport."""

import asyncio
import contextlib
import threading

import numpy as np
import pytest

from cpu_tbe.graph import network
from cpu_tbe.live.interface import LiveSettings
from cpu_tbe.live.writer import open_live
from cpu_tbe_server.errors import Overloaded
from cpu_tbe_server.protocols.v2 import messages
from cpu_tbe_server.protocols.v2.layout import layout_for
from cpu_tbe_server.service.admission import RequestQueue
from cpu_tbe_server.service.inference import Inference
from cpu_tbe_server.service.loop_budget import LoopBudget
from cpu_tbe_server.service.merging import Merger
from cpu_tbe_server.service.query import Query
from cpu_tbe_server.service.request import Request
from cpu_tbe_server.service.service import Service
from cpu_tbe_server.service.settings import Limits, Settings
from tests.model.test_sequences import attention_model, expected
from tests.server.models import sample, tensor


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
            return await inference.reply(encode, result)

    with contextlib.closing(open_live(LiveSettings("ctr", roots["ctr"], tmp_path))) as live:
        np.testing.assert_allclose(asyncio.run(infer(Service({"ctr": live}, Settings()))), want["score"], atol=2e-6)
    assert [thread is threading.current_thread() for thread in threads] == [on_the_loop] * 2


def merged(queries):
    """Each query's result, and the sizes of the runs."""
    runs = []

    async def together():
        return await asyncio.gather(*map(Merger(runs.append).submit, queries), return_exceptions=True)

    return [found[0] if isinstance(found, tuple) else found for found in asyncio.run(together())], runs


def queries_of(model, requests, outputs):
    columns = [{"history": histories, "item": [len(history) % 50 for history in histories]} for histories in requests]
    return [Query(model, model.encode(given, None, outputs), outputs) for given in columns]


def test_merged_queries_of_several_lengths_each_get_their_rows_of_every_output():
    model, outputs = attention_model(length=None, outputs=("score", "candidate")), ("score", "candidate")
    requests = [[[1]], [[2, 3, 4], [5]], [[6, 7], [8, 9, 10], [11, 12]]]
    queries = queries_of(model, requests, outputs)
    for query in queries:
        query.prepare()
    results, runs = merged(queries)
    assert runs == [6]
    for histories, query, result in zip(requests, queries, results, strict=True):
        for name in outputs:
            want = [expected(history, len(history))[name] for history in histories]
            np.testing.assert_allclose(result.outputs[name], want, atol=1e-6)
            np.testing.assert_array_equal(result.outputs[name], query.run().outputs[name])

    (good, bad), runs = merged(queries_of(model, [[[1]], [[2], []]], outputs))
    assert good.outputs["score"] == results[0].outputs["score"] and "row 1: it has 0 values" in str(bad)


def test_queries_are_not_merged_into_a_batch_that_would_have_to_compile():
    queries = queries_of(attention_model(), [[[1, 2, 3]]] * 5, ("score",))
    queries[0].run()  # which compiles only what a lone sample needs
    assert merged(queries)[1] == [1] * 5


def test_requests_that_wait_for_the_compiler_hold_up_no_other(tmp_path, monkeypatch):
    attention_model(length=None, outputs=["score", "candidate"]).save(tmp_path / "1")
    may_compile, threads, compile_program = threading.Event(), set(), network.Program

    def held_up(*arguments):
        threads.add(threading.current_thread())
        assert may_compile.wait(60)
        return compile_program(*arguments)

    async def score(service, *lengths, outputs=("score", "candidate")):
        with contextlib.closing(Request(service, "predict", is_write=False)) as request:
            request.select_model("m", None)
            request.enter()
            try:
                inference = await Inference.start(request)
                (query,) = queries_of(inference.model, [[[1] * length for length in lengths]], outputs)
                return (await inference.run(query)).outputs["score"]
            finally:
                request.leave()

    async def scenario(service):
        waiting = [asyncio.ensure_future(score(service, 5, 4, outputs=("score",))) for _ in range(2)]
        await asyncio.sleep(0.05)
        assert len(await score(service, *range(1, 300))) == 299 and len(await score(service, *[3] * 30_000)) == 30_000
        with pytest.raises(Overloaded, match="to be compiled"):
            await score(service, 6, outputs=("score",))
        assert not any(task.done() for task in waiting)
        may_compile.set()
        for found in await asyncio.gather(*waiting):
            np.testing.assert_allclose(found, [expected([1] * n, n)["score"] for n in (5, 4)], atol=1e-6)

    with contextlib.closing(open_live(LiveSettings("m", tmp_path / "1", tmp_path / "state"))) as live:
        monkeypatch.setattr(network, "Program", held_up)
        try:
            asyncio.run(scenario(Service({"m": live}, Settings(limits=Limits(max_queue=2)))))
        finally:
            may_compile.set()
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("seconds_each", "max_wait", "admitted"),
    [
        ([0.0001] * 300, 0.5, 256),
        ([0.0099] * 300, 0.5, 38),
        ([1] * 300, 0.5, 32),
        ([60], 0.5, 256),
        ([1] * 300, 0, 256),
    ],
)
def test_the_queue_is_as_long_as_can_be_served_in_time(monkeypatch, seconds_each, max_wait, admitted):
    now, queue = 0, RequestQueue("reads", 256, max_wait)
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


def test_bulk_work_gets_one_turn_an_iteration_while_there_are_small_requests():
    async def started_in_each_iteration(with_small):
        budget, counts = LoopBudget(), []
        if with_small:
            assert budget.turn(1, bulk=False) is None
        turns = [budget.turn(500_000, bulk=True) for _ in range(30)]
        for _ in range(4):
            await asyncio.sleep(0)
            counts.append(sum(turn is None or turn.done() for turn in turns))
        return np.diff(counts).tolist()

    assert asyncio.run(started_in_each_iteration(True)) == [1, 1, 1]
    assert asyncio.run(started_in_each_iteration(False)) == [4, 4, 4]


def test_a_late_request_is_refused_only_if_another_was_meanwhile(monkeypatch):
    now, queue = 10, RequestQueue("reads", 1, 0.5)
    monkeypatch.setattr("cpu_tbe_server.service.admission.perf_counter", lambda: now)
    queue.enter()
    queue.check_wait(entered=1)
    with pytest.raises(Overloaded):
        queue.enter()
    queue.check_wait(entered=9.5)
    with pytest.raises(Overloaded, match="has waited"):
        queue.check_wait(entered=9.49)
    now = 20
    queue.check_wait(entered=11)


def test_each_iteration_of_the_loop_does_a_bounded_share_in_order():
    async def events():
        budget, seen = LoopBudget(), []

        async def work(number):
            if turn := budget.turn(4_000_000, bulk=False):
                await turn
            seen.append(number)

        everything = asyncio.gather(*map(work, range(50)))
        while not everything.done():
            seen.append("iteration")
            await asyncio.sleep(0)
        return seen

    seen = asyncio.run(events())
    assert [event for event in seen if event != "iteration"] == list(range(50))
    assert all("iteration" in seen[at : at + 4] for at in range(len(seen) - 4))
