"""Files from `torch.save` and `torch.jit.save`: finding the model's tensors among all else that a trainer saves."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cpu_tbe.errors import Error, shown
from cpu_tbe_quant.checkpoints.checkpoint import Checkpoint
from cpu_tbe_quant.checkpoints.readers.pickles import Placeholder
from cpu_tbe_quant.checkpoints.readers.torch_archives import Archive, Members, read_legacy, read_zip
from cpu_tbe_quant.checkpoints.readers.torch_tensors import build_tensor
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.errors import CheckpointError

Trail = tuple[str, ...]  # the keys that lead to a value through nested dicts

_STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "app")
_OPTIMIZER = re.compile(r"opt(im(izers?)?)?(_states?(_dict)?)?")
_MAX_DEPTH = 32
_TENSOR = re.compile(r"torch\.(_utils|_?tensor)\._rebuild_\w+|torch\.nn\.parameter\.Parameter")
_SUB_BYTE = {"UInt4Tensor": "int4", "UInt2Tensor": "int2"}  # TorchRec's wrappers around a uint8 `elem`
# We would not run these, but no trainer saves them, and the next program to open the file might.
_COMMANDS = re.compile(r"(os|posix|nt)\.(system|popen)|subprocess\.\w+|(_?io|builtins|__builtin__)\.(open|eval|exec)")


def open_state_dict(path: Path, members: Members | None) -> Checkpoint:
    """`members` if the file is a zip."""
    try:
        archive = read_zip(members) if members else read_legacy(path)
        if command := next(filter(_COMMANDS.fullmatch, archive.names), None):
            raise CheckpointError(f"{path} holds more than weights: loading it would run {shown(command)}")
        found = _leaves(archive.content, path)
        if not found and (archive.storages or _is_scripted(archive.content) or "numpy.dtype" in archive.names):
            raise CheckpointError(_why_hidden(path, archive))
        return model_state(list(found), lambda trail, key: _stored(key, found[trail], archive), in_order=True)
    except (Error, OSError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise CheckpointError(f"{path} is cut short or damaged: {shown(error, 200)}") from None


def model_state(trails: list[Trail], open_tensor: Callable[[Trail, str], StoredTensor], in_order: bool) -> Checkpoint:
    """Tells the model's tensors from the other parts of a trainer's checkpoint."""
    depth, inside = 0, trails
    while wrapper := next((key for key in _STATE_KEYS if any(t[depth:-1][:1] == (key,) for t in inside)), None):
        inside, depth = [trail for trail in inside if trail[depth:-1][:1] == (wrapper,)], depth + 1
    keys = {t: ".".join(t[depth:]) for t in inside if not (t[depth + 1 :] and _OPTIMIZER.fullmatch(t[depth]))}
    tensors, outside, left_out = [], [], {}
    for position, trail in enumerate(trails):
        whole, entry = ".".join(trail), trail[: depth + 1]
        facts: dict[str, Any] = {"saved_as": whole, "position": position if in_order else 0}
        if trail in keys:
            tensors.append(replace(open_tensor(trail, keys[trail]), **facts))
            continue
        left_out[".".join(entry) + (".*" if trail != entry else "")] = "outside the model's state"
        with contextlib.suppress(CheckpointError, TypeError, ValueError):  # what is not asked for need not be readable
            outside.append(replace(open_tensor(trail, whole), **facts))
    return Checkpoint.of(tensors, left_out, outside)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Placeholder) and bool(_TENSOR.fullmatch(value.path))


def _is_module(value: Any) -> bool:
    return isinstance(value, Placeholder) and isinstance(value.state, dict) and "_modules" in value.state


def _leaves(content: Any, path: Path, in_objects: bool = False) -> dict[Trail, Placeholder]:
    """The tensors and pickled modules in nested dicts, lists and TorchScript's modules."""
    seen: set[int] = set()

    def walk(value: Any, trail: Trail) -> Iterator[tuple[Trail, Placeholder]]:
        if _is_tensor(value) or _is_module(value):
            yield trail or (path.stem,), value
        elif isinstance(value, Placeholder | Mapping | list | tuple) and id(value) not in seen:
            if len(trail) > _MAX_DEPTH:
                raise CheckpointError(f"{path} nests more than {_MAX_DEPTH} deep")
            seen.add(id(value))  # a pickle can hold itself
            if isinstance(value, Placeholder):
                yield from walk(value.state if in_objects or _is_scripted(value) else value.entries, trail)
                return
            for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from walk(inner, (*trail, str(key)))

    return dict(walk(content, ()))


def _is_scripted(value: Any) -> bool:
    return isinstance(value, Placeholder) and value.path.startswith("__torch__.")


def _why_hidden(path: Path, archive: Archive) -> str:
    if _is_scripted(archive.content):
        return f"{path} is frozen TorchScript, whose weights have lost their names; save it before torch.jit.freeze"
    if not archive.storages:
        return f"{path} holds NumPy's values but no tensors; save arrays with numpy.savez"
    holder = next((name for name in archive.names if not name.startswith(("torch.", "collections."))), "object")
    return f"{path} keeps its tensors inside an object, such as {shown(holder)}; save them in a dict, by name"


def _stored(key: str, pickled: Placeholder, archive: Archive) -> StoredTensor:
    if _is_module(pickled):
        raise CheckpointError(
            f"{shown(key)} is a whole pickled module, and loading it would run {shown(pickled.path)}; "
            "save model.state_dict() instead"
        )
    while "parameter" in pickled.path:
        pickled = pickled.arguments[0]
    if "_rebuild_from_type" not in pickled.path:
        return build_tensor(pickled, archive.storages, key)
    build, subclass, arguments, state = pickled.arguments
    if not build.path.endswith("_rebuild_wrapper_subclass"):  # an ordinary tensor with attributes
        return build_tensor(build(*arguments), archive.storages, key)
    kind, shape = subclass.__name__, tuple(arguments[2])
    if kind not in (*_SUB_BYTE, "DTensor", "ShardedTensor"):
        raise CheckpointError(
            f"tensor {shown(key, 200)} is a {shown(subclass.path)}, whose values only that class can compute; "
            "save plain tensors, such as those from before quantization"
        )
    parts = [_stored(key, part, archive) for part in _leaves(state, Path(), in_objects=True).values()]
    if kind in _SUB_BYTE:
        return replace(parts[0], packed_as=_SUB_BYTE[kind])
    if not parts or parts[0].shape != shape:
        raise CheckpointError(
            f"tensor {shown(key, 200)} is a {kind} of shape {list(shape)}, and this file has only one rank's share of "
            "it; call torch.distributed.checkpoint.save on every rank, and convert that folder"
        )
    return parts[0]
