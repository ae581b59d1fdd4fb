"""`cpu-tbe serve`."""

import os
import sys
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from cpu_tbe.cli.app import app
from cpu_tbe.cli.option_groups import with_groups
from cpu_tbe.errors import InvalidInput, unknown
from cpu_tbe.system.sizes import parse_size
from cpu_tbe_server.service.settings import (
    KEY_PASSWORD_VARIABLE,
    READ_TOKEN_VARIABLE,
    WRITE_TOKEN_VARIABLE,
    Limits,
    Settings,
    Tls,
    check_model_name,
)

_LIMITS = "Limits, for each worker"
LogFormat = StrEnum("LogFormat", ["auto", "json", "text"])
LogLevel = StrEnum("LogLevel", ["debug", "info", "warning", "error"])


def _option(name: str, meaning: str, panel: str | None = None, **more: Any) -> Any:
    variable = "CPU_TBE_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, show_envvar=False, help=meaning, rich_help_panel=panel, **more)


def _limit(name: str, meaning: str, most: int | None = None) -> Any:
    return _option(name, meaning, _LIMITS, min=1, max=most, metavar="N")


def _size(name: str, meaning: str, panel: str | None = _LIMITS) -> Any:
    return _option(name, meaning, panel, metavar="SIZE", parser=lambda text: parse_size(str(text), f"--{name}"))


def _file(name: str, meaning: str) -> Any:
    return _option(name, meaning, "TLS", exists=True, dir_okay=False)


def _port(text: str) -> int:
    # Kubernetes gives every pod CPU_TBE_PORT=tcp://... when its namespace has a service called cpu-tbe.
    port = str(Settings.port) if str(text).startswith("tcp://") else str(text)
    if not (port.isascii() and port.isdigit() and int(port) < 1 << 16):
        raise typer.BadParameter("a port must be from 0 to 65535")
    return int(port)


@dataclass
class _Limits:
    max_body_bytes: Annotated[int, _size("max-body-bytes", "A body, once decompressed.")] = Limits.max_body_bytes
    max_delta_bytes: Annotated[int, _size("max-delta-bytes", "The body of an update.")] = Limits.max_delta_bytes
    max_reply_bytes: Annotated[int, _size("max-reply-bytes", "The results in a reply.")] = Limits.max_reply_bytes
    max_depth: Annotated[int, _limit("max-depth", "Nesting of JSON.", 256)] = Limits.max_depth
    max_json_values: Annotated[int, _limit("max-json-values", "Values in one JSON body.")] = Limits.max_json_values
    max_batch: Annotated[int, _limit("max-batch", "Samples in a request.")] = Limits.max_batch
    max_ids: Annotated[int, _limit("max-ids", "Ids in a request.")] = Limits.max_ids
    max_search_scores: Annotated[int, _limit("max-search-scores", "Queries times rows in a search.")] = (
        Limits.max_search_scores
    )
    max_connections: Annotated[int, _limit("max-connections", "Connections open at once.")] = Limits.max_connections
    max_queue: Annotated[int, _limit("max-queue", "Requests of one kind in progress.")] = Limits.max_queue
    max_wait: Annotated[
        float,
        _option("max-wait", "How long a read may queue; 0 for no limit.", _LIMITS, min=0, metavar="SECONDS"),
    ] = Limits.max_wait
    transfer_timeout: Annotated[
        float,
        _option("transfer-timeout", "Time to send a request, plus 1 s a MiB.", _LIMITS, min=0.1, metavar="SECONDS"),
    ] = Limits.transfer_timeout


