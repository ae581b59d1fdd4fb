"""`cpu-tbe`, pausing between the tables of an update so that reads and kills often land in the middle of one.

SABOTAGE=lock or SABOTAGE=log also takes that away, to show that the fault test notices. Workers import this too.
"""

import os
import time

from cpu_tbe import updates
from cpu_tbe.cli import main
from cpu_tbe.store import update_log
from cpu_tbe.store.sequence_lock import SequenceLock

scatter = updates.scatter


def slow_scatter(jobs):
    for at in range(len(jobs)):
        time.sleep(0.002 * at)
        scatter(jobs[at : at + 1])


slow_scatter.compile = scatter.compile
updates.scatter = slow_scatter

if os.environ.get("SABOTAGE") == "lock":
    SequenceLock.read = lambda lock, function, *arguments: (function(*arguments), lock.revision)
if os.environ.get("SABOTAGE") == "log":
    update_log.LogFile.append = lambda file, records: None

if __name__ == "__main__":
    main()
