"""Requests that run while a test disturbs the mesh."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import openai

from tests.support.server import NO_CERTIFICATES

# A tiny model is still generating a text of this many tokens when a test that has read its first piece disturbs it.
LONG = 1000


def connect(url):
    http = openai.DefaultHttpxClient(verify=NO_CERTIFICATES)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=http)


def stream(url, tokens, model="m", seed=1):
    """Gives an iterator over the pieces of a sampled text."""
    request = {"prompt": "The", "max_tokens": tokens, "seed": seed, "extra_body": {"ignore_eos": True}}
    chunks = connect(url).completions.create(model=model, stream=True, **request)
    # The opening chunk has no token.
    return (chunk.choices[0].text for chunk in itertools.islice(chunks, 1, None))


def text(url, tokens=40, model="m", seed=1):
    return "".join(stream(url, tokens, model, seed))


def disturbed(url, tokens, disturb):
    """Streams a text, and calls `disturb()` after its first piece."""
    pieces = stream(url, tokens)
    first = next(pieces)
    disturb()
    return first + "".join(pieces)


@contextlib.contextmanager
def traffic(url, clients=2, tokens=40, model="m"):
    """Client n asks for the text of seed n again and again. Gives their texts so far, and fails if any request does."""
    stopping = threading.Event()
    texts = [[] for _ in range(clients)]

    def ask(seed):
        while not stopping.is_set():
            texts[seed].append(text(url, tokens, model, seed))

    with ThreadPoolExecutor(clients) as pool:
        asking = pool.map(ask, range(clients))
        try:
            yield texts
        finally:
            stopping.set()
        list(asking)
