import os
import shutil
import ssl
import subprocess
import sys

import httpx
import pytest

import cpu_tbe
from cpu_tbe.snapshot.delta import encode_delta
from cpu_tbe_server.errors import Forbidden, Unauthorized
from cpu_tbe_server.protocols.app import ROUTES
from cpu_tbe_server.protocols.http.sites import check_site
from cpu_tbe_server.service.access import Access
from cpu_tbe_server.service.settings import Settings
from tests.server.models import connect, refused
from tests.serving import serving

CANARY_WRITES = (":load_canary", ":promote", ":drop_canary")
WRITES = (":update", ":refresh", ":rollback", ":export", ":check", ":resume", *CANARY_WRITES, "/load", "/unload")


def test_tokens_guard_every_route_over_tls(roots, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    env = {"CPU_TBE_WRITE_TOKEN": "w-secret\n", "CPU_TBE_READ_TOKEN": "r-secret"}
    flags = (
        "--ssl-certfile",
        cert,
        "--ssl-keyfile",
        key,
        "--ssl-ca-certs",
        cert,
        "--access-log",
        "--log-level=debug",
        "--state-dir",
        tmp_path / "s",
    )
    trust, anonymous = ssl.create_default_context(cafile=cert), ssl.create_default_context(cafile=cert)
    trust.load_cert_chain(cert, key)
    with serving(roots["ctr"], *flags, env=env) as server, httpx.Client(base_url=server.url, verify=trust) as http:
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/v2/health/live", verify=anonymous, trust_env=False)
        for route in ROUTES:
            path, admitted = route.path.format(name="ctr", version=1, label="stable", key="k"), []
            for token in (
                b"",
                b"Bearer",
                b"Basic w-secret",
                b"Bearer w-secre\xe9",
                b"bearer r-secret",
                b"Bearer w-secret",
            ):
                response = http.request(route.method, path, headers={"Authorization": token})
                admitted.append(response.status_code != 401)
            assert admitted == ["health" in path] * 4 + [not path.endswith(WRITES), True], path
        refused(http.post("/v1/models/ctr:digests", headers={"Authorization": "Bearer r-secret"}), 403, "forbidden")
        assert http.get("/v1/models/ctr").headers["www-authenticate"] == "Bearer"
        assert "history" not in http.get("/openapi.json").raise_for_status().text
        with cpu_tbe.Client(server.url, "ctr", token="w-secret", verify=trust) as client:
            assert client.update({"users": ([0], [[1.0] * 4])})["revision"] == 1
        (delta := tmp_path / "delta").write_bytes(encode_delta({"users": ([0], [[0.5] * 4])}))
        push = [sys.executable, "-m", "cpu_tbe", "push", delta, "--model", "ctr", "--url", server.url, "--cacert", cert]
        for more, words in [(["--key", key], "needs --cert"), (["--cert", cert, "--key", key], "1 rows updated")]:
            pushed = subprocess.run([*push, *more], env=os.environ | env, capture_output=True, text=True, check=False)
            assert words in pushed.stdout + pushed.stderr
    assert "secret" not in server.log()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "page.example", "Origin": "http://page.example"},
        {"Host": "localhost.page.example"},
        {"Host": "["},
        {"X-Forwarded-For": "192.0.2.1"},
    ],
)
def test_another_site_cannot_write_to_a_tokenless_server(http, headers):
    for path in ("/v1/models/edit:refresh", "/v2/repository/models/edit/load"):
        refused(http.post(path, headers=headers), 403, "forbidden")


def test_a_proxy_that_adds_no_header_is_known_by_its_http_version(server):
    for verb, status in [(b"refresh", b"403"), (b"digests", b"403"), (b"lookup", b"400")]:
        with connect(server) as proxy:
            proxy.sendall(b"POST /v1/models/edit:%s HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Length: 0\r\n\r\n" % verb)
            assert proxy.recv(100).split()[1] == status


def test_the_servers_own_docs_page_can_write(server):
    headers = {"Origin": server.url, "Sec-Fetch-Site": "same-origin"}
    assert server.http.post("/v1/models/edit:refresh", headers=headers).is_success


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_writes_beyond_loopback_need_the_write_token(host):
    for tokens in ({}, {"read_token": "a"}):
        with pytest.raises(Forbidden, match="CPU_TBE_WRITE_TOKEN"):
            Access(Settings(host=host, **tokens)).check_write(b"Bearer a", is_local=True)
    Access(Settings(host=host, write_token="a")).check_write(b"Bearer a", is_local=True)


def test_a_read_token_alone_leaves_no_write_open():
    with pytest.raises(Unauthorized):
        Access(Settings(read_token="a")).check_write(b"", is_local=True)


