"""The time to the first token after a picture that the server has not seen, beside llama-server on the same files."""

import random
from pathlib import Path

from benchmarks import page, peer, servers, turns
from benchmarks.servers import IncompleteError, Server
from benchmarks.serving import Plan

_CONTEXT = 2048
_SIZES = ((1024, 1024), (1024, 576))


def smolvlm_files(kind: str) -> tuple[Path, Path]:
    """Gives the model and the projector that llama.cpp's converter writes."""
    from tests.support import converter, vision

    folder = peer.CACHE / f"SmolVLM-{kind}"
    folder.mkdir(parents=True, exist_ok=True)
    model = folder / f"SmolVLM-256M-Instruct-{kind}.gguf"
    projector = model.with_name(f"mmproj-{model.name}")
    for path, flags in ((model, []), (projector, ["--mmproj"])):
        if not path.exists():
            arguments = [vision.downloadsmolvlm_files(), "--outtype", kind.lower(), "--outfile", path, *flags]
            converter.run_script("convert_hf_to_gguf.py", *arguments)
    return model, projector


def _first_token(server: Server, size: tuple[int, int], seed: int) -> tuple[float, int]:
    """Gives the seconds until a reply of one token, and the prompt's tokens."""
    from tests.support import vision

    photo = vision.file_of(vision.picture(*size, seed), "JPEG", quality=90)
    body = {"model": "m", "messages": [vision.said(photo, "Describe this picture.")], "max_tokens": 1}
    [(seconds, reply)] = server.timed_events("/v1/chat/completions", body)
    return seconds, reply["usage"]["prompt_tokens"]


def first_token(plan: Plan) -> str:
    rows = []
    for kind in ("Q8_0", "F16"):
        model, projector = smolvlm_files(kind)
        with_projector = ["--mmproj", str(projector)]
        with (
            servers.quantmesh(model, plan.threads) as product,
            servers.llama_server(model, plan.threads, 1, True, _CONTEXT, with_projector) as rival,
        ):
            for size in _SIZES:
                rows.append((f"{kind}, {size[0]} by {size[1]}", *_compare(product, rival, size, plan.rounds)))
    return page.table(("SmolVLM-256M", "Prompt tokens", "quantmesh", "llama-server", "Times sooner"), rows)


def _compare(product: Server, rival: Server, size: tuple[int, int], rounds: int) -> list[str]:
    seconds: dict[Server, list[float]] = {product: [], rival: []}
    tokens = {}
    for turn in range(rounds):
        seed = random.getrandbits(32)
        for server in (product, rival)[:: 1 if turn % 2 else -1]:
            taken, tokens[server] = _first_token(server, size, seed)
            seconds[server].append(taken)
    # llama.cpp spells the text between the tiles a little differently, but a tile has far more tokens than that.
    if abs(tokens[product] - tokens[rival]) > 8:
        raise IncompleteError(f"the servers cut the picture differently: {list(tokens.values())} tokens")
    sooner = turns.spread([theirs / ours for ours, theirs in zip(seconds[product], seconds[rival], strict=True)])
    medians = [f"{turns.spread(values).median:.1f} s" for values in seconds.values()]
    return [f"{tokens[product]:,} / {tokens[rival]:,}", *medians, str(sooner)]
