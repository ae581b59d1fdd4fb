"""Shards in Ray actors. They belong to the process that started them, and end with it or with its last reference."""

import pickle
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cpu_tbe.backends.sharding.errors import ShardLoading, ShardSilent, ShardUnavailable
from cpu_tbe.backends.sharding.shard import ActorNames, Answer, Arguments, Shard, Shards
from cpu_tbe.backends.spare_rows import SpareRows
from cpu_tbe.errors import Error, SnapshotError
from cpu_tbe.snapshot.folder import load_tensors
from cpu_tbe.snapshot.manifest import Manifest
from cpu_tbe.snapshot.shard_layout import shard_file
from cpu_tbe.system.cluster import join_ray
from cpu_tbe.system.memory import allocate_zeros

if TYPE_CHECKING:
    from ray.actor import ActorHandle

CALL_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 20e6  # or a large update could never be delivered in time
_FEWEST_PRODUCTS_PER_SECOND = 1e9  # likewise for a search
_PLACING_SECONDS = 120.0  # for Ray to find room for an actor and start it
_RELOAD_SECONDS = 2.0
_POLL_SECONDS = 0.1
_CALLS_AT_ONCE = 8
_RESTARTS_AWAITED = 3  # for one call
_NAMESPACE = "cpu-tbe"


class ShardActor:
    """Loads in the background, so that it can always say why it has no answer. Ray builds it again if it dies."""

    def __init__(self, folder: Path, manifest: Manifest, number: int) -> None:
        self._shard: Shard | Error = ShardLoading(f"shard {number} is loading")
        threading.Thread(target=self._load, args=(folder, manifest, number), daemon=True).start()

    def _load(self, folder: Path, manifest: Manifest, number: int) -> None:
        name = shard_file(number)
        while not isinstance(self._shard, Shard):
            try:
                spare = SpareRows(folder, manifest, allocate_zeros)
                tensors = load_tensors(folder, {name: manifest.files[name]}, spare.read_verified)
                shard = Shard.of(manifest, number, tensors, spare)
                shard.compile(1)
                self._shard = shard
            except Exception as error:  # the file may yet be put back
                self._shard = ShardUnavailable(f"shard {number} cannot load on its node: {error}")
                time.sleep(_RELOAD_SECONDS)

    def call(self, message: bytes) -> bytes:
        """Bytes both ways, which Ray passes on without its own, slower, serializer."""
        answer = shard = self._shard
        if isinstance(shard, Shard):
            try:
                method, arguments = pickle.loads(message)
                answer = getattr(shard, method)(*arguments)
            except (Error, OSError) as error:
                answer = error if isinstance(error, Error) else SnapshotError(str(error))
        return pickle.dumps(answer, pickle.HIGHEST_PROTOCOL)

    def cpu_seconds(self) -> float:
        return time.process_time()


