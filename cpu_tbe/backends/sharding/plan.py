"""A lookup over shards: one call to each shard that has a piece of its features."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpu_tbe.backends.sharding import routing
from cpu_tbe.backends.sharding.errors import ShardSilent
from cpu_tbe.backends.sharding.shard import Shard, Shards, held_by
from cpu_tbe.embedding.plan import Plan, PlanSpec
from cpu_tbe.embedding.stored_table import StoredTable
from cpu_tbe.errors import Error
from cpu_tbe.kernels.driver import REFUSED, SKIP_BAD_IDS
from cpu_tbe.kernels.resolve import BAD_IDS
from cpu_tbe.snapshot.shard_layout import Piece, ShardLayout, whole
from cpu_tbe.system.arrays import FLOAT32, UINT8, Array, Floats, Ints

_HERE = -1  # in place of a shard's number, for the unsharded tables that a TBE may also have


class ShardedPlan(Plan):
    def __init__(
        self, spec: PlanSpec, layout: ShardLayout, shards: Shards, answers: Callable[..., dict[int, Any] | Error]
    ) -> None:
        super().__init__(spec)
        self._answers, self.waits, numbers = answers, shards.actor_names is not None, range(layout.shards)
        self._threads = 1 if self.waits else spec.threads  # an actor runs several calls at once instead
        unsharded = {table.name: table for table in self.tables if table.in_memory and table.stored_rows}
        self._here = Shard([StoredTable(t.codec, t.data) for t in unsharded.values()])  # it takes stored rows as ids
        self._routes = {shard: self._routes_to(held_by(layout, shard), True) for shard in numbers}
        if unsharded:
            pieces = {name: whole(table.stored_rows, table.dim, _HERE).pieces[0] for name, table in unsharded.items()}
            self._routes[_HERE] = self._routes_to(pieces, False)
        self._here.compile(self._threads)
        if not self.waits:  # an actor compiles as it loads
            shards.ask(Shard.compile, dict.fromkeys(numbers, (self._threads,)))
        routing.warm_routing()

    def _routes_to(self, pieces: dict[str, Piece], sharded: bool) -> Ints:
        routes = np.full((len(self.tables), routing.ROUTE_COLUMNS), routing.NOWHERE, np.int64)
        slots = {name: slot for slot, name in enumerate(pieces)}
        for route, table in zip(routes, self.tables, strict=True):
            if table.in_memory != sharded and (piece := pieces.get(table.name)):
                rows, columns = piece.rows, piece.columns
                by_rows = len(rows) < table.stored_rows
                route[:] = slots[table.name], rows.start, rows.stop, columns.start, len(columns), by_rows
        return routes

    def _pool(
        self, segments: Ints, batch: int, ids: Array, offsets: Array, weights: Floats, out: Array, flags: int
    ) -> tuple[int, int]:
        raw = ids.view(UINT8), ids.itemsize, offsets.view(UINT8), offsets.itemsize
        bad, rows, offsets, firsts = routing.check_call(self.descriptors, segments, batch, *raw, weights, flags)
        if bad == REFUSED or (bad & BAD_IDS and not flags & SKIP_BAD_IDS):
            return REFUSED, self.lock.revision
        segments, calls, targets = routing.in_values(segments, out), {}, {}
        for shard, routes in self._routes.items():
            share, *inputs, features, starts = routing.share_of(routes, segments, rows, offsets, firsts, weights)
            if len(share):
                calls[shard], targets[shard] = (self._threads, share, *inputs), (routes, share, features, starts)
        sums, revision = self.lock.read(self._ask, calls)
        if isinstance(sums, Error):
            raise type(sums)(*sums.args)  # a new one, as this frame would be in a cycle with its traceback
        pooled = out.reshape(-1) if out.dtype == FLOAT32 else np.empty(out.size, FLOAT32)
        pooled.fill(0)
        for shard in calls:  # in a fixed order, whichever answered first
            routing.add_share(*targets[shard], sums[shard], pooled)
        routing.take_means(self.descriptors, self.dims, segments, offsets, firsts, pooled)
        if out.dtype != FLOAT32:
            out.reshape(-1)[:] = _narrowed(pooled, self.output)
        return bad, revision

    def _ask(self, calls: dict[int, tuple[Any, ...]]) -> dict[int, Floats] | Error:
        """A failure that an update may have caused is returned, so that the sequence lock makes the call again."""
        sums = self._answers(Shard.pool, {shard: call for shard, call in calls.items() if shard != _HERE})
        if isinstance(sums, ShardSilent):  # another try would wait as long, and in the end keep writers out meanwhile
            raise ShardSilent(*sums.args)
        if _HERE in calls and not isinstance(sums, Error):
            sums[_HERE] = self._here.pool(*calls[_HERE])[1]
        return sums


def _narrowed(pooled: Floats, output: str) -> Array:
    """Rounded as the pooling kernels round."""
    with np.errstate(over="ignore"):
        return pooled.astype(np.float16) if output == "fp16" else (pooled.view(np.uint32) + 0x8000) >> 16
