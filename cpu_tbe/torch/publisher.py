"""Keeping a server equal to a module in training.

Nothing is assumed of the server. Its digests are read whenever it is not where the last publish left it, and each
update names the revision that it was worked out against. That one rule covers restarts, lost replies, refreshes
and other writers. Only a roll-back stops it.
"""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from cpu_tbe.client import Client, OutcomeUnknown, ServerError, Unreachable
from cpu_tbe.embedding.change import Change
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.errors import BadValue, Error, InvalidInput, shown, unknown
from cpu_tbe.live.errors import RevisionMismatch
from cpu_tbe.live.stream import StreamError
from cpu_tbe.snapshot.delta import read_delta
from cpu_tbe.snapshot.position import Position
from cpu_tbe.system.arrays import Array, Floats
from cpu_tbe.torch.managed_collisions import managed_tables
from cpu_tbe.torch.served_table import KeyRows, ServedTable, TableDiff, diff_by_key, diff_by_row
from cpu_tbe.torch.state import ModuleState, digest, identity
from cpu_tbe_quant.checkpoints.checkpoint import is_named, plain_key

# {key: row}, or each row's key or None.
RowKeys: TypeAlias = Mapping[Any, int] | Sequence[int | str | None] | Array | torch.Tensor
_Status: TypeAlias = Mapping[str, Any]
_RETRIES = 3
_CATCH_UP_SECONDS, _POLL_SECONDS = 30.0, 0.05
_COUNTERS = ("num_batches_tracked", "*.num_batches_tracked")  # which no score depends on


class RolledBack(Error):
    """The server was rolled back, and this publish would undo that. Call `Publisher.resume` to go on."""

    code = "rolled_back"


@dataclass(frozen=True)
class Published:
    """What a publish sent, and the server's `revision` or the stream's `position` after it."""

    revision: int | None  # at which the server equals the module; None for a stream
    position: int | None  # likewise in a stream
    rows: int  # that were sent, with those of new keys
    deleted_keys: int
    head_weights: int  # in tensors


class _Version(NamedTuple):
    """Equal versions have equal weights. A replica's revisions are its own, so a stream goes by its last entry."""

    snapshot: int
    revision: int | None = None
    digest: str | None = None  # of the snapshot, until it has an update
    position: Position | None = None


@dataclass
class _Served:
    version: _Version
    status: _Status
    tables: dict[str, ServedTable]
    head: dict[str, str] = field(default_factory=dict)  # a digest of each weight that this publisher has sent


