"""Chats that mix images, tools, an adapter and priorities, and clients that compare each reply with a known one.

The model is a tiny random Qwen3.5, so that it answers often between two faults. It has attention and recurrent layers,
and its log-probabilities are compared too, so a small error in a cache shows.
"""

import collections
import contextlib
import itertools
import random
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai

from tests.support import adapters, templates, tiny, vision
from tests.support.traffic import connect

_CLIENTS = 6
# The clients take a new `cache_salt` this often, so that the prefix cache keeps being written and evicted.
_SALT_SECONDS = 20
# A client rests for up to this long, so that the mesh has processor time for its restarts.
_PAUSE_SECONDS = 1.0
_CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": _CITY, "strict": True}}]

Reply = tuple[Any, ...]


def save_model(folder: Path) -> list[Any]:
    """Gives the arguments that serve the model as "m", and its adapter as "tuned"."""
    model = vision.save(folder / "model", "qwen3_5", max_position_embeddings=4096)
    adapter = adapters.save(model, folder / "tuned", target_modules=["q_proj", "down_proj"])
    template = templates.TEMPLATES / f"{templates.QWEN}.jinja"
    return [model, "--served-model-name", "m", "--chat-template", template, f"--lora-modules=tuned={adapter}"]


def _requests() -> list[dict[str, Any]]:
    requests = []
    choices = itertools.product(["m", "tuned"], [False, True], [False, True], [1, 2], [0, 1])
    for seed, (model, has_image, has_tools, turns, temperature) in enumerate(choices):
        pictures = [vision.picture(90, 60, seed=seed % 3)] * has_image
        first = [vision.said(tiny.PROSE[:300], *pictures)]
        later = [vision.said(tiny.PROSE[300:350], role="assistant"), vision.said(tiny.PROSE[350 : 400 + seed])]
        request = {"model": model, "messages": first + later * (turns - 1), "temperature": temperature, "seed": seed}
        requests.append(request | ({"tools": _TOOLS, "tool_choice": "required"} if has_tools else {}))
    return requests


def _ask(client: openai.OpenAI, request: dict[str, Any], **fields: Any) -> Reply:
    """Streams a reply, and gives all that it says, however that was cut into chunks."""
    body = {"chat_template_kwargs": {"enable_thinking": False}, "ignore_eos": "tools" not in request, **fields}
    chunks = client.chat.completions.create(**request, max_tokens=160, logprobs=True, stream=True, extra_body=body)
    choices = [choice for chunk in chunks for choice in chunk.choices]
    functions = [call.function for choice in choices for call in choice.delta.tool_calls or []]
    return (
        "".join(choice.delta.content or "" for choice in choices),
        "".join((function.name or "") + (function.arguments or "") for function in functions),
        [(token.bytes, token.logprob) for choice in choices if choice.logprobs for token in choice.logprobs.content],
        choices[-1].finish_reason,
    )


def ask_all(url: str) -> list[tuple[dict[str, Any], Reply]]:
    client = connect(url)
    return [(request, _ask(client, request)) for request in _requests()]


class Traffic:
    def __init__(self, url: str, expected: Sequence[tuple[dict[str, Any], Reply]]) -> None:
        self.outcomes = collections.Counter[str]()
        self._client = connect(url)
        self._expected = expected
        self._chance = random.Random(0)
        self._counting = threading.Lock()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        stopping = threading.Event()
        with ThreadPoolExecutor(_CLIENTS) as pool:
            asking = pool.map(self._keep_asking, [stopping] * _CLIENTS)
            try:
                yield
            finally:
                stopping.set()
            list(asking)

    def _keep_asking(self, stopping: threading.Event) -> None:
        while not stopping.wait(self._chance.uniform(0, _PAUSE_SECONDS)):
            request, expected = self._chance.choice(self._expected)
            salt = str(time.monotonic() // _SALT_SECONDS)
            try:
                reply = _ask(self._client, request, priority=self._chance.randint(-1, 1), cache_salt=salt)
                outcome = "right" if reply == expected else "changed"
            except openai.OpenAIError as error:
                outcome = f"failed with {error!s:.200}"
            with self._counting:
                self.outcomes[outcome] += 1
