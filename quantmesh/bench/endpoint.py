"""Times streamed requests to a server of the OpenAI API."""

import contextlib
import functools
import ssl
import time
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import httpx2

from quantmesh.bench.event_stream import has_output, json_events
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError, UnavailableError
from quantmesh_protos.runtime import keys

_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Timing:
    # This counts only the tokens that were computed, and not those that were found in a cache.
    prompt_tokens: int
    output_tokens: int
    # These run from the request to its first token, and to its last.
    first_seconds: float
    last_seconds: float


@functools.cache
def http_client() -> httpx2.Client:
    """Returns a client that adds nothing to a timing: it has no proxy, no compression and no queue for connections.

    Each request gets a new connection, so that the first costs what the others do.
    """
    return httpx2.Client(
        headers={"accept-encoding": "identity"},
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        timeout=_TIMEOUT_SECONDS,
        trust_env=False,
        verify=ssl.create_default_context(),
    )


@dataclass(frozen=True)
class Endpoint:
    """A model on a server, and the kind of request that is sent to it. `url` is what a client calls `base_url`."""

    url: str
    key: str | None = None
    model: str = ""
    is_chat: bool = False
    ignores_eos: bool = True

    @classmethod
    def find(cls, url: str, key: str | None, model: str | None) -> Self:
        """Finds the model, if none is named, and the plainest kind of request that the server takes."""
        has_path = bool(urllib.parse.urlsplit(url).path.strip("/"))
        endpoint = cls(url.rstrip("/") + ("" if has_path else "/v1"), key)
        endpoint = replace(endpoint, model=model or endpoint._only_model())
        refusals = []
        for is_chat, ignores_eos in ((False, True), (False, False), (True, True), (True, False)):
            candidate = replace(endpoint, is_chat=is_chat, ignores_eos=ignores_eos)
            try:
                candidate.complete("Hello", 2)
            except InvalidArgumentError as error:
                refusals.append(error)
            else:
                return candidate
        raise refusals[0]

    def complete(self, prompt: str, tokens: int) -> Timing:
        """Streams one reply of up to `tokens` tokens."""
        route = "/chat/completions" if self.is_chat else "/completions"
        body = self._body(prompt, tokens)
        times = []
        usage = None
        client = http_client()
        start = time.perf_counter()
        with self._request(client, route, body) as response:
            for event in json_events(response):
                if event.get("error"):
                    raise UnavailableError(f"{self.url} failed in a stream: {event['error']!r:.300}")
                if any(map(has_output, event.get("choices") or ())):
                    times.append(time.perf_counter() - start)
                usage = event.get("usage") or usage
            if not usage or not times:
                missing = "usage" if times else "tokens"
                raise QuantmeshError(f"{self.url} streams no {missing}, so it cannot be measured")
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            return Timing(usage["prompt_tokens"] - cached, usage["completion_tokens"], times[0], times[-1])

    def _body(self, prompt: str, tokens: int) -> dict[str, Any]:
        body = {
            "model": self.model,
            "max_tokens": tokens,
            # Greedy text falls into loops, which speculation would guess.
            "temperature": 1,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.is_chat:
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        if self.ignores_eos:
            body["ignore_eos"] = True
        return body

    def _only_model(self) -> str:
        with self._request(http_client(), "/models") as response:
            response.read()
            names = [str(model["id"]) for model in response.json()["data"]]
        if len(names) != 1:
            raise InvalidArgumentError(f"{self.url} serves {names!r:.500}; choose one with --served-model-name")
        return names[0]

    @contextlib.contextmanager
    def _request(self, client: httpx2.Client, route: str, body: object = None) -> Iterator[httpx2.Response]:
        """Sends a request. A failure in that, or in reading the response, becomes an error for the user."""
        url = self.url + route
        headers = dict(keys.bearing(self.key))
        try:
            with client.stream("POST" if body else "GET", url, json=body, headers=headers) as response:
                if response.status_code != 200:
                    text = response.read().decode(errors="replace")
                    raise InvalidArgumentError(f"{url} answered {response.status_code}: {text!r:.400}")
                yield response
        except (httpx2.SSEError, ValueError, KeyError, TypeError) as error:
            raise QuantmeshError(f"{url} does not answer as the OpenAI API does: {error!r}") from None
        except (httpx2.RequestError, httpx2.InvalidURL) as error:
            raise UnavailableError(f"{self.url} does not answer: {error}") from None
