import contextlib
import socket
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import cpu_tbe
from cpu_tbe.client import OutcomeUnknown, ServerError, Unreachable
from cpu_tbe.snapshot.delta import encode_delta
from tests.server import models

ROW = {"t": ([0], np.ones((1, 4), np.float32))}
SHED = b'{"error": "busy", "code": "overloaded"}'


@contextlib.contextmanager
def flaky(server, *faults):
    """A proxy that spoils its first connections: "lose" drops the reply, and "shed" answers 503 by itself."""

    def relay(source, sink, lose=False):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not lose:
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for fault in [*faults, *[None] * 9]:
                caller = stack.enter_context(listener.accept()[0])
                if fault == "shed":
                    caller.recv(1 << 16)
                    caller.sendall(
                        b"HTTP/1.1 503 x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(SHED) + SHED
                    )
                    continue
                upstream = stack.enter_context(models.connect(server))
                threading.Thread(target=relay, args=(caller, upstream), daemon=True).start()
                threading.Thread(target=relay, args=(upstream, caller, fault == "lose"), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        with cpu_tbe.Client(f"http://127.0.0.1:{listener.getsockname()[1]}", "edit", retries=2) as client:
            yield client
        listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def revision(http):
    return lambda: http.get("/v1/models/edit").json()["revision"]


@pytest.mark.parametrize("size", [0, 6])
def test_binary_predict_and_lookup(server, size):
    inputs, want = models.sample(0, size)
    ids = {
        "user": inputs["user"].astype(">i2"),
        "history": (inputs["history__values"].tolist(), inputs["history__offsets"]),
        "tags": tuple(inputs[f"tags__{part}"] for part in ("values", "offsets", "weights")),
    }
    with cpu_tbe.Client(server.url, "ctr") as client:
        result = client.predict(ids=ids, dense=np.asfortranarray(inputs["dense"]))
        assert (result.snapshot, result.revision, result.predictions.dtype) == (1, 0, np.float32)
        np.testing.assert_allclose(result.predictions, want["score"], atol=2e-6)
        embeddings = client.lookup(ids=ids).embeddings
        for name in ids:
            np.testing.assert_allclose(embeddings[name], want[name], atol=2e-6)


def test_raw_columns_and_errors(server):
    columns = {name: [value] * 2 for name, value in models.INSTANCE.items()} | {"age": np.array([1.5, 2])}
    with cpu_tbe.Client(server.url, "ctr") as client:
        np.testing.assert_array_equal(client.predict(columns).predictions, models.ranker().predict(columns))
        np.testing.assert_array_equal(client.lookup([{"user": "cy"}]).embeddings["user"], models.USERS[[2]])
        assert client.rows_for("user", np.array(["cy"])).tolist() == [2]
        with pytest.raises(cpu_tbe.BadId, match="300"):
            client.lookup(ids={"history": [[1, 300]]})
        with pytest.raises(cpu_tbe.InvalidInput, match="has 2 rows"):
            client.predict(columns | {"age": [1]})
        with pytest.raises(cpu_tbe.BadValue, match="not finite"):  # JSON would make it null, which reads as missing
            client.predict(columns | {"age": [1, np.inf]})
        with pytest.raises(ServerError) as caught:
            client.refresh(if_revision=99)
        assert (caught.value.code, caught.value.status) == ("revision_mismatch", 409)


COLUMNS = {name: [value] * 2 for name, value in models.INSTANCE.items()}


@pytest.mark.parametrize(
    "columns",
    [
        COLUMNS | {"user": [b"cy", b"bob"]},
        COLUMNS | {"user": np.array([b"cy", b"bob"])},
        COLUMNS | {"user": pa.array([b"cy", b"bob"]).dictionary_encode()},
        COLUMNS | {"age": np.array([0.7, 2**24 + 2], np.float32), "price": [np.float32(-(2**24) - 2), True]},
        COLUMNS | {"history": np.array([[1, 2], [3, -1]], np.float32), "tags": pl.Series([[4], [5]])},
        [models.INSTANCE | {"user": b"cy", "history": np.array([7]), "price": np.float32(2**25)}],
        pd.DataFrame(COLUMNS | {"label": [np.nan, 1], 7: [b"\xff"] * 2}),
        pl.DataFrame(COLUMNS | {"label": [np.nan, 1.0]}),
        pa.table(COLUMNS),
        {name: [] for name in COLUMNS},
    ],
)
def test_raw_values_read_as_in_the_library(server, columns):
    model = models.ranker()
    with cpu_tbe.Client(server.url, "ctr") as client:
        np.testing.assert_array_equal(client.predict(columns).predictions, model.predict(columns), strict=True)
        found, expected = client.lookup(columns).embeddings, model.lookup(columns)
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], strict=True)


