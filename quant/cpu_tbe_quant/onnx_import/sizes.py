"""Which sizes a model really takes, whatever its export declares, and where its outputs have their batch axes."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from cpu_tbe.errors import ConfigError, shown
from cpu_tbe.graph.definition import MixesSamples
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.onnx_import.dataflow import notable_numbers, whole_numbers_near
from cpu_tbe_quant.onnx_import.reference import Reference, SourceFailed
from cpu_tbe_quant.onnx_import.signature import Signature
from cpu_tbe_quant.onnx_import.source import Source

_USUAL_LENGTH, _LARGEST_GUESS, _MOST_GUESSES = 8, 4096, 40


@dataclass(frozen=True)
class SourceOutput:
    batch_axis: int
    shape: tuple[int, ...]  # of one sample's share
    dtype: str

    @property
    def width(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Sizes:
    signature: Signature
    outputs: dict[str, SourceOutput]
    dropped: dict[str, str]  # outputs -> why
    filler: int  # a value that every input takes


class _Trials:
    def __init__(self, source: Source, signature: Signature, tables: Collection[str]) -> None:
        self._reference = Reference(source, signature, tables)
        self.failure, self.filler = "", 1

    def run(self, signature: Signature, count: int = 2, lengths: Mapping[str, int] | None = None) -> list[Array]:
        """The outputs, or nothing."""
        signature = replace(signature, lengths=signature.lengths | dict(lengths or {}))
        for filler in (self.filler, 1 - self.filler):
            try:
                results = self._reference(signature.tensors(signature.filled(signature.batch or count, filler)))
            except SourceFailed as error:
                self.failure = self.failure or str(error)
                continue
            self.filler = filler
            return results
        return []

    def resized(self, signature: Signature, names: list[str]) -> list[Array]:
        """With these lengths one more, or else one less."""
        changes = [{name: signature.lengths[name] + step for name in names} for step in (1, -1)]
        return next(filter(None, (self.run(signature, 2, new) for new in changes if min(new.values()))), [])


def _working(source: Source, signature: Signature, trials: _Trials) -> Signature:
    """An exporter declares as dynamic whatever it is told to, even where the graph has the example's size in it."""
    numbers = whole_numbers_near(notable_numbers(source, source.nodes))
    numbers += [size for tensor in source.tensors.values() for size in tensor.shape]
    guesses = [number for number in dict.fromkeys(numbers) if 1 < number <= _LARGEST_GUESS]
    shapes = [input.shape for input in signature.inputs.values()]
    names = [size for shape in shapes for size in shape if isinstance(size, str) and size not in signature.lengths]
    lengths = list(dict.fromkeys([_USUAL_LENGTH, *guesses, *range(2, 65), 1])) if names else [0]
    for batch, length in itertools.product(
        [signature.batch] if signature.batch else [None, *guesses[:_MOST_GUESSES], 1], lengths
    ):
        sized = replace(signature, batch=batch, lengths=signature.lengths | dict.fromkeys(names, length))
        results = trials.run(sized)
        # One row may be broadcast to the example's size, so a guess must show in the result.
        fits = results and (
            batch == signature.batch or batch in (np.shape(results[0]) or [1])[: 1 if batch == 1 else None]
        )
        if fits and (batch or trials.run(sized, 3)):
            return sized
    raise CheckpointError(
        f"onnxruntime cannot run the model on inputs of ones or zeros: {trials.failure}. If a list must have a certain "
        "length, give that as its `length` under [features] in a config"
    )


def _tied(signature: Signature, trials: _Trials) -> Signature:
    """Lengths that only change together get one name, and those that cannot change are fixed."""
    bags = {input.shape[0] for input in signature.inputs.values() if input.offsets}
    bound = [name for name in signature.lengths if name not in bags and not trials.resized(signature, [name])]
    if not bound or not trials.resized(signature, bound):
        return signature.with_sizes({name: signature.lengths[name] for name in bound})
    while bound:  # the least set that can change along with the first
        group = list(bound)
        for name in bound[1:]:
            group = rest if trials.resized(signature, rest := [other for other in group if other != name]) else group
        signature = signature.with_sizes(dict.fromkeys(group, group[0]))
        bound = [name for name in bound if name not in group]
    return signature


def _batch_axis(name: str, result: Array, larger: Array, batch: int | None) -> int | None:
    """`result` is for two samples and `larger` for three, unless the batch size is fixed."""
    if batch:
        fitting = [axis for axis, size in enumerate(result.shape) if size == batch or (not axis and not size % batch)]
        return 0 if batch == 1 else min(fitting, key=lambda axis: result.shape[axis] != batch, default=None)
    axes = [axis for axis, (size, other) in enumerate(zip(result.shape, larger.shape, strict=False)) if size != other]
    if axes and 3 * result.size != 2 * larger.size:
        raise MixesSamples(
            f"output {shown(name)} has shape {list(result.shape)} for 2 rows and {list(larger.shape)} for 3"
        )
    return next(iter(axes), None)


def find_sizes(source: Source, signature: Signature, tables: Collection[str]) -> Sizes:
    """`tables` are the tensors that may be too large to load."""
    trials = _Trials(source, signature, tables)
    signature = _tied(_working(source, signature, trials), trials)
    results, larger = (trials.run(signature, count) for count in (2, 3))
    resized = [trials.resized(signature, [length]) or results for length in signature.lengths]
    outputs, dropped = dict[str, SourceOutput](), {}
    for number, (name, result) in enumerate(zip(source.outputs, results, strict=True)):
        if not isinstance(result, np.ndarray) or result.dtype.kind not in "fiub" or not result.size:
            dropped[name] = "it is not a tensor of numbers"
        elif (axis := _batch_axis(name, result, larger[number], signature.batch)) is None:
            dropped[name] = "it has no batch axis"
        elif any(other[number].size != result.size for other in resized):
            dropped[name] = "its size follows a list's length; to keep it, fix that with `length` under [features]"
            if not outputs:
                raise ConfigError(f"output {shown(name)} cannot be served: {dropped[name]} in a config")
        else:
            share = np.split(np.atleast_1d(result), signature.batch or 2, axis)[0]
            outputs[name] = SourceOutput(axis, share.shape, share.dtype.name)
    if not outputs:
        name, why = next(iter(dropped.items()))
        raise CheckpointError(f"the model has no output to serve. As for {shown(name)}, {why}")
    return Sizes(signature, outputs, dropped, trials.filler)
