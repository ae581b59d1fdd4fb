"""`cpu-tbe`, pausing inside each update and each read by key, so that reads, writes and kills often overlap.

SABOTAGE also takes away the "lock", the "log", the lock around "keys", or the "order" of eviction in the log, to show
that the fault test notices. Workers import this too.
"""

import os
import time

from cpu_tbe.backends.sharding.shard import Shard
from cpu_tbe.backends.ssd.disk_table import DiskTable
from cpu_tbe.cli import main
from cpu_tbe.codegen.jit import warm
from cpu_tbe.embedding import row_store
from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.live import update_log
from cpu_tbe.model.inputs.encoder import Encoder

scatter = row_store.scatter


def slow_scatter(jobs):
    for at in range(len(jobs)):
        time.sleep(0.002 * at)
        scatter(jobs[at : at + 1])


def and_pause(write):
    def slow_write(*arguments):
        done = write(*arguments)
        time.sleep(0.002)
        return done

    return slow_write


warm(scatter)
slow_scatter.overloads = scatter.overloads  # so that it counts as compiled
row_store.scatter = slow_scatter
DiskTable.write, Shard.write = and_pause(DiskTable.write), and_pause(Shard.write)
KeyMap.write, Encoder.with_rows = and_pause(KeyMap.write), and_pause(Encoder.with_rows)

if os.environ.get("SABOTAGE") == "lock":
    SequenceLock.read = lambda lock, function, *arguments: (function(*arguments), lock.revision)
if os.environ.get("SABOTAGE") == "log":
    update_log.LogFile.append = lambda file, records: None
if os.environ.get("SABOTAGE") == "keys":  # rows are still read in one revision, but perhaps not in their keys'
    SequenceLock.read_or_refuse = lambda lock, function, *arguments: (function(*arguments), lock.revision)
if os.environ.get("SABOTAGE") == "order":
    with_keys = update_log._with_keys
    update_log._with_keys = lambda change, parts: with_keys(change, parts | {"stamps": parts["rows"] + 1})

if __name__ == "__main__":
    main()