class RayShards(Shards):
    """Shards in actors, which are called in parallel."""

    def __init__(self, actor_names: ActorNames, actors: Sequence["ActorHandle"], await_restarts: bool = False) -> None:
        """`await_restarts` is only for a caller that makes no updates, as a restarted shard has lost them."""
        self.actor_names, self._actors, self._await_restarts = actor_names, actors, await_restarts

    @classmethod
    def start(cls, folder: Path, manifest: Manifest, address: str | None, await_restarts: bool) -> "RayShards":
        """Returns once every shard has verified and loaded its file, which its node must have at the same path."""
        if not manifest.sharding:
            raise SnapshotError(f"{folder} is not sharded, so it has no shards for Ray; see `cpu-tbe shard`")
        ray, group = join_ray(address), secrets.token_hex(6)
        names = [f"shard-{number}-{group}" for number in range(manifest.sharding.shards)]
        # Placed by memory alone: holding cores would keep a refresh's new actors from starting beside the old.
        actor = ray.remote(num_cpus=0, max_restarts=-1, max_concurrency=_CALLS_AT_ONCE)(ShardActor)
        actors = [
            actor.options(
                name=name,
                namespace=_NAMESPACE,
                memory=manifest.files[shard_file(number)].bytes,
                scheduling_strategy="SPREAD",
                enable_task_events=False,  # a record of each call, for Ray's dashboard
            ).remote(folder.absolute(), manifest, number)
            for number, name in enumerate(names)
        ]
        shards = cls(ActorNames(ray.get_runtime_context().gcs_address, names), actors, await_restarts)
        if failure := shards.wait_until_loaded():
            for handle in actors:
                ray.kill(handle)
            raise SnapshotError(f"cannot put {folder} on Ray: {failure}")
        return shards

    @classmethod
    def find(cls, actor_names: ActorNames) -> "RayShards":
        ray = join_ray(actor_names.address)
        return cls(actor_names, [ray.get_actor(name, _NAMESPACE) for name in actor_names.names])

    def wait_until_loaded(self) -> str | None:
        """Returns None once all are loaded, or else why one cannot be."""
        deadline = time.monotonic() + _PLACING_SECONDS
        while True:
            answers = self._ask_once(Shard.revision, dict.fromkeys(range(len(self._actors)), ())).values()
            if not (failures := [answer for answer in answers if isinstance(answer, Error)]):
                return None
            for failure in failures:
                if type(failure) is ShardUnavailable:
                    return str(failure)
                if isinstance(failure, ShardSilent) and time.monotonic() > deadline:
                    return f"{failure}; each needs a node with cpu-tbe installed and its file's size in free memory"
            time.sleep(_POLL_SECONDS)

    def ask(
        self, method: Callable[[Shard, *Arguments], Answer], calls: Mapping[int, tuple[*Arguments]]
    ) -> dict[int, Answer | Error]:
        answers = self._ask_once(method, calls)
        for _ in range(_RESTARTS_AWAITED if self._await_restarts else 0):
            failed = {shard: calls[shard] for shard, answer in answers.items() if isinstance(answer, ShardUnavailable)}
            if not failed or self.wait_until_loaded():
                break
            answers |= self._ask_once(method, failed)
        return answers

    def _ask_once(self, method: Callable[..., Answer], calls: Mapping[int, Any]) -> dict[int, Answer | Error]:
        import ray

        seconds, replies, answers = CALL_SECONDS, {}, dict[int, Answer | Error]()
        for shard, arguments in calls.items():
            message = pickle.dumps((method.__name__, arguments), pickle.HIGHEST_PROTOCOL)
            verified = arguments[1].bytes if method is Shard.original_rows else 0  # it reads all of its file
            seconds += (len(message) + verified) / _SLOWEST_BYTES_PER_SECOND
            if method is Shard.search:
                seconds += arguments[1].rows * arguments[1].queries.size / _FEWEST_PRODUCTS_PER_SECOND
            try:
                replies[shard] = self._actors[shard].call.remote(message)
            except Exception as error:  # as when Ray's object store is full; a write must not raise
                answers[shard] = ShardSilent(f"shard {shard} cannot be called: {type(error).__name__}")
        deadline = time.monotonic() + seconds
        for shard, reply in replies.items():
            try:
                answers[shard] = pickle.loads(ray.get(reply, timeout=max(deadline - time.monotonic(), 1e-3)))
            except ray.exceptions.GetTimeoutError:
                answers[shard] = ShardSilent(f"shard {shard} did not answer in {seconds:.0f} seconds")
            except ray.exceptions.RayError as error:  # its text has addresses and paths, which callers should not see
                answers[shard] = ShardSilent(f"shard {shard} is down: {type(error).__name__}")
        return answers

    def cpu_seconds(self) -> float:
        """What all the actors' processes have used."""
        import ray

        return float(sum(ray.get([actor.cpu_seconds.remote() for actor in self._actors])))