class Publisher:
    """Makes the model behind `client` equal to `module` at each `publish`. Use one for a model, from one thread.

    `keys` maps each keyed table to {key: the module's row}, to a list with each row's key or None, or to a function
    that returns either. They are read again at each publish, and TorchRec's managed collisions need none. `ignore`
    names the keys, modules or globs of tensors that change but that the served scores do not need. Without
    `allow_stale`, a change to the tower behind a table from `cpu-tbe index` raises `StaleVectors`.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        client: Client,
        *,
        keys: Mapping[str, RowKeys | Callable[[], RowKeys]] | None = None,
        ignore: Collection[str] = (),
        allow_stale: bool = False,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InvalidInput(f"expected a torch.nn.Module, not a {type(module).__name__}")
        self._module, self._client, self._keys = module, client, dict(keys or {})
        self._ignore = (*_COUNTERS, *([ignore] if isinstance(ignore, str) else ignore))
        self._allow_stale = allow_stale
        self._first_digests = {key: digest(tensor) for key, tensor in ModuleState(module).tensors.items()}
        self._id_rules: dict[str, str] = {}  # as first seen
        self._served: _Served | None = None
        self._accepted: int | None = None  # the stream's last entry that this publisher may write over
        self._in_doubt: set[str] = set()  # the tokens of its own entries that may follow that one

    def publish(self) -> Published:
        """Send every row, key and head weight that differs, as one revision. Call it between training steps.

        It raises `RolledBack` until `resume` is called. After any other error, such as `Unreachable`, call it again
        later, and it sends whatever the server still lacks.
        """
        for _ in range(_RETRIES):
            with contextlib.suppress(RevisionMismatch, OutcomeUnknown):
                return self._publish()
        return self._publish()

    def resume(self) -> None:
        """Go on after a roll-back: the next `publish` makes the server equal to the module again."""
        if end := self._client.stream_end():
            self._accepted = end.number
        else:
            self._client.resume()

    def _publish(self) -> Published:
        served, state = self._current(), ModuleState(self._module)
        weights, head = _table_weights(served.status, state), _head_weights(served.status, state)
        keys, maps = self._table_keys(served.status, weights)
        self._refuse_other_changes(state, served.status["fixed_tensors"], [*weights.values(), *head.values(), *maps])
        diffs: dict[str, TableDiff] = {}
        for name, table in served.tables.items():
            if not table.keyed:
                diffs[name] = diff_by_row(table, weights[name])
            elif name not in diffs:
                group = _linked(served.status, name)
                found = diff_by_key([served.tables[n] for n in group], [weights[n] for n in group], keys[name])
                diffs |= zip(group, found, strict=True)
        digests = {name: digest(weight) for name, weight in head.items()}
        new_head = {name: _floats(name, head[name]) for name in head if digests[name] != served.head.get(name)}
        changes = {name: diff.change for name, diff in diffs.items() if diff.change}
        change = Change(changes, allow_stale=self._allow_stale)
        version = self._send(change, new_head, served.version) if changes or new_head else served.version
        self._served = _Served(version, served.status, {name: diff.after for name, diff in diffs.items()}, digests)
        return Published(
            version.revision,
            version.position.number if version.position else None,
            sum(len(change.rows) for change in changes.values()),
            sum(len(change.deleted or ()) for change in changes.values()),
            len(new_head),
        )

    def _send(self, change: Change, head: Mapping[str, Floats], base: _Version) -> _Version:
        try:
            if base.position is None:
                reply = self._client.update(change, head=head, if_revision=base.revision)
            else:
                reply = self._client.update(change.under(self._id_rules), head=head, if_position=base.position.number)
        except StreamError as error:
            self._in_doubt.add(error.token)
            raise
        except ServerError as error:
            if error.code == RevisionMismatch.code:
                raise RevisionMismatch(f"something else keeps changing the served model: {error}") from None
            if error.status != 413:
                raise
            size = sum(array.nbytes for table in change.tables.values() for array in (table.ids, table.rows))
            raise ServerError(
                f"what differs takes over {size + sum(x.nbytes for x in head.values()):,} bytes, and must be one "
                f"update; raise the server's limit, or convert the module and refresh. The server said: {error}",
                error.code,
                error.status,
            ) from None
        if base.position is None:
            return _Version(reply["snapshot"], reply["revision"])
        self._accepted = reply["position"]
        return base._replace(position=Position.parse(str(self._client.last_published)))

    def _current(self) -> _Served:
        end, status = self._client.stream_end(), self._status()
        self._refuse_after_rollback(status, end)
        if not self._served or self._served.version != _version(status, end):
            self._served = None
            status = status if end is None else self._caught_up(end)
            self._check_id_rules(status)
            version = _version(status, end)
            tables = {n: ServedTable.from_pages(n, x, self._pages(n, version)) for n, x in status["tables"].items()}
            self._served = _Served(version, status, tables)
        return self._served

    def _refuse_after_rollback(self, status: _Status, end: Position | None) -> None:
        """A stream is rolled back by publishing the old weights, so anyone else's entry to them counts as one."""
        go_on = "so nothing was published. Once the module has good weights, call the Publisher's resume()"
        if end is None:
            if (revision := status["rolled_back"]) is not None:
                raise RolledBack(f"the model was rolled back at revision {revision}, {go_on}, or POST :resume")
            return
        last = end.number if self._accepted is None else self._accepted
        for entry in self._client.stream_entries(last, end.number):
            change = read_delta(np.frombuffer(entry.delta, np.uint8))
            overlaps = change.head or change.tables.keys() & status["tables"].keys()
            if entry.position.number != last + 1 or (overlaps and entry.position.token not in self._in_doubt):
                break
            last += 1
        if last < end.number:
            raise RolledBack(f"entry {last + 1} of the stream is another writer's and may be a roll-back, {go_on}")
        self._accepted, self._in_doubt = end.number, set()

    def _status(self) -> _Status:
        """Without the tables of item vectors, for which the module has no tensor."""
        if "tables" not in (status := self._client.status()):
            models = " or ".join(sorted({repr(status[part]["model"]) for part in ("retrieve", "rank") if status[part]}))
            raise InvalidInput(f"the client is a recommender's; publish to a client of its model, {models}")
        vectors = status.get("vectors", ())
        return status | {"tables": {name: table for name, table in status["tables"].items() if name not in vectors}}

    def _caught_up(self, end: Position) -> _Status:
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while True:
            if not (stream := (status := self._status())["stream"]):
                raise InvalidInput("the client publishes to a stream, so its URL must be that of a replica")
            if stream["position"] >= end.number and not stream["stale"]:
                return status
            if time.monotonic() > deadline:
                raise Unreachable(
                    f"the replica must reach entry {end.number} to tell what the stream holds, but is at "
                    f"{stream['position']}: {stream['problem'] or 'it is still catching up'}"
                )
            time.sleep(_POLL_SECONDS)

    def _pages(self, table: str, version: _Version) -> Iterator[Mapping[str, Any]]:
        start = 0
        while start is not None:
            page = self._client.digests(table, start)
            at, wanted = (
                (page.get("position"), version.position.number)
                if version.position
                else (page["revision"], version.revision)
            )
            if (page["snapshot"], at) != (version.snapshot, wanted):
                raise RevisionMismatch("something else keeps changing the served model while its digests are read")
            if not page["state_dict_names"]:
                raise InvalidInput(
                    "the served head came from ONNX, or does not record its source, so its weights may be folded or "
                    "renamed; convert the module with cpu_tbe.torch.convert, or its checkpoint with a built-in head"
                )
            yield page
            start = page["next"]

    def _check_id_rules(self, status: _Status) -> None:
        for table, rule in status["id_rules"].items():
            if self._id_rules.setdefault(table, rule) != rule:
                raise InvalidInput(
                    f"table {table!r}: the served snapshot now turns raw ids into rows by another rule; if the "
                    "module's rows follow that rule too, make a new Publisher"
                )

    def _table_keys(
        self, status: _Status, weights: Mapping[str, torch.Tensor]
    ) -> tuple[dict[str, KeyRows], list[torch.Tensor]]:
        """Of each keyed table; and the module's tensors that those keys stand for."""
        keyed = [name for name, info in status["tables"].items() if "keys" in info]
        found, tensors = {}, list[torch.Tensor]()
        for name, given in self._keys.items():
            if name not in keyed:
                raise unknown("keyed table", name, keyed)
            found[name] = KeyRows.of(given() if callable(given) else given, f"table {name!r}: keys")
        managed = {identity(table.weight): table for table in managed_tables(self._module)}
        for name in keyed:
            if table := managed.get(identity(weights[name])):
                tensors += table.state
                if name not in found:
                    id_map = table.id_map()
                    found[name] = KeyRows(Keys(id_map.ids), id_map.rows)
        for name in keyed:
            group = [found[other] for other in _linked(status, name) if other in found]
            if not group:
                raise InvalidInput(f"table {name!r} is keyed, so say which key each row has: keys={{{name!r}: ...}}")
            if not all(group[0].keys.equals(x.keys) and np.array_equal(group[0].rows, x.rows) for x in group[1:]):
                raise InvalidInput(f"the model reads tables {_linked(status, name)} with one id, but their keys differ")
            found[name] = group[0]
        return found, tensors

    def _refuse_other_changes(
        self, state: ModuleState, fixed: Mapping[str, str], published: Collection[torch.Tensor]
    ) -> None:
        """Since the conversion, for the `fixed` tensors that it recorded; or else since this publisher was made."""
        covered = set(map(identity, published))
        for key, tensor in state.tensors.items():
            if identity(tensor) in covered or is_named(key, self._ignore):
                continue
            if digest(tensor) != fixed.get(plain_key(key), self._first_digests.get(key)):
                raise InvalidInput(
                    f"tensor {shown(key, 200)} has changed, but is neither a table nor a head weight that the server "
                    f"can set. If the scores do not need it, pass ignore=[{shown(key, 200)}]; otherwise convert the "
                    "module again, refresh, and make a new Publisher"
                )


