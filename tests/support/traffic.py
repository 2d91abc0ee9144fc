"""Requests that run while a test disturbs the mesh."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import openai

from tests.support.server import NO_CERTIFICATES


def connect(url):
    http = openai.DefaultHttpxClient(verify=NO_CERTIFICATES)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=http)


def stream(url, tokens, model="m", seed=1):
    """An iterator over a sampled text's pieces."""
    request = {"prompt": "The", "max_tokens": tokens, "seed": seed, "extra_body": {"ignore_eos": True}}
    chunks = connect(url).completions.create(model=model, stream=True, **request)
    return (chunk.choices[0].text for chunk in itertools.islice(chunks, 1, None))  # The opening chunk has no token.


def text(url, tokens=40, model="m", seed=1):
    return "".join(stream(url, tokens, model, seed))


def disturbed(url, tokens, disturb):
    """A text, with `disturb()` called after its first piece."""
    pieces = stream(url, tokens)
    first = next(pieces)
    disturb()
    return first + "".join(pieces)


@contextlib.contextmanager
def traffic(url, clients=2, tokens=40):
    """Client n asks for the text of seed n again and again. Gives their texts so far, and fails if any request does."""
    stopping, texts = threading.Event(), [[] for _ in range(clients)]

    def ask(seed):
        while not stopping.is_set():
            texts[seed].append(text(url, tokens, seed=seed))

    with ThreadPoolExecutor(clients) as pool:
        asking = pool.map(ask, range(clients))
        try:
            yield texts
        finally:
            stopping.set()
        list(asking)
