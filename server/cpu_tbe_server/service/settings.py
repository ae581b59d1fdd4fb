"""What a server is told at its start. Nothing here imports Numba, so `--help` can show the defaults."""

import ipaddress
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe_server.errors import TooLarge

MIB = 1 << 20
# A request is small, medium or large, by the bytes of its body, and then by all that it holds, with its reply.
SMALL_BODY_BYTES, SMALL_BYTES, MEDIUM_BYTES = 8 * 1024, 64 * 1024, MIB
WRITE_TOKEN_VARIABLE, READ_TOKEN_VARIABLE = "CPU_TBE_WRITE_TOKEN", "CPU_TBE_READ_TOKEN"
KEY_PASSWORD_VARIABLE = "CPU_TBE_SSL_KEYFILE_PASSWORD"
_MAX_NAME_BYTES = 128


@dataclass(frozen=True)
class Limits:
    """Each applies to one worker, and has a flag of the same name."""

    max_body_bytes: int = 64 * MIB
    max_delta_bytes: int = 1024 * MIB
    max_reply_bytes: int = 256 * MIB
    max_depth: int = 16
    max_json_values: int = 4_000_000
    max_batch: int = 65_536
    max_ids: int = 8_000_000
    max_connections: int = 4096
    max_queue: int = 256
    max_wait: float = 0.5
    transfer_timeout: float = 30.0
    max_search_scores: int = 250_000_000

    def check_batch(self, samples: int, ids: int) -> None:
        if samples > self.max_batch:
            raise TooLarge.beyond(f"the batch has {samples:,} samples", self.max_batch, "max-batch")
        if ids > self.max_ids:
            raise TooLarge.beyond(f"the request has {ids:,} ids", self.max_ids, "max-ids")


@dataclass(frozen=True)
class Tls:
    certfile: Path
    keyfile: Path | None = None
    keyfile_password: str | None = field(default=None, repr=False)
    ca_certs: Path | None = None  # if given, clients must show a certificate that these signed


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    limits: Limits = Limits()
    tls: Tls | None = None
    write_token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    json_logs: bool = True
    log_level: str = "info"
    access_log: bool = False
    slow_request: float = 0.25  # seconds, from which a request is logged; 0 logs none
    drain_timeout: int = 25
    grpc_port: int | None = None
    allowed_hosts: frozenset[str] = frozenset()  # other names of this server, and sites that may read it
    searchable: frozenset[str] = frozenset()  # keyed tables whose keys readers may find, beside those of `index`

    @cached_property
    def is_on_loopback(self) -> bool:
        return is_loopback(self.host)

    def address(self, port: int | None) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    def __post_init__(self) -> None:
        for variable, token in ((WRITE_TOKEN_VARIABLE, self.write_token), (READ_TOKEN_VARIABLE, self.read_token)):
            if token is not None and not (token and token.isascii() and token.isprintable()):
                raise InvalidInput(f"{variable} must be printable ASCII and not empty; unset it to use no token")
        for name in self.allowed_hosts:
            if not re.fullmatch(r"[a-z0-9_.-]+", name):
                raise InvalidInput(f"--allow-host takes a name such as ctr.example.com, not {shown(name)}")
        if self.read_token and self.read_token == self.write_token:
            raise InvalidInput(f"{READ_TOKEN_VARIABLE} equals {WRITE_TOKEN_VARIABLE}, so every reader could write")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_model_name(name: str) -> str:
    """A name is one segment of a URL, and of the state folder's path."""
    usable = name.isprintable() and 0 < len(name.encode()) <= _MAX_NAME_BYTES and not set(name) & set("/\\:")
    if not usable or name.startswith(".") or name == "stats":  # /v2/models/stats is a route
        raise InvalidInput(
            f"{shown(name)} cannot name a model; give --name up to {_MAX_NAME_BYTES} bytes of text that has no "
            "'/', '\\' or ':', does not start with '.' and is not 'stats'"
        )
    return name
