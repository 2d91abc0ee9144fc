"""Speculation on real prompts, beside none, and beside llama-server's own. The texts are Python's code and manual."""

import calendar
import colorsys
import difflib
import fnmatch
import heapq
import inspect
import re
import statistics
import textwrap
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

from benchmarks import page, peer, servers, turns
from benchmarks.servers import Server
from benchmarks.serving import Plan

_TOKENS = 128
_CLIENT_TOKENS = 48
# The quickest of the settings tried, among them its --spec-default.
_LLAMA_OPTIONS = "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 15"
_RENAMES = (
    (colorsys.rgb_to_hls, "maxc", "brightest"),
    (colorsys.hsv_to_rgb, "f", "fraction"),
    (heapq._siftdown, "newitem", "moving"),  # type: ignore[attr-defined]
    (fnmatch.filter, "result", "matches"),
    (textwrap.indent, "predicate", "wanted"),
    (colorsys.yiq_to_rgb, "r", "red"),
    (calendar.timegm, "days", "elapsed_days"),
    (calendar.Calendar.itermonthdays3, "ndays", "length"),
    (difflib.SequenceMatcher.quick_ratio, "avail", "remaining"),
    (statistics.median_low, "data", "values"),
)
_TOPICS = "assert break continue del global integers lambda naming objects truth"
_SUBJECTS = (
    "a lighthouse keeper, a lost dog, the first day of spring, a night train, an old map, a baker who cannot sleep, "
    "two rival gardeners, a flooded library, a robot's holiday, the last ferry, a chess game in a park, a mountain "
    "village, a borrowed violin, a winter market, a message in a bottle, a clock that runs backwards"
)


def code_edits() -> Iterator[str]:
    for function, old, new in _RENAMES:
        source = textwrap.dedent(inspect.getsource(function))
        yield f"```python\n{source}```\nRename the variable `{old}` to `{new}`. Reply with the whole function."


def rewrites() -> Iterator[str]:
    for topic in _TOPICS.split():
        paragraphs = [
            " ".join(paragraph.split()) for paragraph in topics[topic].split("\n\n") if paragraph[:1].isalpha()
        ]
        text = " ".join(" ".join(paragraph for paragraph in paragraphs if len(paragraph) > 100).split()[:110])
        careless = re.sub(
            r"\b(the|is|and)\b", lambda word: {"the": "teh", "is": "are"}.get(word[0], "adn"), text, count=4
        )
        yield f"Correct the spelling and grammar of this text. Reply with the whole corrected text.\n\n{careless}"


def stories() -> list[str]:
    return [f"Write a story about {subject}." for subject in _SUBJECTS.split(", ")]


def _in_turns(prompts: list[str], rivals: list[Server]) -> list[str]:
    seconds = dict.fromkeys(rivals, 0.0)
    tokens = dict.fromkeys(rivals, 0)
    ratios = []
    plain, guessing, _ = rivals
    for turn, prompt in enumerate(prompts):
        replies = {server: server.chat(prompt, _TOKENS) for server in rivals[:: 1 if turn % 2 else -1]}
        if replies[plain][:2] != replies[guessing][:2]:
            raise servers.IncompleteError(f"speculation changed the reply to {prompt!r}")
        ratios.append(replies[plain][2] / replies[guessing][2])
        for server, (_, count, taken) in replies.items():
            tokens[server] += count - 1
            seconds[server] += taken
    return [str(turns.spread(ratios)), *(f"{tokens[server] / seconds[server]:.1f}" for server in rivals)]


def _under_load(rivals: list[Server], rounds: int) -> list[str]:
    def rate(server: Server, turn: int) -> float:
        with ThreadPoolExecutor(turns.CLIENTS) as pool:
            start = time.perf_counter()
            replies = pool.map(lambda prompt: server.chat(f"{turn}. {prompt}", _CLIENT_TOKENS), stories())
            return sum(count for _, count, _ in replies) / (time.perf_counter() - start)

    rates = [{server: rate(server, turn) for server in rivals[:: 1 if turn % 2 else -1]} for turn in range(rounds)]
    ratio = turns.spread([by_server[rivals[1]] / by_server[rivals[0]] for by_server in rates])
    return [str(ratio), *(f"{statistics.median(by_server[server] for by_server in rates):.1f}" for server in rivals)]


def compare(plan: Plan) -> str:
    model = peer.model_file("1.7B", "Q4_K_M")
    rows = []
    with (
        servers.quantmesh(model, plan.threads) as plain,
        servers.quantmesh(model, plan.threads, "--speculative-config", "method=auto") as guessing,
        servers.llama_server(model, plan.threads, turns.CLIENTS, True, 1024, _LLAMA_OPTIONS.split()) as rival,
    ):
        rivals = [plain, guessing, rival]
        for name, prompts in (
            ("Editing code", code_edits()),
            ("Correcting a text", rewrites()),
        ):
            rows.append((name, *_in_turns(list(prompts), rivals)))
            print(rows[-1], flush=True)
        rows.append((f"Stories, {turns.CLIENTS} clients", *_under_load(rivals, plan.rounds)))
    return page.table(("1.7B Q4_K_M", "`auto` over `none`", "`none`", "`auto`", "llama-server, `ngram-simple`"), rows)
