"""The Ray Data engine: tasks cut the files into chunks, and a pool of actors runs the local engine's scorer on them."""

import contextlib
import functools
import importlib.util
import logging
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from cpu_tbe.backends.choose import StoreOptions
from cpu_tbe.batch.draft import JobError
from cpu_tbe.batch.local import ScoredChunks, Work
from cpu_tbe.batch.scorer import ChunkScorer, OutputSettings
from cpu_tbe.datafiles.rows import Chunk
from cpu_tbe.errors import Error, InvalidInput, SnapshotError
from cpu_tbe.snapshot.root import Snapshot
from cpu_tbe.system.cgroups import usable_cpus
from cpu_tbe.system.cluster import blocks_of, join_ray, private_ray

_BLOCK_BYTES = 4 << 20  # what an actor gets at a time, and all that is redone if it dies
_FILES_AT_ONCE = 4
_ITEMS = pa.schema({"source": pa.int64(), "position": pa.int64(), "item": pa.large_binary()})


def _items(source: int, position: int, item: object) -> pa.Table:
    return pa.table([[source], [position], [pickle.dumps(item, pickle.HIGHEST_PROTOCOL)]], schema=_ITEMS)


def _read(chunks: Callable[[], Iterator[Chunk]], source: int) -> Iterator[pa.Table]:
    """A file's chunks, then None. An error is sent as an item, so that it is raised in order and unwrapped."""
    position, last = 0, None
    try:
        for chunk in chunks():
            yield _items(source, position, chunk)
            position += 1
    except Error as error:
        last = error
    yield _items(source, position, last)


class ScoreActor:
    def __init__(self, snapshot: Snapshot, store: StoreOptions, settings: OutputSettings) -> None:
        self._scorer: ChunkScorer | Error
        try:
            self._scorer = ChunkScorer(snapshot, False, store, settings)
        except SnapshotError as error:
            self._scorer = SnapshotError(f"every Ray node needs the snapshot at the same path, but on one: {error}")
        except Error as error:
            self._scorer = error

    def __call__(self, block: pa.Table) -> pa.Table:
        results = [pickle.dumps(self._result(pickle.loads(item.as_buffer()))) for item in block["item"]]
        return pa.table([block["source"], block["position"], results], schema=_ITEMS)

    def _result(self, chunk: Any) -> object:
        if chunk is None or isinstance(chunk, Error):
            return chunk
        try:
            return self._scorer if isinstance(self._scorer, Error) else self._scorer(chunk)
        except Error as error:
            return error


@contextlib.contextmanager
def connected(address: str | None, actors: int | None) -> Iterator[None]:
    with contextlib.nullcontext() if address else private_ray():
        options = {} if address else {"num_cpus": actors or usable_cpus(), "include_dashboard": False}
        ray = join_ray(address, **options)
        try:
            yield
        except ray.exceptions.RayError as error:
            raise JobError(f"Ray could not finish the job: {error}") from None
        finally:
            ray.shutdown()


def _dataset(work: Work, actors: int | None) -> Any:
    import ray
    from ray.data.block import BlockMetadata

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # its failures reach us as exceptions
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order, context.target_max_block_size = True, _BLOCK_BYTES

    class Files(ray.data.Datasource):  # type: ignore[misc]
        def estimate_inmemory_data_size(self) -> None:
            return None

        def get_read_tasks(self, *_: Any, **__: Any) -> list[Any]:
            unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None)
            return [ray.data.ReadTask(functools.partial(_read, work.reader(n), n), unknown) for n in work.remaining]

    # Files of this machine are read on it, so other nodes need only the snapshot.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()} if work.sources[0].filesystem is None else None
    # Reading takes no CPU from the pool, which could otherwise hold them all and wait for it for ever.
    chunks = ray.data.read_datasource(
        Files(),
        override_num_blocks=len(work.remaining),
        compute=ray.data.TaskPoolStrategy(size=min(_FILES_AT_ONCE, len(work.remaining))),
        num_cpus=0,
        label_selector=here,
    )
    actors = actors or max(1, int(ray.cluster_resources().get("CPU", 1)))
    return chunks.map_batches(
        ScoreActor,
        fn_constructor_args=(work.snapshot, work.store, work.settings),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=actors, initial_size=actors),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=1,
    )


def run_on_ray(work: Work, address: str | None, actors: int | None) -> ScoredChunks:
    if not importlib.util.find_spec("ray"):
        raise InvalidInput("--engine ray needs Ray: pip install 'cpu-tbe[ray]'")
    if any(source.size is None for source in work.sources):
        raise InvalidInput("--engine ray reads files, not standard input or a pipe")
    with connected(address, actors), blocks_of(_dataset(work, actors)) as blocks:
        due = (work.remaining.start, 0)
        for block in blocks:
            for row in block.to_pylist():
                if (row["source"], row["position"]) != due:
                    raise JobError(f"Ray lost or repeated a chunk of {work.sources[row['source']].name}")
                result = pickle.loads(row["item"])
                if isinstance(result, Error):
                    raise result
                due = (due[0] + 1, 0) if result is None else (due[0], due[1] + 1)
                if result is not None:
                    yield row["source"], result
        if due != (len(work.sources), 0):
            raise JobError("Ray ended the job before its last chunk")
