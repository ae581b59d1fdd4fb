"""Publishing to a stream. An entry that cannot be applied would halt every replica, so one of them tries it first."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from cpu_tbe.client import wire
from cpu_tbe.client.errors import Unreachable
from cpu_tbe.client.transport import Transport
from cpu_tbe.embedding.change import UNSTATED
from cpu_tbe.errors import Error, TableFull
from cpu_tbe.live.errors import RevisionMismatch, WrongBase
from cpu_tbe.live.stream import FORMAT_VERSION, Stream, check_entry_size
from cpu_tbe.snapshot.delta import encode_delta, read_delta
from cpu_tbe.snapshot.position import Position
from cpu_tbe.system.arrays import UINT8

_CATCH_UP_SECONDS, _POLL_SECONDS = 30.0, 0.01
_NO_POSITION = -1  # at which no stream ends, so nothing is added


class Publishing:
    def __init__(
        self, http: Transport, path: str, stream: Stream, broker_replicas: int, of_items: bool = False
    ) -> None:
        self._http, self._path, self._stream, self._broker_replicas = http, path, stream, broker_replicas
        self._version = FORMAT_VERSION if of_items else None

    def publish(
        self, delta: bytes, compared: bytes, producer: str | None, sequence: int | None, if_position: int | None
    ) -> tuple[Position, bool]:
        """The entry's position, and whether it is a repeat, which is recognised by `compared`."""

        def send(entry: bytes, after: int | None) -> tuple[Position, bool] | None:
            check_entry_size(len(entry))
            return self._stream.publish(
                entry, producer, sequence, self._broker_replicas, compared, after, self._version
            )

        deadline, has_waited = time.monotonic() + _CATCH_UP_SECONDS, False
        while True:
            try:
                checked = self._check(delta)
            except Error as refusal:
                if producer and (repeat := send(encode_delta({}), _NO_POSITION)):  # it need not fit a second time
                    return repeat
                may_be_early = self._version or refusal.code in (WrongBase.code, TableFull.code)
                if has_waited or not may_be_early or isinstance(refusal, Unreachable):
                    raise
            else:
                after = if_position if checked["position"] is None else checked["position"]
                entry = delta if self._version else _completed(delta, checked)
                if if_position in (None, after) and (done := send(entry, after)):
                    return done
            end = self._stream.end().number
            if if_position not in (None, end):
                raise RevisionMismatch(f"if_position is {if_position}, but the stream ends at entry {end}")
            self._wait_for_replica(end, deadline)
            has_waited = True

    def _check(self, delta: bytes) -> dict[str, Any]:
        try:
            return self._http.send(f"{self._path}:check", delta, wire.BINARY)
        except Unreachable as error:
            raise Unreachable(f"nothing was published, as a replica must check each entry first: {error}") from None

    def _wait_for_replica(self, end: int, deadline: float) -> None:
        while stream := self._http.send(self._path)["stream"]:
            time.sleep(_POLL_SECONDS)
            if time.monotonic() > deadline:
                raise Unreachable(
                    f"nothing was published: the replica must be at the stream's last entry, {end}, to tell whether "
                    f"this one fits, but is at {stream['position']}: {stream['problem'] or 'the stream keeps moving'}"
                )
            if stream["position"] >= end:
                return


def _completed(delta: bytes, checked: dict[str, Any]) -> bytes:
    """With the id rules and the formats that it was checked against, for replicas that serve another snapshot."""
    change = read_delta(np.frombuffer(delta, UINT8)).under(checked["id_rules"])
    tables = {
        name: rows._replace(format=checked["formats"][name]) if rows.format in (None, UNSTATED) else rows
        for name, rows in change.tables.items()
    }
    return encode_delta(replace(change, tables=tables))
