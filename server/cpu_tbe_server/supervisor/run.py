"""Starting and stopping: bind, load the models, serve them on uvicorn, drain."""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import logging
import resource
import signal
import socket
import ssl
import sys
from collections.abc import Sequence

from cpu_tbe.errors import InvalidInput
from cpu_tbe.live.interface import LiveSettings
from cpu_tbe.live.recommender import RecommenderSettings
from cpu_tbe.live.writer import open_live
from cpu_tbe_server.protocols.app import create_app
from cpu_tbe_server.protocols.http.accepting import HttpServer
from cpu_tbe_server.service.access import Access
from cpu_tbe_server.service.peers import Peers
from cpu_tbe_server.service.service import Service
from cpu_tbe_server.service.settings import MIB, Limits, Settings, Tls
from cpu_tbe_server.supervisor.logs import configure_logs, flush_logs
from cpu_tbe_server.supervisor.with_grpc import HttpAndGrpcServer, hold_port
from cpu_tbe_server.supervisor.workers import OnReady, Served, open_recommenders, run_workers

_log = logging.getLogger("cpu_tbe.server")
_BACKLOG = 4096
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OPEN_FILES, _SPARE_FILES = 16_384, 512  # the spare ones are for refreshes, the update log and refusals
_ALLOCATIONS_PER_COLLECTION = 100_000  # requests make no cycles, and a full collection walks all of Numba
_SWITCH_SECONDS = 0.00025  # how long a thread that parses a large body can keep the GIL from the event loop


def serve(models: Sequence[LiveSettings], settings: Settings, recommenders: Sequence[RecommenderSettings] = ()) -> None:
    """Serve until SIGTERM or SIGINT, then finish the requests in progress."""
    configure_logs(settings)
    _check_tls(settings.tls)
    limits = _within_open_file_limit(settings.limits, ports=1 if settings.grpc_port is None else 2)
    settings = dataclasses.replace(settings, limits=limits)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # while loading; as PID 1 it would otherwise be ignored
    with contextlib.ExitStack() as stack:
        stack.callback(flush_logs)
        listener = stack.enter_context(_bind(settings.host, settings.port))
        host, port = listener.getsockname()[:2]  # access depends on the address, not on what a name suggests
        settings = dataclasses.replace(settings, host=host, port=port)
        if settings.grpc_port is not None:
            settings = dataclasses.replace(
                settings, grpc_port=stack.enter_context(hold_port(listener, settings.grpc_port))
            )
        listen = functools.partial(
            _listen, listener, [*(x.name for x in models), *(x.name for x in recommenders)], settings
        )
        if settings.workers == 1:
            live = {model.name: stack.enter_context(contextlib.closing(open_live(model))) for model in models}
            _run_worker(
                settings, (live, open_recommenders(recommenders, live, {}, stack)), listener, Peers(), on_ready=listen
            )
        else:
            run_workers(models, recommenders, settings, listener, _run_worker, on_ready=listen)


def _run_worker(settings: Settings, served: Served, listener: socket.socket, peers: Peers, on_ready: OnReady) -> None:
    """Serve in this process: one service, and the protocols over it."""
    service = Service(served[0], settings, peers, served[1])
    if settings.grpc_port is None:
        server = HttpServer(create_app(service), listener, settings, service.loop_budget)
    else:
        server = HttpAndGrpcServer(create_app(service), listener, service, on_ready)
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    sys.setswitchinterval(_SWITCH_SECONDS)
    _keep_large_blocks_off_the_heap()
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn hands these back once it has drained
        signal.signal(number, server.stop)
    if settings.grpc_port is None:  # gRPC can listen only once the event loop runs
        on_ready()
    server.run()
    _log.info("stopped")


def _keep_large_blocks_off_the_heap() -> None:
    """glibc comes to put blocks of up to 32 MiB there, where a growing body is copied, and a freed one is kept."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 32 * MIB)


def _within_open_file_limit(limits: Limits, ports: int) -> Limits:
    """Raises that limit if it may. Connections must never take all descriptors, or nothing else could have one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := max(_OPEN_FILES, ports * limits.max_connections + _SPARE_FILES)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if not 0 <= (most := max(soft // 2, soft - _SPARE_FILES) // ports) < limits.max_connections:
        return limits
    _log.warning("the limit of %d open files (ulimit -n) lowers --max-connections to %d", soft, most)
    return dataclasses.replace(limits, max_connections=most)


def _bind(host: str, port: int) -> socket.socket:
    """Bound at once, so that a taken port is reported before a long load; `_listen` comes once all is ready."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot listen on {host!r}, port {port}: {error}; see --host and --port") from None
    return listener


def _check_tls(tls: Tls | None) -> None:
    if tls is not None:
        try:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls.ca_certs)
            context.load_cert_chain(tls.certfile, tls.keyfile, tls.keyfile_password or "")
        except OSError as error:
            raise InvalidInput(f"cannot use the TLS certificate, key or key password: {error}") from None


def _listen(listener: socket.socket, names: list[str], settings: Settings) -> None:
    listener.listen(_BACKLOG)
    if why := Access(settings).why_no_writes:
        _log.warning(why)
    url = f"{'https' if settings.tls else 'http'}://{settings.address(settings.port)}"
    grpc = {"grpc": settings.address(settings.grpc_port)} if settings.grpc_port else {}
    _log.info("ready", extra={"fields": {"url": url, "models": names, "workers": settings.workers, **grpc}})
