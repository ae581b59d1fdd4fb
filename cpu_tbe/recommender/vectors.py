"""A recommender's item vectors, and the work that its model's updates leave to do on them."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from cpu_tbe.catalogue import kernels
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.key_map import commit_growth
from cpu_tbe.errors import BadValue
from cpu_tbe.inputs.batch import Batch, Fault, by_row
from cpu_tbe.model.item_tower import ItemTower, TowerChange
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import UINT8, Bytes, Ints
from cpu_tbe.system.memory import Allocator, allocate_parts


class Vectors:
    """A packed row for each row of a catalogue, under its lock. `read` and `write` add a byte: 1 if there is one."""

    def __init__(self, codec: RowCodec, capacity: int, allocator: Allocator) -> None:
        def allocate(size: int) -> Bytes:
            self.memory = allocator(size)
            return self.memory

        parts = allocate_parts(allocate, {"held": capacity // 8, "rows": (capacity + 1) * codec.row_bytes})
        self.codec, self.capacity, self.held = codec, capacity, parts["held"].view(np.uint64)
        self.rows = parts["rows"].reshape(-1, codec.row_bytes)

    @classmethod
    def empty(cls, codec: RowCodec, capacity: int, used: int, allocator: Allocator) -> "Vectors":
        vectors = cls(codec, capacity, allocator)
        commit_growth(vectors.rows, 0, used)
        return vectors

    def resized(self, capacity: int, used: int, allocator: Allocator) -> "Vectors":
        if capacity == self.capacity:
            return self
        other, used = Vectors.empty(self.codec, capacity, used, allocator), min(used, self.capacity)
        other.rows[:used], other.held[: -(-used // kernels.WORD)] = (
            self.rows[:used],
            self.held[: -(-used // kernels.WORD)],
        )
        return other

    def compute(self, tower: ItemTower, batch: Batch) -> tuple[Bytes, Sequence[Fault]]:
        values, faults, _ = tower.compute(batch)
        packed, done, unfit = np.empty((batch.size, self.codec.row_bytes), UINT8), 0, []
        while (bad := self.codec.encoder(values[done:], packed[done:])) >= 0:
            values[done := done + bad] = 0
            unfit.append(Fault(done, "", f"its vector does not fit {self.codec.format.name}", BadValue))
        faults = by_row(faults, unfit) if unfit else faults
        marked = np.hstack([packed, np.ones((batch.size, 1), UINT8)])
        marked[[fault.row for fault in faults]] = 0
        return marked, faults

    def read(self, rows: Ints) -> Bytes:
        return np.hstack([self.rows[rows], kernels.has_bits(self.held, rows).view(UINT8)[:, None]])

    def write(self, rows: Ints, marked: Bytes) -> None:
        self.rows[rows], has_one = marked[:, :-1], marked[:, -1] != 0
        kernels.set_bits(self.held, rows[has_one], 1)
        kernels.set_bits(self.held, rows[~has_one], 0)


class Backlog:
    """Changes to a tower wait here for the next pass over the items, so none waits for more than two."""

    def __init__(self, model: Model, output: str) -> None:
        self.model, self.tower = model, model.item_tower(output)
        self.waiting, self.in_pass, self.next_row = TowerChange(), TowerChange(), 0
        self.mutex = threading.RLock()
        self.on_change: Callable[[], None] | None = None  # once its vectors are served
        model.vectors.follow(self, model.tbe.tables.values())

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.in_pass)

    def add(self, change: TowerChange) -> None:
        with self.mutex:
            self.waiting.add(change)
            if self.on_change:
                self.on_change()

    def start_pass(self) -> TowerChange:
        with self.mutex:
            self.in_pass, self.waiting, self.next_row = self.waiting, TowerChange(), 0
            return self.in_pass
