"""`cpu-tbe push`."""

import contextlib
import json
import os
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from cpu_tbe.cli.app import app
from cpu_tbe.cli.option_groups import with_groups
from cpu_tbe.cli.reading import Reading
from cpu_tbe.errors import Error, InvalidInput
from cpu_tbe_server.service.settings import KEY_PASSWORD_VARIABLE, WRITE_TOKEN_VARIABLE, Settings


def _file(meaning: str) -> Any:
    return typer.Option(exists=True, dir_okay=False, help=meaning, rich_help_panel="TLS")


def _tls(url: str, cert: Path | None, key: Path | None, cacert: Path | None) -> ssl.SSLContext:
    import httpx

    if key and not cert:
        raise InvalidInput("--key needs --cert")
    if not url.lower().startswith("https://"):
        raise InvalidInput("--cert and --cacert need an https:// --url; a broker's go in its URL, as ?ssl_certfile=...")
    try:
        context = ssl.create_default_context(cafile=cacert) if cacert else httpx.create_ssl_context()
        if cert:
            context.load_cert_chain(cert, key, os.environ.get(KEY_PASSWORD_VARIABLE, "").strip())
    except OSError as error:
        raise InvalidInput(f"cannot use the TLS certificate, key or key password: {error}") from None
    return context


def _has_items(path: Path, is_recommender: Callable[[], bool]) -> bool:
    """Whatever is no delta is refused before the upload, unless it is for a recommender."""
    from cpu_tbe.snapshot.delta import read_delta
    from cpu_tbe.system.memory import map_copy_on_write

    try:
        if not path.is_file() or not path.stat().st_size:
            raise InvalidInput(f"{path} is missing, empty or not a file; `cpu-tbe diff` writes a delta")
        read_delta(map_copy_on_write(path))
    except InvalidInput:
        with contextlib.suppress(Error):
            if is_recommender():
                return True
        raise
    return False


@app.command()
@with_groups
def push(
    file: Annotated[
        str, typer.Argument(help="A delta, as `cpu-tbe diff` writes, or items in any file that `score` reads.")
    ],
    reading: Reading,
    model: Annotated[str | None, typer.Option(help="The model's name on the server.")] = None,
    recommender: Annotated[str | None, typer.Option(help="The recommender's name on the server.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="The items become the whole catalogue.")] = False,
    url: Annotated[
        str, typer.Option(help="The server; with --stream, a replica that checks the delta first.")
    ] = f"http://{Settings.host}:{Settings.port}",
    stream: Annotated[
        str | None,
        typer.Option(envvar="CPU_TBE_STREAM", metavar="URL", help="Publish to this Valkey or Redis instead."),
    ] = None,
    broker_replicas: Annotated[
        int, typer.Option(min=0, metavar="N", help="With --stream, wait until N of the broker's replicas have it.")
    ] = 0,
    producer: Annotated[str | None, typer.Option(help="With --sequence, makes it safe to send again.")] = None,
    sequence: Annotated[int | None, typer.Option(min=0, help="Above the producer's last one.")] = None,
    if_revision: Annotated[int | None, typer.Option(min=0, help="Apply only on top of this revision.")] = None,
    allow_stale: Annotated[bool, typer.Option("--allow-stale", help="Accept that item vectors go stale.")] = False,
    timeout: Annotated[float, typer.Option(min=0.1, max=1e6, help="Seconds to wait for the server.")] = 600,
    cert: Annotated[Path | None, _file("A client certificate, for a server that asks for one.")] = None,
    key: Annotated[Path | None, _file(f"Its key, if that is apart. Password: {KEY_PASSWORD_VARIABLE}.")] = None,
    cacert: Annotated[Path | None, _file("Trust the server only if these signed its certificate.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the server's reply.")] = False,
) -> None:
    """Send a model a delta, or a recommender items, as one revision. Any token comes from CPU_TBE_WRITE_TOKEN."""
    from rich.progress import BarColumn, DownloadColumn, TransferSpeedColumn

    from cpu_tbe.client import Client
    from cpu_tbe_quant.terminal import progress

    if not (name := model or recommender) or (model and recommender):
        raise InvalidInput("give either --model or --recommender")
    if (producer is None) != (sequence is None):
        raise InvalidInput("--producer and --sequence go together; give both or neither")
    token, delta = os.environ.get(WRITE_TOKEN_VARIABLE), Path(file)
    options: dict[str, Any] = {"producer": producer, "sequence": sequence, "if_revision": if_revision}
    verify = _tls(url, cert, key, cacert) if cert or key or cacert else True
    with Client(
        url, name, token=token, timeout=timeout, verify=verify, stream=stream, broker_replicas=broker_replicas
    ) as client:
        if replace or recommender or _has_items(delta, client.is_recommender):
            options |= {"reading": reading.options(), "ignore_table_log": reading.ignore_table_log}
            reply = client.push_items(file, replace=replace, **options)
        else:
            with progress("", delta.stat().st_size, BarColumn(), DownloadColumn(), TransferSpeedColumn()) as advance:
                reply = client.push(delta, progress=advance, allow_stale=allow_stale, **options)
    if as_json:
        print(json.dumps(reply | ({"includes": f"stream={client.last_published}"} if stream else {})))
    elif stream:
        print(f"{'already ' if reply['duplicate'] else ''}published as entry {reply['position']}")
    elif reply["duplicate"]:
        print(f"already applied; the {'model' if 'rows' in reply else 'catalogue'} is at revision {reply['revision']}")
    elif replace:
        print(f"revision {reply['revision']}: {reply['inserted']:,} items, in place of {reply['deleted']:,}")
    elif "rows" not in reply:
        print(f"revision {reply['revision']}: {reply['inserted']:,} items added, {reply['updated']:,} updated")
    else:
        pruned = f", {reply['skipped_rows']:,} pruned rows skipped" if reply["skipped_rows"] else ""
        print(f"revision {reply['revision']}: {reply['rows']:,} rows updated{pruned}")
