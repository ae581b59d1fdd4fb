"""Sending a request to one server, and again only where that is safe."""

import random
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping

import httpx

from cpu_tbe.client.connections import Connections, Response
from cpu_tbe.client.errors import OutcomeUnknown, Unreachable
from cpu_tbe.client.wire import JSON, Reply, error_from
from cpu_tbe.errors import Error, InvalidInput, shown
from cpu_tbe.system.arrays import as_count

Body = bytes | Callable[[], Iterator[bytes]]  # which is called again for each attempt

_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0


class Transport:
    def __init__(
        self, url: str, token: str | None, timeout: float | None, retries: int, verify: ssl.SSLContext | bool
    ) -> None:
        if token and not (token.isascii() and token.strip().isprintable()):
            raise InvalidInput("a token must be printable ASCII")
        try:
            address = httpx.URL(url)
        except (httpx.InvalidURL, TypeError):
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise InvalidInput(f"the server's URL must look like http://localhost:8000, not {shown(url)}")
        self._retries = as_count(retries, "retries", 0, 1000)
        self._server = address.netloc.decode()
        headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self._http = httpx.Client(base_url=address, headers=headers, timeout=timeout, verify=verify)
        del self._http.headers["Accept-Encoding"]  # by which a server would take a GET for a web page's
        self._direct: Connections | None = None  # for reads, unless they need something that only httpx does
        if not (address.userinfo or address.query or {address.scheme, "all"} & urllib.request.getproxies().keys()):
            tls = httpx.create_ssl_context(verify) if address.scheme == "https" else None
            self._direct = Connections(self._http, tls)

    def close(self) -> None:
        self._http.close()
        if self._direct:
            self._direct.close()

    def send(
        self,
        path: str,
        body: Body | None = None,
        headers: Mapping[str, str] = JSON,
        query: Mapping[str, str] | None = None,
        writes: bool = False,
        repeatable: bool = True,
    ) -> Reply:
        """POST the body, or without one GET."""
        in_doubt, attempt = False, 0  # whether any attempt so far may have taken effect
        while True:
            pause = min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE)
            try:
                response = self._send_once(path, body, headers, query, writes)
            except httpx.RequestError as cause:
                error: Error = Unreachable(f"no answer from {self._server}: {type(cause).__name__}: {cause}")
                in_doubt |= not isinstance(cause, _NEVER_SENT)
            else:
                if response.status == httpx.codes.OK:
                    return Reply(response)
                error = error_from(response)
                if response.status not in (500, 502, 503, 504):
                    raise error
                in_doubt |= error.code != "overloaded"
                if (asked := response.headers.get("retry-after", "")).isdecimal():
                    pause = min(max(pause, float(asked)), _LONGEST_PAUSE)
            if attempt == self._retries or (in_doubt and not repeatable):
                if in_doubt and writes:
                    advice = "send it again with the same producer and sequence" if repeatable else "check the revision"
                    doubt = OutcomeUnknown(f"the write may or may not have been applied; {advice}. Cause: {error}")
                    doubt.request_id, error = error.request_id, doubt
                raise error
            time.sleep(pause * random.uniform(1, 1.5))
            attempt += 1

    def _send_once(
        self, path: str, body: Body | None, headers: Mapping[str, str], query: Mapping[str, str] | None, writes: bool
    ) -> Response:
        http = self._http
        if self._direct and isinstance(body, bytes) and not (writes or query or http.is_closed or http.cookies):
            return self._direct.post(path, body, headers)
        method, content = "GET" if body is None else "POST", body() if callable(body) else body
        response = http.request(method, path, content=content, headers=headers, params=query)
        return Response(response.status_code, response.headers, response.content)
