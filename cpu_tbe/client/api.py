"""The client, and its methods that change a model."""

import dataclasses
import io
import os
import ssl
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np

from cpu_tbe.client import wire
from cpu_tbe.client.errors import ServerError
from cpu_tbe.client.id_rules import KnownIdRules
from cpu_tbe.client.publishing import Publishing
from cpu_tbe.client.raw_values import RawRequest
from cpu_tbe.client.reads import Predictions
from cpu_tbe.client.recommending import Recommending
from cpu_tbe.client.transport import Body, Transport
from cpu_tbe.embedding.change import Change, HeadUpdate, Updates
from cpu_tbe.errors import Error, InvalidInput, shown
from cpu_tbe.inputs.columns import Column, Columns, Context
from cpu_tbe.live.errors import RevisionMismatch
from cpu_tbe.live.stream import Stream, StreamEntry, check_entry_size
from cpu_tbe.snapshot.delta import encode_delta, read_delta
from cpu_tbe.snapshot.position import Position
from cpu_tbe.system.arrays import Ints, as_count

if TYPE_CHECKING:
    from cpu_tbe.datafiles.rows import ReadOptions

_CHUNK_BYTES = 1 << 20


def _allowing_stale(path: str | os.PathLike[str]) -> bytes:
    return encode_delta(Change.of(read_delta(np.fromfile(path, np.uint8)), allow_stale=True))


