"""Sending a request to one server, and again only where that is safe."""

import random
import ssl
import time
from collections.abc import Callable, Iterator, Mapping

import httpx

from cpu_tbe.client.errors import OutcomeUnknown, Unreachable
from cpu_tbe.client.wire import error_from
from cpu_tbe.errors import Error, InvalidInput, shown
from cpu_tbe.system.arrays import as_count

Body = Callable[[], bytes | Iterator[bytes]]  # called again for each attempt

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

    def close(self) -> None:
        self._http.close()

    def get_once(self, path: str, seconds: float) -> httpx.Response | None:
        """For what is worth neither a retry nor a long wait."""
        try:
            return self._http.get(path, timeout=seconds).raise_for_status()
        except httpx.HTTPError:
            return None

    def send(
        self,
        path: str,
        body: Body | None = None,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
        writes: bool = False,
        repeatable: bool = True,
    ) -> httpx.Response:
        """POST the body, or without one GET."""
        method = "POST" if body else "GET"
        in_doubt, attempt = False, 0  # whether any attempt so far may have taken effect
        while True:
            pause = min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE)
            try:
                response = self._http.request(method, path, content=body and body(), headers=headers, params=query)
            except httpx.RequestError as cause:
                error: Error = Unreachable(f"no answer from {self._server}: {type(cause).__name__}: {cause}")
                in_doubt |= not isinstance(cause, _NEVER_SENT)
            else:
                if response.status_code == httpx.codes.OK:
                    return response
                error = error_from(response)
                if response.status_code not in (500, 502, 503, 504):
                    raise error
                in_doubt |= error.code != "overloaded"
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    pause = min(max(pause, float(asked)), _LONGEST_PAUSE)
            if attempt == self._retries or (in_doubt and not repeatable):
                if in_doubt and writes:
                    advice = "send it again with the same producer and sequence" if repeatable else "check the revision"
                    raise OutcomeUnknown(f"the write may or may not have been applied; {advice}. Cause: {error}")
                raise error
            time.sleep(pause * random.uniform(1, 1.5))
            attempt += 1
