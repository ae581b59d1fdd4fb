"""`cpu-tbe`, pausing between the tables or shards of an update so that reads and kills often land inside one.

SABOTAGE=lock or SABOTAGE=log also takes that away, to show that the fault test notices. Workers import this too.
"""

import os
import time

from cpu_tbe.backends.sharding.shard import Shard
from cpu_tbe.backends.ssd.disk_table import DiskTable
from cpu_tbe.cli import main
from cpu_tbe.codegen.jit import warm
from cpu_tbe.embedding import row_store
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.live import update_log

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

if os.environ.get("SABOTAGE") == "lock":
    SequenceLock.read = lambda lock, function, *arguments: (function(*arguments), lock.revision)
if os.environ.get("SABOTAGE") == "log":
    update_log.LogFile.append = lambda file, records: None

if __name__ == "__main__":
    main()
