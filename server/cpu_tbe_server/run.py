"""Starting and stopping: bind, load the models, serve them on uvicorn, drain."""

import contextlib
import dataclasses
import functools
import gc
import logging
import os
import signal
import socket
import ssl
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import uvicorn

from cpu_tbe.errors import InvalidInput
from cpu_tbe.live.interface import LiveModel, LiveSettings
from cpu_tbe.live.writer import open_live
from cpu_tbe_server.accepting import PromptServer
from cpu_tbe_server.access import Access
from cpu_tbe_server.app import create_app
from cpu_tbe_server.connection import BoundedConnection
from cpu_tbe_server.logs import configure_logs
from cpu_tbe_server.metrics import FOLDER_VARIABLE
from cpu_tbe_server.settings import Settings, Tls

_log = logging.getLogger("cpu_tbe.server")
_BACKLOG = 4096
_OPEN_FILES = 16_384  # the usual 1,024 would leave a crowd of callers no room for their 503s
_EXIT_SECONDS = 5  # for a worker that has drained, before it is killed
_IDLE_SECONDS = 75  # above the 60 of most load balancers, which must be the side that closes
_ALLOCATIONS_PER_COLLECTION = 100_000  # requests make no cycles, and a full collection walks all of Numba
_SWITCH_SECONDS = 0.001  # how long a thread that parses a large body can keep the GIL from the event loop


def serve(models: Sequence[LiveSettings], settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, then finish the requests in hand."""
    configure_logs(settings)
    _check_tls(settings.tls)
    _allow_open_files()
    signal.signal(signal.SIGTERM, _exit)  # while loading; a container's first process would otherwise ignore it
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_bind(settings.host, settings.port))
        host, port = listener.getsockname()[:2]  # access depends on the address, not on what a name suggests
        settings = dataclasses.replace(settings, host=host, port=port)
        announce = functools.partial(_open_doors, listener, [model.name for model in models], settings)
        if settings.workers == 1:
            live = {model.name: stack.enter_context(contextlib.closing(open_live(model))) for model in models}
            _serve_here(live, listener, settings=settings, on_ready=announce)
        else:
            from cpu_tbe_server.workers import run_workers

            os.environ[FOLDER_VARIABLE] = stack.enter_context(tempfile.TemporaryDirectory(prefix="cpu-tbe-metrics-"))
            work, patience = functools.partial(_serve_here, settings=settings), settings.drain_timeout + _EXIT_SECONDS
            run_workers(models, settings.workers, listener, work, announce, drain_seconds=patience)


def _serve_here(
    models: Mapping[str, LiveModel],
    listener: socket.socket,
    *,
    settings: Settings,
    on_ready: Callable[[], None] = lambda: None,
) -> None:
    configure_logs(settings)
    connection: Any = functools.partial(BoundedConnection, transfer_timeout=settings.limits.transfer_timeout)
    config = uvicorn.Config(
        create_app(models, settings),
        http=connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=settings.drain_timeout,
        **_tls_options(settings.tls),
    )
    config.load()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    sys.setswitchinterval(_SWITCH_SECONDS)
    server = PromptServer(config, listener)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn hands these back once it has drained
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    on_ready()
    server.run()
    _log.info("stopped")


def _allow_open_files() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, hard) if hard > 0 else _OPEN_FILES, hard))


def _exit(*_: Any) -> None:
    sys.exit(0)


def _bind(host: str, port: int) -> socket.socket:
    """Bound at once, so that a taken port is reported before a long load; it listens only when there is an answer."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot listen on {host!r}, port {port}: {error}; see --host and --port") from None
    return listener


def _tls_options(tls: Tls | None) -> dict[str, Any]:
    if tls is None:
        return {}
    options = {"ssl_certfile": tls.certfile, "ssl_keyfile": tls.keyfile, "ssl_keyfile_password": tls.keyfile_password}
    return options | ({"ssl_ca_certs": str(tls.ca_certs), "ssl_cert_reqs": ssl.CERT_REQUIRED} if tls.ca_certs else {})


def _check_tls(tls: Tls | None) -> None:
    if tls is not None:
        try:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls.ca_certs)
            context.load_cert_chain(tls.certfile, tls.keyfile, tls.keyfile_password or "")
        except OSError as error:
            raise InvalidInput(f"cannot use the TLS certificate, key or key password: {error}") from None


def _open_doors(listener: socket.socket, names: list[str], settings: Settings) -> None:
    listener.listen(_BACKLOG)
    if why := Access(settings).why_no_writes:
        _log.warning(why)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"{'https' if settings.tls else 'http'}://{host}:{settings.port}"
    _log.info("ready", extra={"fields": {"url": url, "models": names, "workers": settings.workers}})