class Client(Recommending):
    """Calls the model or recommender of that name on the server at `url`. It is safe to share between threads.

    `token` is the server's read or write token, `timeout` is in seconds, and `verify` may be an `ssl.SSLContext` with
    private certificates. With a `version` or a `label`, such as "canary", it reads that snapshot and sends no updates.

    Reads are retried up to `retries` times. A write is retried only if it surely had no effect, or if it has a
    `producer` and a `sequence`. Writes return the server's reply, and are refused unless the model is at `if_revision`.
    Bad input raises the same errors as in `Model`, and other refusals raise `ServerError`. If no answer comes, it
    raises `Unreachable`, or `OutcomeUnknown` if a write may have been applied.

    With `stream`, the URL of a Valkey or Redis, `update` and `push` publish there for replicas to follow, and return
    once `broker_replicas` of the broker's own replicas have the entry. The server at `url` checks it first.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        token: str | None = None,
        timeout: float | None = 60.0,
        retries: int = 3,
        verify: ssl.SSLContext | bool = True,
        stream: str | None = None,
        broker_replicas: int = 0,
        version: int | None = None,
        label: str | None = None,
    ) -> None:
        super().__init__(Transport(url, token, timeout, retries, verify), model, version, label)
        self._stream = Stream(stream, model, timeout) if stream else None
        self._copies = as_count(broker_replicas, "broker_replicas", 0, 1000)
        if broker_replicas and not stream:
            raise InvalidInput("waiting for the broker's replicas needs a stream")
        # The last entry that this client published, as a snapshot records it: producers={"stream": last_published}.
        self.last_published: str | None = None
        self._id_rules = KnownIdRules(self._http, self._v1)

    def rows_for(self, feature: str, raw_values: Column) -> Ints:
        """Find the int64 row numbers of a feature's raw values. `update` is refused if a refresh then moves them."""
        body = RawRequest(self._model_status).rows(feature, raw_values)
        while not self._id_rules.remember(reply := self._read("rows", body)):
            pass  # a refresh came between
        return np.array(reply["rows"], np.int64)

    def update(
        self,
        updates: Updates | Change | Any = None,
        *,
        items: Any = None,
        delete: Collection[int | str] | None = None,
        head: HeadUpdate | None = None,
        producer: str | None = None,
        sequence: int | None = None,
        if_revision: int | None = None,
        if_position: int | None = None,
        allow_stale: bool = False,
    ) -> dict[str, Any]:
        """Change rows, keys and head weights as one durable revision. The arguments are those of `Model.update`.

        With a `producer` name and its increasing `sequence`, the server applies a repeated update only once. On a
        stream, `if_position` publishes it only if the last entry has that number.

        A recommender takes `items`, which may come first, and keys to `delete`, as `Recommender.update` does.
        """
        if items is not None or delete is not None or self._key or self._takes_as_items(updates):
            from cpu_tbe.catalogue.changes import ItemChange  # a model's client does without Arrow

            if head is not None or allow_stale or (items is not None and updates is not None):
                raise InvalidInput("give a recommender its items once; weights go to a client of its model")
            key = self._key or self.describe().key
            body = bytes(ItemChange.of(key, updates if items is None else items, delete).to_bytes(key))
            return self._send_delta(body, len(body), producer, sequence, if_revision, None, if_position)
        change = Change.of({} if updates is None else updates, head, allow_stale)
        delta = encode_delta(change.under(self._id_rules.for_update(change.tables)))
        # A retry is known by its rows alone, as the first try may have named other id rules.
        compared = encode_delta(change) if self._stream and producer else None
        try:
            return self._send_delta(delta, len(delta), producer, sequence, if_revision, compared, if_position)
        except ServerError:
            self._id_rules.forget_served()
            raise

    def _takes_as_items(self, updates: object) -> bool:
        if isinstance(updates, Mapping):
            return not all(isinstance(part, tuple | Mapping) for part in updates.values()) and self.is_recommender()
        return updates is not None and not isinstance(updates, Change) and self.is_recommender()

    def push_items(
        self,
        location: str | os.PathLike[str],
        *,
        replace: bool = False,
        producer: str | None = None,
        sequence: int | None = None,
        if_revision: int | None = None,
        reading: "ReadOptions | None" = None,
        ignore_table_log: bool = False,
    ) -> dict[str, Any]:
        """Send a recommender the items in any file that `cpu-tbe score` reads, as one update.

        With `replace`, they become the whole catalogue, and their columns its columns.
        """
        from cpu_tbe.catalogue.files import Hints, name_of, read_items
        from cpu_tbe.datafiles.rows import ReadOptions

        hints = msgspec.convert((info := self.describe()).reading, Hints)
        if not replace:
            hints.types.update({name: kind for name, kind in info.columns.items() if not kind.endswith("null")})
        options = hints.options(reading or ReadOptions(), is_own_file=name_of(os.fspath(location)) == info.file)
        change = read_items(os.fspath(location), info.key, hints, options, ignore_table_log)
        body = bytes(dataclasses.replace(change, replaces=replace).to_bytes(info.key))
        return self._send_delta(body, len(body), producer, sequence, if_revision)

    def add_items(
        self, table: str, keys: Collection[int | str], columns: Columns, context: Context | None = None
    ) -> dict[str, Any]:
        """Compute items' vectors from their raw columns, and insert or overwrite them as one update."""
        while True:
            if (made := (status := self._model_status()).get("vectors", {}).get(table)) is None:
                raise InvalidInput(f"table {shown(table)} was not made by `cpu-tbe index`, so no output gives its rows")
            vectors = self.predict(columns, context, outputs=[made["output"]])
            items, done = {table: {"keys": keys, "rows": vectors.predictions}}, None
            if made["stale"] and len(keys) >= status["tables"][table]["keys"]["held"]:
                done = self._update_unless_overtaken(items, vectors)  # which may make the table fresh
            done = done or self.update(items, allow_stale=True)
            if not self._is_outdated(vectors, done, table, columns, context):
                return done

    def _is_outdated(
        self, vectors: Predictions, done: dict[str, Any], table: str, columns: Columns, context: Context | None
    ) -> bool:
        """Whether a refresh, or an update that brought its own vectors, has put another tower in between."""
        if done.get("snapshot", vectors.snapshot) != vectors.snapshot:
            return True
        now, then = (done["position"], vectors.position) if self._stream else (done["revision"], vectors.revision)
        if now - 1 == then or (made := self._model_status()["vectors"][table])["stale"]:
            return False
        again = self.predict(columns, context, outputs=[made["output"]])
        return not np.array_equal(np.asarray(again.predictions), np.asarray(vectors.predictions))

    def _update_unless_overtaken(self, updates: Updates, read: Predictions) -> dict[str, Any] | None:
        try:
            if self._stream:
                return self.update(updates, if_position=read.position)
            return self.update(updates, if_revision=read.revision)
        except Error as error:
            if error.code != RevisionMismatch.code:
                raise
            return None

    def push(
        self,
        path: str | os.PathLike[str],
        *,
        producer: str | None = None,
        sequence: int | None = None,
        if_revision: int | None = None,
        progress: Callable[[int], None] | None = None,
        allow_stale: bool = False,
    ) -> dict[str, Any]:
        """Stream a delta file as one update. `progress` is told each advance in bytes, even across retries."""
        reported = 0
        with io.BytesIO(_allowing_stale(path)) if allow_stale else open(path, "rb") as file:

            def pieces() -> Iterator[bytes]:
                nonlocal reported
                file.seek(0)
                while piece := file.read(_CHUNK_BYTES):
                    yield piece
                    if progress and file.tell() > reported:
                        progress(file.tell() - reported)
                        reported = file.tell()

            return self._send_delta(pieces, file.seek(0, os.SEEK_END), producer, sequence, if_revision)

    def refresh(
        self,
        snapshot: int | None = None,
        *,
        discard_updates: bool = False,
        replace_items: bool = False,
        if_revision: int | None = None,
        retrieve: int | None = None,
        rank: int | None = None,
    ) -> dict[str, Any]:
        """Serve the newest snapshot, or the one of that number, and return once it has taken over.

        `discard_updates` deletes all updates. `replace_items` goes ahead even if items that updates added or deleted
        would be lost or come back.

        A recommender's two models take over together, and `retrieve` and `rank` name their snapshots.
        """
        options = {"snapshot": snapshot, "replace_items": replace_items or None, "if_revision": if_revision}
        options |= {"retrieve": retrieve, "rank": rank, "discard_updates": discard_updates}
        return self._write("refresh", **options)

    def load_canary(self, snapshot: int | None = None, *, if_revision: int | None = None) -> dict[str, Any]:
        """Serve the newest snapshot, or the one named, beside the current one, under the label "canary"."""
        return self._write("load_canary", snapshot=snapshot, if_revision=if_revision)

    def promote(
        self, *, discard_updates: bool = False, replace_items: bool = False, if_revision: int | None = None
    ) -> dict[str, Any]:
        """Refresh to the canary, which is already loaded."""
        return self._write(
            "promote", discard_updates=discard_updates, replace_items=replace_items, if_revision=if_revision
        )

    def drop_canary(self, *, if_revision: int | None = None) -> dict[str, Any]:
        """Stop serving the canary."""
        return self._write("drop_canary", if_revision=if_revision)

    def rollback(self, revision: int, *, if_revision: int | None = None) -> dict[str, Any]:
        """Undo the updates after `revision`, as a new revision."""
        return self._write("rollback", revision=revision, if_revision=if_revision)

    def resume(self, *, if_revision: int | None = None) -> dict[str, Any]:
        """Let publishers go on after a roll-back."""
        return self._write("resume", if_revision=if_revision)

    def export(self, *, if_revision: int | None = None) -> dict[str, Any]:
        """Have the server write its live weights as a snapshot, or its catalogue as Parquet, in its state folder."""
        return self._write("export", if_revision=if_revision)

    def stream_end(self) -> Position | None:
        """The last entry that anyone has published, or None for a client without a stream."""
        return self._stream.end() if self._stream else None

    def stream_entries(self, after: int, end: int) -> Iterator[StreamEntry]:
        """Those after the one and up to the other that the stream still has."""
        while self._stream and after < end and (entries := self._stream.read(after, 1, 0).entries):
            if (after := entries[0].position.number) <= end:
                yield entries[0]

    def close(self) -> None:
        self._http.close()
        if self._stream:
            self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, verb: str, **options: object) -> dict[str, Any]:
        body = wire.encode_json({name: value for name, value in options.items() if value is not None})

        def send(path: str) -> dict[str, Any]:
            return self._http.send(f"{path}:{verb}", body, writes=True, repeatable=False)

        return self._either(lambda: send(self._model_path), lambda: send(self._recommender_path))

    def _send_delta(
        self,
        body: Body,
        size: int,
        producer: str | None,
        sequence: int | None,
        if_revision: int | None,
        compared: bytes | None = None,
        if_position: int | None = None,
    ) -> dict[str, Any]:
        if self._v1 != self._model_path:
            raise InvalidInput("updates go to the stable snapshot, so send them from a client with no version or label")
        path = self._recommender_path if self._key else self._v1
        if self._stream:
            if if_revision is not None:
                raise InvalidInput("if_revision has no meaning for a stream: each replica has its own revisions")
            check_entry_size(size)
            delta = body if isinstance(body, bytes) else b"".join(body())
            publishing = Publishing(self._http, path, self._stream, self._copies, of_items=bool(self._key))
            position, duplicate = publishing.publish(delta, compared or delta, producer, sequence, if_position)
            self.last_published = str(position)
            return {"position": position.number, "duplicate": duplicate}
        if if_position is not None:
            raise InvalidInput("if_position needs a client with a stream; a server's own updates take if_revision")
        options = {"producer": producer, "sequence": sequence, "if_revision": if_revision}
        query = {name: str(value) for name, value in options.items() if value is not None}
        headers, repeatable = wire.BINARY | {"Content-Length": str(size)}, producer is not None and sequence is not None
        return self._http.send(f"{path}:update", body, headers, query, writes=True, repeatable=repeatable)
