"""How a built-in head's tensors are made from a checkpoint's. A snapshot keeps the steps, so that an update can
give weights as the trainer has them.

BatchNorm in evaluation mode only scales and shifts, and so is folded into a linear layer.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from cpu_tbe.errors import BadValue, shown
from cpu_tbe.model.heads.base import Head
from cpu_tbe.system.arrays import Array

RECIPE = "recipe"  # the head's tensor that holds it, as JSON
UNFOLDED = "unfolded/"  # before the key of each source tensor that the head's own tensors do not hold as it is
Tensors: TypeAlias = dict[str, Array]


class _Stored(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Norm(NamedTuple):
    """x * scale + shift, in float64."""

    scale: Array
    shift: Array

    def after(self, weight: Array, bias: Array) -> tuple[Array, Array]:
        """The linear layer that equals this one followed by the norm."""
        return weight * self.scale[:, None], bias * self.scale + self.shift

    def before(self, weight: Array, bias: Array) -> tuple[Array, Array]:
        return weight * self.scale, bias + weight @ self.shift


class NormSlice(_Stored, frozen=True):
    """`width` values of a BatchNorm, from `first` on. With no module, they pass unchanged."""

    width: int
    module: str | None = None
    eps: float = 0.0
    first: int = 0

    def read(self, sources: Mapping[str, Array]) -> Norm:
        if self.module is None:
            return Norm(np.ones(self.width), np.zeros(self.width))

        def part(name: str, otherwise: float | None = None) -> Array:
            key = f"{self.module}.{name}"
            if otherwise is not None and key not in sources:  # it is not `affine`
                return np.full(self.width, otherwise)
            return sources[key][self.first : self.first + self.width].astype(np.float64)

        if (variance := part("running_var") + self.eps).min() <= 0:
            key = shown(f"{self.module}.running_var", 200)
            raise BadValue(f"head weight {key} plus an eps of {self.eps:g} must be above 0")
        scale = part("weight", 1.0) / np.sqrt(variance)
        return Norm(scale, part("bias", 0.0) - part("running_mean") * scale)


class Take(_Stored, frozen=True, tag="take"):
    name: str
    key: str

    def run(self, sources: Mapping[str, Array], _tensors: Tensors) -> Tensors:
        return {self.name: sources[self.key]}


class Fill(_Stored, frozen=True, tag="fill"):
    """A bias of zeros, or an identity matrix for a norm with no linear layer to join."""

    name: str
    width: int
    identity: bool = False

    def run(self, _sources: Mapping[str, Array], _tensors: Tensors) -> Tensors:
        return {self.name: np.eye(self.width, dtype=np.float32) if self.identity else np.zeros(self.width, np.float32)}


class Reorder(_Stored, frozen=True, tag="reorder"):
    name: str
    columns: list[int]

    def run(self, _sources: Mapping[str, Array], tensors: Tensors) -> Tensors:
        return {self.name: np.ascontiguousarray(tensors[self.name][:, self.columns])}


class Fold(_Stored, frozen=True, tag="fold"):
    """Norms, side by side, that come after a linear layer or before it."""

    layer: str
    norms: list[NormSlice]
    after: bool = False

    def run(self, sources: Mapping[str, Array], tensors: Tensors) -> Tensors:
        norm = Norm(*map(np.concatenate, zip(*(part.read(sources) for part in self.norms), strict=True)))
        names = f"{self.layer}.weight", f"{self.layer}.bias"
        folded = (norm.after if self.after else norm.before)(*(tensors[name] for name in names))
        with np.errstate(over="ignore"):  # building the head refuses infinity
            return {name: values.astype(np.float32) for name, values in zip(names, folded, strict=True)}


Step: TypeAlias = Take | Fill | Reorder | Fold


class Recipe(_Stored, frozen=True):
    steps: list[Step]
    tables: dict[str, str] = {}  # the table that each key of the checkpoint became

    def head_tensors(self, sources: Mapping[str, Array]) -> Tensors:
        """All that a snapshot keeps of the head: its layers, this recipe, and the sources that those would lose."""
        tensors: Tensors = {}
        for step in self.steps:
            tensors |= step.run(sources, tensors)
        kept = {step.key for step in self.steps if isinstance(step, Take) and tensors[step.name] is sources[step.key]}
        tensors |= {UNFOLDED + key: values for key, values in sources.items() if key not in kept}
        return tensors | {RECIPE: np.frombuffer(msgspec.json.encode(self), np.uint8)}

    def sources(self, tensors: Mapping[str, Array]) -> Tensors:
        """The inverse."""
        taken = {step.key: tensors[step.name] for step in self.steps if isinstance(step, Take)}
        return taken | {name.removeprefix(UNFOLDED): x for name, x in tensors.items() if name.startswith(UNFOLDED)}


def without_recipe(head: Head) -> Head:
    layers = {name: x for name, x in head.tensors.items() if name != RECIPE and not name.startswith(UNFOLDED)}
    return replace(head, tensors=layers)
