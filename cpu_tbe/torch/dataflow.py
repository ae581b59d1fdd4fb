"""Follows the values of one call of a module back to where they come from."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

INPUT = None  # among the sources of a value, beside the keys of tensors
_TO_PYTHON = "item tolist numpy equal allclose is_nonzero __array__ __bool__ __contains__ __float__ __index__ __int__"
_AS_CONSTANT = (
    *(getattr(torch.Tensor, name) for name in _TO_PYTHON.split()),
    *(torch.equal, torch.allclose, torch.is_nonzero, torch.tensor, torch.Tensor.data.__get__),
)
_WRITING = ("__setitem__", "__set__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__", "__ifloordiv__")
_OURS, _TORCH = os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep
_DISPATCHING = (_OURS, *(_TORCH + name for name in ("_tensor.py", "overrides.py", "utils")))


class Line(NamedTuple):
    file: str
    number: int
    instruction: int

    @property
    def is_torch(self) -> bool:
        return self.file.startswith(_TORCH)


def call_stack() -> tuple[Line, ...]:
    """From the line that called the current torch function, out to the module's `forward`."""
    lines = []
    outer: FrameType | None = sys._getframe(1)
    while outer and outer.f_code.co_filename != _OURS + "flat_module.py":
        if not outer.f_code.co_filename.startswith(_DISPATCHING):
            lines.append(Line(outer.f_code.co_filename, outer.f_lineno, outer.f_lasti))
        outer = outer.f_back
    return tuple(lines)


def place(stack: Sequence[Line]) -> str:
    """The innermost line that is not PyTorch's own, if there is one."""
    line = min(stack, key=lambda line: line.is_torch)
    return f"{line.file}, line {line.number}"


def flattened(value: Any) -> Iterator[Any]:
    """All that is in some arguments, with the type and the length of each container."""
    if isinstance(value, list | tuple | dict | slice):
        items = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        yield type(value), len(items)
        for item in items.items() if isinstance(items, dict) else items:
            yield from flattened(item)
    else:
        yield value


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flattened(value) if isinstance(leaf, torch.Tensor)]


def memory_of(tensor: torch.Tensor) -> object:
    """What a tensor shares with its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


@dataclass(frozen=True)
class Dropout:
    """A source of values that are random."""

    description: str


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def is_to_python(self) -> bool:
        """Whether an exporter that traces takes its result for a constant."""
        return self.function in _AS_CONSTANT

    def read(self) -> list[torch.Tensor]:
        """The tensors whose values it reads."""
        only_shape = self.name.endswith("_like") or self.name.startswith("new_")
        return tensors_in((self.args[only_shape:], self.kwargs))

    def written(self) -> list[torch.Tensor]:
        in_place = self.name in _WRITING or (self.name.endswith("_") and not self.name.endswith("__"))
        return tensors_in(self.args[:1] if in_place or self.kwargs.get("inplace") else self.kwargs.get("out"))

    def dropouts(self) -> set[Dropout]:
        if self.name == "scaled_dot_product_attention":
            rate = self.args[4] if self.args[4:] else self.kwargs.get("dropout_p")
            what, fix = f"attention with dropout_p={rate}", f"dropout_p={rate} if self.training else 0.0"
        elif self.name == "multi_head_attention_forward":
            rate = self.kwargs.get("training") and self.args[10]
            what, fix = f"attention with dropout_p={rate}", "training=self.training"
        elif "dropout" in self.name:
            given = dict(zip(("input", "p", "train"), self.args, strict=False)) | dict(self.kwargs)
            rate = given.get("training", given.get("train")) and given.get("p")
            what, fix = f"{self.name} with p={rate}", "self.training as its training argument"
        else:
            return set()
        if not rate:
            return set()
        return {Dropout(f"{place(call_stack())}: {what} drops values at random in evaluation mode too; pass {fix}")}


class Dataflow(TorchFunctionMode):  # type: ignore[misc]
    """A value's sources are the keys of `tensors`, INPUT and dropouts."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.read, self.as_constant = set[object](), set[object]()
        self._sources, self._written = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        for key, tensor in (*tensors.items(), *((INPUT, x) for x in inputs.values())):
            self._sources[tensor] = self._sources.get(tensor, set()) | {key}

    def sources(self, tensors: Sequence[torch.Tensor]) -> set[object]:
        own = (self._sources.get(x, ()) for x in tensors)
        return set().union(*own, *(self._written.get(memory_of(x), ()) for x in tensors))

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.follow(Call(function, args, kwargs or {}))

    def follow(self, call: Call) -> Any:
        result = call.function(*call.args, **call.kwargs)
        made, written = tensors_in(result), call.written()
        if made or written or call.is_to_python:
            self.read |= (sources := self.sources(call.read()) | call.dropouts())
            if call.is_to_python and INPUT not in sources:
                self.as_constant |= sources
            for tensor in made:
                self._sources[tensor] = sources
            for tensor in written:
                self._written[memory_of(tensor)] = sources
        return result
