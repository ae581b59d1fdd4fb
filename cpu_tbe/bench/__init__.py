"""Benchmarks. Each checks its results, then times us and the peer in one run."""

from dataclasses import dataclass

from cpu_tbe.errors import Error

SEED = 20261225


@dataclass(frozen=True)
class Run:
    threads: int
    peer: bool  # wanted; it may not be installed
    seconds: float
    seed: int


class WrongResult(Error):
    """A contender's answer was wrong, so its time would mean nothing."""

    code = "wrong_result"
