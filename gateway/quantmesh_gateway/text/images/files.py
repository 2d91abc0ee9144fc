"""Gets the files of a request's images: from data: URLs, or from the hosts that the model's options allow.

Nothing here opens a local file.
"""

import asyncio
import base64
import binascii
import contextlib
import urllib.parse
from collections.abc import Collection, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError

if TYPE_CHECKING:
    import httpx2

_MAX_CONNECTIONS = 8


def is_remote(source: bytes | str) -> bool:
    return isinstance(source, str) and source[:5].lower() != "data:"


def decode_data_url(url: str) -> bytes:
    """Ignores the URL's media type, since clients often give the wrong one."""
    header, _, data = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise InvalidArgumentError("an image's data: URL must be in base64")
    try:
        return base64.b64decode(urllib.parse.unquote(data) + "==")
    except (binascii.Error, ValueError) as error:
        raise InvalidArgumentError(f"the image is not valid base64: {error}") from None


def download(urls: Iterable[str], allowed_domains: Collection[str]) -> dict[str, bytes]:
    """Gives each URL's file. All of them share one limit on size, and one on time."""
    if not (distinct := list(dict.fromkeys(urls))):
        return {}
    # The caller's thread may already run an event loop, as a notebook's does.
    with ThreadPoolExecutor(1) as executor:
        files = executor.submit(_run_loop, _Downloads(allowed_domains).get_all(distinct)).result()
    return dict(zip(distinct, files, strict=True))


def _run_loop(work: Coroutine[None, None, list[bytes]]) -> list[bytes]:
    # Unlike `asyncio.run`, this does not wait for the lookup of a name that has outlasted the deadline.
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(work)


class _Downloads:
    def __init__(self, allowed_domains: Collection[str]) -> None:
        self._allowed_domains = allowed_domains
        self._bytes = 0

    async def get_all(self, urls: list[str]) -> list[bytes]:
        # Most servers never fetch anything, so they do not pay for this import.
        import httpx2

        try:
            checked = [self._allowed(httpx2.URL(url)) for url in urls]
            # A compressed body could grow far beyond the limit in one read.
            headers = {"accept-encoding": "identity"}
            pool = httpx2.Limits(max_connections=_MAX_CONNECTIONS)
            async with (
                asyncio.timeout(limits.FETCH_SECONDS),
                httpx2.AsyncClient(headers=headers, limits=pool, timeout=None) as client,
            ):
                downloads = [asyncio.create_task(self._get(client, url)) for url in checked]
                try:
                    return await asyncio.gather(*downloads)
                finally:
                    for task in downloads:
                        task.cancel()
                    await asyncio.wait(downloads)
        except TimeoutError:
            raise InvalidArgumentError(f"the images were not downloaded within {limits.FETCH_SECONDS} s") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError, OverflowError) as error:
            raise InvalidArgumentError(f"an image cannot be downloaded: {error!s:.200}") from None

    def _allowed(self, url: "httpx2.URL") -> "httpx2.URL":
        if url.scheme not in ("http", "https"):
            raise InvalidArgumentError("an image's URL must begin with data:, http: or https:")
        if url.host not in self._allowed_domains:
            raise InvalidArgumentError(
                f"images are not fetched from {url.host!r:.80}; send a data: URL, or see --allowed-media-domains"
            )
        return url

    async def _get(self, client: "httpx2.AsyncClient", url: "httpx2.URL") -> bytes:
        for _ in range(limits.FETCH_REDIRECTS + 1):
            async with client.stream("GET", url) as response:
                if response.next_request:
                    url = self._allowed(response.next_request.url)
                    continue
                if not response.is_success:
                    raise InvalidArgumentError(
                        f"an image cannot be downloaded: {url.host} answered {response.status_code}"
                    )
                return b"".join([self._counted(chunk) async for chunk in response.aiter_raw()])
        raise InvalidArgumentError(f"an image's URL is redirected more than {limits.FETCH_REDIRECTS} times")

    def _counted(self, chunk: bytes) -> bytes:
        self._bytes += len(chunk)
        if self._bytes > limits.FETCH_BYTES:
            raise InvalidArgumentError(f"a request's downloads may have {limits.FETCH_BYTES:,} bytes at most")
        return chunk
