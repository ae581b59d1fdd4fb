"""Request bodies for /docs, made from the model so that they work as they stand."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from cpu_tbe.model.model import Model
from cpu_tbe_server.service.per_model import sample_inputs

if TYPE_CHECKING:
    from cpu_tbe.recommender.parts import Parts


def _raw_id(model: Model, feature: str) -> Any:
    kind = model.definition.inputs.features[feature].ids
    if kind == "vocab":
        stored = model.definition.vocabularies[feature].tensors
        if "values" in stored:
            return stored["values"][:1].tolist()
        return stored["text"][: stored["ends"][:1].sum()].tobytes().decode(errors="replace")
    if kind == "key":
        return model.encoder.key_maps[feature].example()
    return {"hex": "68fd1e64", "hash": "example"}.get(kind, 0)


def _features(model: Model) -> dict[str, Any]:
    inputs = model.definition.inputs
    instance: dict[str, Any] = {}
    for feature in inputs.features:
        ids, *weights = inputs.columns_of(feature)
        config, read = inputs.features[feature], sample_inputs(model).get(feature)
        count = math.prod(size for size in read.shape if isinstance(size, int)) if read else 1
        count = count if config.is_bag else config.length or count
        for column, value in {ids: _raw_id(model, feature), **dict.fromkeys(weights, 1.0)}.items():
            instance[column] = value if count == 1 else np.ravel(value).tolist() * count
    return instance


def predict(model: Model) -> Any:
    instance, dense = _features(model), model.definition.inputs.dense
    if dense:
        instance |= {column: max(1.0, 1 - dense.of("log_shift", n)) for n, column in enumerate(dense.columns)}
    return {"instances": [instance]}


def lookup(model: Model) -> Any:
    return {"instances": [_features(model)]}


def rows(model: Model) -> Any:
    with_tables = [name for name, feature in model.definition.inputs.features.items() if feature.table]
    feature = min(with_tables or model.definition.inputs.features, key=model.encoder.key_maps.__contains__)
    return {"feature": feature, "values": [_raw_id(model, feature)]}


def update(model: Model) -> Any:
    table = min(model.tbe.tables.values(), key=lambda table: table.dim)
    named = {"keys": [table.key_map.example()]} if table.key_map else {"ids": [0]}
    tables = [table, *map(model.tbe.tables.__getitem__, sorted(table.linked))]
    return {"tables": {each.name: {**named, "rows": np.zeros((1, each.dim)).tolist()} for each in tables}}


def rollback(model: Model) -> Any:
    return {"revision": model.revision}


def recommend(parts: "Parts") -> Any:
    readers = filter(None, [parts.query, parts.ranker])
    context = {name: x for reader in readers for name, x in reader.own(predict(reader.model)["instances"][0]).items()}
    return {"context": context, "k": 3}


def items(parts: "Parts") -> Any:
    return {"items": [{parts.catalogue.key: parts.catalogue.key_map.example()}]}
