"""A model's stream of updates on Valkey or Redis. docs/formats.md gives the format. Needs no Numba."""

import math
import secrets
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from cpu_tbe.errors import Error, InvalidInput, shown
from cpu_tbe.live.broker import Broker
from cpu_tbe.snapshot.delta import read_delta
from cpu_tbe.snapshot.position import Position
from cpu_tbe.system.arrays import MAX_INT64, UINT8, as_count

FORMAT_VERSION = 3  # that of a change to a catalogue; a delta has its own
READABLE_VERSIONS = [b"%d" % version for version in range(1, FORMAT_VERSION + 1)]
MAX_ENTRY_BYTES = 500_000_000  # under the brokers' default limit for one value
_SILENT_SECONDS = 25  # a primary pings its replicas every 10 by default, and a dead link takes 60 to count as down
_FAILOVER_PAUSE_SECONDS = 0.1
_IN_DOUBT = "; the entry may or may not have been added, and only one with a producer is safe to repeat"

# Entries are numbered without gaps, so a missing one shows. Each names the one before it, so that a stream which
# lost its tail and grew again shows too. Sequences are padded text, as Lua's numbers have only 53 bits.
_PUBLISH = """
local stream, state = KEYS[1], KEYS[2]
local version, token, delta, producer, sequence, content, wanted = unpack(ARGV)
if producer ~= '' then
  local last = redis.call('HGET', state, 'producer:' .. producer)
  if last and sequence <= string.sub(last, 1, 19) then
    if sequence .. content ~= string.sub(last, 1, 51) then
      return {'conflict', string.sub(last, 1, 19), ''}
    end
    -- A write, so that WAIT on this connection covers the entry too.
    redis.call('HSET', state, 'producer:' .. producer, last)
    local id = '0-' .. string.sub(last, 52)
    local entry = redis.call('XRANGE', stream, id, id)[1]
    return {'duplicate', string.sub(last, 52), entry and entry[2][4] or ''}
  end
end
local last = redis.call('HGET', state, 'number') or '0'
if wanted ~= '' and wanted ~= last then
  return {'moved', last, ''}
end
local number = string.format('%d', last + 1)
local after = redis.call('HGET', state, 'token') or ''
redis.call('XADD', stream, '0-' .. number, 'version', version, 'token', token, 'after', after, 'delta', delta)
redis.call('HSET', state, 'number', number, 'token', token)
redis.call('HSETNX', state, 'checked_from', number)
if producer ~= '' then
  redis.call('HSET', state, 'producer:' .. producer, sequence .. content .. number)
end
return {'published', number, token}
"""


class StreamError(Error):
    """The broker could not be reached, or refused."""

    code = "stream_unavailable"
    token = ""  # of the entry that may have been added


class StreamConflict(Error):
    code = "sequence_conflict"


@dataclass(frozen=True)
class StreamEntry:
    position: Position
    after: str  # the token of the entry before it
    version: bytes
    delta: bytes


class StreamRead(NamedTuple):
    end: Position  # where the stream ended just before
    entries: list[StreamEntry]
    lagging: str | None  # why the broker itself may lack later entries
    checked_from: int  # the first entry from a release that always records id rules and tokens, or MAX_INT64


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _unless_failed(answers: list[Any]) -> list[Any]:
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    return answers


