"""Benchmarks. Each checks its results, then times us and the peer in one run."""

import importlib.util
from dataclasses import dataclass

from cpu_tbe.errors import Error

SEED = 20261225


@dataclass(frozen=True)
class RunOptions:
    threads: int
    peer: bool  # wanted; it may not be installed
    seconds: float
    seed: int

    def fbgemm_note(self, how: str) -> str:
        return f"FBGEMM: {how}." if self.peer and has_fbgemm() else "FBGEMM was not run."


def has_fbgemm() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "fbgemm_gpu")))


class WrongResult(Error):
    """A contender's answer was wrong, so its time would mean nothing."""

    code = "wrong_result"
