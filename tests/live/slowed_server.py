"""`cpu-tbe`, pausing inside each update and between the parts of a read, so that reads, writes and kills often overlap.

SABOTAGE also takes away the "lock", the "log", the lock around "keys", the check of the "head", or from the log the
"order" of eviction or the head's "weights", to show that the fault test notices. Workers import this too.
"""

import os
import time
from dataclasses import replace

from cpu_tbe.backends.sharding.shard import Shard
from cpu_tbe.backends.ssd.disk_table import DiskTable
from cpu_tbe.cli import main
from cpu_tbe.codegen.jit import warm
from cpu_tbe.embedding import row_store
from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.inputs.encoder import Encoder
from cpu_tbe.kernels.scatter import JOB_WORDS
from cpu_tbe.live import update_log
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


warm(scatter)
slow_scatter.overloads = scatter.overloads  # so that it counts as compiled
row_store.scatter = slow_scatter
DiskTable.write, Shard.write = and_pause(DiskTable.write), and_pause(Shard.write)
KeyMap.write, Encoder.with_rows = and_pause(KeyMap.write), and_pause(Encoder.with_rows)
HeadVersions.current = and_pause(HeadVersions.current)

if os.environ.get("SABOTAGE") == "lock":
    SequenceLock.read = lambda lock, function, *arguments, **_: (function(*arguments), lock.revision)
if os.environ.get("SABOTAGE") == "log":
    update_log.LogFile.append = lambda file, records: None
if os.environ.get("SABOTAGE") == "keys":  # rows are still read in one revision, but perhaps not in their keys'
    SequenceLock.read_or_refuse = lambda lock, function, *arguments: (function(*arguments), lock.revision)
if os.environ.get("SABOTAGE") == "order":
    with_keys = update_log._with_keys
    update_log._with_keys = lambda change, parts: with_keys(change, parts | {"stamps": parts["rows"] + 1})
if os.environ.get("SABOTAGE") == "head":
    HeadVersions.is_current = lambda versions, version: True
if os.environ.get("SABOTAGE") == "weights":
    encode = update_log._encode
    update_log._encode = lambda record, *rest: encode(record._replace(change=replace(record.change, head={})), *rest)

if __name__ == "__main__":
    main()