def test_another_sites_page_can_read_nothing_from_a_loopback_server(server):
    rebound = f"page.example:{server.port}"
    for headers in [
        {"Host": rebound},
        {"Host": rebound, "Origin": f"http://{rebound}"},
        {"Host": rebound, "X-Forwarded-For": "127.0.0.1"},
        {"Host": "page.example"},
        {"Host": "page.example:1", "Origin": "http://page.example:1", "X-Forwarded-For": "127.0.0.1"},
        {"Host": "localhost.page.example"},
        {"Host": "["},
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"},
    ]:
        for method, path in [("GET", "/openapi.json"), *((route.method, route.path) for route in ROUTES)]:
            reply = server.http.request(
                method, path.format(name="ctr", version=1, label="stable", key="k"), headers=headers
            )
            assert reply.status_code == (200 if "health" in path else 403), (path, headers)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "[::1]:9000"},
        {"Host": "10.0.0.7:8000"},
        {"Host": "ctr.localhost"},
        {"Host": "ctr.example", "X-Forwarded-For": "192.0.2.1"},
        {"Host": "ctr.example", "X-Forwarded-Proto": "https", "Origin": "https://ctr.example"},
        {"Origin": "https://ctr.example", "Sec-Fetch-Site": "same-origin"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"},
    ],
)
def test_proxies_tunnels_and_links_still_read(http, headers):
    assert http.post("/v1/models/plain:lookup", json={"inputs": {"t": [0]}}, headers=headers).is_success


def test_only_a_read_token_turns_the_check_of_sites_off():
    assert all(Access(Settings(**given)).checks_sites for given in ({}, {"write_token": "a"}, {"host": "0.0.0.0"}))
    assert not Access(Settings(read_token="a")).checks_sites
    assert not Access(Settings(host="0.0.0.0")).may_list_keys(b"", is_local=True)


def site_check(method, host, more=(), listens_on="0.0.0.0"):
    headers = {"host": host, "accept-encoding": "gzip"} | dict(more)
    encoded = {name.encode(): value.encode() for name, value in headers.items() if value}
    check_site(method, encoded, Settings(host=listens_on, allowed_hosts=frozenset(["ctr.example"])))


@pytest.mark.parametrize("listens_on", ["0.0.0.0", "127.0.0.1"])
@pytest.mark.parametrize("host", ["page.example:8000", "page.example:9000", "page.example", "page.example.:9000"])
@pytest.mark.parametrize("added", [{}, {"x-forwarded-for": "192.0.2.1", "x-forwarded-proto": "https"}])
def test_a_rebound_page_cannot_read_through_a_published_port_or_a_tunnel(listens_on, host, added):
    for method, origin in [("GET", ""), ("HEAD", ""), ("POST", f"http://{host}"), ("POST", "null")]:
        with pytest.raises(Forbidden, match="--allow-host"):
            site_check(method, host, added | {"origin": origin}, listens_on)


def test_programs_still_read_a_server_beyond_loopback_by_its_names():
    for host in ("10.0.0.7:8000", "ctr:8000", "ctr.shop.svc", "ctr.shop.svc.cluster.local:80", "ctr.example"):
        site_check("GET", host)
        site_check("POST", host, {"origin": f"http://{host}"})  # from its own /docs
    site_check("POST", "other.example")
    site_check("GET", "other.example", {"accept-encoding": ""})
    site_check("GET", "other.example", {"sec-fetch-site": "none"})


def test_readers_are_shown_no_keys_and_allowed_names_are_answered(tmp_path):
    keys = {"users": ["ann@mail.example"], "films": ["Alien"]}
    tables = [cpu_tbe.Table.from_float(name, [[1.0]], keys=held) for name, held in keys.items()]
    cpu_tbe.Model.from_tbe(cpu_tbe.TBE(tables)).save(tmp_path / "m")
    flags = "--allow-search", "films", "--allow-host", "Ctr.example"
    with serving(tmp_path / "m", *flags, env={"CPU_TBE_WRITE_TOKEN": "w"}) as server:
        http, writer = server.http, {"Authorization": "Bearer w", "Host": "any.example"}
        for verb, body in [("digests", {"table": "users"}), ("search", {"table": "users", "vectors": [[1]]})]:
            refused(http.post(f"/v1/models/m:{verb}", json=body), 403, "forbidden")
            assert "ann@" in http.post(f"/v1/models/m:{verb}", json=body, headers=writer).text
        assert "ann@" not in http.get("/openapi.json").text and "ann@" in http.get("/openapi.json", headers=writer).text
        named = {"Host": f"ctr.example:{server.port}", "Origin": "http://ctr.example:3000"}
        found = http.post("/v1/models/m:search", json={"table": "films", "vectors": [[1]]}, headers=named)
        assert found.json()["ids"] == [["Alien"]]
