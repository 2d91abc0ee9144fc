"""One user who reads new text: speculation on free prose, on servers that have just started."""

import contextlib
import statistics
from collections.abc import Mapping

from benchmarks import page, peer, servers, turns
from benchmarks.servers import Server
from benchmarks.serving import Plan

_TOKENS = 128
_TEMPERATURES = (0.0, 0.7)
# No drafter was tuned on these, and no server is asked one twice.
_PROMPTS = (
    "Write a story about a lighthouse keeper.",
    "Explain how vaccines train the immune system.",
    "Write an email that asks a landlord to repair the heating.",
    "Describe a busy harbour at dawn.",
    "Why do some languages die out?",
    "Write a story about two rival gardeners.",
    "Argue for or against a four-day working week.",
    "Tell me about the history of the printing press.",
)
# This was the quickest of three settings on Zen 3.
_LLAMA_DRAFT_OPTIONS = "--spec-type draft-simple --spec-draft-n-max 4 --spec-draft-p-min 0.6"


def _rates(rivals: Mapping[str, Server], temperature: float) -> dict[str, list[float]]:
    """Gives each server's tokens per second on each prompt. They take turns, in alternating order."""
    rates: dict[str, list[float]] = {name: [] for name in rivals}
    for turn, prompt in enumerate(_PROMPTS):
        texts = {}
        for name in list(rivals)[:: 1 if turn % 2 else -1]:
            texts[name], tokens, seconds = rivals[name].chat(prompt, _TOKENS, temperature, seed=turn)
            rates[name].append((tokens - 1) / seconds)
        if not texts["none"] == texts["default"] == texts["draft"]:
            raise servers.IncompleteError(f"speculation changed the reply to {prompt!r}")
    return rates


def _measure(plan: Plan, temperature: float) -> dict[str, list[float]]:
    model = peer.model_file("1.7B", "Q4_K_M")
    draft = peer.model_file("135M", "Q8_0")
    llama_draft = ["--model-draft", str(draft), *_LLAMA_DRAFT_OPTIONS.split()]
    starts = {
        "none": servers.quantmesh(model, plan.threads),
        "default": servers.quantmesh(model, plan.threads, "--speculative-config", "method=auto"),
        "draft": servers.quantmesh(model, plan.threads, "--speculative-config", f"model={draft}"),
        "llama": servers.llama_server(model, plan.threads, 1, True),
        "llama with draft": servers.llama_server(model, plan.threads, 1, True, more=llama_draft),
    }
    with contextlib.ExitStack() as stack:
        return _rates({name: stack.enter_context(start) for name, start in starts.items()}, temperature)


def compare(plan: Plan) -> str:
    rows = []
    for temperature in _TEMPERATURES:
        rates = _measure(plan, temperature)
        print({name: round(statistics.median(values), 1) for name, values in rates.items()}, flush=True)
        best_peer = max(rates["llama"], rates["llama with draft"], key=statistics.median)
        for title, name in (("Default options", "default"), ("With the 135M model as a draft", "draft")):
            outcomes = [turns.outcome_of(rates[name], rival) for rival in (rates["none"], best_peer)]
            rows.append((title, temperature, *outcomes))
    return page.table(("1.7B Q4_K_M", "Temperature", "Over `method=none`", "Over llama-server at its best"), rows)
