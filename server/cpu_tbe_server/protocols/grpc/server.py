"""The gRPC server of one worker, on the event loop that serves HTTP."""

import logging
from typing import Any

import grpc

from cpu_tbe.errors import InvalidInput
from cpu_tbe_server.protocols.grpc.calls import Calls
from cpu_tbe_server.protocols.grpc.intake import MAX_PENDING_CALLS
from cpu_tbe_server.service.service import Service
from cpu_tbe_server.service.settings import Settings, Tls

MAX_CALLS_PER_CONNECTION = 256
_MAX_METADATA_BYTES = 16 * 1024
_IDLE_SECONDS, _PING_SECONDS = 600, 30
_LARGEST_OPTION = 2**31 - 1


def _options(settings: Settings) -> list[tuple[str, int]]:
    limits = settings.limits
    options = {
        "max_receive_message_length": limits.max_body_bytes,
        "max_send_message_length": -1,  # --max-reply-bytes is checked before a reply is made
        "max_metadata_size": _MAX_METADATA_BYTES,
        "absolute_max_metadata_size": _MAX_METADATA_BYTES,
        "max_allowed_incoming_connections": limits.max_connections,
        "max_concurrent_streams": MAX_CALLS_PER_CONNECTION,
        "max_connection_idle_ms": 1000 * _IDLE_SECONDS,
        "keepalive_time_ms": 1000 * max(limits.transfer_timeout, _PING_SECONDS),  # to find callers that have stopped
        "keepalive_timeout_ms": 1000 * limits.transfer_timeout,
        "server_handshake_timeout_ms": 1000 * limits.transfer_timeout,
        "so_reuseport": 1,  # each worker listens, and the kernel shares the connections among them
        "server.max_pending_requests": MAX_PENDING_CALLS,
        "server.max_pending_requests_hard_limit": MAX_PENDING_CALLS,
        "enable_channelz": 1,  # only for its count of calls
        "max_channel_trace_event_memory_per_node": 0,
    }
    return [(f"grpc.{name}", int(min(value, _LARGEST_OPTION))) for name, value in options.items()]


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """gRPC reports an error whenever a caller leaves just as it is being answered."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def _credentials(tls: Tls) -> Any:
    key = (tls.keyfile or tls.certfile).read_bytes()
    if b"ENCRYPTED" in key:  # gRPC takes no password
        from cryptography.hazmat.primitives import serialization as pem

        loaded = pem.load_pem_private_key(key, (tls.keyfile_password or "").encode())
        key = loaded.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    signers = tls.ca_certs.read_bytes() if tls.ca_certs else None
    return grpc.ssl_server_credentials([(key, tls.certfile.read_bytes())], signers, require_client_auth=bool(signers))


async def start(service: Service) -> Any:
    """Returns the server, listening. `settings.host` is numeric by now, so no name is looked up."""
    settings = service.settings
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
    server = grpc.aio.server(handlers=[Calls(service)], options=_options(settings))
    address = settings.address(settings.grpc_port)
    try:
        if settings.tls:
            server.add_secure_port(address, _credentials(settings.tls))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise InvalidInput(
            f"gRPC cannot listen on {address}, or cannot use the TLS certificate; see --grpc-port"
        ) from None
    await server.start()
    return server
