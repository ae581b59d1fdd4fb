"""Who sent a request, by the headers that a web page cannot choose: `Host`, `Origin` and `Sec-Fetch-*`.

A page can reach any server that its visitor's browser can, and can read the replies once it has pointed its own name
at that server's address (DNS rebinding). A container's published port or a tunnel is no different.
"""

import functools
import ipaddress
from urllib.parse import urlsplit

from cpu_tbe.errors import shown
from cpu_tbe_server.errors import Forbidden
from cpu_tbe_server.service.settings import READ_TOKEN_VARIABLE, Settings, is_loopback
from cpu_tbe_server.service.tracing import Headers

_PRIVATE_DOMAINS = (".svc", ".cluster.local", ".internal")  # in which no outsider can have a name
_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto", b"x-real-ip", b"via")


@functools.lru_cache(16)
def _name_and_port(url: bytes) -> tuple[str, int | None]:
    try:
        parts = urlsplit(url.decode("ascii"))
        return parts.hostname or "", parts.port
    except ValueError:
        return "", None


@functools.lru_cache(16)
def _cannot_be_rebound(host: bytes) -> bool:
    name = _name_and_port(b"//" + host)[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.rpartition(".")[2] == "localhost"
    return True


def _is_proxied(headers: Headers) -> bool:
    return any(header in headers for header in _PROXY_HEADERS)


def is_local(headers: Headers) -> bool:
    """Whether it came straight to a loopback address, and from no other site's page."""
    host = headers.get(b"host", b"localhost")
    return (
        is_loopback(_name_and_port(b"//" + host)[0])
        and headers.get(b"origin") in (None, b"http://" + host, b"https://" + host)
        and headers.get(b"sec-fetch-site") in (None, b"same-origin", b"none")
        and not _is_proxied(headers)
    )


def check_site(method: str, headers: Headers, settings: Settings) -> None:
    """Refuse what another site's page may have sent."""
    host, origin, site = headers.get(b"host", b"localhost"), headers.get(b"origin"), headers.get(b"sec-fetch-site")
    if not (is_ours := _cannot_be_rebound(host)):
        name, port = _name_and_port(b"//" + host)
        is_ours = name in settings.allowed_hosts
        if not settings.is_on_loopback:
            is_ours |= bool(name) and ("." not in name or name.endswith(_PRIVATE_DOMAINS))
        # A page can add a proxy's headers too, but its Host then has this server's own port.
        elif not is_ours and (settings.port in ((port,) if port else (80, 443)) or not (name and _is_proxied(headers))):
            raise _foreign("Host", host)
        # A page's POST has its Origin, and over TLS, where no name can be rebound, each request has Sec-Fetch-Site.
        # Its plain GET has neither. It has Accept-Encoding, which no page can remove.
        if not is_ours and method != "POST" and site is None and b"accept-encoding" in headers:
            raise _foreign("Host", host)
    if origin is None:
        if site == b"cross-site" and headers.get(b"sec-fetch-mode") != b"navigate":
            raise _foreign("Sec-Fetch-Site", site)
    elif not (
        site == b"same-origin"  # which browsers send only to localhost and over TLS
        or origin == b"https://" + host
        or (is_ours and origin == b"http://" + host)
        or _name_and_port(origin)[0] in settings.allowed_hosts
    ):
        raise _foreign("Origin", origin)


def _foreign(header: str, value: bytes) -> Forbidden:
    return Forbidden(
        f"another site's page may have sent this request, as its {header} is {shown(value.decode('latin-1'))}; if the "
        f"site is yours, start the server with --allow-host and its name, or with {READ_TOKEN_VARIABLE}"
    )
