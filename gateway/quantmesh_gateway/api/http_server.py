"""Runs uvicorn on a socket, inside the gateway's own event loop."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from quantmesh_protos import limits


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves the signals to whoever runs the gateway."""
        yield


class _ProtocolWithHeaderTimeout(HttpToolsProtocol):
    """Drops a client that does not finish its headers. By itself, uvicorn would wait for ever."""

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._expect_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_timer()

    def _expect_headers(self) -> None:
        self._cancel_timer()
        self._header_timer = self.loop.call_later(limits.STALL_SECONDS, self._drop_if_idle)

    def _cancel_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()

    def _drop_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


@contextlib.asynccontextmanager
async def serve_http(
    app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None
) -> AsyncIterator[asyncio.Task[None]]:
    """Serves the app. Gives the server's task, which ends early only if the server fails."""
    config = uvicorn.Config(
        app,
        http=_ProtocolWithHeaderTimeout,
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=2,
    )
    config.load()
    config.ssl = tls
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield serving
    finally:
        server.should_exit = True
        await serving
