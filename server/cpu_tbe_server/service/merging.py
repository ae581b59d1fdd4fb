"""Dynamic batching: queries that are waiting at the same moment share one `Model.run`."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence

import numba
import numpy as np

from cpu_tbe.codegen.jit import native, readonly
from cpu_tbe.errors import InvalidInput
from cpu_tbe.inputs.batch import Batch, BatchKeys
from cpu_tbe.model.model import Result
from cpu_tbe.system.arrays import Floats, Ints
from cpu_tbe.system.stages import OTHER, Clock, current_clock
from cpu_tbe_server.service.query import Query

Waiting = tuple[Query, asyncio.Future[tuple[Result, Clock]]]
_MAX_MERGED_SAMPLES = 128  # beyond this a run's overhead is already small, and the pooled rows leave the cache


class Merger:
    """Runs small queries on the event loop, as soon as it has read the other requests that have already arrived."""

    def __init__(self, count_run: Callable[[int], None]) -> None:
        self._count_run = count_run  # takes the number of samples
        self._waiting: list[Waiting] = []

    def submit(self, query: Query) -> asyncio.Future[tuple[Result, Clock]]:
        """As `Query.run`. The clock has the stages of the whole merged batch."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        if query.batch.shared or query.batch.size > _MAX_MERGED_SAMPLES // 2:  # it has a context, or gains nothing
            self._run([(query, future)])
        else:
            if not self._waiting:
                loop.call_soon(self._run_all)
            self._waiting.append((query, future))
        return future

    def _run_all(self) -> None:
        waiting, self._waiting = [entry for entry in self._waiting if not entry[1].cancelled()], []
        for group in _mergeable_groups(waiting):
            self._run(group)

    def _run(self, group: list[Waiting]) -> None:
        first, token = group[0][0], current_clock.set(clock := Clock())
        try:
            batch = merge([query.batch for query, _ in group]) if len(group) > 1 else first.batch
            # Larger batches have other kernels, which a thread may still be compiling.
            if len(group) > 1 and first.model.nanoseconds(batch, first.outputs) == math.inf:
                self._run_apart(group)
                return
            result = first.run(batch)
        except Exception as error:
            if isinstance(error, InvalidInput) and len(group) > 1:
                self._run_apart(group)  # so that the bad one fails alone, with positions in its own batch
            else:
                for _, future in group:
                    future.set_exception(error.with_traceback(None) if isinstance(error, InvalidInput) else error)
            return
        finally:
            current_clock.reset(token)
        clock.mark(OTHER)
        self._count_run(batch.size)
        stop = 0
        for query, future in group:
            start, stop = stop, stop + query.batch.size
            future.set_result((result if len(group) == 1 else _samples_of(result, start, stop), clock))

    def _run_apart(self, group: list[Waiting]) -> None:
        for entry in group:
            self._run([entry])


def _samples_of(result: Result, start: int, stop: int) -> Result:
    outputs = result.outputs and {name: array[start:stop] for name, array in result.outputs.items()}
    embeddings = result.embeddings and {name: array[start:stop] for name, array in result.embeddings.items()}
    return Result(outputs, embeddings, result.revision, 0 if start else result.unknown_keys)  # counted once


def _mergeable_groups(waiting: list[Waiting]) -> Iterator[list[Waiting]]:
    filling: dict[object, tuple[list[Waiting], int]] = {}
    for entry in waiting:
        query, batch = entry[0], entry[0].batch
        kind = (
            query.model,
            batch.features,
            query.outputs,
            query.embeddings,
            len(batch.weights) > 0,
            batch.dense_columns,
            batch.keys is None,
        )
        group, samples = filling.get(kind) or ([], 0)
        if group and samples + batch.size > _MAX_MERGED_SAMPLES:
            yield group
            group, samples = [], 0
        group.append(entry)
        filling[kind] = group, samples + batch.size
    yield from (group for group, _ in filling.values())


def merge(batches: Sequence[Batch]) -> Batch:
    """One batch from several that have the same features, no shared bags, and weights, and keys, in all or in none."""
    first, sizes = batches[0], [batch.size for batch in batches]
    layout = (np.array(sizes, np.int64), len(first.features))
    ids = np.concatenate([b.ids for b in batches], dtype=np.int64)
    offsets, keys = np.concatenate([batch.offsets for batch in batches], dtype=np.int64), None
    weights = np.concatenate([batch.weights for batch in batches]) if len(first.weights) else first.weights
    if first.keys:
        keys = BatchKeys.joined([batch.keys for batch in batches if batch.keys], ids)
        keys = keys._replace(kinds=interleave(*layout, keys.kinds, offsets, weights[:0])[0])
    arrays, dense = interleave(*layout, ids, offsets, weights), np.concatenate([batch.dense for batch in batches])
    return Batch(sum(sizes), first.features, (), *arrays, dense, first.dense_columns, keys=keys)


@native(readonly("int64"), numba.int64, readonly("int64"), readonly("int64"), readonly("float32"), hold_gil=True)
def interleave(sizes: Ints, features: int, ids: Ints, offsets: Ints, weights: Floats) -> tuple[Ints, Ints, Floats]:
    """From batches laid end to end, each feature-major with offsets from 0, to one feature-major batch."""
    new_ids, new_weights = np.empty(len(ids), np.int64), np.empty(len(weights), np.float32)
    new_offsets = np.zeros(features * sizes.sum() + 1, np.int64)
    bags = count = 0
    for feature in range(features):
        first_offset = first_id = 0
        for size in sizes:
            for bag in range(first_offset + feature * size, first_offset + (feature + 1) * size):
                for at in range(first_id + offsets[bag], first_id + offsets[bag + 1]):
                    new_ids[count] = ids[at]
                    if len(weights):
                        new_weights[count] = weights[at]
                    count += 1
                bags += 1
                new_offsets[bags] = count
            first_id += offsets[first_offset + features * size]
            first_offset += features * size + 1
    return new_ids, new_offsets, new_weights
