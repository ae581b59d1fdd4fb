"""A lookup over shards: one call to each shard that has a piece of its features."""

from typing import TYPE_CHECKING, Any

import numpy as np

from cpu_tbe.arrays import FLOAT32, UINT8, Array, Floats, Ints
from cpu_tbe.errors import Error
from cpu_tbe.kernels.driver import REFUSED, SKIP_BAD_IDS
from cpu_tbe.plan import Plan, PlanSpec
from cpu_tbe.sharding import routing
from cpu_tbe.sharding.errors import ShardSilent
from cpu_tbe.sharding.layout import Piece, whole
from cpu_tbe.sharding.shard import Shard, held_by
from cpu_tbe.table import Table

if TYPE_CHECKING:
    from cpu_tbe.sharding.store import ShardedStore

_HERE = -1  # stands for a shard of the ordinary tables that a TBE may have beside sharded ones


class ShardedPlan(Plan):
    def __init__(self, spec: PlanSpec, store: "ShardedStore") -> None:
        super().__init__(spec)
        self._store, self.waits = store, store.shards.whereabouts is not None
        self._threads = 1 if self.waits else spec.threads  # an actor runs several calls at once instead
        ordinary = {table.name: table for table in self.tables if not table._store and table.stored_rows}
        self._here = Shard([Table(table._codec, table._data) for table in ordinary.values()])  # ids come unpruned
        self._routes = {shard: self._routes_to(held_by(store.layout, shard), True) for shard in store.numbers}
        if ordinary:
            pieces = {name: whole(table.stored_rows, table.dim, _HERE).pieces[0] for name, table in ordinary.items()}
            self._routes[_HERE] = self._routes_to(pieces, False)
        self._here.compile(self._threads)
        if not self.waits:  # an actor compiles as it loads
            store.shards.ask("compile", dict.fromkeys(store.numbers, (self._threads,)))
        routing.warm_routing()

    def _routes_to(self, pieces: dict[str, Piece], sharded: bool) -> Ints:
        routes = np.full((len(self.tables), routing.ROUTE_COLUMNS), routing.NOWHERE, np.int64)
        slots = {name: slot for slot, name in enumerate(pieces)}
        for route, table in zip(routes, self.tables, strict=True):
            if bool(table._store) == sharded and (piece := pieces.get(table.name)):
                rows, columns = piece.rows, piece.columns
                by_rows = len(rows) < table.stored_rows
                route[:] = slots[table.name], rows.start, rows.stop, columns.start, len(columns), by_rows
        return routes

    def _pool(
        self, segments: Ints, batch: int, ids: Array, offsets: Array, weights: Floats, out: Array, flags: int
    ) -> tuple[int, int]:
        raw = ids.view(UINT8), ids.itemsize, offsets.view(UINT8), offsets.itemsize
        bad, rows, offsets, firsts = routing.check_call(self._rows, segments, batch, *raw, weights)
        if bad == REFUSED or (bad and not flags & SKIP_BAD_IDS):
            return REFUSED, self.lock.revision
        segments, calls, places = routing.in_values(segments, out), {}, {}
        for shard, routes in self._routes.items():
            own, *call, features, where = routing.share_of(routes, segments, rows, offsets, firsts, weights)
            if len(own):
                calls[shard], places[shard] = (self._threads, own, *call), (routes, own, features, where)
        sums, revision = self.lock.read(self._ask, calls)
        if isinstance(sums, Error):
            raise type(sums)(*sums.args)  # a new one, as this frame would be in a cycle with its traceback
        pooled = out.reshape(-1) if out.dtype == FLOAT32 else np.empty(out.size, FLOAT32)
        pooled.fill(0)
        for shard in calls:  # in a fixed order, whichever answered first
            routing.add_share(*places[shard], sums[shard], pooled)
        routing.take_means(self._rows, self.dims, segments, offsets, firsts, pooled)
        if out.dtype != FLOAT32:
            out.reshape(-1)[:] = _narrowed(pooled, self.output)
        return bad, revision

    def _ask(self, calls: dict[int, tuple[Any, ...]]) -> dict[int, Floats] | Error:
        """A failure that an update may have caused is returned, so that the sequence lock makes the call again."""
        sums = self._store.answers("pool", {shard: call for shard, call in calls.items() if shard != _HERE})
        if isinstance(sums, ShardSilent):  # another try would wait as long, and in the end keep writers out meanwhile
            raise ShardSilent(*sums.args)
        if _HERE in calls and not isinstance(sums, Error):
            sums[_HERE] = self._here.pool(*calls[_HERE])[1]
        return sums


def _narrowed(pooled: Floats, output: str) -> Array:
    """Rounded as the pooling kernels round."""
    with np.errstate(over="ignore"):
        return pooled.astype(np.float16) if output == "fp16" else (pooled.view(np.uint32) + 0x8000) >> 16
