"""The paths that name a model under /v1."""

from dataclasses import replace

from cpu_tbe_server.protocols.http.routes import Route

MODEL = "/v1/models/{name}"
VERSIONS = (f"{MODEL}/versions/{{version}}", f"{MODEL}/labels/{{label}}")


def at_each_version(*routes: Route) -> list[Route]:
    """The routes, and the same again for a version that is named by its number or by a label."""
    return [replace(route, path=route.path.replace(MODEL, path)) for path in (MODEL, *VERSIONS) for route in routes]
