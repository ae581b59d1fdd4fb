"""The Open Inference Protocol over gRPC, called by tritonclient and by its generated code."""

import asyncio
import queue
import shutil
import socket
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_asyncio
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import cpu_tbe
from cpu_tbe_server.errors import TooLarge
from cpu_tbe_server.protocols.grpc.messages import decode
from cpu_tbe_server.service.settings import Limits
from cpu_tbe_server.supervisor.with_grpc import hold_port
from tests.server.models import T, assert_outputs, grpc_request, imported_sample, sample
from tests.server.test_operations import metric, paused
from tests.serving import serving

INFER, Status = "/inference.GRPCInferenceService/ModelInfer", grpc.StatusCode
OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),
]


def connect(server, **options):
    return triton.InferenceServerClient(server.grpc_address, channel_args=OPTIONS, **options)


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc_address, OPTIONS) as channel:
        yield channel


def tensors(inputs):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in inputs.items()
    ]


def refusal(call, *arguments, **options):
    """Its status, our code, and its text."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, timeout=60, **options)
    return caught.value.code(), dict(caught.value.trailing_metadata()).get("cpu-tbe-code"), caught.value.details()


@pytest.mark.parametrize(("size", "compression"), [(0, None), (1, "gzip"), (37, "deflate"), (37, None), (20_000, None)])
def test_scores_and_embeddings(client, size, compression):
    inputs, want = sample(size, size)
    result = client.infer(
        "ctr", tensors(inputs), request_id="a", compression_algorithm=compression, priority=1, timeout=5
    )
    np.testing.assert_allclose(result.as_numpy("score"), want["score"], atol=2e-6)
    reply = result.get_response(as_json=True)
    assert (reply["id"], reply["model_version"], reply["parameters"]) == ("a", "1", {"revision": {"int64_param": "0"}})
    result = client.infer("ctr", tensors(inputs), "1", list(map(triton.InferRequestedOutput, want)))
    assert_outputs({name: result.as_numpy(name) for name in want}, want)


def test_repeated_shapes_never_repeat_values(client):
    for ids in ([0, 1], [1, 0], [2, 2]):
        assert client.infer("plain", tensors({"t": np.array(ids)})).as_numpy("t").tolist() == T[ids].tolist()


@pytest.mark.parametrize("raw", [True, False])
def test_an_imported_model_takes_raw_and_typed_contents(channel, raw):
    (columns, want), stub = imported_sample([4] * 3), service_pb2_grpc.GRPCInferenceServiceStub(channel)
    for dtype in ("i1", "u2", "i4", "i8", "u8"):
        columns |= {"item": columns["item"].astype(dtype), "price": columns["price"].astype("f8")}
        result = triton.InferResult(stub.ModelInfer(grpc_request("imported", columns, raw)))
        assert_outputs({output.name: result.as_numpy(output.name) for output in result.get_response().outputs}, want)


def test_async_calls_and_streams(server, client):
    (inputs, want), replies = sample(1, 3), queue.Queue()
    client.async_infer("ctr", tensors(inputs), lambda result, error: replies.put(result))
    np.testing.assert_allclose(replies.get(timeout=60).as_numpy("score"), want["score"], atol=2e-6)
    client.start_stream(lambda result, error: replies.put(error or result))
    for model in ("ctr", "other", "ctr"):
        client.async_stream_infer(model, tensors(inputs))
    first, refused, last = (replies.get(timeout=60) for _ in range(3))
    assert "unknown model 'other'" in str(refused)

    async def ask():
        async with triton_asyncio.InferenceServerClient(server.grpc_address, channel_args=OPTIONS) as other:
            return await asyncio.gather(*(other.infer("ctr", tensors(inputs)) for _ in range(20)))

    for result in (first, last, *asyncio.run(ask())):
        np.testing.assert_allclose(result.as_numpy("score"), want["score"], atol=2e-6)


def test_metadata_repository_and_statistics_are_those_of_http(client, channel, http):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("ctr", "1")
    assert not client.is_model_ready("ctr", "2") and not client.is_model_ready("other")
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    assert check(b"") == check(b"\n\x1einference.GRPCInferenceService") == b"\x08\x01"
    with pytest.raises(grpc.RpcError) as refusal:
        check(b"\n\x05other")
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
    assert client.get_server_metadata(as_json=True) == http.get("/v2").json()
    metadata, config = client.get_model_metadata("imported"), client.get_model_config("imported").config
    for side, configs in (("inputs", config.input), ("outputs", config.output)):
        want = [tuple(tensor.values()) for tensor in http.get("/v2/models/imported").json()[side]]
        assert [(t.name, t.datatype, list(t.shape)) for t in getattr(metadata, side)] == want
        assert [(t.name, triton.model_config_pb2.DataType.Name(t.data_type)[5:], list(t.dims)) for t in configs] == want
    assert {"name": "ctr", "version": "1", "state": "READY"} in client.get_model_repository_index(as_json=True)[
        "models"
    ]
    client.load_model("edit")
    with pytest.raises(InferenceServerException, match=r"UNIMPLEMENTED.*no parameter"):
        client.load_model("edit", config="{}")
    with pytest.raises(InferenceServerException, match="cannot be unloaded"):
        client.unload_model("edit")
    with pytest.raises(InferenceServerException, match="UNIMPLEMENTED"):
        client.get_trace_settings()

    (before,) = client.get_inference_statistics("ctr").model_stats
    client.infer("ctr", tensors(sample(0, 7)[0]))
    with pytest.raises(InferenceServerException, match="unknown input"):
        client.infer("ctr", tensors({"x": np.zeros(1)}))
    after = client.get_inference_statistics().model_stats[0]
    assert (after.inference_count, after.inference_stats.fail.count) == (
        before.inference_count + 7,
        before.inference_stats.fail.count + 1,
    )
    assert after.inference_count == http.get("/v2/models/ctr/stats").json()["model_stats"][0]["inference_count"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def changed(change, raw=True):
    request = grpc_request("plain", {"t": np.array([0, 1]), "u": np.array([0, 1])}, raw)
    change(request)
    return request.SerializeToString()


def moved_bytes(request):
    request.raw_input_contents[:] = [bytes(8), bytes(24)]


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        (b"\xff", Status.INVALID_ARGUMENT, "invalid_input"),
        (b"\x0a\x01\xff", Status.INVALID_ARGUMENT, "invalid_input"),
        (b"", Status.NOT_FOUND, "unknown_model"),
        (changed(lambda r: setattr(r, "model_version", "2")), Status.NOT_FOUND, "unknown_version"),
        (changed(lambda r: r.raw_input_contents.pop()), Status.INVALID_ARGUMENT, "invalid_input"),
        (changed(moved_bytes), Status.INVALID_ARGUMENT, "invalid_input"),
        (changed(lambda r: r.inputs[0].contents.int64_contents.append(1)), Status.INVALID_ARGUMENT, "invalid_input"),
        (changed(lambda r: r.inputs[0].contents.int64_contents.pop(), False), Status.INVALID_ARGUMENT, "invalid_input"),
        (changed(lambda r: r.inputs[0].shape.append(-1)), Status.INVALID_ARGUMENT, "invalid_input"),
        (changed(lambda r: r.inputs[0].shape.extend([1] * 99)), Status.INVALID_ARGUMENT, "invalid_input"),
        (changed(lambda r: setattr(r.inputs[0], "datatype", "FP16"), False), Status.INVALID_ARGUMENT, "invalid_input"),
        (changed(lambda r: r.outputs.add(name="\U0001f600" * 9999)), Status.INVALID_ARGUMENT, "unknown_name"),
        (
            changed(lambda r: setattr(r.outputs.add(name="t").parameters["classification"], "int64_param", 2)),
            Status.UNIMPLEMENTED,
            "unsupported",
        ),
        (grpc_request("plain", {"t": np.array([4])}).SerializeToString(), Status.INVALID_ARGUMENT, "bad_id"),
        (
            grpc_request("plain", {"t": np.zeros(65_537, "i1")}).SerializeToString(),
            Status.RESOURCE_EXHAUSTED,
            "too_large",
        ),
        (changed(lambda r: None) + b"\x2a\x00" * 70_000, Status.RESOURCE_EXHAUSTED, "too_large"),
    ],
    ids=range(16),
)
def test_refusals(channel, body, status, code):
    channel.unary_unary(INFER)(changed(lambda r: None))  # so that its layout is kept
    assert refusal(channel.unary_unary(INFER), body)[:2] == (status, code)


def test_integers_are_counted_before_they_are_decoded():
    contents = service_pb2.InferTensorContents(int64_contents=[300] * 100_000).SerializeToString()
    assert len(decode("Contents", contents, Limits(max_ids=100_000)).int64_contents) == 100_000
    with pytest.raises(TooLarge, match="100,000 integers"):
        decode("Contents", contents, Limits(max_ids=99_999))


def test_no_other_server_can_share_the_port(server):
    with socket.create_server(("127.0.0.1", 0)) as listener, hold_port(listener, 0) as held:
        for port in (int(server.grpc_address.split(":")[1]), held, listener.getsockname()[1]):
            with pytest.raises(cpu_tbe.InvalidInput, match="--grpc-port"), hold_port(listener, port):
                pass


def test_every_address_of_ipv4_means_none_of_ipv6():
    with socket.socket() as listener:
        listener.bind(("0.0.0.0", 0))
        with hold_port(listener, 0) as port:
            empty = grpc.server(ThreadPoolExecutor(1))  # it has no method
            empty.add_insecure_port(f"0.0.0.0:{port}")
            empty.start()
            ours = psutil.Process().net_connections("tcp")
            empty.stop(0).wait()
    assert [c.laddr for c in ours if c.status == "LISTEN" and c.laddr.port == port] in (
        [("0.0.0.0", port)],
        [("::ffff:0.0.0.0", port)],
    )


def test_a_flood_meets_the_queue_and_every_call_of_it_is_counted(roots, tmp_path):
    body = changed(lambda r: None)
    with (
        serving(roots["plain"], "--grpc-port", 0, "--max-queue", 2, "--state-dir", tmp_path) as server,
        ExitStack() as stack,
    ):
        apart = [*OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
        calls = [
            stack.enter_context(grpc.insecure_channel(server.grpc_address, apart)).unary_unary(INFER) for _ in "abcd"
        ]
        assert all(call(body) for call in calls)
        with paused(server):
            flood = [call.future(body) for call in calls * 200]
            time.sleep(0.3)  # for the library to send them
        codes = Counter(call.code() for call in flood)
        assert {Status.OK, Status.UNAVAILABLE} <= codes.keys() <= {Status.OK, Status.UNAVAILABLE, Status.CANCELLED}
        assert metric(server, "errors_total", code="overloaded") == codes[Status.UNAVAILABLE]
        wait_until(lambda: metric(server, "errors_total", code="cancelled") == codes[Status.CANCELLED])
        assert calls[0](body)


def test_without_a_token_a_write_must_not_come_through_a_proxy(client):
    with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
        client.load_model("edit", headers={"x-forwarded-for": "a"})


@pytest.mark.slow
def test_limits_on_size_and_time(roots, tmp_path):
    flags = ["--max-body-bytes", "2MiB", "--max-reply-bytes", "20MiB", "--transfer-timeout", 1, "--max-queue", 4]
    with (
        serving(roots["plain"], "--grpc-port", 0, "--state-dir", tmp_path, *flags) as server,
        grpc.insecure_channel(server.grpc_address, OPTIONS) as channel,
    ):
        small, done, process = changed(lambda r: None), threading.Event(), psutil.Process(server.process.pid)

        def peak_megabytes():
            with open(f"/proc/{process.pid}/status") as status:
                return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10

        def never_sent():
            done.wait(60)
            yield small

        assert refusal(channel.unary_unary(INFER), bytes(2**21 + 1))[0] == Status.RESOURCE_EXHAUSTED
        before = peak_megabytes()
        bomb = refusal(channel.unary_unary(INFER), bytes(200 << 20), compression=grpc.Compression.Gzip)
        assert bomb[0] == Status.RESOURCE_EXHAUSTED and peak_megabytes() < before + 100

        # There is room for 22 messages of the largest size.
        slow = [channel.stream_unary(INFER).future(never_sent()) for _ in range(50)]
        channel.unary_unary(INFER)(small)
        codes = [call.exception().code() for call in slow]
        done.set()
        assert (codes.count(Status.DEADLINE_EXCEEDED), codes.count(Status.UNAVAILABLE)) == (22, 28)

        # Replies of 10 MB that nobody reads hold the room of large requests, and only that.
        large = grpc_request("plain", {"u": np.zeros(40_000, "i1")}).SerializeToString()
        with grpc.insecure_channel(server.grpc_address, [*OPTIONS, ("grpc.http2.bdp_probe", 0)]) as other:
            unread = [other.unary_stream(INFER)(large) for _ in range(2)]
            wait_until(lambda: 'cpu_tbe_batch_size_sum{model="plain"} 80002' in server.http.get("/metrics").text)
            assert refusal(channel.unary_unary(INFER), large)[:2] == (Status.UNAVAILABLE, "overloaded")
            channel.unary_unary(INFER)(small)
            assert len(next(unread[0])) > 10**7
        wait_until(lambda: not channel.unary_unary(INFER).future(large).exception())

        # Callers that give up, at any moment, leave nothing behind.
        for number in range(200):
            channel.unary_unary(INFER).future(large if number % 4 else small, timeout=number / 20_000).exception()
        wait_until(
            lambda: not any(call.exception() for call in [channel.unary_unary(INFER).future(large) for _ in "ab"])
        )
    assert "Traceback" not in server.log(), server.log()


@pytest.mark.slow
def test_several_workers_with_tokens_and_tls_drain_at_the_end(roots, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    cert, key, plain_key = (tmp_path / name for name in ("cert.pem", "key.pem", "plain.pem"))
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", cert, "-keyout", plain_key], check=True, capture_output=True)
    subprocess.run(
        ["openssl", "pkey", "-in", plain_key, "-aes256", "-passout", "pass:p-secret", "-out", key], check=True
    )
    env = {
        "CPU_TBE_WRITE_TOKEN": "w-secret",
        "CPU_TBE_READ_TOKEN": "r-secret",
        "CPU_TBE_SSL_KEYFILE_PASSWORD": "p-secret",
    }
    flags = ["--ssl-certfile", cert, "--ssl-keyfile", key, "--ssl-ca-certs", cert, "--workers", 2, "--access-log"]
    reader, writer = ({"authorization": f"Bearer {kind}-secret"} for kind in "rw")
    identity = {"ssl": True, "root_certificates": cert, "private_key": plain_key, "certificate_chain": cert}
    inputs, want = sample(0, 2)
    with serving(roots["ctr"], "--grpc-port", 0, "--state-dir", tmp_path / "state", *flags, env=env) as server:
        for options in ({}, {"ssl": True, "root_certificates": cert}):
            with connect(server, **options) as stranger, pytest.raises(InferenceServerException, match="UNAVAILABLE"):
                stranger.is_server_live()
        clients = [connect(server, **identity) for _ in range(20)]
        for client in clients:
            np.testing.assert_allclose(
                client.infer("ctr", tensors(inputs), headers=reader).as_numpy("score"), want["score"], atol=2e-6
            )
        port = int(server.grpc_address.split(":")[1])
        workers = psutil.Process(server.process.pid).children()
        assert sum(any(c.laddr.port == port and c.raddr for c in worker.net_connections()) for worker in workers) == 2
        assert (
            client.is_server_ready()
            and client.get_inference_statistics(headers=reader).model_stats[0].inference_count == 40
        )
        for call in (
            lambda: client.infer("ctr", tensors(inputs)),
            lambda: client.is_model_ready("ctr", headers={"authorization": "Bearer other"}),
            client.get_model_repository_index,
            lambda: client.load_model("ctr", headers=reader),
        ):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call()
        replies = queue.Queue()
        client.start_stream(lambda result, error: replies.put(error))
        assert "UNAUTHENTICATED" in str(replies.get(timeout=60))
        client.load_model("ctr", headers=writer)

        clients[0].start_stream(lambda result, error: replies.put(error or result), headers=reader)
        for _ in range(2):  # the second comes while the server drains
            clients[0].async_stream_infer("ctr", tensors(inputs))
            np.testing.assert_allclose(replies.get(timeout=60).as_numpy("score"), want["score"], atol=2e-6)
            server.process.terminate()
            time.sleep(0.5)
        for client in clients:
            client.close()
        assert server.process.wait(60) == 0
    assert "secret" not in server.log() and "Traceback" not in server.log() and '"client": "127.0.0.1"' in server.log()
