"""The routes that read a model from raw values."""

from functools import partial

import numpy as np

from cpu_tbe.model.model import SCORE, Result
from cpu_tbe.system.arrays import FLOAT32
from cpu_tbe_server.protocols.http.routes import HttpRequest, Reply, Route, json_reply
from cpu_tbe_server.protocols.json_codec import json_floats, json_records
from cpu_tbe_server.protocols.v1 import examples
from cpu_tbe_server.protocols.v1 import messages as m
from cpu_tbe_server.protocols.v1.bodies import LOOKUP, PREDICT, USUAL_NANOSECONDS_PER_BYTE, parse_body
from cpu_tbe_server.protocols.v1.paths import MODEL, at_each_version
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.inference import Inference

ARROW = ("application/vnd.apache.arrow.stream",)


async def predict(request: HttpRequest) -> Reply:
    """The model's outputs for each instance. `context` holds the columns that all instances share.

    The body is JSON, an Arrow IPC stream of the columns, or JSON without columns and then such a stream.
    """
    inference = await Inference.start(request, USUAL_NANOSECONDS_PER_BYTE)
    query, names, by_row, top = await inference.parse_in_steps(
        parse_body(inference.model, request.limits, PREDICT, request.body)
    )
    return await inference.reply(encode_predictions, inference, await inference.run(query), names, by_row, top)


async def lookup(request: HttpRequest) -> Reply:
    """Pooled embeddings of the features whose columns are given."""
    inference = await Inference.start(request, USUAL_NANOSECONDS_PER_BYTE)
    query, *_ = await inference.parse_in_steps(parse_body(inference.model, request.limits, LOOKUP, request.body))
    return await inference.reply(encode_embeddings, inference, await inference.run(query))


def encode_predictions(
    inference: Inference, result: Result, names: tuple[str, ...], by_row: bool, top: int | None
) -> Reply:
    reply, outputs = m.Predictions(snapshot=inference.snapshot, **inference.revision_fields(result)), result.outputs
    if top:  # the highest first, and of equals the earlier
        scores = outputs[names[0]].ravel()
        best = len(scores) - 1 - np.argsort(scores[::-1], kind="stable")[: -top - 1 : -1]
        reply.indices, outputs = json_floats(best), {name: values[best] for name, values in outputs.items()}
    if len(names) == 1:
        values = json_floats(outputs[names[0]])
    elif by_row:
        values = json_records({name: outputs[name] for name in names})
    else:
        values = {name: json_floats(outputs[name]) for name in names}
    setattr(reply, "predictions" if by_row else "outputs", values)
    if names != (SCORE,):
        reply.output_names = names
    if any(outputs[name].dtype != FLOAT32 for name in names):
        reply.output_types = [outputs[name].dtype.name for name in names]
    return json_reply(reply)


def encode_embeddings(inference: Inference, result: Result) -> Reply:
    embeddings = {name: json_floats(array) for name, array in result.embeddings.items()}
    return json_reply(m.Embeddings(embeddings, snapshot=inference.snapshot, **inference.revision_fields(result)))


_route = partial(Route, "POST", binary_types=ARROW)
ROUTES = at_each_version(
    _route(f"{MODEL}:predict", Permission.READ, predict, m.Predictions, m.PredictRequest, examples.predict),
    _route(f"{MODEL}:lookup", Permission.READ, lookup, m.Embeddings, m.LookupRequest, examples.lookup),
)
