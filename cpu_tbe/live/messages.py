"""What a supervisor and its workers say to each other. Descriptors travel beside the messages."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from cpu_tbe.backends.choose import StoreOptions
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.snapshot.root import Snapshot
from cpu_tbe.system.shared_memory import ProcessLock, SharedBlock

STABLE, CANARY = range(2)  # the places of the generations that serve, in the memory that `Joined` brings
NO_GENERATION = 0


@dataclass(frozen=True)
class Load:
    """Get ready to serve something. With it come its lock, and then its other descriptors."""

    generation: int
    content: Any


@dataclass(frozen=True)
class SharedSnapshot:
    """Its descriptors are `blocks` of memory, and then its store's."""

    snapshot: Snapshot
    options: StoreOptions
    handle: object  # of its store
    blocks: int


@dataclass(frozen=True)
class Release:
    generation: int


@dataclass(frozen=True)
class Joined:
    """A new worker has now been sent every generation. With it comes the memory that says which ones serve."""


@dataclass(frozen=True)
class Loaded:
    generation: int
    failure: str | None


@dataclass(frozen=True)
class PackHead:
    """New head weights are about to be served. The worker sends this back once it is ready for them."""

    generation: int
    ticket: int


@dataclass(frozen=True)
class Connect:
    """With it comes a socket on which the worker will send `MethodCall`s, once the supervisor has sent None on it."""


@dataclass(frozen=True)
class MethodCall:
    """Of a `LiveModel` or a `LiveRecommender`. The answer is its result or its error."""

    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


ToWorker: TypeAlias = Load | Release | Joined | PackHead
ToSupervisor: TypeAlias = Loaded | Connect | PackHead


def lock_in(block: SharedBlock) -> SequenceLock:
    return SequenceLock(block.map().view(np.int64), ProcessLock(block))
