"""A model's input and output tensors, by the protocol's names."""

import math
from collections import defaultdict
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from cpu_tbe.embedding.table import Table
from cpu_tbe.graph.definition import Input
from cpu_tbe.model.heads import imported
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.config import DenseConfig, FeatureConfig, InputConfig
from cpu_tbe.system.arrays import MAX_INT64
from cpu_tbe_server.protocols.v2.messages import DATATYPES, TensorMetadata
from cpu_tbe_server.service.per_model import feature_dims, output_shapes, per_model, sample_inputs

DENSE = "dense"
PACKED = "id_list_features"  # TorchRec's name for all features in one pair of tensors
_AS_THEY_ARE = ("row", "key", "integer", "number", "double")  # the kinds of id that nothing transforms


class Rule(NamedTuple):
    """What a feature's values may be, and how many a sample may have."""

    lowest: int = -MAX_INT64 - 1
    highest: int = MAX_INT64
    fewest: int = 0
    most: int = MAX_INT64


class FeatureTensor(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...] | None  # of one sample, with -1 for a length that varies; None for a bag
    rule: Rule
    weighted: bool
    missing: int | None = None  # the row that an empty text key reads
    fills_empty: bool = False  # its values are the same raw, but for a sample with none, which then reads `missing`


class Role(NamedTuple):
    """What an input holds: a feature's "ids", "values", "offsets", "lengths" or "weights"; or DENSE values."""

    number: int | None  # of the feature or the dense column; None for all of them
    part: str


class OutputTensor(NamedTuple):
    source: str  # an output of the head, or a feature
    is_embedding: bool
    shape: tuple[int, ...]  # of one sample