def _version(status: _Status, end: Position | None) -> _Version:
    if end is None:
        return _Version(status["snapshot"], status["revision"], status["digest"])
    return _Version(status["snapshot"], position=end)


def _linked(status: _Status, table: str) -> list[str]:
    """The table, and all that must hold the same keys."""
    group = [table]
    for name in group:
        group += [other for other in status["tables"][name]["keys"]["linked"] if other not in group]
    return group


def _absent(what: str) -> InvalidInput:
    return InvalidInput(
        f"the module has no tensor for the server's {what}; give the Publisher the module that was converted"
    )


def _table_weights(status: _Status, state: ModuleState) -> dict[str, torch.Tensor]:
    weights = {}
    for table in status["tables"]:
        keys = [key for key, name in status["source_tables"].items() if name == table]
        found = map(state.find, keys) if keys else [state.find_by_end(table)]
        distinct = {identity(tensor): tensor for tensor in found if tensor is not None}
        if len(distinct) > 1:
            raise InvalidInput(f"table {table!r} was made of the tied weights {keys}, which the module has untied")
        if not distinct:
            raise _absent(f"table {table!r}")
        (weights[table],) = distinct.values()
    return weights


def _head_weights(status: _Status, state: ModuleState) -> dict[str, torch.Tensor]:
    weights = {}
    for name, shape in status["head_weights"].items():
        if (weight := state.find(name)) is None:
            raise _absent(f"head weight {shown(name, 200)}")
        if list(weight.shape) != shape:
            raise InvalidInput(
                f"head weight {shown(name, 200)} is {shape} in the server, but {list(weight.shape)} in the module; "
                "convert the module again, and refresh"
            )
        weights[name] = weight
    return weights


def _floats(name: str, weight: torch.Tensor) -> Floats:
    values: Floats = weight.detach().cpu().float().numpy()
    if (bad := values[~np.isfinite(values)]).size:
        raise BadValue(f"head weight {shown(name, 200)} holds {bad[0]}; weights must be finite")
    return values
