"""The routes that read a model from raw values."""

import math

from msgspec.json import Decoder

from cpu_tbe.model.model import SCORE, Model, Result
from cpu_tbe_server.protocols.http.routes import HttpRequest, Reply, Route, json_reply
from cpu_tbe_server.protocols.json_codec import decode_json, json_floats
from cpu_tbe_server.protocols.v1 import examples
from cpu_tbe_server.protocols.v1 import messages as m
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.inference import Inference
from cpu_tbe_server.service.per_model import feature_dims, output_shapes
from cpu_tbe_server.service.query import Query

_INSTANCES = Decoder(m.Instances)


async def predict(request: HttpRequest) -> Reply:
    """One score for each instance. `context` holds the columns that all instances share."""
    inference = await Inference.start(request)
    query = await inference.parse(parse_instances, request, inference.model, (SCORE,))
    result = await inference.run(query)
    return await inference.encode(encode_predictions, inference, result)


async def lookup(request: HttpRequest) -> Reply:
    """Pooled embeddings of the features whose columns are given."""
    inference = await Inference.start(request)
    query = await inference.parse(parse_instances, request, inference.model, ())
    result = await inference.run(query)
    return await inference.encode(encode_embeddings, inference, result)


def parse_instances(request: HttpRequest, model: Model, outputs: tuple[str, ...]) -> Query:
    """A query for these outputs or, without any, for embeddings."""
    message = decode_json(request.body, _INSTANCES, request.limits)
    request.limits.check_batch(len(message.instances), 0)
    batch = model.encode(message.instances, message.context, outputs)  # repacks them as MessagePack, to read natively
    request.limits.check_batch(batch.size, len(batch.ids))
    if outputs:
        width = sum([math.prod(output_shapes(model)[name]) for name in outputs])
    else:
        width = sum(map(feature_dims(model).__getitem__, batch.features))
    return Query(model, batch, outputs, embeddings=not outputs, json_floats=batch.size * width)


def encode_predictions(inference: Inference, result: Result) -> Reply:
    scores = json_floats(result.outputs[SCORE])
    return json_reply(m.Predictions(scores, snapshot=inference.snapshot, **inference.revision_fields(result)))


def encode_embeddings(inference: Inference, result: Result) -> Reply:
    embeddings = {name: json_floats(array) for name, array in result.embeddings.items()}
    return json_reply(m.Embeddings(embeddings, snapshot=inference.snapshot, **inference.revision_fields(result)))


_MODEL, _READ = "/v1/models/{name}", Permission.READ
ROUTES = [
    Route("POST", f"{_MODEL}:predict", _READ, predict, m.Predictions, m.Instances, examples.predict),
    Route("POST", f"{_MODEL}:lookup", _READ, lookup, m.Embeddings, m.Instances, examples.lookup),
]