def test_a_context_alone_is_one_row_and_bytes_are_text(server):
    with cpu_tbe.Client(server.url, "ctr") as client:
        np.testing.assert_array_equal(client.lookup({}, {"user": b"cy"}).embeddings["user"], models.USERS[[2]])
        assert client.rows_for("user", [b"cy", "bob"]).tolist() == [2, 1]
        np.testing.assert_array_equal(client.lookup([{"user": b"\xff"}]).embeddings["user"], models.USERS[[0]])
        with pytest.raises(cpu_tbe.InvalidInput, match=r"column 'user', row 1: .* is not UTF-8"):
            client.rows_for("user", [b"cy", b"\xff"])


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"age": [1, float("nan")]}, "'age', row 1: nan is not"),
        ({"age": pl.Series([1, np.nan], strict=False)}, "'age', row 1: nan is not"),
        ({"tag_weights": [[1], np.array([np.nan])]}, "'tag_weights', row 1: nan is not"),
        ({"user": np.array([1, 2**24 + 1], np.float32)}, "'user', row 1: 16777216.0 is"),
        ({"user": ["cy", np.float32(2**24 + 1)]}, "'user', row 1: 16777216.0 is"),
        ({"user": ["cy", 2**64]}, "'user', row 1: .* must fit 64 bits"),
        ({"user": np.array([1, 2], "M8[ns]")}, "'user' holds timestamp"),
        ({"age": pd.Series([1, None], dtype="Int64")}, "'age', row 1: the value is null"),
        ({"age": pd.Series([1, np.nan])}, "'age', row 1: the value is null"),
    ],
)
def test_it_refuses_what_the_library_refuses(server, changed, message):
    with cpu_tbe.Client(server.url, "ctr") as client:
        for predict in (models.ranker().predict, client.predict):
            with pytest.raises(cpu_tbe.InvalidInput, match=message):
                predict(COLUMNS | changed)


def test_writes(server, tmp_path):
    delta, sent = tmp_path / "delta", []
    delta.write_bytes(encode_delta({"u": (np.arange(5000) % 40, np.full((5000, 64), 8.0))}))
    with cpu_tbe.Client(server.url, "edit") as client:
        before = client.status()["revision"]
        assert client.push(delta, if_revision=before, progress=sent.append)["revision"] == before + 1
        assert sum(sent) == delta.stat().st_size
        assert client.lookup(ids={"u": [3]}).embeddings["u"][0, 0] == 8
        assert client.rollback(before)["revision"] == before + 2
        assert client.lookup(ids={"u": [3]}).embeddings["u"][0, 0] == 3


def test_a_lost_reply_is_retried_only_where_that_is_safe(server, revision):
    before = revision()
    with flaky(server, "lose") as client:
        assert client.status()["revision"] == before
    with flaky(server, "lose") as client:
        assert client.update(ROW, producer="a&b c", sequence=1, if_revision=before)["duplicate"] is True
    assert revision() == before + 1
    with flaky(server, "lose") as client, pytest.raises(OutcomeUnknown):
        client.update(ROW)
    assert revision() == before + 2
    with flaky(server, "lose") as client, pytest.raises(OutcomeUnknown):
        client.rollback(before)
    assert revision() == before + 3
    with flaky(server, "lose", "shed", "shed") as client, pytest.raises(OutcomeUnknown, match="same producer"):
        client.update(ROW, producer="a&b c", sequence=2)


def test_a_write_that_surely_had_no_effect_is_retried(server, revision):
    before = revision()
    with flaky(server, "shed") as client:
        assert client.update(ROW)["revision"] == before + 1
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(Unreachable):
            cpu_tbe.Client(f"http://127.0.0.1:{unused.getsockname()[1]}", "edit", retries=1).update(ROW)


def test_a_silent_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(Unreachable, match="Timeout"):
        cpu_tbe.Client(f"http://127.0.0.1:{silent.getsockname()[1]}", "m", timeout=0.1, retries=0).status()


def test_it_imports_no_numba(server):
    lookup = f"cpu_tbe.Client({server.url!r}, 'ctr').lookup({{'history': numpy.arange(2)}})"
    script = f"import sys, numpy, cpu_tbe; {lookup}; assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
