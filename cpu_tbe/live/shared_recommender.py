"""A recommender with several workers: the supervisor shares its parts, and workers read them and forward writes."""

import socket
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cpu_tbe.catalogue.changes import ItemChange
from cpu_tbe.catalogue.store import Catalogue, Layout
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.live.errors import Unavailable
from cpu_tbe.live.interface import Refreshed
from cpu_tbe.live.link import Link
from cpu_tbe.live.messages import Load, lock_in
from cpu_tbe.live.recommender import CatalogueExported, LiveRecommender, RecommenderSettings, RecommenderStatus
from cpu_tbe.live.supervisor import Generations, SharedLoader, new_lock_block
from cpu_tbe.live.worker_model import WorkerModel
from cpu_tbe.recommender.editor import Sharing
from cpu_tbe.recommender.messages import ItemsUpdated
from cpu_tbe.recommender.parts import Member, Parts
from cpu_tbe.recommender.reading import Catalogued
from cpu_tbe.recommender.vectors import Vectors
from cpu_tbe.system.arrays import Bytes
from cpu_tbe.system.descriptors import naming_lack_of_descriptors
from cpu_tbe.system.shared_memory import SharedBlock


@dataclass(frozen=True)
class _SharedParts:
    """Its descriptors are the catalogue's memory, and then the vectors'."""

    layout: Layout
    generations: Mapping[str, int]  # of each part's model
    dim: int | None  # of the vectors


class WithWorkers(Sharing):
    def __init__(self, settings: RecommenderSettings, loaders: Mapping[str, SharedLoader]) -> None:
        self._loaders = {part: loaders[name] for part, name in settings.models.items()}
        self.generations, self._lock_block = Generations(), new_lock_block()
        self.lock = lock_in(self._lock_block)
        self._blocks: dict[int, SharedBlock] = {}  # by the identity of their memory, for as long as that lives

    def allocate(self, size: int) -> Bytes:
        with naming_lack_of_descriptors():
            memory = (block := SharedBlock.new(size)).map()
        self._blocks[id(memory)] = block
        weakref.finalize(memory, self._blocks.pop, id(memory))
        return memory

    def offer(self, parts: Parts) -> None:
        parts.warm()
        models = {part: self._loaders[part].generation_of(member.model) for part, member in parts.members.items()}
        content = _SharedParts(parts.catalogue.layout, models, parts.vectors.codec.dim if parts.vectors else None)
        blocks = [
            self._lock_block,
            *(self._blocks[id(each.memory)] for each in (parts.catalogue, parts.vectors) if each),
        ]
        if failure := self.generations.offer(parts, Load(self.generations.new_number(), content), blocks):
            self.release(parts)
            raise Unavailable(f"a worker could not take the recommender's new parts: {failure}")

    def activate(self, parts: Parts) -> None:
        self.generations.activate(parts)

    def release(self, parts: Parts) -> None:
        self.generations.release(parts)


class WorkerRecommender(Link[Parts]):
    """Implements `LiveRecommender`."""

    def __init__(
        self,
        settings: RecommenderSettings,
        connection: socket.socket,
        models: Mapping[str, WorkerModel],
        why_no_supervisor: Callable[[], str | None],
    ) -> None:
        self._config, self._models = settings.config, {part: models[name] for part, name in settings.models.items()}
        self._lock: SequenceLock | None = None
        super().__init__(settings.name, connection, why_no_supervisor)
        assert self._lock
        self.readers = Catalogued(self._lock, self._active)

    def _attach(self, content: _SharedParts, blocks: list[SharedBlock]) -> Parts | None:
        self._lock, members, vectors = self._lock or lock_in(blocks[0]), {}, None
        for part, number in content.generations.items():
            if (loaded := self._models[part].generation(number)) is None:  # later parts have taken over already
                return None
            members[part] = Member(*loaded.serving)
        if content.dim and self._config.retrieve:
            codec = RowCodec("items", content.dim, self._config.retrieve.format)
            vectors = Vectors(codec, content.layout.capacity, lambda _: blocks[2].map())
        (parts := Parts(self._config, Catalogue(content.layout, lambda _: blocks[1].map()), members, vectors)).warm()
        return parts

    def update(
        self, change: ItemChange, producer: str | None, sequence: int | None, if_revision: int | None
    ) -> ItemsUpdated:
        return self._forward(LiveRecommender.update, change, producer, sequence, if_revision)

    def check(self, change: ItemChange) -> int | None:
        return self._forward(LiveRecommender.check, change)

    def refresh(self, numbers: Mapping[str, int | None], discard_updates: bool) -> dict[str, Refreshed]:
        return self._forward(LiveRecommender.refresh, numbers, discard_updates)

    def export(self) -> CatalogueExported:
        return self._forward(LiveRecommender.export)

    def status(self) -> RecommenderStatus:
        return self._forward(LiveRecommender.status)
