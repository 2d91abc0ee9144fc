"""Serves the page's files, and the two things that it asks for besides the public API."""

from importlib import resources

from fastapi import FastAPI, Request, Response
from markdown_it import MarkdownIt

from quantmesh_gateway.api.http_front import json_response
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_protos import limits
from quantmesh_protos.errors import TooLargeError

_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{f"/page/{name}.js": (f"{name}.js", "text/javascript") for name in ("app", "chat", "mesh")},
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def add_page(app: FastAPI, dispatcher: Dispatcher) -> None:
    # HTML in a model's text stays text, and no image is loaded, since its address could carry the chat away.
    markdown = MarkdownIt("js-default", {"breaks": True}).disable("image")

    async def file(request: Request) -> Response:
        name, media_type = _FILES[request.scope["path"]]
        return Response((resources.files(__package__) / name).read_bytes(), headers=_HEADERS, media_type=media_type)

    for path in _FILES:
        app.add_api_route(path, file, include_in_schema=False)

    @app.post("/page/markdown", include_in_schema=False)
    async def render(request: Request) -> Response:
        if len(data := request.scope["body"]) > limits.MARKDOWN_BYTES:
            raise TooLargeError(f"the text may have {limits.MARKDOWN_BYTES:,} bytes at most")
        return json_response(
            {"html": await dispatcher.offload(len(data), markdown.render, data.decode(errors="replace"))}
        )

    @app.get("/page/mesh", include_in_schema=False)
    async def mesh() -> Response:
        return json_response(await dispatcher.metrics.overview(dispatcher.router))
