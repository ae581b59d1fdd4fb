"""A module, with an example of its arguments, as a function from plain tensors to plain tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from cpu_tbe.errors import InvalidInput, shown, unknown
from cpu_tbe.torch.arguments import Path, is_jagged_batch, leaves, mapped, named_outputs, names_for, parameter_names
from cpu_tbe.torch.padded_bags import NO_ID, PaddedBags, PaddedKey, jagged_batch, padded

_LEAST_BATCH = 3  # an exporter takes a size of 1 for a constant
_BAG_LENGTH = 8  # to export with; a bag then takes any number of ids
_LARGEST_BUFFER = 1 << 20  # values, of one that is put back if a call changes it


@contextlib.contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """In evaluation mode; and afterwards as it was, whatever a call or an exporter left on it.

    A transformer's fast path is off: it cannot be exported, and gives padded positions other values than training did.
    """
    saved = [(part, dict(vars(part)), dict(part._buffers)) for part in module.modules()]
    buffers = [(x, x.clone()) for x in module.buffers() if x.numel() <= _LARGEST_BUFFER]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    modes = [part.training for part, _, _ in saved]
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        for part, _, _ in saved:
            part.training = False  # not by `eval`, which a module may override to merge weights
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for (part, attributes, own_buffers), training in zip(saved, modes, strict=True):
            if not isinstance(part, torch.jit.ScriptModule):
                vars(part).clear()
                vars(part).update(attributes)
                part._buffers.update(own_buffers)
            part.training = training
        with torch.no_grad():
            for buffer, values in buffers:
                if not torch.equal(buffer, values):
                    buffer.copy_(values)


class FlatModule(torch.nn.Module):  # type: ignore[misc]
    """`forward` takes the `example`'s columns in order, and has stand-ins. `call` is the module as its user runs it."""

    def __init__(
        self,
        module: torch.nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        spare_rows: Mapping[str, int],
        dynamic: Sequence[str] = (),
    ) -> None:
        """`spare_rows` has, for some keys of jagged batches, a row of their table that no id will ever take."""
        super().__init__()
        self.module, self.training, self._spare_rows = module, False, spare_rows
        # Kept out of the module's attributes, where an exporter would take their tensors for weights.
        self._arguments: Callable[[], Any] = lambda: (tuple(args), dict(kwargs))
        self._read_example(parameter_names(module, len(args)))
        self.dynamic = dynamic
        for name in dynamic:
            if name not in self.example:
                raise InvalidInput(f"dynamic: {unknown('column', name, self.example)}")
        self.free_axes = {name: self._free_axes(name, f"length {number}") for number, name in enumerate(self.example)}

    def _free_axes(self, name: str, length: str) -> dict[int, str]:
        """A plain list of another length than the batch's is the ids or the offsets of bags."""
        shape = list(self.example[name].shape)
        axes = {shape.index(self.batch): "batch"} if self.batch in shape and self.batch > 1 else {}
        if not axes and len(shape) == 1 and shape[0] > 1 and self.has_offsets:
            return {0: length}
        if name not in self.dynamic:
            return axes
        if name in self.jagged:
            raise InvalidInput(
                f"dynamic: {shown(name)} is a jagged key, whose lists vary as far as the module lets them"
            )
        others = [axis for axis, size in enumerate(shape) if axis not in axes and size > 1]
        if not others or not (axes or (shape[0] == 1 and self.batch > 1)):
            raise InvalidInput(
                f"dynamic: {shown(name)} has shape {shape} in the example, but must be like [batch, length] or "
                "[1, length], with a length of 2 or more"
            )
        return axes | {others[0]: length}

    def _read_example(self, parameters: Sequence[Path]) -> None:
        found, self._widths = leaves(self._arguments()), dict[str, int]()
        places = [
            (path, key) for path, leaf in found.items() for key in (leaf.keys() if is_jagged_batch(leaf) else [None])
        ]
        if not places:
            raise InvalidInput("the example has no tensor; give the module's arguments as args=(...) or kwargs={...}")
        spelled = [
            (*(parameters[int(path[1])] if path[0] == 0 else path[1:2]), *path[2:], *([] if key is None else [key]))
            for path, key in places
        ]
        self._names = dict(zip(places, names_for(spelled, "input"), strict=True))
        self.jagged = [name for (_, key), name in self._names.items() if key is not None]
        self.short_keys = set(self.jagged)  # that may have padding
        outputs, uses = self._with_stand_ins(self._columns(found))
        self.batch = next((len(x) for x in outputs.values() if x.dim()), 1)
        self.bags, self.dense_lengths, self.has_offsets = uses.bags, uses.dense_lengths, uses.has_offsets
        self.short_keys -= uses.looked_up - uses.dense_lengths.keys()
        for (path, key), name in self._names.items():
            if key is not None and name not in self.short_keys:
                if len(lengths := found[path][key].lengths().unique().tolist()) > 1 or not lengths[0]:
                    raise InvalidInput(
                        f"the model uses the rows of key {shown(key)} as they come, so each sample must have the same "
                        f"number of ids, not {lengths}; pad them with to_padded_dense(length)"
                    )
                self._widths[name] = lengths[0]
        self._widths |= dict.fromkeys(self.short_keys, _BAG_LENGTH) | self.dense_lengths
        self.example = self._columns(found)
        if all(x.shape[:1] == (1,) for x in self.example.values()):
            self.example = {name: torch.cat([x] * _LEAST_BATCH) for name, x in self.example.items()}
            self.batch, outputs = _LEAST_BATCH, self._with_stand_ins(self.example)[0]
        # A loss is left out before the export, which may not know its operators.
        self.outputs = [name for name, x in outputs.items() if x.dim()] or list(outputs)

    def _columns(self, found: Mapping[Path, Any]) -> dict[str, torch.Tensor]:
        columns = {}
        for (path, key), name in self._names.items():
            if key is None:
                columns[name] = found[path].detach().clone()
                continue
            if found[path].variable_stride_per_key():
                raise InvalidInput("the example's keys have different batch sizes; give one in which they are the same")
            part = found[path][key]
            width = self._widths.get(name) or max(1, int(part.lengths().max()))
            columns[name] = padded(part.values(), part.lengths(), width, NO_ID)
            if (weights := part.weights_or_none()) is not None:
                columns[f"{name}_weights"] = padded(weights.detach(), part.lengths(), width, 0)
        return columns

    def _rebuilt(self, columns: Mapping[str, torch.Tensor], batch_of: Any) -> Any:
        def leaf(path: Path, value: Any) -> Any:
            if not is_jagged_batch(value):
                return columns[self._names[path, None]]
            names = {key: name for (at, key), name in self._names.items() if at == path}
            return batch_of(
                {
                    key: PaddedKey(
                        name, columns[name], columns.get(f"{name}_weights"), self._spare_rows.get(key or "", 0)
                    )
                    for key, name in names.items()
                }
            )

        return mapped(self._arguments(), leaf)

    def _with_stand_ins(self, columns: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], PaddedBags]:
        columns = {name: x.clone() for name, x in columns.items()}  # a model may change its inputs in place
        with PaddedBags(columns, self.short_keys.__contains__) as mode:
            args, kwargs = self._rebuilt(columns, mode.stand_in)
            return named_outputs(self.module(*args, **kwargs)), mode

    def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs, _ = self._with_stand_ins(dict(zip(self.example, values, strict=True)))
        return tuple(outputs[name] for name in self.outputs)

    def call(self, columns: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        for name in self.dense_lengths:
            if ((columns[name][:, :-1] == NO_ID) & (columns[name][:, 1:] != NO_ID)).any():
                raise InvalidInput("a jagged tensor cannot have padding before an id")
        args, kwargs = self._rebuilt({name: x.clone() for name, x in columns.items()}, jagged_batch)
        outputs = named_outputs(self.module(*args, **kwargs))
        return [outputs[name] for name in self.outputs]
