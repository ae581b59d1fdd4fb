"""The OpenAPI document, generated from the very types that decode requests and encode replies."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

import cpu_tbe
from cpu_tbe_server.calls import Hosted, Needs, Route
from cpu_tbe_server.replies import Problem

_JSON, _BINARY = "application/json", "application/octet-stream"
_TAGS = {"v1": "Raw values and updates", "v2": "Open Inference Protocol", "metrics": "Operations"}
_COUNT = {"type": "integer", "minimum": 0, "maximum": 2**63 - 1}
_DELTA_OPTIONS = {"producer": {"type": "string"}, "sequence": _COUNT, "if_revision": _COUNT}


def describe_api(routes: Sequence[Route], models: Mapping[str, Hosted]) -> dict[str, Any]:
    types = list(dict.fromkeys([Problem, *(kind for r in routes for kind in (r.request, r.reply) if kind)]))
    listed, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas, paths = dict(zip(types, listed, strict=True)), {}
    for route in routes:
        paths[route.path] = {route.method.lower(): _operation(route, schemas, models)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "cpu-tbe", "version": cpu_tbe.__version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, schemas: Mapping[Any, Any], models: Mapping[str, Hosted]) -> dict[str, Any]:
    summary, _, description = inspect.cleandoc(route.handler.__doc__ or "").partition("\n\n")
    serving = {name: hosted.live.current() for name, hosted in models.items()}
    if route.path.endswith(":predict"):
        serving = {name: own for name, own in serving.items() if own[0].definition.head}
    values = {"name": list(serving), "version": [str(snapshot) for _, snapshot in serving.values()]}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        | {"examples": {value: {"value": value} for value in values[name]}}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    reply = {_JSON: {"schema": schemas[route.reply]}} if route.reply else {"text/plain": {}}
    if route.path.endswith("/infer"):
        reply[_BINARY] = {}
    responses = {"default": {"description": "Refused", "content": {_JSON: {"schema": schemas[Problem]}}}}
    if route.reply is not Problem:
        responses["200"] = {"description": "Done", "content": reply}
    operation = {
        "operationId": re.sub(r"\W+", "_", route.path).strip("_"),
        "tags": [_TAGS[route.path.split("/")[1]]],
        "summary": summary,
        "description": description,
        "parameters": parameters,
        "responses": responses,
        "security": [{}] if route.needs is Needs.NOTHING else [{"token": []}, {}],
    }
    if route.request and route.example:
        examples = {name: {"value": route.example(model)} for name, (model, _) in serving.items()}
        content = {_JSON: {"schema": schemas[route.request], "examples": examples}}
        if route.takes_deltas:
            content[_BINARY] = {"schema": {"type": "string", "format": "binary"}}
            parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in _DELTA_OPTIONS.items()]
        required = any(field.required for field in msgspec.structs.fields(route.request))
        operation["requestBody"] = {"required": required, "content": content}
    return operation