def _feature_tensor(name: str, config: FeatureConfig, table: Table | None, read: Input | None) -> FeatureTensor:
    most, weighted = config.length or MAX_INT64, config.weights is not None
    key_datatype = table and table.key_type and {"int64": "INT64", "text": "BYTES"}[table.key_type]
    if config.is_bag and key_datatype:
        return FeatureTensor(name, key_datatype, None, Rule(), weighted, config.missing)
    if config.is_bag:  # the lookup itself checks ids against their table
        rule = Rule(-1, config.rows - 1, 0, most) if config.rows else Rule(most=most)
        return FeatureTensor(name, "INT64", None, rule, weighted)
    if key_datatype:
        datatype, rule = key_datatype, Rule()
    elif config.ids in ("number", "double"):
        datatype, rule = "FP32" if config.ids == "number" else "FP64", Rule()
    elif read and read.kind == "bool":
        datatype, rule = "BOOL", Rule(0, 1)
    elif config.ids == "integer":  # the graph's arithmetic keeps the outermost values for itself
        datatype, rule = "INT64", Rule(2 - MAX_INT64, MAX_INT64 - 1)
    else:
        lowest = -1 if -1 in (config.missing, config.unknown, config.padding) else 0
        datatype, rule = "INT64", Rule(lowest, (config.rows or (table.rows if table else 0)) - 1)
    shape = tuple(-1 if isinstance(size, str) else size for size in read.shape) if read else (config.length or -1,)
    if config.length and shape.count(-1) == 1:  # the config has fixed it
        shape = tuple(config.length // -math.prod(shape) if size < 0 else size for size in shape)
    # A list of keys is cut or padded as it is looked up.
    rule = rule if key_datatype else rule._replace(fewest=config.length or 0, most=most)
    return FeatureTensor(name, datatype, shape, rule, weighted, config.missing)


def _raw_columns(config: InputConfig) -> dict[str, list[Role]]:
    """Raw values may also come under their columns' names."""
    found = {column: [Role(number, DENSE)] for number, column in enumerate(config.dense_columns)}
    for number, name in enumerate(config.features):
        ids, *weights = config.columns_of(name)
        parts = {ids: "ids", f"{ids}__values": "values", f"{ids}__offsets": "offsets"}
        for column, part in (parts | dict.fromkeys(weights, "weights")).items():
            found.setdefault(column, []).append(Role(number, part))
    return found


def _takes_integers(model: Model, feature: str) -> bool:
    """Whether an integer could be a raw value of it, and so be mistaken for a row number."""
    if (vocabulary := model.definition.vocabularies.get(feature)) is None or "text" not in vocabulary.tensors:
        return model.definition.inputs.features[feature].ids != "hex"
    text, ends = vocabulary.tensors["text"], vocabulary.tensors["ends"]
    starts = np.append(0, ends)[:-1]
    first, last = text[starts[ends > starts]], text[ends[ends > starts] - 1]
    return bool((np.isin(first, list(b"-0123456789")) & np.isin(last, list(b"0123456789"))).any())


def _transforms(model: Model) -> dict[Role, str]:
    """The inputs whose raw values could pass for transformed ones, and why."""
    config, found = model.definition.inputs, dict[Role, str]()
    for number, (name, feature) in enumerate(config.features.items()):
        if feature.ids not in _AS_THEY_ARE and _takes_integers(model, name):
            for role in (Role(number, "ids"), Role(number, "values"), Role(None, "values")):
                found.setdefault(role, f'feature {name!r} has ids = "{feature.ids}"')
    dense = config.dense or DenseConfig(columns=[])
    for number, column in enumerate(dense.columns):
        changes = {"log_shift": dense.log_shift is not None}
        changes |= {"shift": dense.of("shift", number) != 0, "scale": dense.of("scale", number) != 1}
        for key in filter(changes.get, changes):
            for role in (Role(number, DENSE), Role(None, DENSE)):
                found.setdefault(role, f"column {column!r} has a `{key}`")
    return found


def _free_name(name: str, suffix: str, taken: Container[str]) -> str:
    while name in taken:
        name += suffix
    return name


class Signature:
    def __init__(self, model: Model) -> None:
        config, head, tables = model.definition.inputs, model.definition.head, model.tbe.tables
        self.features = [
            _feature_tensor(name, f, tables.get(f.table), sample_inputs(model).get(name))
            for name, f in config.features.items()
        ]
        for number, f in enumerate(config.features.values()):
            if f.ids in _AS_THEY_ARE and f.missing not in (None, -1) and not self.features[number].rule.fewest:
                self.features[number] = self.features[number]._replace(fills_empty=True)
        self.dense_width = len(config.dense_columns) if head else 0
        self.default_outputs = model.default_outputs if head else ()
        dims = zip(self.features, feature_dims(model), strict=True)
        self.outputs_of = {
            "head": {name: OutputTensor(name, False, shape) for name, shape in output_shapes(model).items()},
            "features": {feature.name: OutputTensor(feature.name, True, (dim,)) for feature, dim in dims if dim},
        }
        self.outputs = self._name_outputs()
        self.inputs: dict[str, list[Role]] = {}  # one input may feed several features
        self.dense_names: list[str] = []  # of the input that holds each dense column
        self.listed_inputs: list[TensorMetadata] = []
        if is_imported := head is not None and head.kind == imported.KIND:
            self._name_inputs_as_exported(model)
        else:
            self._name_inputs_as_torchrec()
        self.raw_inputs, self.transforms = _raw_columns(config) | self.inputs, _transforms(model)
        types = model.output_types
        self.listed_outputs = [
            TensorMetadata(
                name, "FP32" if output.is_embedding else DATATYPES[types[output.source]], [-1, *output.shape]
            )
            for name, output in self.outputs.items()
            if not (is_imported and output.is_embedding)  # clients ask for all that is listed
        ]

    def _name_outputs(self) -> dict[str, OutputTensor]:
        """Where names clash, the default outputs come first, then the embeddings, and then a head's other outputs."""
        head, embeddings = self.outputs_of["head"], self.outputs_of["features"]
        outputs = {name: head[name] for name in self.default_outputs}
        for name, output in embeddings.items():
            outputs[_free_name(name, "__embedding", {*outputs, *embeddings}) if name in outputs else name] = output
        for name, output in head.items():
            if name not in self.default_outputs:
                outputs[_free_name(name, "__output", {*outputs, *head}) if name in outputs else name] = output
        return outputs

    def _name_bag_inputs(self) -> None:
        for number, feature in enumerate(self.features):
            for part in ("values", "offsets", "weights") if feature.weighted else ("values", "offsets"):
                self.inputs.setdefault(f"{feature.name}__{part}", [Role(number, part)])
        for number, feature in enumerate(self.features):
            self.inputs.setdefault(feature.name, [Role(number, "ids")])

    def _name_inputs_as_torchrec(self) -> None:
        if self.dense_width:
            self.inputs[DENSE], self.dense_names = [Role(None, DENSE)], [DENSE] * self.dense_width
            self.listed_inputs.append(TensorMetadata(DENSE, "FP32", [-1, self.dense_width]))
        self._name_bag_inputs()
        for part in ("values", "lengths", "weights")[: 2 + any(feature.weighted for feature in self.features)]:
            self.inputs.setdefault(f"{PACKED}__{part}", [Role(None, part)])
        for feature in self.features:
            for part, datatype in (("values", feature.datatype), ("offsets", "INT64"), ("weights", "FP32"))[
                : 2 + feature.weighted
            ]:
                self.listed_inputs.append(TensorMetadata(f"{feature.name}__{part}", datatype, [-1]))

    def _name_inputs_as_exported(self, model: Model) -> None:
        """Each column is an input, except where its features transform it, each in its own way."""
        config = model.definition.inputs
        readers: dict[str, list[int]] = defaultdict(list)
        for number, name in enumerate(config.features):
            readers[config.columns_of(name)[0]].append(number)
        configs = list(config.features.values())

        def add(name: str, role: Role, datatype: str, shape: tuple[int, ...]) -> None:
            if name not in self.inputs:
                self.listed_inputs.append(TensorMetadata(name, datatype, [-1, *shape]))
            self.inputs.setdefault(name, []).append(role)

        for column, numbers in readers.items():
            by_column = len(numbers) == 1 or all(configs[number].ids == "row" for number in numbers)
            for number in numbers:
                feature, weights = self.features[number], configs[number].weights
                shape = (configs[number].length or -1,) if feature.shape is None else feature.shape
                add(column if by_column else feature.name, Role(number, "ids"), feature.datatype, shape)
                if weights:
                    add(
                        f"{feature.name}__weights" if weights in readers else weights,
                        Role(number, "weights"),
                        "FP32",
                        shape,
                    )
        for number, column in enumerate(config.dense_columns):
            self.dense_names.append(_free_name(column, "__dense", self.inputs))
            add(self.dense_names[-1], Role(number, DENSE), "FP32", ())
        self._name_bag_inputs()


signature_of = per_model(Signature)


def example_request(model: Model) -> dict[str, Any]:
    """For /docs: one sample, with row 0 or a key of each feature."""
    signature, inputs = signature_of(model), []
    for tensor in signature.listed_inputs:
        values = np.ones(np.abs(tensor.shape)) if "FP" in tensor.datatype else np.zeros(np.abs(tensor.shape), int)
        number, part = signature.inputs[tensor.name][0]
        key_map = (
            model.encoder.key_maps.get(signature.features[number or 0].name) if part in ("ids", "values") else None
        )
        values = np.full(values.shape, key_map.example()) if key_map else values
        data = [0, 1] if part == "offsets" else values.tolist()
        inputs.append({"name": tensor.name, "datatype": tensor.datatype, "shape": np.shape(data), "data": data})
    return {"inputs": inputs, "parameters": {"inputs_are": "transformed"}}
