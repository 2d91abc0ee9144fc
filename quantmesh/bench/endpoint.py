"""Times streamed requests to a server of the OpenAI API."""

import contextlib
import http.client
import json
import time
import urllib.parse
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError, UnavailableError
from quantmesh_protos.runtime import keys

_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Timing:
    prompt_tokens: int  # that were computed, and not found in a cache
    output_tokens: int
    first_seconds: float  # from the request to its first token
    last_seconds: float


@dataclass(frozen=True)
class Endpoint:
    url: str  # what a client's `base_url` would be
    key: str | None = None
    model: str = ""
    is_chat: bool = False
    ignores_eos: bool = True

    @classmethod
    def find(cls, url: str, key: str | None, model: str | None) -> Self:
        """Finds the model, if none is named, and the plainest kind of request that the server takes."""
        base = url.rstrip("/") + ("" if urllib.parse.urlsplit(url).path.strip("/") else "/v1")
        endpoint = cls(base, key)
        endpoint = replace(endpoint, model=model or endpoint._only_model())
        refusals = []
        for is_chat, ignores_eos in ((False, True), (False, False), (True, True), (True, False)):
            try:
                (candidate := replace(endpoint, is_chat=is_chat, ignores_eos=ignores_eos)).complete("Hello", 2)
                return candidate
            except InvalidArgumentError as error:
                refusals.append(error)
        raise refusals[0]

    def complete(self, prompt: str, tokens: int) -> Timing:
        """Samples at temperature 1, since greedy text falls into loops that speculation would guess."""
        body = {"model": self.model, "max_tokens": tokens, "temperature": 1}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"messages": [{"role": "user", "content": prompt}]} if self.is_chat else {"prompt": prompt}
        body |= {"ignore_eos": True} if self.ignores_eos else {}
        times, usage = [], None
        start = time.perf_counter()
        with self._request("/chat/completions" if self.is_chat else "/completions", body) as reply:
            for line in reply:
                if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                    event = json.loads(data)
                    if event.get("error"):
                        raise UnavailableError(f"{self.url} failed in a stream: {event['error']!r:.300}")
                    if any(map(has_output, event.get("choices") or ())):
                        times.append(time.perf_counter() - start)
                    usage = event.get("usage") or usage
            if not usage or not times:
                raise QuantmeshError(
                    f"{self.url} streams no {'usage' if times else 'tokens'}, so it cannot be measured"
                )
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            return Timing(usage["prompt_tokens"] - cached, usage["completion_tokens"], times[0], times[-1])

    def _only_model(self) -> str:
        with self._request("/models") as reply:
            names = [str(each["id"]) for each in json.load(reply)["data"]]
        if len(names) != 1:
            raise InvalidArgumentError(f"{self.url} serves {names!r:.500}; choose one with --served-model-name")
        return names[0]

    @contextlib.contextmanager
    def _request(self, route: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        """Words the failures of the request, and of reading its reply."""
        parts = urllib.parse.urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        headers = {"content-type": "application/json", **dict(keys.bearing(self.key))}
        try:
            with contextlib.closing(kind(parts.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                data = json.dumps(body) if body else None
                connection.request("POST" if body else "GET", parts.path + route, data, headers)
                if (reply := connection.getresponse()).status != 200:
                    text = reply.read().decode(errors="replace")
                    raise InvalidArgumentError(f"{self.url}{route} answered {reply.status}: {text!r:.400}")
                yield reply
        except (OSError, http.client.HTTPException) as error:
            raise UnavailableError(f"{self.url} does not answer: {error}") from None
        except (ValueError, KeyError, TypeError) as error:
            raise QuantmeshError(f"{self.url}{route} does not answer as the OpenAI API does: {error!r}") from None


def has_output(choice: Mapping[str, Any]) -> bool:
    """Whether an event shows that the model has run. A stream may open, and be kept alive, with empty ones."""
    delta = choice.get("delta") or {}
    has_delta = any(value for name, value in delta.items() if name != "role")
    return bool(has_delta or choice.get("text") or choice.get("finish_reason"))
