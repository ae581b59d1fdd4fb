"""`cpu-tbe`, pausing inside each update and between the parts of a read, so that reads, writes and kills often overlap.

SABOTAGE also takes away the "lock", the "log", the lock around "keys", the check of the "head", or from the log the
"order" of eviction or the head's "weights", to show that the fault test notices. Workers import this too.
"""

import os
import threading
import time
from dataclasses import replace

from cpu_tbe.backends.sharding.shard import Shard
from cpu_tbe.backends.ssd.disk_table import DiskTable
from cpu_tbe.cli import main
from cpu_tbe.codegen.jit import warm
from cpu_tbe.embedding import row_store
from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.graph.program import Program
from cpu_tbe.inputs.encoder import Encoder
from cpu_tbe.kernels.scatter import JOB_WORDS
from cpu_tbe.live import update_log
from cpu_tbe.model.executor import Executor, Result
from cpu_tbe.model.head_versions import HeadVersions

scatter = row_store.scatter


def slow_scatter(jobs):
    for at, job in enumerate(jobs.reshape(-1, JOB_WORDS)):
        time.sleep(0.002 * at)
        scatter(job)


def and_pause(write):
    def slow_write(*arguments):
        done = write(*arguments)
        time.sleep(0.002)
        return done

    return slow_write


run, run_program, picked = Executor.run, Program.run, threading.local()


def with_keys_found_first(executor, batch, *arguments):
    executor._keyed = frozenset()
    if executor._encoder.key_maps:
        batch = executor._encoder.with_rows(batch, False)
    return run(executor, batch, *arguments)


def without_the_lock(executor, batch):
    batch = executor._encoder.with_rows(batch, False) if executor._keyed else batch
    named, revision, _ = executor._embeddings.pool(batch)
    return Result({}, named, revision)


def with_the_head_picked_first(executor, *arguments):
    picked.weights = executor._head and executor._head.current().weights
    return run(executor, *arguments)


warm(scatter)
slow_scatter.overloads = scatter.overloads  # so that it counts as compiled
row_store.scatter = slow_scatter
DiskTable.write, Shard.write = and_pause(DiskTable.write), and_pause(Shard.write)
KeyMap.write, Encoder.with_rows = and_pause(KeyMap.write), and_pause(Encoder.with_rows)
HeadVersions.current = and_pause(HeadVersions.current)

if os.environ.get("SABOTAGE") == "lock":
    SequenceLock.read = lambda lock, function, *arguments, **_: (function(*arguments), lock.revision)
    Executor.run = lambda executor, batch, *arguments: (
        run(executor, batch, *arguments) if arguments[0] else without_the_lock(executor, batch)
    )
if os.environ.get("SABOTAGE") == "log":
    update_log.LogFile.append = lambda file, records: None
if os.environ.get("SABOTAGE") == "keys":  # rows are still read in one revision, but perhaps not in their keys'
    Executor.run = with_keys_found_first
if os.environ.get("SABOTAGE") == "order":
    with_keys = update_log._with_keys
    update_log._with_keys = lambda change, parts: with_keys(change, parts | {"stamps": parts["rows"] + 1})
if os.environ.get("SABOTAGE") == "head":
    Executor.run = with_the_head_picked_first
    Program.run = lambda program, _, *arguments: run_program(program, picked.weights, *arguments)
if os.environ.get("SABOTAGE") == "weights":
    encode = update_log._encode
    update_log._encode = lambda record, *rest: encode(record._replace(change=replace(record.change, head={})), *rest)

if __name__ == "__main__":
    main()
