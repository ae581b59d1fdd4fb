"""Finds what a trace would freeze: whatever Python decides or counts from the values of a module's inputs.

The module is run once for each way through its branches, and each run is recorded as steps. One way can be exported
for all, if the others raise an error or compute their outputs by the same steps. Where `mask.any()` was false, a step
`x[mask] = ...` does nothing, so the shortcut `if mask.any(): x[mask] = ...` is exported by always taking it.
"""

import contextlib
import logging
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from cpu_tbe.errors import InvalidInput
from cpu_tbe.torch.checks import is_check
from cpu_tbe.torch.dataflow import INPUT, Call, Dataflow, Line, call_stack, flattened, memory_of, place, tensors_in
from cpu_tbe.torch.flat_module import FlatModule, evaluating

Stack: TypeAlias = tuple[Line, ...]
State: TypeAlias = tuple[int, int]  # of a tensor: the step that made it, and the last that wrote to its memory

_MOST_WAYS = 256
_SIZE = ("size",)  # a source, like INPUT
_SELECTING = ("nonzero", "argwhere", "masked_select")
_SIZING = ("unique", "unique_consecutive", "bincount", "_pack_padded_sequence")
_SHAPE = torch.Tensor.shape.__get__
_RECURRENT = os.sep + "rnn.py"  # PyTorch's own, which the exporter replaces as a whole
_BRANCH = (
    "Python takes a branch by the values or the lengths of the inputs, and an export would keep only one way. "
    "Compute both, and choose for each row with torch.where"
)
_NUMBER = (
    "the values or the lengths of the inputs become Python numbers, or the count of a loop, which an export would keep "
    "as they are in the example. Keep them in tensors: use gather, scatter, masks and torch.where on the padded "
    "batch, and loop only over a fixed length"
)


class Frozen(InvalidInput):
    """A module whose trace would be right only for inputs like its example."""


class _Shape(IntEnum):
    FIXED = 0
    COUNTED = 1  # some sizes follow a mask or a length that varies; an example of another size shows which
    FREE = 2  # any size may follow the values


class _Step(NamedTuple):
    what: Hashable
    reads: tuple[int, ...] = ()  # earlier steps; first, for a write, the write before it
    masks: tuple[State, ...] = ()  # a write does nothing if one of these is all false


class _Branch(NamedTuple):
    stack: Stack
    taken: bool
    any_of: State | None  # the mask, if the condition is `mask.any()`


@dataclass
class _Known:
    """What earlier runs have shown."""

    fixed_sizes: set[Hashable] | None = None  # by where they are read; None while that is being measured
    tensors: dict[int, torch.Tensor] = field(default_factory=dict)  # that exist outside a call, by id


