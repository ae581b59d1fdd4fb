"""Where each element lies in scratch. Memory is used again once it has been read, so that blocks stay in cache."""

from collections.abc import Sequence

import numpy as np

from cpu_tbe.graph.kernels.base import BLOCK
from cpu_tbe.graph.steps import Elements, Step
from cpu_tbe.system.arrays import Array

_SLACK = BLOCK  # elements after a step's, for a last vector that sticks out and for a product's unneeded results


def made_by(step: Step) -> Elements:
    return np.asarray(step.out[step.out != 0])


def place_in_order(places: Array, steps: Sequence[Step], start: int, slack: int = _SLACK) -> int:
    """One after another from `start`. Returns the end."""
    for step in steps:
        made = made_by(step)
        places[made] = np.arange(start, start + len(made))
        start += len(made) + slack
    return start


def place_with_reuse(
    places: Array, inputs: Sequence[Step], width: int, steps: Sequence[Step], outputs: Elements
) -> int:
    """First fit, around `inputs`, which already lie within the first `width` elements. Returns the size."""
    last_read = np.zeros(len(places), np.int32)
    for number, read in enumerate([*(step.reads() for step in steps), [outputs]]):
        for elements in read:
            last_read[np.maximum(elements, 0)] = number
    live = [(int(places[step.out.flat[0]]), step.out.size, int(last_read[step.out].max())) for step in inputs]
    size = width + _SLACK
    for number, step in enumerate(steps):
        live = sorted(span for span in live if span[2] >= number)
        made, start = made_by(step), 0
        for begin, length, _ in live:
            if begin - start >= len(made) + _SLACK:
                break
            start = begin + length
        places[made] = np.arange(start, start + len(made))
        live.append((start, len(made), int(last_read[made].max())))
        size = max(size, start + len(made) + _SLACK)
    return size
