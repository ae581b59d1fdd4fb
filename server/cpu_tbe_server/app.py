"""The FastAPI application over a set of live models."""

import asyncio
from collections.abc import Mapping

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.routing import Route as StarletteRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from cpu_tbe.codegen.jit import warm
from cpu_tbe.live.interface import LiveModel
from cpu_tbe_server import v1, v2
from cpu_tbe_server.bodies import measure_json
from cpu_tbe_server.calls import Call, Needs, Route, Service
from cpu_tbe_server.errors import NoSuchRoute, WrongMethod
from cpu_tbe_server.gateway import Gateway
from cpu_tbe_server.merging import interleave
from cpu_tbe_server.openapi import describe_api
from cpu_tbe_server.replies import Reply, error_reply, json_reply
from cpu_tbe_server.settings import Settings
from cpu_tbe_server.tensors import read_tensors


class _ModelName(StringConvertor):
    regex = "[^/:]+"


register_url_convertor("model_name", _ModelName())


async def metrics(call: Call) -> Reply:
    """Prometheus metrics, summed over all workers."""
    text = await asyncio.to_thread(prometheus.generate_latest, call.service.metrics.registry)
    return Reply(text, ((b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),))


async def openapi(call: Call) -> Reply:
    """Open to all, for /docs. Its examples name the models, so they are only for those who may read."""
    shown = call.service.models if call.service.access.may_read(call.headers) else {}
    return json_reply(await asyncio.to_thread(describe_api, ROUTES, shown))


ROUTES = [*v1.ROUTES, *v2.ROUTES, Route("GET", "/metrics", Needs.READ, metrics, None)]


async def _docs(_request: Request) -> Response:
    return get_swagger_ui_html(openapi_url="openapi.json", title="cpu-tbe")


async def _unrouted(_request: Request, cause: Exception) -> Response:
    headers = getattr(cause, "headers", None)
    if headers:
        reply = error_reply(WrongMethod(f"this route takes {headers['Allow']}"))
    else:
        reply = error_reply(NoSuchRoute("there is no such route; /docs lists them"))
    return Response(reply.body, reply.status, headers, "application/json")


class _Shortcut:
    """Finds a known model's routes with one dictionary lookup, and leaves every other request to FastAPI."""

    def __init__(self, app: FastAPI, known: dict[tuple[str, str], tuple[Gateway, dict[str, str]]]) -> None:
        self._app, self._known = app, known

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if found := self._known.get((scope.get("method", ""), scope.get("path", ""))):
            gateway, scope["path_params"] = found
            await gateway(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def create_app(models: Mapping[str, LiveModel], settings: Settings) -> ASGIApp:
    warm(measure_json, read_tensors, interleave)
    service, known = Service(models, settings), {}
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={404: _unrouted, 405: _unrouted})
    app.add_route("/docs", _docs)
    for route in [*ROUTES, Route("GET", "/openapi.json", Needs.NOTHING, openapi, None)]:
        gateway = Gateway(service, route)
        path = route.path.replace("{name}", "{name:model_name}")
        app.router.routes.append(StarletteRoute(path, gateway, methods=[route.method]))
        if "{version}" not in route.path:
            for parameters in [{"name": name} for name in models] if "{name}" in route.path else [{}]:
                known[route.method, route.path.format(**parameters)] = gateway, parameters
    return _Shortcut(app, known)
