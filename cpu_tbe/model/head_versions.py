"""A head's weights as updates replace them, in memory that several processes may share.

Each update makes a new version, numbered from 1. The writer copies it into the slot that is not in use, lets every
process pack it for its kernels, and then changes one word, inside the sequence lock, to say that it is the current
one. A reader that finds the same number before and after it has fetched its rows has one revision of both.
"""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from cpu_tbe.embedding.updates import HeadWrite
from cpu_tbe.errors import BadValue, ConfigError
from cpu_tbe.graph.network import Network, Sources
from cpu_tbe.graph.weights import Weights
from cpu_tbe.kernels.sequence import begin_read, begin_write, end_read, end_write
from cpu_tbe.model.heads import Head, HeadInputs, build_head
from cpu_tbe.model.heads.source_weights import SourceWeights, source_weights
from cpu_tbe.system.arrays import CACHE_LINE, Array, Floats, address_of
from cpu_tbe.system.locks import ThreadLock
from cpu_tbe.system.memory import Allocator, allocate_parts


class Version(NamedTuple):
    number: int
    head: Head
    weights: Weights
    network: Network  # the usual one, unless these weights do not suit its int16 layers
    values: Mapping[str, Floats] | None = None  # by their names in the source; None for the snapshot's


class HeadVersions:
    """Implements `HeadStore`."""

    def __init__(self, head: Head, inputs: HeadInputs, sources: Sources, allocator: Allocator) -> None:
        self._first, self._inputs = head, inputs
        self.network = network = Network(build_head(head, inputs), sources)
        weights = Weights(network.tensors)
        self._current = self._next = Version(0, head, weights, network.suited_to(weights))
        self._catching_up = ThreadLock()
        # A slot has the counters of a sequence lock, then the weights. It takes no memory until it is written.
        size = CACHE_LINE + sum(tensor.nbytes for tensor in head.tensors.values()) // 4 * 4
        word, *self._slots = allocate_parts(allocator, {"number": 8, "even": size, "odd": size}).values()
        self._number = word.data.cast("q")

    @cached_property
    def source(self) -> SourceWeights:
        """As the snapshot has them."""
        return source_weights(self._first)

    @property
    def first_tensors(self) -> Mapping[str, Array]:
        """The graph's, as the snapshot has them."""
        return self.network.tensors

    def current(self) -> Version:
        while (version := self._current).number != (number := self._number[0]):
            with self._catching_up.exclusive():
                if self._current.number < number and (newer := self._version(number)):
                    self._current = self._next = newer
        return version

    def current_if_ready(self) -> Version | None:
        """For a caller that must not wait."""
        number = self._number[0]
        return next((version for version in (self._current, self._next) if version.number == number), None)

    def get_ready(self) -> None:
        """Pack the version that another process is about to make current, so that no request waits for that."""
        number = self.current().number + 1
        if coming := self._version(number):
            self._next = coming

    def checked(self, given: Mapping[str, Floats]) -> dict[str, Floats]:
        return self.source.checked(given)

    def stage(self, given: Mapping[str, Floats]) -> HeadWrite:
        now = self.current()
        try:
            version = self._built(now.number + 1, {**(now.values or self.source.values), **given})
        except ConfigError as error:
            raise BadValue(f"with the update's head weights, {error}") from None
        if (broken := self.network.not_finite(version.weights)) and broken > self.network.not_finite(now.weights):
            raise BadValue("the update's head weights combine to NaN or infinity, as with a negative variance")
        switch = partial(self._number.__setitem__, 0, version.number)
        return HeadWrite(partial(self._share, version), switch, version.weights.tensors)

    def _built(self, number: int, values: Mapping[str, Floats]) -> Version:
        head = self.source.head_with(values)
        weights = Weights(build_head(head, self._inputs).tensors)
        network = self.network.suited_to(weights)
        if network.graph.int16 != self._current.network.graph.int16 and self.network.usual:
            network.program(self.network.usual).prepare(weights, 1, False)
        network.pack(weights, like=self._current.weights)
        return Version(number, head, weights, network, values)

    def _views(self, floats: Floats) -> dict[str, Floats]:
        views, start = {}, 0
        for name, like in self.source.values.items():
            views[name], start = floats[start : start + like.size].reshape(like.shape), start + like.size
        return views

    def _share(self, version: Version) -> None:
        assert version.values is not None
        slot = self._slots[version.number % 2]
        begin_write(address_of(slot))
        for name, view in self._views(slot[CACHE_LINE:].view(np.float32)).items():
            view[...] = version.values[name]
        end_write(address_of(slot), version.number)
        self._next = version

    def _version(self, number: int) -> Version | None:
        """None if its slot holds another by now."""
        if (ready := self._next).number == number:
            return ready
        slot = self._slots[number % 2]
        sequence = begin_read(address_of(slot))
        floats = slot[CACHE_LINE:].view(np.float32)[: sum(x.size for x in self.source.values.values())].copy()
        if sequence & 1 or end_read(address_of(slot), sequence) != number:
            return None
        return self._built(number, self._views(floats))
