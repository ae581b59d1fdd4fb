"""Reaching the Valkey or Redis that holds a key: a lone server, a Cluster's node, or the primary that Sentinels name.

The client library finds the node. Commands then go to it on a plain connection that never retries, as only the caller
knows whether an entry may be sent twice.
"""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from cpu_tbe.errors import InvalidInput, shown

if TYPE_CHECKING:
    from redis import Redis

Address = tuple[str, int]
_PORT, _SENTINEL_PORT = 6379, 26379
_LOCATING_SECONDS = 2.0  # for one node's answer, as another can be asked instead
_BAD_URL = (
    "a stream's URL must look like redis://localhost:6379, redis://node1:6379,node2:6379 for a Cluster, or "
    "redis+sentinel://host1:26379,host2:26379/service; rediss is for TLS"
)


class Broker:
    """Safe to share between threads. It connects when it is first used."""

    def __init__(self, url: str, key: str, timeout: float | None) -> None:
        try:
            import redis
            from redis import exceptions
        except ImportError:
            raise InvalidInput("following or publishing to a stream needs the `stream` extra") from None
        self.failures = redis.RedisError, exceptions.RedisClusterException, OSError
        # With these a node says that the key is not, or not yet, its to write. The command had no effect.
        self.redirections = (
            exceptions.AskError,
            exceptions.ClusterDownError,
            exceptions.ReadOnlyError,
            exceptions.TryAgainError,
        )
        self._denials = exceptions.AuthenticationError, exceptions.NoPermissionError
        self._key, self._timeout, self._locating = key, timeout, threading.Lock()
        self._address: Address | None = None  # of `_node`, once it has been located
        self._is_located, self._locating_seconds = False, min(timeout or math.inf, _LOCATING_SECONDS)
        try:
            self._read_url(url)
            self._node = self._connect(self._hosts[0] if self._hosts else None, timeout)
            self._sentinels: Any = self._connect_to_sentinels() if self._service else None
        except (ValueError, TypeError):  # the URL may hold a password, so it is not shown
            raise InvalidInput(_BAD_URL) from None

    def _read_url(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        scheme, _, mode = scheme.lower().replace("valkey", "redis").partition("+")
        end = min([at for at in map(rest.find, "/?") if at >= 0], default=len(rest))
        user, at, hosts = rest[:end].rpartition("@")
        tail = urlsplit(rest[end:])
        self._prefix, self._path, self.name = f"{scheme}://{user}{at}", tail.path, hosts or tail.path
        options = dict(parse_qsl(tail.query))
        self._sentinel_login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        self._query, self._service = urlencode(options), ""
        if mode:
            service, _, self._path = tail.path.removeprefix("/").partition("/")
            self._service, self._path = unquote(service), f"/{self._path}"
            if mode != "sentinel" or not service or scheme == "unix":
                raise ValueError
        parts = [] if scheme == "unix" else [urlsplit(f"//{host}") for host in hosts.split(",")]
        port = _SENTINEL_PORT if mode else _PORT
        self._hosts: list[Address] = [(part.hostname or "localhost", part.port or port) for part in parts]
        self._is_cluster = False if mode or not parts else len(parts) > 1 or None  # None: its one host will say
        self._known_nodes: list[Address] = []

    def _url(self, address: Address | None) -> str:
        host = "" if address is None else ("[%s]:%d" if ":" in address[0] else "%s:%d") % address
        return f"{self._prefix}{host}{self._path}?{self._query}"

    def _connect(self, address: Address | None, timeout: float | None, **overrides: Any) -> "Redis":
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        client = redis.Redis.from_url(self._url(address), retry=Retry(NoBackoff(), 0), **_options(timeout))
        client.connection_pool.connection_kwargs.update(overrides)
        return client

    def may_recover_from(self, error: Exception) -> bool:
        """Whether a failover or a moving slot could be the cause, so that another try may find a working node."""
        return bool(self._service or self._is_cluster) and not isinstance(error, self._denials)

    @contextlib.contextmanager
    def node(self) -> Iterator[Any]:
        """A client for the node that has the key. After a failure, that node is located again."""
        try:
            with self._locating:
                if not self._is_located:
                    self._locate()
                node = self._node
            yield node
        except self.failures:
            self._is_located = False
            raise

    def _locate(self) -> None:
        if self._is_cluster is None:
            self._is_cluster = _says_cluster(self._node)
        if self._service or self._is_cluster:
            address = self._ask_sentinels() if self._service else self._ask_cluster()
            if address != self._address:  # the old client closes once no thread uses it
                self._address, self._node = address, self._connect(address, self._timeout)
        # A Cluster's node redirects, but a primary that Sentinels have replaced does not know it, and takes writes.
        self._is_located = not self._service

    def _connect_to_sentinels(self) -> Any:
        from redis.sentinel import Sentinel

        sentinels: Any = Sentinel([])
        for host in self._hosts:  # from the URL, so that they share its TLS options
            sentinels.sentinels.append(self._connect(host, self._locating_seconds, db=0, **self._sentinel_login))
        return sentinels

    def _ask_sentinels(self) -> Address:
        from redis.sentinel import MasterNotFoundError

        try:
            host, port = self._sentinels.discover_master(self._service)
        except MasterNotFoundError:  # some versions of the library quote their options, passwords included
            raise MasterNotFoundError(
                f"no Sentinel names a working primary for {shown(self._service)}: they are failing over or cannot be "
                "reached, or the service's name or sentinel_password is wrong"
            ) from None
        return host, int(port)

    def _ask_cluster(self) -> Address:
        from redis.cluster import ClusterNode, RedisCluster

        first, *others = dict.fromkeys([*self._hosts, *self._known_nodes])
        seeds = [ClusterNode(*address) for address in others]  # type: ignore[no-untyped-call]
        options: dict[str, Any] = _options(self._locating_seconds) | {
            "startup_nodes": seeds,
            "require_full_coverage": False,
        }
        cluster: Any = RedisCluster(url=self._url(first), **options)
        with contextlib.closing(cluster):
            self._known_nodes = [(node.host, node.port) for node in cluster.get_nodes()]
            owner = cluster.get_node_from_key(self._key)
        return owner.host, owner.port

    def close(self) -> None:
        for client in [self._node, *(self._sentinels.sentinels if self._sentinels else ())]:
            client.close()


def _options(timeout: float | None) -> dict[str, Any]:
    return {"protocol": 2, "socket_timeout": timeout, "socket_connect_timeout": timeout}


def _says_cluster(node: Any) -> bool:
    """HELLO, unlike INFO, is open to every user. A proxy that lacks it hides any Cluster behind it."""
    from redis import ResponseError

    try:
        fields = node.execute_command("HELLO", 2)
    except ResponseError:
        return False
    return bool(dict(zip(fields[::2], fields[1::2], strict=True)).get(b"mode") == b"cluster")