class Stream:
    """Safe to share between threads. It connects when it is first used, and again after a failure."""

    def __init__(self, url: str, model: str, timeout: float | None) -> None:
        self._keys = f"cpu-tbe:{{{model}}}", f"cpu-tbe:{{{model}}}:state"
        self._broker, self._timeout = Broker(url, self._keys[0], timeout), timeout
        self.name = f"{self._keys[0]} at {self._broker.name}"

    def publish(
        self,
        delta: bytes,
        producer: str | None,
        sequence: int | None,
        broker_replicas: int = 0,
        compared: bytes | None = None,
        after: int | None = None,
        version: int | None = None,
    ) -> tuple[Position, bool] | None:
        """Add one entry, and wait until so many of the broker's replicas have it. Also says if it is a duplicate.

        Each producer's last sequence is remembered, so that one may be sent again. A repeat is recognised by
        `compared`, which defaults to the delta. With `after`, a new entry is added only if that one is the last.
        """
        if (producer is None) != (sequence is None) or producer == "":
            raise InvalidInput("a producer's name and a sequence go together; give both or neither")
        version, token = version or read_delta(np.frombuffer(delta, UINT8)).format_version, secrets.token_hex(8)
        sequence_text = f"{as_count(sequence or 0, 'sequence', 0, MAX_INT64):019}"
        retry = producer or "", sequence_text, xxhash.xxh3_128_hexdigest(compared or delta)
        try:
            entry = str(version), token, delta, *retry, "" if after is None else str(after)
            return self._add(entry, producer, sequence, broker_replicas)
        except StreamError as error:
            error.token = token
            raise

    def _add(
        self, entry: tuple[bytes | str, ...], producer: str | None, sequence: int | None, broker_replicas: int
    ) -> tuple[Position, bool] | None:
        (outcome, number, token), *copies = self._send(entry, broker_replicas)
        if outcome == b"moved":
            return None
        if outcome == b"conflict":
            raise StreamConflict(
                f"producer {shown(producer)}: sequence {sequence} is not a repeat of its last update; a new one must "
                f"exceed {int(number)}"
            )
        if copies and copies[0] < broker_replicas:
            raise StreamError(
                f"stream {self.name}: entry {int(number)} was added, but only {copies[0]} of the {broker_replicas} "
                "broker replicas asked for have it, so a failover could lose it; with a producer, send it again"
            )
        return Position(int(number), _text(token)), outcome == b"duplicate"

    def _send(self, entry: tuple[bytes | str, ...], broker_replicas: int) -> list[Any]:
        """Waits for a failover or a moving slot, for as long as the entry has surely not been added."""
        broker, deadline = self._broker, time.monotonic() + (self._timeout or math.inf)
        while True:
            in_doubt = False
            try:
                with broker.node() as node:
                    node.ping()  # tells a broker that is down from an entry that is in doubt
                    commands = node.pipeline(transaction=False)  # WAIT counts only its own connection's writes
                    commands.eval(_PUBLISH, 2, *self._keys, *entry)
                    if broker_replicas:  # half of the timeout, so that the broker answers before the socket gives up
                        commands.wait(broker_replicas, 0 if self._timeout is None else max(1, int(self._timeout * 500)))
                    in_doubt = True
                    answers = commands.execute(raise_on_error=False)
                    in_doubt = not isinstance(answers[0], broker.redirections)
                    return _unless_failed(answers)
            except broker.failures as error:
                if in_doubt or not broker.may_recover_from(error) or time.monotonic() > deadline:
                    raise StreamError(f"stream {self.name}: {error}{_IN_DOUBT * in_doubt}") from None
            time.sleep(_FAILOVER_PAUSE_SECONDS)

    def end(self) -> Position:
        """Its last entry, even if that has been trimmed."""
        return self.read(MAX_INT64, 1, 0).end

    def read(self, after: int, count: int, wait_seconds: float) -> StreamRead:
        """The next entries that the stream still has."""
        try:
            with self._broker.node() as node:
                commands = node.pipeline(transaction=False).info("replication")
                commands.hmget(self._keys[1], "number", "token", "checked_from")
                commands.xread({self._keys[0]: f"0-{after}"}, count, max(1, int(wait_seconds * 1000)))
                replication, *answers = commands.execute(raise_on_error=False)
                (number, token, checked_from), found = _unless_failed(answers)
        except self._broker.failures as error:
            raise StreamError(f"stream {self.name}: {error}") from None
        entries = []
        for name, fields in found[0][1] if found else ():
            if not name.startswith(b"0-"):
                raise StreamError(f"stream {self.name}: entry {_text(name)} was not published by cpu-tbe")
            position, previous = Position(int(name[2:]), _text(fields.get(b"token"))), _text(fields.get(b"after"))
            entries.append(StreamEntry(position, previous, fields.get(b"version"), fields.get(b"delta", b"")))
        end = Position(int(number or 0), _text(token))
        return StreamRead(end, entries, self._why_lagging(replication), int(checked_from or MAX_INT64))

    def _why_lagging(self, replication: Any) -> str | None:
        """From INFO, which a broker's access rules may deny; its state is then unknown."""
        if isinstance(replication, Exception) or replication["role"] == "master":
            return None
        if replication["master_link_status"] == "up" and replication["master_last_io_seconds_ago"] <= _SILENT_SECONDS:
            return None
        return f"stream {self.name}: that broker is a replica whose link to its primary is down, so it may be behind"

    def close(self) -> None:
        self._broker.close()


def check_entry_size(size: int) -> None:
    if size > MAX_ENTRY_BYTES:
        raise InvalidInput(f"the update has {size:,} bytes; a stream's entry holds {MAX_ENTRY_BYTES:,} at most")
