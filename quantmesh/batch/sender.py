"""Sends a batch's requests to a gateway, a window of them at a time, and writes each result as it comes."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import aiohttp

from quantmesh.batch.lines import Line
from quantmesh.batch.results import ResultFile
from quantmesh_protos.errors import QuantmeshError, UnavailableError
from quantmesh_protos.runtime import keys, retry, tasks

_RETRY_DELAY = retry.Backoff(first=0.2, longest=5)
# A mesh that cannot be reached, or a model that cannot answer, has this long to come back. A full queue has for ever.
_OUTAGE_SECONDS = 300
_CONNECT_SECONDS = 30
_QUEUE_FULL = 429
_OUTAGE_STATUSES = (502, 503, 504)
_KEY_STATUSES = (401, 403)


class _TryAgainError(Exception):
    """The request was not at fault, so its line gets no result yet."""


class Sender:
    def __init__(self, session: aiohttp.ClientSession, url: str, results: ResultFile) -> None:
        self._session = session
        self._url = url
        self._results = results

    async def check(self) -> None:
        """Fails at once for a wrong address or key."""
        try:
            async with self._session.get(f"{self._url}/v1/models") as response:
                if response.status != 200:
                    raise self._refused(response.status, _parse(await response.read()))
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(f"no mesh answers at {self._url} ({error}); give its --url, or a --model") from None

    async def work(self, lines: Iterator[Line], count_one: Callable[[], object]) -> None:
        """Answers lines until there are none. Several such tasks share the iterator."""
        for line in lines:
            if line.problem:
                self._results.write_refusal(line)
            else:
                await self._answer(line)
            count_one()

    async def _answer(self, line: Line) -> None:
        outage_began = math.inf

        async def attempt() -> None:
            nonlocal outage_began
            status, request_id, body = await self._post(line)
            if status == _QUEUE_FULL:
                outage_began = math.inf
                raise _TryAgainError
            if status in _OUTAGE_STATUSES:
                outage_began = min(outage_began, time.monotonic())
                if time.monotonic() < outage_began + _OUTAGE_SECONDS:
                    raise _TryAgainError
            if status in (*_OUTAGE_STATUSES, *_KEY_STATUSES):
                raise self._refused(status, body)
            self._results.write_response(line, status, request_id, body)

        await retry.until_success(attempt, retry_on=_TryAgainError, delay=_RETRY_DELAY)

    async def _post(self, line: Line) -> tuple[int, str, Any]:
        """Gives the status, the request's id and the body. A broken connection counts as a 503."""
        try:
            async with self._session.post(self._url + line.url, data=line.body) as response:
                body = _parse(await response.read())
                status = 503 if response.status == 200 and body.get("error") else response.status
                return status, response.headers.get("x-request-id", ""), body
        except (aiohttp.ClientError, TimeoutError) as error:
            return 503, "", {"error": {"message": str(error) or type(error).__name__}}

    def _refused(self, status: int, body: Any) -> QuantmeshError:
        message = (body.get("error") or {}).get("message")
        return QuantmeshError(f"{self._url} answers {status}: {message}. The same command goes on from here")


async def send_all(
    url: str,
    api_key: str | None,
    lines: Iterable[Line],
    results: ResultFile,
    window: int,
    count_one: Callable[[], object],
) -> None:
    headers = {"content-type": "application/json", **dict(keys.bearing(api_key))}
    # A request at a low priority may wait for any time.
    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
    async with aiohttp.ClientSession(
        headers=headers, timeout=timeout, connector=aiohttp.TCPConnector(limit=0)
    ) as session:
        sender = Sender(session, url.rstrip("/").removesuffix("/v1"), results)
        await sender.check()
        shared = iter(lines)
        await tasks.all_of(*(sender.work(shared, count_one) for _ in range(window)))


def _parse(content: bytes) -> dict[str, Any]:
    """Parses a reply. One that is no JSON object, such as a proxy's page, becomes an error in OpenAI's form."""
    with contextlib.suppress(ValueError):
        body = json.loads(content)
        if isinstance(body, dict) and isinstance(body.get("error"), dict | None):
            return body
    return {"error": {"message": content[:200].decode(errors="replace")}}
