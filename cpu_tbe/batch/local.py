"""The engine for one machine: this thread reads and writes while others parse, score and encode."""

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from cpu_tbe.backends.choose import StoreOptions
from cpu_tbe.batch.scorer import ChunkScorer, OutputSettings, ScoredChunk
from cpu_tbe.datafiles.reading import chunks_of
from cpu_tbe.datafiles.rows import Chunk, ReadOptions, WantedColumns
from cpu_tbe.datafiles.sources import Source
from cpu_tbe.errors import Error
from cpu_tbe.snapshot.manifest import fits_in_memory
from cpu_tbe.snapshot.root import Snapshot
from cpu_tbe.system.memory import reuse_freed_memory

ScoredChunks = Generator[tuple[int, ScoredChunk], None, None]  # in input order, each with the number of its file


@dataclass(frozen=True)
class Work:
    """What an engine is to do."""

    snapshot: Snapshot
    store: StoreOptions
    settings: OutputSettings
    sources: Sequence[Source]
    wanted: WantedColumns
    options: ReadOptions
    done: tuple[int, int] = (0, 0)  # whole files, and chunks of the next

    def reader(self, number: int, threads: int = 1) -> Callable[[], Iterator[Chunk]]:
        """Gives one file's remaining chunks, in any process."""
        skipped = self.done[1] if number == self.done[0] else 0
        return functools.partial(_chunks_after, skipped, self.sources[number], self.wanted, self.options, threads)

    @property
    def remaining(self) -> range:
        return range(self.done[0], len(self.sources))


def _chunks_after(
    skipped: int, source: Source, wanted: WantedColumns, options: ReadOptions, threads: int
) -> Iterator[Chunk]:
    return islice(chunks_of(source, wanted, options, threads), skipped, None)


def run_locally(work: Work, threads: int) -> ScoredChunks:
    scorer = ChunkScorer(work.snapshot, fits_in_memory(work.snapshot.manifest), work.store, work.settings)
    reuse_freed_memory(16 << 20, 64 << 20)  # each chunk takes arrays of the same sizes
    chunks = ((number, chunk) for number in work.remaining for chunk in work.reader(number, threads)())
    if threads == 1:
        yield from ((number, scorer(chunk)) for number, chunk in chunks)
        return
    pending: deque[tuple[int, Future[ScoredChunk]]] = deque()
    pool, unreadable = ThreadPoolExecutor(threads, "cpu-tbe-score"), None
    try:
        while True:
            try:
                entry = next(chunks, None)
            except Error as error:  # a bad row before it comes first, however many threads there are
                entry, unreadable = None, error
            if entry:
                pending.append((entry[0], pool.submit(scorer, entry[1])))
            while pending and (not entry or len(pending) > 2 * threads or pending[0][1].done()):
                number, future = pending.popleft()
                yield number, future.result()
            if not entry:
                break
    finally:
        pool.shutdown(cancel_futures=True)
    if unreadable:
        raise unreadable
