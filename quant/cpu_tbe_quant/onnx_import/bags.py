"""Finding the values that are a sum or a mean of a table's rows, however the graph spells that.

A value qualifies if it depends on one table, one input of ids and at most its offsets and weights, and if it equals
the bag on every probe. The probes' rows are whole numbers at three scales, so rounding hides nothing and neither does
a clip. Their ids include each constant of the graph, at every kind of position.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.onnx_import.dataflow import dependencies, notable_numbers, whole_numbers_near
from cpu_tbe_quant.onnx_import.reference import Reference, SourceFailed
from cpu_tbe_quant.onnx_import.signature import Samples, Signature, SourceInput, count_of, read_signature, taken
from cpu_tbe_quant.onnx_import.source import Source, needed, reads

_ADDING = ("ReduceSum", "ReduceMean", "MatMul", "Einsum", "Loop")
_SCALES, _LARGEST_VALUE, _ROUNDING = (1.0, 2.0**20, 2.0**-20), 32, 2e-6
_LONGEST_PROBE, _USUAL_LENGTH = 1024, 7


@dataclass(frozen=True)
class Bag:
    value: str
    tensor: str
    ids: str  # an input, as are the weights
    weights: str | None
    pooling: Literal["sum", "mean"]
    padding: int | None
    shape: tuple[int, ...]  # of the value, without the batch
    any_length: bool = False  # it is an EmbeddingBag, so the length of an example means nothing


@dataclass(frozen=True)
class _Group:
    """The values that depend on just these."""

    tensor: str
    inputs: list[str]
    values: list[str]
    has_loop: bool


def _groups(source: Source, lookups: Mapping[str, str]) -> Iterator[_Group]:
    inputs, tensors = [value.name for value in source.inputs], set(lookups.values())
    roots = [*inputs, *sorted(tensors | source.parameters)]
    bits, added, by_bits = dependencies(source, roots), set[str](), defaultdict(list)
    for node in source.nodes:
        if node.op_type in _ADDING or not added.isdisjoint(reads(node)):
            added.update(node.output)
            if len(node.output) == 1 and bits.get(node.output[0], 0).bit_count() <= 4:
                by_bits[bits.get(node.output[0], 0)].append(node.output[0])
    for key, values in by_bits.items():
        names = [name for number, name in enumerate(roots) if key >> number & 1]
        if len(names) > 1 and names[-1] in tensors and names[-2] in inputs:
            has_loop = any(node.op_type == "Loop" and bits[node.output[0]] == key for node in source.nodes)
            yield _Group(names[-1], names[:-1], values, has_loop)


class _Probe:
    def __init__(self, source: Source, signature: Signature, lookups: Mapping[str, str], group: _Group) -> None:
        self._group, self._rng = group, np.random.default_rng(0)
        self._reference = Reference(source, signature, lookups, group.values)
        self._count, *shape = source.tensors[group.tensor].shape
        numbers = whole_numbers_near(notable_numbers(source, needed(source.nodes, group.values)))
        self._longest = max([number for number in numbers if number <= _LONGEST_PROBE] + [_USUAL_LENGTH + 1])
        self._special = [n for n in dict.fromkeys([0, self._count - 1, *numbers]) if 0 <= n < self._count]
        self._ids = np.unique([*self._special, *self._rng.integers(self._count, size=24)])
        self._rows = self._rng.integers(1, _LARGEST_VALUE, (len(self._ids), math.prod(shape))).astype(np.float32)
        self._rows *= self._rng.choice([-1, 1], self._rows.shape)

    def _samples(self, signature: Signature, ids: str, weights: str | None, specials: list[int]) -> Samples:
        """Each special id fills a bag, and stands at its start, at its end and here and there."""
        (length,), rng, bags = signature.shape(ids), self._rng, []
        at = np.arange(length)
        for special in specials:
            masks = [at >= 0, at < rng.integers(length + 1), at >= rng.integers(length + 1), at > 0]
            for mask in (*masks, rng.random(length) < 0.4, at < 0):
                bags.append(np.where(mask, special, rng.choice(self._ids, length)))
        samples = signature.filled(len(bags)) | {ids: np.array(bags)}
        if weights:
            samples[weights] = rng.integers(-3, 4, (len(bags), length)) / (1 + (samples[weights].dtype.kind == "f"))
        if offsets := signature.inputs[ids].offsets:
            samples[offsets] = rng.integers(length + 1, size=len(bags))
        return samples

    def _run(self, signature: Signature, samples: Samples) -> dict[str, Array]:
        """The values that have the size of a row for each sample, as [samples, ...]."""
        count, parts = count_of(samples), defaultdict[str, list[Array]](list)
        size = signature.batch or count
        for first in range(0, count, size):
            results = self._reference(signature.tensors(taken(samples, np.arange(first, first + size) % count)))
            for value, result in zip(self._group.values, results, strict=True):
                if isinstance(result, np.ndarray) and result.shape[:1] == (size,) and result.dtype == np.float32:
                    parts[value] += [result] if result.size == size * self._rows.shape[1] else []
        return {value: np.concatenate(part)[:count] for value, part in parts.items() if len(part) * size >= count}

    def _equals(self, bag: Bag, samples: Samples, offsets: str | None, found: Array) -> bool:
        ids = samples[bag.ids]
        kept = np.ones(ids.shape, bool) if bag.padding is None else ids != bag.padding
        if offsets:
            kept &= np.arange(ids.shape[1]) < samples[offsets][:, None]
        factors = np.zeros((len(ids), len(self._ids)))
        places = np.arange(len(ids))[:, None], self._ids.searchsorted(ids)
        np.add.at(factors, places, kept * (samples[bag.weights] if bag.weights else 1))
        counts = kept.sum(axis=1, keepdims=True)
        expected = factors @ self._rows / (np.maximum(counts, 1) if bag.pooling == "mean" else 1)
        found = found.reshape(expected.shape)
        found = np.where(np.isnan(found) & (counts == 0), 0, found)  # an empty mean may be 0 / 0
        return bool((np.abs(found - expected) <= _ROUNDING * _LARGEST_VALUE).all())

    def _narrowed(self, bags: list[Bag] | None, signature: Signature, samples: Samples, blank: Bag) -> list[Bag]:
        """Those that hold for these samples. None stands for all that could."""
        for scale in _SCALES:
            self._reference.use_rows({self._group.tensor: (self._ids, self._rows * np.float32(scale))})
            found = self._run(signature, samples)
            if bags is None:
                poolings: list[Literal["sum", "mean"]] = ["sum"] if blank.weights else ["sum", "mean"]
                bags = [
                    replace(blank, value=value, pooling=pooling, padding=padding, shape=found[value].shape[1:])
                    for value, pooling, padding in itertools.product(found, poolings, [None, *self._special])
                ]
            offsets = signature.inputs[blank.ids].offsets
            bags = [b for b in bags if b.value in found and self._equals(b, samples, offsets, found[b.value] / scale)]
        return bags or []

    def bags(self, signature: Signature, ids: str, weights: str | None) -> list[Bag]:
        blank, bags = Bag("", self._group.tensor, ids, weights, "sum", None, (), self._group.has_loop), None
        (size,) = signature.inputs[ids].shape
        try:
            for length in (_USUAL_LENGTH, 1, self._longest) if isinstance(size, str) else (size,):
                sized = replace(signature, lengths=dict.fromkeys(signature.lengths, length))
                if not (bags := self._narrowed(bags, sized, self._samples(sized, ids, weights, self._special), blank)):
                    return []
        except SourceFailed:
            return []
        assert bags is not None
        try:  # a model that takes ids beyond its table hashes or clips them, which a bag would not
            self._run(sized, self._samples(sized, ids, weights, [min(self._count + 1, 2**31 - 1)]))
            return []
        except SourceFailed:
            pass
        try:
            unpadded = [replace(bag, padding=-1) for bag in bags if bag.padding is None]
            padded = self._narrowed(unpadded, sized, self._samples(sized, ids, weights, [-1]), blank)
        except SourceFailed:
            padded = []
        return list({bag.value: bag for bag in (*reversed(bags), *padded)}.values())


def find_bags_with_offsets(source: Source, lookups: Mapping[str, str]) -> tuple[list[Bag], Signature]:
    """Those of an EmbeddingBag that takes all the batch's ids in one list. They decide the model's signature."""
    plain, bags = read_signature(source), list[Bag]()
    flat = {value.name: value.type.tensor_type.shape.dim for value in source.inputs}
    inputs, offsets_of = dict[str, SourceInput](), dict[str, bool]()
    for group in _groups(source, lookups):
        if not group.has_loop or len(group.inputs) < 2 or any(len(flat[name]) != 1 for name in group.inputs):
            continue
        probe = _Probe(source, plain, lookups, group)
        for (ids, offsets, *weights), has_end in itertools.product(itertools.permutations(group.inputs), (False, True)):
            if any(plain.inputs[name].dtype.kind != "i" for name in (ids, offsets)):
                continue
            length = f"bags of {offsets}"
            roles = {
                name: SourceInput(plain.inputs[name].dtype, (length,), offsets=offsets) for name in (ids, *weights)
            }
            roles[offsets] = SourceInput(plain.inputs[offsets].dtype, ())
            fixed = flat[offsets][0].dim_value
            lengths = {
                size: 1 for input in (plain.inputs | roles).values() for size in input.shape if isinstance(size, str)
            }
            signature = Signature(plain.inputs | roles, fixed - has_end if fixed else None, {offsets: has_end}, lengths)
            if found := probe.bags(signature, ids, next(iter(weights), None)):
                bags, inputs, offsets_of[offsets] = bags + found, inputs | roles, has_end
                break
    rest = read_signature(source, without=inputs)
    inputs = {name: inputs.get(name) or rest.inputs[name] for name in plain.inputs}
    lengths = {str(input.shape[0]): _USUAL_LENGTH for input in inputs.values() if input.offsets}
    return bags, Signature(inputs, rest.batch if rest.inputs else None, offsets_of, lengths)


def find_bags(source: Source, signature: Signature, lookups: Mapping[str, str], known: Collection[str]) -> list[Bag]:
    """Those over one list for each sample. The inputs in `known` are an EmbeddingBag's.

    A sum of a fixed number of rows with no mask is left alone: a shorter list would be a mistake, not a smaller bag.
    """
    bags = []
    for group in _groups(source, lookups):
        inputs = [signature.inputs[name] for name in group.inputs]
        are_lists = all(len(x.shape) == 1 and x.batch_axis is not None and not x.offsets for x in inputs)
        if not are_lists or len(inputs) > 2 or inputs[0].shape != inputs[-1].shape:
            continue
        probe = _Probe(source, signature, lookups, group)
        for ids, *weights in itertools.permutations(group.inputs):
            if signature.inputs[ids].dtype.kind == "i" and all(signature.inputs[x].dtype.kind in "fi" for x in weights):
                found = probe.bags(signature, ids, next(iter(weights), None))
                bags += [replace(bag, any_length=bag.any_length or ids in known) for bag in found]
    return [
        bag
        for bag in bags
        if bag.any_length
        or bag.padding is not None
        or bag.weights
        or isinstance(signature.inputs[bag.ids].shape[0], str)
    ]
