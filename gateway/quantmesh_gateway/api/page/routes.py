"""Serves the page's files, and the two things that it asks for besides the public API."""

from fastapi import FastAPI, Request, Response

from quantmesh_gateway.api.http_middleware import json_response
from quantmesh_gateway.api.page import markdown
from quantmesh_gateway.api.page.files import PAGE_FILES
from quantmesh_gateway.api.page.overview import describe_mesh
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_protos import limits
from quantmesh_protos.errors import TooLargeError

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def add_page(app: FastAPI, dispatcher: Dispatcher) -> None:
    async def serve_file(request: Request) -> Response:
        found = PAGE_FILES[request.scope["path"]]
        return Response(found.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[found.suffix])

    for path in PAGE_FILES:
        # Ollama's command line sends a HEAD to see whether a server runs.
        app.add_api_route(path, serve_file, methods=["GET", "HEAD"], include_in_schema=False)

    @app.post("/page/markdown", include_in_schema=False)
    async def render(request: Request) -> Response:
        data = request.scope["body"]
        if len(data) > limits.MARKDOWN_BYTES:
            raise TooLargeError(f"the text may have {limits.MARKDOWN_BYTES:,} bytes at most")
        html = await dispatcher.offload(len(data), markdown.render, data.decode(errors="replace"))
        return json_response({"html": html})

    @app.get("/page/mesh", include_in_schema=False)
    async def mesh() -> Response:
        return json_response(await describe_mesh(dispatcher.router, dispatcher.metrics))
