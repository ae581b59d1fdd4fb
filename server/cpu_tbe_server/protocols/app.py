"""The ASGI application: every route, over one service.

A request for a served model is dispatched ahead of FastAPI's router, by one dictionary lookup. The router takes the
rest: paths with an unknown model, and 404s and 405s.
"""

import re
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request
from starlette import convertors, routing
from starlette.types import ASGIApp, Receive, Scope, Send

from cpu_tbe.codegen.jit import warm
from cpu_tbe.model.digests import row_digests
from cpu_tbe_server.protocols.http.docs_page import docs_routes
from cpu_tbe_server.protocols.http.endpoint import Endpoint, refuse_early
from cpu_tbe_server.protocols.http.errors import HttpError
from cpu_tbe_server.protocols.http.openapi import describe_api
from cpu_tbe_server.protocols.http.routes import HttpRequest, Reply, Route, json_reply
from cpu_tbe_server.protocols.json_scan import scan, scan_short
from cpu_tbe_server.protocols.v1 import digests, metadata, reads, recommenders, search, status, writes
from cpu_tbe_server.protocols.v1.json_cells import read_cells
from cpu_tbe_server.protocols.v2 import routes as v2
from cpu_tbe_server.protocols.v2.tensors import check_rules, read_tensors
from cpu_tbe_server.protocols.v2.texts import find_spans
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.merging import interleave
from cpu_tbe_server.service.service import Service


def metrics(request: HttpRequest) -> Reply:
    """Prometheus metrics, summed over all workers."""
    text = prometheus.generate_latest(request.service.metrics.registry)
    return Reply(text, ((b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),))


def openapi(request: HttpRequest) -> Reply:
    """Open to all, for /docs. Its examples name the models, so they are only for those who may read."""
    may_read = request.service.access.may_read(request.headers.get(b"authorization", b""))
    return json_reply(describe_api(ROUTES, request.service if may_read else None, request.may_list_keys()))


ROUTES = [
    *reads.ROUTES,
    *search.ROUTES,
    *writes.ROUTES,
    *digests.ROUTES,
    *status.ROUTES,
    *metadata.ROUTES,
    *recommenders.ROUTES,
    *v2.ROUTES,
    Route("GET", "/metrics", Permission.READ, metrics, None),
]


_VERSION = re.compile(r"(/v[12]/models/[^/:]+/(version|label)s/)([^/:]+)")


class _ModelName(convertors.StringConvertor):
    regex = "[^/:]+"


async def _no_route(request: Request, cause: Exception) -> Any:
    if allowed := (getattr(cause, "headers", None) or {}).get("Allow"):
        error = HttpError(405, "wrong_method", f"this route takes {allowed}")
        await refuse_early(request.scope, error, (b"allow", allowed.encode()))
    else:
        await refuse_early(request.scope, HttpError(404, "unknown_route", "there is no such route; /docs lists them"))


def create_app(service: Service) -> ASGIApp:
    warm(scan, scan_short, read_cells, read_tensors, check_rules, find_spans, interleave, row_digests)
    for model in (served.live.current().model for served in service.models.values()):
        for table in service.settings.searchable & model.tbe.tables.keys():
            model.warm_search(table)
    convertors.register_url_convertor("model_name", _ModelName())
    fastapi = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={404: _no_route, 405: _no_route},
        # Or else variables that were set for other programs would have it send requests' paths to a collector.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    hot_routes: dict[tuple[str, str], tuple[Endpoint, dict[str, str]]] = {}  # by method and path
    versioned_routes = hot_routes.copy()  # likewise, with the version or the label left out
    for route in [*ROUTES, *docs_routes(), Route("GET", "/openapi.json", Permission.PAGES, openapi, None)]:
        endpoint, path = Endpoint(service, route), re.sub(r"{(\w+)}", r"{\1:model_name}", route.path)
        fastapi.router.routes.append(
            routing.Route(path.replace("{key:model_name}", "{key:path}"), endpoint, methods=[route.method])
        )
        routes = versioned_routes if "{version}" in route.path or "{label}" in route.path else hot_routes
        names = () if "{key}" in route.path else service.recommenders if route.is_of_recommender else service.models
        for parameters in [{"name": name} for name in names] if "{name}" in route.path else [{}]:
            routes[route.method, route.path.format(**parameters, version="", label="")] = endpoint, parameters

    def with_version(method: str, path: str) -> tuple[Endpoint, dict[str, str]] | None:
        if (named := _VERSION.match(path)) and (
            found := versioned_routes.get((method, named[1] + path[named.end() :]))
        ):
            return found[0], found[1] | {named[2]: named[3]}
        return None

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if found := hot_routes.get(key := (scope["method"], scope["path"])) or with_version(*key):
            endpoint, parameters = found
            scope["path_params"] = parameters  # as the router would set them
            await endpoint(scope, receive, send)
        else:
            await fastapi(scope, receive, send)

    return app
