"""The fuzz targets on seeded mutations of their seeds, which needs no atheris."""

import random
import re

import pytest

from tests.fuzz.targets import TARGETS

PIECES = b'0 -1 1e39 0.1e-50 18446744073709551616 2147483647 null true "" [] [[1]] {} "\\ud800" \xff ] ,'.split()


@pytest.mark.parametrize("name", TARGETS)
def test_nothing_but_refusals(name):
    (run, seeds), rng = TARGETS[name], random.Random(0)
    for seed in seeds():
        run(seed)
        tokens = [match.span() for match in re.finditer(rb'-?\d[\d.e-]*|"[^"]*"|[^ ]', seed)]
        for _ in range(300):
            (start, stop), (other_start, other_stop) = rng.choices(tokens, k=2)
            piece = rng.choice([rng.choice(PIECES), seed[other_start:other_stop], rng.randbytes(stop - start), b""])
            run(seed[:start] + piece + seed[stop:])
