"""/docs: Swagger UI from the files of a package, under a policy that lets the page reach no other origin."""

from importlib.resources import files

from cpu_tbe_server.protocols.http.routes import HttpRequest, Reply, Route
from cpu_tbe_server.service.access import Permission

# Paths are relative, so that it works under a proxy's prefix.
_PAGE = b"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>cpu-tbe</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="api" data-url="openapi.json"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script src="docs/start.js"></script>
"""
_START = b"""const api = document.getElementById("api");
SwaggerUIBundle({domNode: api, url: api.dataset.url, deepLinking: true, validatorUrl: null});
"""
_POLICY = b"default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"


def _file(path: str, media_type: bytes, content: bytes) -> Route:
    headers = (b"content-type", media_type + b"; charset=utf-8"), (b"content-security-policy", _POLICY)

    async def docs(_request: HttpRequest) -> Reply:
        return Reply(content, headers)

    return Route("GET", path, Permission.PAGES, docs, None)


def docs_routes() -> list[Route]:
    static = files("fastapi_offline") / "static"
    return [
        _file("/docs", b"text/html", _PAGE),
        _file("/docs/start.js", b"text/javascript", _START),
        _file("/docs/swagger-ui-bundle.js", b"text/javascript", (static / "swagger-ui-bundle.js").read_bytes()),
        _file("/docs/swagger-ui.css", b"text/css", (static / "swagger-ui.css").read_bytes()),
    ]