class _Way(Dataflow):
    """One run, whose first branches go as `choices` say."""

    def __init__(self, flat: FlatModule, columns: Mapping[str, torch.Tensor], known: _Known, choices: Sequence[bool]):
        super().__init__({}, columns)
        self.steps, self.branches, self.numbers = [_Step("no write")], list[_Branch](), list[Stack]()
        self.checks, self.sizes = list[Stack](), defaultdict[Hashable, list[int]](list)
        self.outputs: list[State] = []
        self.error: Exception | None = None
        self.only_raises = True  # if it raises: whatever takes its branches must do so too
        self._known, self._choices, self._any_of = known, choices, dict[int, State]()
        self._made, self._last_write, self._shapes = WeakIdKeyDictionary(), WeakIdKeyDictionary(), WeakIdKeyDictionary()
        for name, x in columns.items():
            self._made[x] = self._add(_Step(name))
            self._shapes[x] = _Shape.COUNTED if name in flat.dynamic else _Shape.FIXED
        try:
            with evaluating(flat.module), self:
                outputs = flat(*columns.values())
            self.outputs = list(map(self._state, outputs))
        except Frozen:
            raise
        except Exception as error:  # a model refuses an input in whatever way it likes
            self.error = error

    def _add(self, step: _Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def _state(self, x: torch.Tensor) -> State:
        if x not in self._made:
            if self._known.fixed_sizes is None:
                self._known.tensors[id(x)] = x
            if id(x) not in self._known.tensors:  # made out of sight, as by a scripted part
                self._sources[x] = {INPUT}
            self._made[x] = self._add(_Step(id(x) if id(x) in self._known.tensors else object()))
        return self._made[x], self._last_write.get(memory_of(x), 0)

    def _shape_of(self, call: Call, tensors: Sequence[torch.Tensor], masks: Sequence[State]) -> _Shape:
        integers = [x for x in tensors if not x.is_floating_point() and x.dtype != torch.bool]
        may_be_sizes = [x for x in integers if not x.dim() or call.name in ("repeat_interleave", "tensor_split")]
        guesses_classes = call.name == "one_hot" and [*call.args[1:], call.kwargs.get("num_classes", -1)][0] == -1
        if INPUT in self.sources(tensors if call.name in _SIZING or guesses_classes else may_be_sizes):
            return _Shape.FREE
        selects = masks or call.name in _SELECTING or (call.name == "where" and len(call.args) + len(call.kwargs) == 1)
        least = _Shape.COUNTED if selects and INPUT in self.sources(tensors) else _Shape.FIXED
        return max([least, *(self._shapes.get(x, _Shape.FIXED) for x in tensors)])

    def follow(self, call: Call) -> Any:
        parts = list(flattened((call.args, call.kwargs)))
        tensors = [x for x in parts if isinstance(x, torch.Tensor)]
        states = list(map(self._state, tensors))
        try:
            result = super().follow(call)
        except Exception:
            self.only_raises = False
            raise
        if call.is_to_python and self.sources(tensors) & {INPUT, _SIZE}:
            result = self._in_python(result, self._any_of.get(states[0][0]) if not states[0][1] else None)
        if tensors and self._shapes.get(tensors[0]):
            result = self._with_sizes(call, tensors[0], result)
        made, written = tensors_in(result), call.written()
        if not made and not written:
            return result
        index = tensors_in(call.args[1]) if call.name in ("__getitem__", "__setitem__") else []
        masks = tuple(self._state(x) for x in index if x.dtype == torch.bool)
        constants = (x.tobytes() if isinstance(x, np.ndarray) else torch.is_tensor(x) or repr(x) for x in parts)
        what, reads = (call.function, *constants), sum(states, ())
        for x in written:
            self._last_write[memory_of(x)] = self._add(_Step(what, (self._state(x)[1], *reads), masks))
        shape = self._shape_of(call, tensors, masks)
        for number, x in enumerate(made):
            if not any(x is given for given in written):
                self._made[x], self._shapes[x] = self._add(_Step((what, number), reads)), shape
        if call.name == "any":
            self._any_of[self._made[result]] = states[0]
        return result

    def _in_python(self, result: Any, any_of: State | None) -> Any:
        stack = call_stack()
        if stack[0].is_torch and stack[0].file.endswith(_RECURRENT):
            return result
        if is_check(stack):
            self.checks.append(stack)
        elif not isinstance(result, bool):
            self.numbers.append(stack)
        elif len(self.branches) == _MOST_WAYS:
            raise Frozen(f"{place(stack)}: {_BRANCH}")
        else:
            taken = self._choices[len(self.branches)] if self._choices[len(self.branches) :] else result
            self.branches.append(_Branch(stack, taken, any_of))
            return taken
        self.only_raises &= len(self.branches) < len(self._choices)
        return result

    def _with_sizes(self, call: Call, x: torch.Tensor, result: Any) -> Any:
        """Each size that varies becomes a tensor, as in a trace, so that its uses can be followed."""
        is_count = call.name in ("__len__", "unbind", "split")
        if not (is_count or call.name in ("size", "numel", "nelement") or call.function == _SHAPE):
            return result
        if (stack := call_stack())[0].is_torch:  # its own layers keep their sizes open in a trace
            return result

        def followed(size: int, axis: int = 0) -> Any:
            self.sizes[stack, axis].append(size)
            fixed = self._known.fixed_sizes
            if fixed is None or ((stack, axis) in fixed and self._shapes[x] == _Shape.COUNTED):
                return size
            if is_count:
                return self._in_python(size, None)
            self._sources[tensor := torch.tensor(size)] = {_SIZE}
            return tensor

        if isinstance(result, torch.Size):
            sizes = [followed(size, axis) for axis, size in enumerate(result)]
            return tuple(sizes) if tensors_in(sizes) else result
        if isinstance(result, int):
            return followed(result)
        followed(len(result))
        return result

    def results(self, numbers: dict[Hashable, int], empty: set[State], falses: Sequence[State] = ()) -> list[State]:
        """Its outputs, with one number for all equal steps of any run. `empty` has masks, and gains `falses`."""
        found: list[int] = []
        for step in self.steps:
            if any((found[made], found[written]) in empty for made, written in step.masks):
                found.append(found[step.reads[0]])
            else:
                found.append(numbers.setdefault((step.what, *(found[read] for read in step.reads)), len(numbers)))
            empty.update((found[mask[0]], found[mask[1]]) for mask in falses if max(mask) == len(found) - 1)
        return [(found[made], found[written]) for made, written in self.outputs]

    def stands_for(self, other: "_Way") -> bool:
        """Whether it gives what `other` gives, on whatever inputs take the other's branches."""
        numbers, empty = dict[Hashable, int](), set[State]()
        falses = [branch.any_of for branch in other.branches if branch.any_of and not branch.taken]
        return other.results(numbers, empty, falses) == self.results(numbers, empty)


def _resized(flat: FlatModule, step: int) -> dict[str, torch.Tensor]:
    """The example with twice the rows, and with lists that are longer by `step`."""
    columns = dict(flat.example)
    for name, axes in flat.free_axes.items():
        for axis, kind in axes.items():
            x, size = columns[name], columns[name].shape[axis]
            places = torch.arange(2 * size if kind == "batch" else size + step, device=x.device)
            columns[name] = x.index_select(axis, places % size)
    return columns


def _fixed_sizes(flat: FlatModule, known: _Known) -> set[Hashable]:
    """Those that stay as they are with twice the rows, and lists of another length."""
    sizes = _Way(flat, flat.example, known, ()).sizes
    for step in (1, -1) if sizes else ():
        if not (other := _Way(flat, _resized(flat, step), known, ())).error:
            return {where for where, seen in sizes.items() if set(seen) == set(other.sizes[where]) and all(seen)}
    return set()


def line_for_each_row(flat: FlatModule) -> str | None:
    """The place of the first line that runs more often with more rows."""
    runs = []
    for columns in (flat.example, _resized(flat, 0)):
        with contextlib.suppress(Exception), evaluating(flat.module), _Counting() as run:  # it may fail with more
            runs.append(run.calls)
            flat.call(columns)
    return next((place(stack) for stack, count in runs[0].items() if stack and runs[1][stack] > count), None)


class _Counting(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.calls = Counter[Stack]()

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls[call_stack()] += 1
        return function(*args, **(kwargs or {}))


def _ways(flat: FlatModule) -> list[_Way]:
    known = _Known()
    known.fixed_sizes = _fixed_sizes(flat, known)
    ways, waiting = list[_Way](), [list[bool]()]
    while waiting:
        ways.append(way := _Way(flat, flat.example, known, choices := waiting.pop()))
        if way.error and not choices:
            raise Frozen(f"its sizes cannot be followed as a trace would: {type(way.error).__name__}: {way.error}")
        if way.numbers and not choices:
            raise Frozen(f"{place(way.numbers[0])}: {_NUMBER}")
        if way.numbers or (way.error and not way.only_raises):
            raise Frozen(f"{place(way.branches[len(choices) - 1].stack)}: {_BRANCH}")
        if len(ways) > _MOST_WAYS:
            places = dict.fromkeys(place(branch.stack) for branch in ways[0].branches)
            raise Frozen(
                f"its branches make over {_MOST_WAYS} ways, too many to compare. {'; '.join(places)}: {_BRANCH}"
            )
        taken = [branch.taken for branch in way.branches]
        waiting += [[*taken[:at], not taken[at]] for at in range(len(choices), len(taken))]
    return ways


def shortcuts(flat: FlatModule) -> TorchFunctionMode:
    """Makes a trace take the way through a module that is right for all inputs. Raises Frozen if there is none."""
    with torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
        ways = _ways(flat)
    ending = [way for way in ways if not way.error]
    best = max(ending, key=lambda way: sum(bool(step.masks) for step in way.steps))
    partings = [
        next(at for at, branch in enumerate(way.branches) if branch.taken != best.branches[at].taken)
        for way in ending
        if way is not best and not best.stands_for(way)
    ]
    if partings:
        raise Frozen(f"{place(best.branches[max(partings)].stack)}: {_BRANCH}")
    for where in dict.fromkeys(map(place, [*best.checks, *(way.branches[-1].stack for way in ways if way.error)])):
        logging.getLogger("cpu_tbe").info("%s checks the inputs; the snapshot does not repeat that check", where)
    return _Taking(best.branches)


class _Taking(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, branches: Sequence[_Branch]) -> None:
        super().__init__()
        self._taken, self._seen = defaultdict[Stack, list[bool]](list), Counter[Stack]()
        for branch in branches:
            self._taken[_without_torch(branch.stack)].append(branch.taken)

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__setitem__:
            args = args[0], _spread(*args), args[2]
        result = function(*args, **(kwargs or {}))
        if isinstance(result, bool) and Call(function, args, kwargs or {}).is_to_python:
            stack = _without_torch(call_stack())
            self._seen[stack] += 1
            with contextlib.suppress(IndexError):
                return self._taken[stack][self._seen[stack] - 1]
        return result


def _spread(x: torch.Tensor, index: Any, value: Any) -> Any:
    """For `x[mask] = number`, TorchScript's exporter would match a mask of fewer axes with the last ones of `x`."""
    if getattr(index, "dtype", None) != torch.bool or getattr(value, "ndim", 0) or index.dim() == x.dim():
        return index
    return index[(..., *[None] * (x.dim() - index.dim()))].expand_as(x)


def _without_torch(stack: Stack) -> Stack:
    """PyTorch calls a module by other lines while it traces."""
    return tuple(line for line in stack if not line.is_torch)
