"""Who may read and who may write."""

import hashlib
import hmac
from collections.abc import Mapping
from urllib.parse import urlsplit

from cpu_tbe_server.errors import Forbidden, Unauthorized
from cpu_tbe_server.settings import WRITE_TOKEN_VARIABLE, Settings, is_loopback

Headers = Mapping[bytes, bytes]
_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip")


def _digest(token: bytes) -> bytes:
    """Digests are compared, so that the time taken does not even tell a token's length."""
    return hashlib.sha256(token).digest()


class Access:
    def __init__(self, settings: Settings) -> None:
        self._write, self._read = (
            [_digest(token.encode())] if token else [] for token in (settings.write_token, settings.read_token)
        )
        self.why_no_writes: str | None = None
        if not self._write and not is_loopback(settings.host):
            self.why_no_writes = f"writes are off: the server listens beyond loopback without {WRITE_TOKEN_VARIABLE}"

    def may_read(self, headers: Headers) -> bool:
        return not self._read or _bears(headers, self._read + self._write)

    def check_read(self, headers: Headers) -> None:
        if not self.may_read(headers):
            raise Unauthorized("this server needs its read token, as `Authorization: Bearer <token>`")

    def check_write(self, headers: Headers) -> None:
        if self._write:
            if not _bears(headers, self._write):
                raise Unauthorized("writes need the server's write token, as `Authorization: Bearer <token>`")
            return
        self.check_read(headers)
        if self.why_no_writes:
            raise Forbidden(self.why_no_writes)
        if not _is_local(headers):
            raise Forbidden(
                f"without {WRITE_TOKEN_VARIABLE}, a write must be sent straight to localhost or a loopback address, "
                "not by another site's page or through a proxy"
            )


def _bears(headers: Headers, accepted: list[bytes]) -> bool:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offered = _digest(token.strip())
    return sum(hmac.compare_digest(offered, digest) for digest in accepted) > 0 and scheme.lower() == b"bearer"


def _is_local(headers: Headers) -> bool:
    """Browsers name the page's origin on every POST. The host gives away a page that rebound its own name to us."""
    host = headers.get(b"host", b"localhost")
    try:
        name = urlsplit("//" + host.decode("ascii")).hostname or ""
    except ValueError:
        return False
    return (
        is_loopback(name)
        and headers.get(b"origin") in (None, b"http://" + host, b"https://" + host)
        and headers.get(b"sec-fetch-site") in (None, b"same-origin", b"none")
        and not any(header in headers for header in _PROXY_HEADERS)
    )
