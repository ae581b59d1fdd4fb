"""Who may read and who may write. `authorization` is what the caller sent: `Bearer <token>`, or nothing."""

import hashlib
import hmac
from enum import Enum

from cpu_tbe_server.errors import Forbidden, Unauthorized
from cpu_tbe_server.service.settings import WRITE_TOKEN_VARIABLE, Settings

# OPEN is for health checks. PAGES needs no token, and KEYS is a read that only writers may make.
Permission = Enum("Permission", ["OPEN", "PAGES", "READ", "KEYS", "WRITE"])


class Access:
    def __init__(self, settings: Settings) -> None:
        self._write = [_digest(settings.write_token.encode())] if settings.write_token else []
        self._read = [_digest(settings.read_token.encode())] if settings.read_token else []
        # Then only the network keeps strangers out, and a web page can send requests from within it.
        self.checks_sites = not self._read
        self.why_no_writes: str | None = None
        if not self._write and not settings.is_on_loopback:
            self.why_no_writes = f"writes are off: the server listens beyond loopback without {WRITE_TOKEN_VARIABLE}"

    def may_read(self, authorization: bytes) -> bool:
        return not self._read or _has_token(authorization, self._read + self._write)

    def check_read(self, authorization: bytes) -> None:
        if not self.may_read(authorization):
            raise Unauthorized("this server needs its read token, as `Authorization: Bearer <token>`")

    def has_write_token(self, authorization: bytes) -> bool:
        return bool(self._write) and _has_token(authorization, self._write)

    def may_list_keys(self, authorization: bytes, is_local: bool) -> bool:
        """Keys can be personal data, so they are shown to those who could write them."""
        if self._write:
            return self.has_write_token(authorization)
        return is_local and not self.why_no_writes and self.may_read(authorization)

    def check_write(self, authorization: bytes, is_local: bool) -> None:
        """`is_local` says that the request was sent straight to a loopback address, which only a transport can tell."""
        if self._write:
            if not _has_token(authorization, self._write):
                raise Unauthorized("writes need the server's write token, as `Authorization: Bearer <token>`")
            return
        self.check_read(authorization)
        if self.why_no_writes:
            raise Forbidden(self.why_no_writes)
        if not is_local:
            raise Forbidden(
                f"without {WRITE_TOKEN_VARIABLE}, a write must be sent straight to localhost or a loopback address, "
                "not by another site's page or through a proxy"
            )


def _digest(token: bytes) -> bytes:
    """Digests are compared, so that the time taken does not even tell a token's length."""
    return hashlib.sha256(token).digest()


def _has_token(authorization: bytes, accepted: list[bytes]) -> bool:
    scheme, _, token = authorization.partition(b" ")
    offered = _digest(token.strip())
    return sum(hmac.compare_digest(offered, digest) for digest in accepted) > 0 and scheme.lower() == b"bearer"
