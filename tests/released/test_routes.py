"""A real server gives the release's replies, error codes and metrics, in one conversation that visits every route."""

import contextlib
import gzip
import http.client
import json
import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from cpu_tbe import TBE, Client, Error, Model, Pruning, Table
from tests.released.pins import SAMPLES, assert_kept, command, pinned, types_only
from tests.serving import serving

_VARYING = {"error", "digest", "log_bytes", "last_update_time", "last_inference", "ns", "problem"}
_VARYING |= {"refresh_error", "why_not_writable"}
_HEADERS = ("content-type", "www-authenticate", "retry-after", "allow")
_ENVIRONMENT = {
    "CPU_TBE_WRITE_TOKEN": "writer",
    "CPU_TBE_READ_TOKEN": "reader",
    "CPU_TBE_THREADS": "1",
    "CPU_TBE_SSD": "users=1x1",
    "CPU_TBE_MAX_BATCH": "4",
    "CPU_TBE_MAX_BODY_BYTES": "100KB",
    "CPU_TBE_MAX_DELTA_BYTES": "100KB",
    "CPU_TBE_TRANSFER_TIMEOUT": "3",
}
_RAW = {"price": 3.5, "clicks": 0, "row": [1, 5], "weight": [2, 0.5], "number": -7, "hex": "68fd1e64", "age": 17}
_CONTEXT = {"user": "Zoë", "genres": "Noir|Comedy", "shop": 90}
_FEATURES = ("row", "number", "hex", "user", "genres", "shop", "age")


