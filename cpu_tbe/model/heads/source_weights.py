"""A head's weights by the names and shapes that they had in its source, which is how updates give them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from cpu_tbe.errors import BadValue, ConfigError, InvalidInput, shown, unknown
from cpu_tbe.graph.definition import Graph
from cpu_tbe.model.heads import imported
from cpu_tbe.model.heads.base import Head
from cpu_tbe.model.heads.recipe import RECIPE, Recipe
from cpu_tbe.system.arrays import FLOAT32, Array, Floats


@dataclass(frozen=True)
class SourceWeights:
    values: Mapping[str, Floats]  # a tied weight is here once
    head_with: Callable[[Mapping[str, Floats]], Head]  # other values for all of them
    tied: Mapping[str, str] = field(default_factory=dict)  # each further name of a weight -> its name in `values`
    tables: Mapping[str, str] = field(default_factory=dict)  # the table that each other tensor of the source became
    fixed: Mapping[str, str] = field(default_factory=dict)  # as in `Imported`

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self.values[self.tied.get(name, name)].shape for name in (*self.values, *self.tied)}

    def checked(self, given: Mapping[str, Floats]) -> dict[str, Floats]:
        """Copies, under their names in `values`."""
        found: dict[str, Floats] = {}
        for name, values in given.items():
            if (first := self.tied.get(name, name)) not in self.values:
                if name in self.tables:
                    raise InvalidInput(f"{shown(name, 200)} is no head weight, but table {self.tables[name]!r}")
                if name in self.fixed:
                    raise InvalidInput(f"{shown(name, 200)} was fixed by the export; convert again, and refresh")
                raise unknown("head weight", name, self.shapes())
            what, shape = f"head weight {shown(name, 200)}", self.values[first].shape
            if values.shape != shape:
                raise InvalidInput(f"{what} has shape {list(shape)}, not {list(values.shape)}")
            if not np.isfinite(values := np.array(values)).all():
                raise BadValue(f"{what} holds {values[~np.isfinite(values)][0]}; weights must be finite float32 values")
            if found.setdefault(first, values) is not values and not np.array_equal(found[first], values):
                raise InvalidInput(f"{what} is tied to another that the update gives other values")
        return found


def has_state_dict_names(head: Head) -> bool:
    """Not so from an ONNX file, whose exporter may have folded BatchNorm into a weight and kept that one's name."""
    if head.kind == imported.KIND:
        return bool(head.parsed(imported.Imported).state)
    return head.kind != "onnx" and RECIPE in head.tensors


def source_weights(head: Head) -> SourceWeights:
    if head.kind == imported.KIND:
        return _of_imported(head)
    if head.kind == "onnx":
        return _of_onnx(head)
    if RECIPE not in head.tensors:  # its names in the source are not known
        return SourceWeights(head.tensors, lambda values: replace(head, tensors=values))
    try:
        recipe = msgspec.json.decode(head.tensors[RECIPE].data, type=Recipe)
        values = recipe.sources(head.tensors)
    except (KeyError, msgspec.DecodeError) as error:
        raise ConfigError(f"the head's recipe is malformed: {error!r}") from None
    return SourceWeights(values, lambda new: replace(head, tensors=recipe.head_tensors(new)), tables=recipe.tables)


def _of_imported(head: Head) -> SourceWeights:
    settings, graph = head.parsed(imported.Imported), msgspec.json.decode(head.tensors["graph"].data, type=Graph)
    # A copy of a table must stay equal to it.
    weights = dict.fromkeys(name for name in graph.weights if name not in settings.tables)
    state = settings.state or {name: name for name in (*weights, *settings.tables)}
    keys: dict[str, str] = {}  # the graph's name -> the first key that it has
    for key, name in state.items():
        if name in weights:
            keys.setdefault(name, key)

    def head_with(values: Mapping[str, Floats]) -> Head:
        return replace(head, tensors={**head.tensors, **{imported.TENSORS + n: values[key] for n, key in keys.items()}})

    return SourceWeights(
        {key: head.tensors[imported.TENSORS + name] for name, key in keys.items()},
        head_with,
        {key: keys[name] for key, name in state.items() if keys.get(name, key) != key},
        {key: settings.tables[name] for key, name in state.items() if name in settings.tables},
        settings.fixed,
    )


def _of_onnx(head: Head) -> SourceWeights:
    """The float32 initializers of its graph."""
    try:
        import onnx
    except ImportError:  # onnxruntime alone is enough to serve it
        return SourceWeights({}, lambda _: head)

    def head_with(values: Mapping[str, Floats]) -> Head:
        model = onnx.load_from_string(head.tensors["graph"].tobytes())
        for tensor in model.graph.initializer:
            if tensor.name in values:
                tensor.CopyFrom(onnx.numpy_helper.from_array(values[tensor.name], tensor.name))
        return replace(head, tensors={"graph": np.frombuffer(model.SerializeToString(), np.uint8)})

    initializers = onnx.load_from_string(head.tensors["graph"].tobytes()).graph.initializer
    arrays: dict[str, Array] = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in initializers}
    return SourceWeights({name: x for name, x in arrays.items() if x.dtype == FLOAT32 and x.size}, head_with)
