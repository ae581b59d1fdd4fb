"""Which form the client sends raw columns in, and its connections, seen from a gateway in front of a real server."""

import json
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import cpu_tbe
from tests.server import models

MODEL = models.ranker()
LISTS = {name: [value] * 40 for name, value in models.INSTANCE.items()} | {"age": list(range(40))}
ARRAYS = {name: np.array(column) for name, column in LISTS.items()}


def form_of(body):
    return "arrow" if b"\xff" in body else next(iter(json.loads(body)))


class Gateway(BaseHTTPRequestHandler):
    """Notes each request."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append("GET")
        self.answer(200, self.server.upstream.get(urlsplit(self.path).path).content)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.seen.append(form_of(body))
        self.server.requests.append((self.path, self.headers, self.client_address))
        reply = self.server.upstream.post(urlsplit(self.path).path.removeprefix("/under"), content=body)
        self.answer(reply.status_code, reply.content)

    def answer(self, status, body):
        framing = self.server.framing
        start = b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 %d x\r\n%s" % (status, self.server.extra)
        if framing == "chunked":
            self.wfile.write(start + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))
        else:
            self.wfile.write(start + b"Content-Length: %d\r\n" % len(body) * (framing != "close") + b"\r\n" + body)
        self.close_connection = framing in ("close", "hang up")

    def finish(self):
        super().finish()
        self.connection.close()
        self.server.closed.release()


@pytest.fixture
def gateway(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as gateway:
        vars(gateway).update(upstream=server.http, seen=[], requests=[], framing="length", extra=b"")
        gateway.url, gateway.closed = f"http://127.0.0.1:{gateway.server_port}", threading.Semaphore(0)
        threading.Thread(target=gateway.serve_forever, args=(0.01,), daemon=True).start()
        yield gateway
        gateway.shutdown()


def assert_scores(client, columns, context=None):
    np.testing.assert_array_equal(client.predict(columns, context).predictions, MODEL.predict(columns, context))


@pytest.mark.parametrize(
    ("columns", "form"),
    [
        (LISTS, "inputs"),
        ([models.INSTANCE], "instances"),
        (ARRAYS, "arrow"),
        ({name: array[:2] for name, array in ARRAYS.items()}, "inputs"),
        (ARRAYS | {"user": ["cy", "ann"] * 20}, "arrow"),
        (ARRAYS | {"user": ["cy", 12] * 20}, "inputs"),
        (ARRAYS | {"price": [Decimal("1.5")] * 40}, "inputs"),
        (ARRAYS | {"history": np.arange(160, dtype=">i2").reshape(40, 4)[:, ::2], "age": np.ones(40, "f2")}, "arrow"),
        (ARRAYS | {"history": np.zeros((40, 0), int)}, "arrow"),
        (pa.table(LISTS).slice(3, 9), "arrow"),
        (pa.concat_tables([pa.table(LISTS)] * 2), "arrow"),
        (pa.table(LISTS | {"price": pa.array([Decimal("1.5")] * 40)}), "inputs"),
        (pd.DataFrame(LISTS).astype({"user": "category"}), "arrow"),
        (
            pl.DataFrame(LISTS | {"history": [["1", "2"]] * 40}).with_columns(pl.col("user").cast(pl.Categorical)),
            "arrow",
        ),
    ],
)
def test_each_kind_of_columns_goes_in_its_fastest_form(gateway, columns, form):
    with cpu_tbe.Client(gateway.url, "ctr") as client:
        for _ in range(2):
            assert_scores(client, columns)
    assert gateway.seen == ["GET"] * (not isinstance(columns, dict | list)) + [form] * 2


def test_a_context_goes_before_the_stream(gateway):
    with cpu_tbe.Client(gateway.url, "ctr") as client:
        assert_scores(client, {name: ARRAYS[name] for name in ARRAYS if name != "user"}, {"user": b"cy"})
    assert gateway.seen == ["arrow"]


@pytest.mark.parametrize(("framing", "connections"), [("length", 1), ("chunked", 1), ("close", 3), ("hang up", 3)])
def test_a_connection_is_used_again_only_while_it_is_open(gateway, framing, connections):
    gateway.framing = framing
    with cpu_tbe.Client(f"{gateway.url}/under/", "ctr", retries=0) as client:
        for _ in range(3):
            assert_scores(client, [models.INSTANCE])
            assert connections == 1 or gateway.closed.acquire(timeout=60)
    assert len({address for _, _, address in gateway.requests}) == connections
    assert gateway.requests[0][0] == "/under/v1/models/ctr:predict"


def test_cookies_passwords_and_proxies_still_work(gateway, monkeypatch):
    gateway.extra = b"Set-Cookie: route=b; Path=/\r\n"
    with cpu_tbe.Client(gateway.url, "ctr") as client:
        for _ in range(2):
            assert_scores(client, [models.INSTANCE])
    with cpu_tbe.Client(gateway.url.replace("//", "//a:b@"), "ctr") as client:
        assert_scores(client, [models.INSTANCE])
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", gateway.url)
    with cpu_tbe.Client(gateway.url, "ctr") as client:
        assert_scores(client, [models.INSTANCE])
    _, again, signed, proxied = gateway.requests
    assert (again[1]["cookie"], signed[1]["authorization"]) == ("route=b", "Basic YTpi")
    assert proxied[0] == f"{gateway.url}/v1/models/ctr:predict"