class Conversation:
    """Keeps each reply under its request."""

    def __init__(self, server):
        self.server, self.replies = server, {}

    def ask(self, request, body=None, note="", token="writer", headers=None):
        headers = ({"authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        content = {"content": body} if isinstance(body, bytes) else {"json": body}
        reply = self.server.http.request(*request.split(), headers=headers, **content)
        return self.keep(request + (f", {note}" if note else ""), reply.status_code, reply.headers, reply.content)

    def keep(self, name, status, headers, content):
        assert name not in self.replies
        split = int(headers.get("inference-header-content-length", len(content)))
        body = json.loads(content[:split])
        found = {"status": status, "body": types_only(body, _VARYING)}
        if content[split:]:
            found["floats"] = np.frombuffer(content[split:], np.float32)
        shown = {key: headers[key] for key in _HEADERS if headers.get(key, "application/json") != "application/json"}
        self.replies[name] = found | shown
        return body

    def send(self, data):
        """For what an HTTP library would not send."""
        connection = socket.create_connection(("127.0.0.1", self.server.port), timeout=60)
        connection.sendall(data)
        return connection

    def receive(self, name, connection):
        with connection, contextlib.closing(http.client.HTTPResponse(connection)) as reply:
            reply.begin()
            self.keep(name, reply.status, {key.lower(): value for key, value in reply.getheaders()}, reply.read())


def _save_shop(folder, value, **options):
    weights = np.full((4, 2), value)
    items = Table.from_float("items", weights, "fp32", pruning=Pruning.from_array([0, 1, -1, 2, 3]))
    Model.from_tbe(TBE([items, Table.from_float("users", weights, "fp32")], threads=1)).save(folder, **options)


def _tensor(name, data, datatype="INT64"):
    return {"name": name, "datatype": datatype, "shape": list(np.shape(data)), "data": data}


def _change(value, ids=(1,), **options):
    return {"tables": {"items": {"ids": list(ids), "rows": [[value, value]] * len(ids)}}, **options}


def _reads(talk):
    ask = talk.ask
    ask("GET /v1/models")
    ask("GET /v1/models/ctr", token="reader")
    scored = {"instances": [_RAW, _RAW | {"price": None}], "context": _CONTEXT}
    ask("POST /v1/models/ctr:predict", scored)
    zipped = gzip.compress(json.dumps(scored).encode())
    ask("POST /v1/models/ctr:predict", zipped, "gzip", headers={"content-encoding": "gzip"})
    ask("POST /v1/models/ctr:lookup", {"instances": [{"hex": "ff"}], "context": {"shop": 700}})
    ask("POST /v1/models/ctr:rows", {"feature": "user", "values": ["Zoë", 41]})
    ask("POST /v1/models/shop:lookup", {"instances": [{"users": [0, 1, 1]}]})

    extensions = ask("GET /v2")["extensions"]
    talk.replies["GET /v2"]["body"] |= {"version": "<str>", "extensions": set(extensions)}
    ask("GET /v2/health/live", token=None)
    ask("GET /v2/health/ready", token=None)
    for path in ("", "/ready", "/config"):
        ask(f"GET /v2/models/ctr{path}")
        ask(f"GET /v2/models/shop/versions/1{path}")
    dense, said = _tensor("dense", [[0.5, 1]], "FP32"), {"parameters": {"inputs_are": "transformed"}}
    bags = [_tensor("row__values", [1, 5]), _tensor("row__offsets", [0, 2]), _tensor("row__weights", [2, 1], "FP64")]
    inputs = [dense, *bags, *(_tensor(name, [2], "INT32") for name in _FEATURES[1:])]
    ask("POST /v2/models/ctr/infer", {"inputs": inputs, "id": "first"} | said)
    jagged = {"values": ([0, 1, 2, 3, 4, 5, -1], "INT64"), "lengths": ([1] * 7, "UINT8"), "weights": ([1] * 7, "FP32")}
    inputs = [dense, *(_tensor(f"id_list_features__{role}", *data) for role, data in jagged.items())]
    outputs = [{"name": "score"}, {"name": "age", "parameters": {"binary_data": True}}]
    ask("POST /v2/models/ctr/versions/1/infer", {"inputs": inputs, "outputs": outputs} | said)
    binary = {"name": "items", "datatype": "INT64", "shape": [1, 2], "parameters": {"binary_data_size": 16}}
    text = json.dumps({"inputs": [binary], "parameters": {"binary_data_output": True}}).encode()
    length = {"inference-header-content-length": str(len(text))}
    ask("POST /v2/models/shop/infer", text + np.int64([0, 1]).tobytes(), "binary", headers=length)
    for path in ("stats", "ctr/stats", "shop/versions/1/stats"):
        ask(f"GET /v2/models/{path}")


def _writes(talk, folder):
    ask, shop, root = talk.ask, "POST /v1/models/shop", folder / "shop"
    _save_shop(folder / "retrained", 2)
    command("diff", root / "1", folder / "retrained", folder / "delta")
    delta = (folder / "delta").read_bytes()
    ask(f"{shop}:update?producer=differ&sequence=7&if_revision=0", delta)
    ask(f"{shop}:update", delta, "a delta for other weights")
    first = _change(3, [1, 2], producer="trainer", sequence=1)
    ask(f"{shop}:update", first | {"if_revision": 1})
    ask(f"{shop}:update", first, "sent again")
    ask(f"{shop}:update", _change(4, producer="trainer", sequence=1), "a used sequence")
    ask(f"{shop}:update", _change(4, if_revision=0), "another revision")
    ask(f"{shop}:update", _change(5), "to undo")
    ask(f"{shop}:rollback", {"revision": 2, "if_revision": 3})
    ask(f"{shop}:lookup", {"instances": [{"items": 0}, {"items": 1}, {"items": 2}]}, "after the roll-back")
    exported = root / ".state" / ask(f"{shop}:export", {"if_revision": 4})["path"]
    talk.replies["the export"] = Model.load(exported, threads=1).lookup({"items": [0, 1, 2]})

    _save_shop(root / "2", 6, producers={"trainer": 0})
    ask("POST /v2/repository/index", {})
    ask(f"{shop}:refresh", {"if_revision": 4})
    ask(f"{shop}:lookup", {"instances": [{"items": 0}, {"items": 1}]}, "after the refresh")
    ask(f"{shop}:rollback", {"revision": 0}, "past a refresh")
    shutil.copytree(root / "2", root / "3")
    (root / "3/manifest.json").write_text("{")
    ask(f"{shop}:refresh", {"snapshot": 3}, "damaged")
    shutil.rmtree(root / "3")
    narrower = [Table.from_float(name, np.ones((5, 1)), "fp32") for name in ("items", "users")]
    Model.from_tbe(TBE(narrower, threads=1)).save(root / "4", producers={"trainer": 0})
    ask(f"{shop}:refresh", {"snapshot": 4}, "where an update no longer fits")
    shutil.rmtree(root / "4")
    ask(f"{shop}:refresh", {"snapshot": 9}, "absent")
    ask(f"{shop}:refresh", {"snapshot": 1, "discard_updates": True}, "back")
    ask("GET /v1/models/shop")
    ask("POST /v2/repository/models/shop/load", {})
    ask("POST /v2/repository/models/shop/unload", {})
    ask("POST /v2/repository/index", {"ready": True}, "ready")


def _clients(talk, folder):
    url, delta = talk.server.url, folder / "any-base"
    command("diff", folder / "shop/1", folder / "retrained", delta, "--any-base")
    pushed = command("push", delta, "--model", "shop", "--url", url, "--json", CPU_TBE_WRITE_TOKEN="writer")
    with Client(url, "ctr", token="reader") as ctr, Client(url, "shop", token="writer") as shop:
        ids = dict.fromkeys(_FEATURES, np.int64([2])) | {"row": ([1, 5], [0, 2], [2, 1])}
        found = {
            "cpu-tbe push --json": json.loads(pushed),
            "Client.predict": vars(ctr.predict([_RAW], _CONTEXT)),
            "Client.predict, ids": vars(ctr.predict(ids=ids, dense=[[0.5, 1]])),
            "Client.rows_for": ctr.rows_for("user", ["Zoë", 41]),
            "Client.update": shop.update({"items": ([0], [[8, 9]])}, producer="client", sequence=1),
            "Client.lookup": vars(shop.lookup({"items": [0]})),
            "Client.lookup, ids": vars(shop.lookup(ids={"items": [0]})),
            "Client.push": shop.push(delta),
            "Client.rollback": shop.rollback(shop.status()["oldest_revision"]),
            "Client.export": shop.export(),
            "Client.refresh": shop.refresh(),
        }
        for name, call in {"a bad id": lambda: shop.lookup({"items": [9]}), "no right": ctr.export}.items():
            with pytest.raises(Error) as refused:
                call()
            kinds = {kind.__name__ for kind in refused.type.__mro__ if issubclass(kind, Error)}
            found[f"Client, {name}"] = {"classes": kinds, "code": refused.value.code}
        found["Client, no right"]["status"] = refused.value.status
    talk.replies |= types_only(found, _VARYING)


def _refusals(talk, folder):
    ask, lookup = talk.ask, "POST /v1/models/ctr:lookup"
    ask("GET /v1/models", note="no token", token=None)
    ask("POST /v1/models/shop:update", _change(0), "the read token", token="reader")
    ask("GET /v3")
    ask("GET /v1/models/other")
    ask("GET /v2/models/ctr/versions/2")
    ask("GET /v1/models/ctr:predict")
    ask(lookup, b"{", "cut short")
    ask(lookup, b"{}", "not gzip", headers={"content-encoding": "gzip"})
    ask(lookup, {"instances": [{"hex": "ff"}], "instance": []}, "an unknown field")
    ask(lookup, {"instances": [{"hexx": "ff"}]}, "an unknown column")
    ask(lookup, {"instances": [{"hex": "zz"}]}, "not hex")
    ask(lookup, {"instances": [{"age": None}]}, "a missing value")
    ask(lookup, {"instances": [{"hex": "ff"}] * 5}, "past CPU_TBE_MAX_BATCH")
    ask("POST /v1/models/shop:predict", {"instances": [{"items": 0, "users": 0}]}, "no head")
    falling = [_tensor("items__values", [1]), _tensor("items__offsets", [1, 0])]
    ask("POST /v2/models/shop/infer", {"inputs": falling}, "falling offsets")
    talk.receive("not HTTP", talk.send(b"hello\r\n\r\n"))
    talk.receive("long headers", talk.send(b"GET /v2 HTTP/1.1\r\nlong: " + b"x" * 66_000))

    os.utime(folder / "shop/2/weights.safetensors", (0, 0))
    ask("POST /v1/models/shop:lookup", {"instances": [{"users": 3}]}, "after its file on SSD changed")
    shutil.rmtree(folder / "ctr/.state")
    ask("POST /v1/models/ctr:export", {}, "after its state folder was deleted")

    # Writes have memory for two such bodies, so one is turned away, and the others wait until their time is up.
    head = b"POST /v1/models/shop:update HTTP/1.1\r\nauthorization: Bearer writer\r\ncontent-length: 100000\r\n\r\n"
    for connection in [talk.send(head + bytes(90_000)) for _ in range(3)]:
        talk.receive("an unfinished body", connection)
        reply = talk.replies.pop("an unfinished body")
        talk.replies[f"an unfinished body, {reply['status']}"] = reply


def metrics(text):
    """Each series' type and the values of its labels. Counts that do not depend on timing are kept too."""
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            entry = found.setdefault(sample.name, {"type": family.type, "labels": {}})
            for label, value in sample.labels.items():
                entry["labels"].setdefault(label, set()).add(value)
            if list(sample.labels) == ["model"] and not sample.name.endswith(("_seconds", "_bytes")):
                entry.setdefault("values", {})[sample.labels["model"]] = int(sample.value)
    return found


def observe(folder):
    shutil.copytree(SAMPLES / "dlrm", folder / "ctr/1")
    _save_shop(folder / "shop/1", 1)
    with serving(folder / "ctr", folder / "shop", env=_ENVIRONMENT) as server:
        talk = Conversation(server)
        _reads(talk)
        _writes(talk, folder)
        _clients(talk, folder)
        for row, event in ((0, "a miss"), (0, "a hit"), (1, "an eviction")):
            talk.ask("POST /v1/models/shop:lookup", {"instances": [{"users": row}]}, event)
        scrape = server.http.get("/metrics", headers={"authorization": "Bearer reader"})
        _refusals(talk, folder)
        paths = server.http.get("/openapi.json").json()["paths"]
        talk.replies["GET /openapi.json"] = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
        talk.replies["GET /docs"] = server.http.get("/docs").headers["content-type"]
        talk.replies["GET /metrics"] = scrape.headers["content-type"]
    return {"routes": talk.replies, "metrics": metrics(scrape.text)}


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return observe(tmp_path_factory.mktemp("served"))


@pytest.mark.parametrize("part", ["routes", "metrics"])
def test_the_server_answers_as_it_did(today, part):
    assert_kept(pinned(part), today[part])


@pytest.mark.parametrize("code", ["internal", "not_enough_memory", "read_only", "shard_unavailable", "unavailable"])
def test_codes_that_no_request_can_provoke_here_are_still_in_the_source(code):
    root = Path(__file__).parents[2]
    sources = [path for package in ("cpu_tbe", "server") for path in (root / package).rglob("*.py")]
    assert any(f'"{code}"' in path.read_text("utf-8") for path in sources)
