"""A checkpoint, whatever its file type: named tensors, and the choice among them that `--tensor` makes."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from cpu_tbe.errors import ConfigError, shown, unknown
from cpu_tbe.system.ordering import natural_order
from cpu_tbe_quant.checkpoints.reparametrized import with_computed_weights
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.errors import CheckpointError

# DataParallel and AveragedModel, torch.compile, TorchRec. These are no part of a table's name.
_OUTER_WRAPPERS = re.compile(r"\A(?:(?:module|_orig_mod|_dmp_wrapped_module)\.)+")
# Also FSDP, activation checkpointing, Lightning and Opacus, around any part of the model.
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_module|_orig_mod|_(?:\w+_wrapped|fpw|forward|original)_module)\.")


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, StoredTensor]
    left_out: dict[str, str] = field(default_factory=dict)  # key -> why
    outside: dict[str, StoredTensor] = field(default_factory=dict)  # beside the model's state, such as an average of it
    unselected: dict[str, StoredTensor] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        tensors: Iterable[StoredTensor],
        left_out: dict[str, str] | None = None,
        outside: Iterable[StoredTensor] = (),
    ) -> "Checkpoint":
        """Keys lose their outer wrappers, and are sorted with numbers in numeric order."""
        found: dict[str, StoredTensor] = {}
        for tensor in tensors:
            key = _OUTER_WRAPPERS.sub("", tensor.key)
            if key in found:
                raise CheckpointError(f"the checkpoint holds tensor {shown(key, 200)} twice")
            found[key] = replace(tensor, key=key, saved_as=tensor.saved_as or tensor.key)
        found, others = with_computed_weights(found), with_computed_weights({other.key: other for other in outside})
        return cls({key: found[key] for key in sorted(found, key=natural_order)}, left_out or {}, others)

    def select(self, patterns: Sequence[str]) -> "Checkpoint":
        """Only the tensors whose keys, with or without `.weight`, match a name or a glob. No pattern keeps all."""
        inside: set[str] = set()
        outside: set[str] = set()
        for pattern in patterns:
            if found := _matching(pattern, self.tensors):
                inside |= found
            elif found := _matching(pattern, self.outside) or _matching(f"{pattern}.*", self.outside):
                outside |= found
            else:
                raise unknown("tensor", _OUTER_WRAPPERS.sub("", pattern), [*self.tensors, *self.outside])
        if outside and not inside and (entry := self._entry_of(outside)):
            return entry.keeping({key for key, tensor in entry.tensors.items() if tensor.saved_as in outside}, set())
        return self.keeping(inside, outside) if patterns else self

    def keeping(self, inside: set[str], outside: set[str]) -> "Checkpoint":
        dropped = {key: tensor for key, tensor in self.tensors.items() if key not in inside}
        kept = {key: tensor for key, tensor in self.tensors.items() if key not in dropped}
        kept |= {key: tensor for key, tensor in self.outside.items() if key in outside}
        left_out = {key: why for key, why in self.left_out.items() if not any(matches(k, key) for k in outside)}
        return Checkpoint(kept, left_out | dict.fromkeys(dropped, "not selected"), self.outside, dropped)

    def _entry_of(self, keys: set[str]) -> "Checkpoint | None":
        """The entry that holds all of `keys`, as if it were the model's state, so that the same config fits it."""
        prefix = min(keys).partition(".")[0] + "."
        if not all(key.startswith(prefix) and key != f"{prefix}weight" for key in keys):
            return None
        tensors = [
            replace(tensor, key=key.removeprefix(prefix).removeprefix("state_dict."), is_outside=True)
            for key, tensor in self.outside.items()
            if key.startswith(prefix)
        ]
        left_out = {key: why for key, why in self.left_out.items() if not key.startswith(prefix)}
        states = (tensor.saved_as.partition(".")[0] + ".*" for tensor in self.tensors.values())
        return Checkpoint.of(tensors, left_out | dict.fromkeys(states, "not selected"))


def plain_key(key: str) -> str:
    """As it would be if no part of the model were wrapped."""
    return _WRAPPERS.sub("", key)


def by_plain_key(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Where two would have the same plain key, the later one keeps its wrappers."""
    found: dict[str, StoredTensor] = {}
    for key, tensor in tensors.items():
        plain = plain_key(key)
        found[key if plain in found or plain in tensors else plain] = tensor
    return found


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def is_named(key: str, patterns: Iterable[str]) -> bool:
    """By the key itself, a module's name or a glob, with or without wrappers."""
    names = key, plain_key(key)
    return any(matches(name, each) for pattern in patterns for each in (pattern, f"{pattern}.*") for name in names)


def find_tensor(name: str, tensors: Mapping[str, StoredTensor], blame: str) -> StoredTensor:
    """The tensor with this key, or the only one whose key ends with it. `.weight` and wrappers are optional."""
    for wanted, keys in _spellings(name, name, tensors):
        pairs = list(zip(keys, tensors.values(), strict=True))
        found = [tensor for key, tensor in pairs if key == wanted]
        found = found or [tensor for key, tensor in pairs if key == f"{wanted}.weight"]
        found = found or [tensor for key, tensor in pairs if key.endswith((f".{wanted}", f".{wanted}.weight"))]
        if len(found) > 1:
            one, other = (shown(tensor.key, 200) for tensor in found[:2])
            raise ConfigError(f"{blame}: {shown(name)} could be {one} or {other}; spell it out")
        if found:
            return found[0]
    tails = (".".join(plain_key(key).removesuffix(".weight").split(".")[-name.count(".") - 1 :]) for key in tensors)
    raise ConfigError(f"{blame}: {unknown('tensor', name, dict.fromkeys(tails))}")


def _spellings(name: str, whole: str, tensors: Mapping[str, StoredTensor]) -> Iterator[tuple[str, list[str]]]:
    """A name beside the tensors' keys: as they are, without any wrapper, and whole as in the file."""
    yield name, [tensor.key for tensor in tensors.values()]
    yield plain_key(name), [plain_key(tensor.key) for tensor in tensors.values()]
    yield whole, [tensor.saved_as for tensor in tensors.values()]


def _matching(pattern: str, tensors: Mapping[str, StoredTensor]) -> set[str]:
    """By the first way of spelling keys that finds any."""
    for wanted, names in _spellings(_OUTER_WRAPPERS.sub("", pattern), pattern, tensors):
        pairs = zip(tensors, names, strict=True)
        if keys := {key for key, name in pairs if matches(name, wanted) or matches(name, f"{wanted}.weight")}:
            return keys | {key + part for key in keys for part in ("_qscale", "_qbias")}
    return set()
