"""A real replica follows the entries that the release published, afresh and from the release's state folder."""

import json
import shutil
import ssl
import subprocess

import httpx
import numpy as np
import pytest

import cpu_tbe
from tests.released.broker import PROGRAM, broker, restore_stream, wait_until
from tests.released.pins import SAMPLES, assert_kept, command, pinned
from tests.released.test_routes import Conversation, metrics
from tests.serving import serving

pytestmark = pytest.mark.skipif(not (PROGRAM and shutil.which("openssl")), reason="needs redis-server and openssl")

LAST_UPDATE = {"a": ([4], np.full((1, 3), 40, np.float32))}
_LOOKUP = {"instances": [{"a": row, "b": row} for row in range(6)]}


def _tls(folder):
    """This server has no token, so it also shows what the other cannot: TLS, and writes from another site."""
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    files = "-keyout key.pem -passout pass:secret -out cert.pem"
    subprocess.run(["openssl", *request.split(), *files.split()], cwd=folder, check=True, capture_output=True)
    flags = "--ssl-certfile", folder / "cert.pem", "--ssl-keyfile", folder / "key.pem"
    return flags, ssl.create_default_context(cafile=folder / "cert.pem")


def observe(folder):
    shutil.copytree(SAMPLES / "replica", folder / "resumed")
    shutil.copytree(SAMPLES / "replica/1", folder / "fresh/1")
    flags, trust = _tls(folder)
    with broker() as (url, connection):
        for model in ("fresh", "resumed"):
            restore_stream(connection, model, json.loads((SAMPLES / "stream.json").read_text()))
        connection.xdel("cpu-tbe:{resumed}", "0-1", "0-2")  # so that only its state folder has them
        environment = {"CPU_TBE_FOLLOW": url, "CPU_TBE_SSL_KEYFILE_PASSWORD": "secret"}
        with (
            serving(folder / "fresh", folder / "resumed", "--threads", 1, *flags, env=environment) as server,
            httpx.Client(base_url=server.url, verify=trust, trust_env=False) as server.http,
        ):
            return _converse(server, url, trust)


def _converse(server, url, trust):
    talk = Conversation(server)

    def reach(model, position):
        there = {"position": position, "lag": 0, "stale": False}.items()
        wait_until(lambda: there <= server.http.get(f"/v1/models/{model}").json()["stream"].items())

    for model in ("fresh", "resumed"):
        reach(model, 4)
        talk.ask(f"POST /v1/models/{model}:lookup", _LOOKUP)
    talk.ask("GET /v1/models/resumed")
    talk.ask("POST /v2/models/fresh/infer", {"inputs": [{"name": "a", "datatype": "INT64", "shape": [1], "data": [4]}]})
    talk.ask("POST /v1/models/fresh:rollback", {"revision": 0})
    talk.ask("POST /v1/models/fresh:export", {}, "from another site", headers={"origin": "https://example.invalid"})

    with cpu_tbe.Client(server.url, "resumed", verify=trust, stream=url) as client:
        talk.replies["Client.update, sent again"] = client.update(LAST_UPDATE, producer="trainer", sequence=9)
        with pytest.raises(cpu_tbe.Error) as refused:
            client.update(LAST_UPDATE, producer="trainer", sequence=8)
        talk.replies["Client.update, a used sequence"] = refused.value.code
        talk.replies["Client.update"] = client.update({"b": ([5], [[7, 8, 9]])}, producer="trainer", sequence=10)
        reach("resumed", 5)
        talk.replies["Client.lookup"] = vars(client.lookup({"b": [5]}))
    again = "--model", "fresh", "--producer", "differ", "--sequence", 1, "--json"
    pushed = command("push", SAMPLES / "delta.safetensors", *again, "--url", server.url, CPU_TBE_STREAM=url)
    talk.replies["cpu-tbe push --json, sent again"] = json.loads(pushed)
    series = metrics(server.http.get("/metrics").text)
    return talk.replies | {name: entry for name, entry in series.items() if name.startswith("cpu_tbe_stream_")}


def test_a_replica_answers_as_it_did(tmp_path):
    assert_kept(pinned("replicas"), observe(tmp_path))
