"""Which of a trace's elements depend on a sample other than the first."""

from collections.abc import Iterable

import numpy as np

from cpu_tbe.graph.steps import BatchMates, Flags, Product, Step, flags_of


def depend_on_mates(steps: Iterable[Step], count: int) -> Flags:
    """A flag for each of `count` elements."""
    flags = np.zeros(count, bool)
    for step in steps:
        if isinstance(step, BatchMates):
            flags[step.out] = True
        elif isinstance(step, Product):
            left, right = (np.asarray(flags_of(flags, side).any(axis=2)) for side in step.reads())
            flags[step.out] = left[:, :, None] | right[:, None, :]
        elif step.reads():  # any other step makes each entry along its first axis from the same entry of what it reads
            rows = np.any([flags_of(flags, x).reshape(len(x), -1).any(axis=1) for x in step.reads()], axis=0)
            flags[step.out[rows]] = True
    return flags