@app.command()
@with_groups
def serve(
    roots: Annotated[
        list[Path],
        typer.Argument(metavar="ROOT...", help="A snapshot, a folder of numbered ones, or a recommender's .toml file."),
    ],
    name: Annotated[
        list[str] | None, _option("name", "Its name, once for each ROOT. Default: the folder's or the file's.")
    ] = None,
    host: Annotated[str, _option("host", "The address to listen on.")] = Settings.host,
    port: Annotated[
        int, _option("port", "For HTTP; 0 picks a free one.", parser=_port, metavar="PORT")
    ] = Settings.port,
    grpc_port: Annotated[
        str | None, _option("grpc-port", "Also serve gRPC on this port; 0 picks a free one.", metavar="PORT")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        _option("allow-host", "A name of this server, or a site whose pages may read it.", metavar="NAME"),
    ] = None,
    allow_search: Annotated[
        list[str] | None,
        _option("allow-search", "Let readers search this keyed table, and so see its keys.", metavar="TABLE"),
    ] = None,
    workers: Annotated[int, _option("workers", "Processes, over one copy of the tables.", min=1, max=256)] = 1,
    threads: Annotated[
        int | None, _option("threads", "Kernel threads in each worker. Default: cores / workers.", min=1)
    ] = None,
    state_dir: Annotated[
        Path | None,
        _option("state-dir", "Where updates are kept. Default: ROOT/.state, or ROOT.state beside a lone snapshot."),
    ] = None,
    watch: Annotated[
        float, _option("watch", "Take newer snapshots, at start and this often.", min=0, metavar="SECONDS")
    ] = 0,
    log_bytes: Annotated[int, _size("log-bytes", "The update log's size before compaction.", None)] = 1 << 30,
    ssd: Annotated[
        list[str] | None,
        _option("ssd", "Keep a table on disk behind a cache: items=2GB, or sets x ways.", metavar="TABLE=SIZE"),
    ] = None,
    ray_shards: Annotated[
        str | None, _option("ray-shards", "Keep the shards in actors on this Ray cluster.", metavar="HOST:PORT")
    ] = None,
    follow: Annotated[
        str | None, _option("follow", "Be a replica: take updates only from this Valkey or Redis.", metavar="URL")
    ] = None,
    drain_timeout: Annotated[
        int, _option("drain-timeout", "How long SIGTERM waits for requests in progress.", min=0, metavar="SECONDS")
    ] = Settings.drain_timeout,
    *,
    limits: _Limits,
    ssl_certfile: Annotated[Path | None, _file("ssl-certfile", "Serve HTTPS with this certificate chain.")] = None,
    ssl_keyfile: Annotated[Path | None, _file("ssl-keyfile", f"Its key. Password: {KEY_PASSWORD_VARIABLE}.")] = None,
    ssl_ca_certs: Annotated[Path | None, _file("ssl-ca-certs", "Require client certificates signed by these.")] = None,
    log_format: Annotated[LogFormat, _option("log-format", "auto is text on a terminal.", "Logs")] = LogFormat.auto,
    log_level: Annotated[LogLevel, _option("log-level", "The least that is logged.", "Logs")] = LogLevel.info,
    access_log: Annotated[bool, _option("access-log", "Log every request.", "Logs")] = False,
    slow_request: Annotated[
        float,
        _option("slow-request", "Log requests that take this long; 0 for none.", "Logs", min=0, metavar="SECONDS"),
    ] = Settings.slow_request,
) -> None:
    """Serve models and recommenders over HTTP, with live updates.

    Every option is also an environment variable: --max-batch is CPU_TBE_MAX_BATCH. Writes need the token in
    CPU_TBE_WRITE_TOKEN if it is set, and are off beyond loopback if it is not. CPU_TBE_READ_TOKEN guards reads.
    """
    served, recommenders = _named(roots, name)
    if not ssl_certfile and (ssl_keyfile or ssl_ca_certs):
        raise InvalidInput("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile")
    settings = Settings(
        host=host,
        port=port,
        grpc_port=None if grpc_port is None or grpc_port.startswith("tcp://") else _port(grpc_port),
        workers=workers,
        allowed_hosts=frozenset(map(str.lower, allow_host or ())),
        searchable=frozenset(allow_search or ()),
        limits=Limits(**vars(limits)),
        tls=Tls(ssl_certfile, ssl_keyfile, _secret(KEY_PASSWORD_VARIABLE), ssl_ca_certs) if ssl_certfile else None,
        write_token=_secret(WRITE_TOKEN_VARIABLE),
        read_token=_secret(READ_TOKEN_VARIABLE),
        json_logs=log_format is LogFormat.json or (log_format is LogFormat.auto and not sys.stderr.isatty()),
        log_level=log_level.value,
        access_log=access_log,
        slow_request=slow_request,
        drain_timeout=drain_timeout,
    )

    from cpu_tbe.live.interface import LiveSettings
    from cpu_tbe.live.recommender import RecommenderSettings
    from cpu_tbe.live.state_folder import state_dirs
    from cpu_tbe_server.supervisor import run

    folders, storages = state_dirs(state_dir, [*served, *recommenders]), _storage_of_each([*served.values()], ssd)
    in_recommenders = {model for *_, parts in recommenders.values() for model in parts.values()}
    models = [
        LiveSettings(
            model,
            root,
            folders[model],
            threads,
            watch_seconds=watch,
            log_bytes=log_bytes,
            storage=storage,
            follow=follow,
            ray_shards=ray_shards,
            in_recommender=model in in_recommenders,
        )
        for (model, root), storage in zip(served.items(), storages, strict=True)
    ]
    others = [RecommenderSettings(n, *each, folders[n], log_bytes, follow) for n, each in recommenders.items()]
    run.serve(models, settings, others)


def _named(
    roots: list[Path], given: list[str] | None
) -> tuple[dict[str, Path], dict[str, tuple[Path, Any, dict[str, str]]]]:
    """Each model's root; and each recommender's file, config and models. A folder is served once, under one name."""
    from cpu_tbe.recommender.config import is_recommender, read_config

    paths = [Path(os.path.abspath(root)) for root in roots]
    names = [check_model_name(name) for name in given or [x.stem if is_recommender(x) else x.name for x in paths]]
    if len(names) != len(roots):
        raise InvalidInput(f"give --name once for each of the {len(roots)} roots, or not at all")
    models = [(name, root) for name, root in zip(names, roots, strict=True) if not is_recommender(root)]
    recommenders = {}
    for name, path in [(name, path) for name, path in zip(names, paths, strict=True) if is_recommender(path)]:
        recommenders[name] = path, (config := read_config(path)), (parts := dict[str, str]())
        for part, root in config.roots.items():
            if not (same := [model for model, other in models if other.resolve() == root.resolve()]):
                models.append((check_model_name(root.name), root))
                names.append(root.name)
            parts[part] = same[0] if same else root.name
    if twice := [name for name in names if names.count(name) > 1]:
        raise InvalidInput(f"two models are named {twice[0]!r}; give each its own --name")
    return dict(models), recommenders


def _storage_of_each(roots: list[Path], flags: list[str] | None) -> list[dict[str, Any]]:
    """Each model takes the names that its newest snapshot has."""
    from cpu_tbe.backends.ssd import parse_storage
    from cpu_tbe.snapshot.root import Root

    storage = parse_storage(flags)
    if len(roots) == 1 or not storage:
        return [storage] * len(roots)
    tables_of_each = [Root(root).newest().manifest.tables for root in roots]
    known = dict.fromkeys(name for tables in tables_of_each for name in tables)
    if absent := storage.keys() - known:
        raise unknown("table for --ssd:", min(absent), known)
    return [{name: ssd for name, ssd in storage.items() if name in tables} for tables in tables_of_each]


def _secret(variable: str) -> str | None:
    """Secrets have no flags, which other users could list. One that came from a file often ends in a newline."""
    value = os.environ.get(variable)
    return value and value.strip()
