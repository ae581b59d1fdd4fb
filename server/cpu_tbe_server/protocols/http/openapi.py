"""The OpenAPI document, generated from the very types that decode requests and encode replies."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

import cpu_tbe
from cpu_tbe_server.protocols.http.routes import ErrorReply, Route
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.per_model import has_keys
from cpu_tbe_server.service.service import STABLE, Service

_JSON, _BINARY = "application/json", "application/octet-stream"
_TAGS = {"v1": "Raw values and updates", "v2": "Open Inference Protocol", "metrics": "Operations"}
_COUNT = {"type": "integer", "minimum": 0, "maximum": 2**63 - 1}
_DELTA_OPTIONS = {"producer": {"type": "string"}, "sequence": _COUNT, "if_revision": _COUNT}


def describe_api(routes: Sequence[Route], service: Service | None, with_keys: bool) -> dict[str, Any]:
    """An example holds one of its model's keys or known values, so without `with_keys` such a model has none."""
    types = list(
        dict.fromkeys([ErrorReply, *(kind for r in routes for kind in (r.request_type, r.reply_type) if kind)])
    )
    listed, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, listed, strict=True))
    return {
        "openapi": "3.1.0",
        "info": {"title": "cpu-tbe", "version": cpu_tbe.__version__},
        "paths": {
            route.path: {route.method.lower(): _operation(route, schemas, service, with_keys)} for route in routes
        },
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, schemas: Mapping[Any, Any], service: Service | None, with_keys: bool) -> dict[str, Any]:
    summary, _, description = inspect.cleandoc(route.handler.__doc__ or "").partition("\n\n")
    models = service.models if service and not route.is_of_recommender else {}
    serving = {name: served.live.current() for name, served in models.items()}
    if route.path.endswith(":predict"):
        serving = {name: current for name, current in serving.items() if current.model.definition.head}
    versions = [(label, each.snapshot) for name in serving for label, each in models[name].versions().items()]
    subjects: dict[str, Any] = {name: model for name, (model, _) in serving.items() if with_keys or not has_keys(model)}
    recommenders = service.recommenders if service and route.is_of_recommender else {}
    for name, parts in ((name, each.readers.current()) for name, each in recommenders.items()):
        if with_keys or not any(has_keys(model) for model, _ in parts.members.values()):
            subjects[name] = parts
    keys = [str(each.readers.current().catalogue.key_map.example()) for each in recommenders.values()]
    values = {"name": [*serving, *recommenders], "key": keys, "version": [str(number) for _, number in versions]}
    values["label"] = [STABLE, *(label for label, _ in versions)]
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        | {"examples": {value: {"value": value} for value in values[name]}}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    reply = {_JSON: {"schema": schemas[route.reply_type]}} if route.reply_type else {"text/plain": {}}
    if route.path.endswith("/infer"):
        reply[_BINARY] = {}
    responses = {"default": {"description": "Refused", "content": {_JSON: {"schema": schemas[ErrorReply]}}}}
    if route.reply_type is not ErrorReply:
        responses["200"] = {"description": "Done", "content": reply}
    operation = {
        "operationId": re.sub(r"\W+", "_", route.path).strip("_"),
        "tags": ["Recommenders" if route.is_of_recommender else _TAGS[route.path.split("/")[1]]],
        "summary": summary,
        "description": description,
        "parameters": parameters,
        "responses": responses,
        "security": [{}] if route.permission is Permission.OPEN else [{"token": []}, {}],
    }
    if route.request_type:
        examples = {name: {"value": route.example(subject)} for name, subject in subjects.items()}
        content = {_JSON: {"schema": schemas[route.request_type], "examples": examples}}
        content |= {name: {"schema": {"type": "string", "format": "binary"}} for name in route.binary_types}
        if route.takes_deltas:
            content[_BINARY] = {"schema": {"type": "string", "format": "binary"}}
            parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in _DELTA_OPTIONS.items()]
        required = any(field.required for field in msgspec.structs.fields(route.request_type))
        operation["requestBody"] = {"required": required, "content": content}
    return operation
