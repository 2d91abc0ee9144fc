"""quantmesh beside its peers: the same weights, the same threads, through HTTP."""

import contextlib
import random
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import families, models, page, peer, random_llama, servers, turns
from benchmarks.servers import Server
from benchmarks.turns import Case, Outcome
from quantmesh_kernels.cpu import instruction_sets
from quantmesh_loader.readers.gguf.blocks import READERS

COLUMNS = ("Decode", "Prefill, 512 tokens", f"{turns.CLIENTS} clients")
_FILES = (("1.7B", "Q4_K_M"), ("1.7B", "Q4_0"), ("1.7B", "Q8_0"), ("135M", "Q8_0"))
_DEPTH = 4096
_LONG_PROMPT = 8192


@dataclass(frozen=True)
class Plan:
    threads: int
    rounds: int
    types: Sequence[str] = ()
    families: Sequence[str] = ()


def _cases(length: int = 32) -> list[Case]:
    return [turns.decode(2 * length), turns.prefill(512), turns.clients(length)]


@contextlib.contextmanager
def _llama_servers(model: Path, plan: Plan, slots: int, context: int = 640) -> Iterator[list[Server]]:
    with contextlib.ExitStack() as stack:
        starts = (servers.llama_server(model, plan.threads, slots, repack, context) for repack in (True, False))
        yield list(map(stack.enter_context, starts))


def measure(
    model: Path, plan: Plan, cases: Sequence[Case], slots: int = turns.CLIENTS, context: int = 640
) -> list[Outcome]:
    print(model.name, flush=True)
    with servers.quantmesh(model, plan.threads) as product, _llama_servers(model, plan, slots, context) as peers:
        return [turns.compare(case, product, peers, plan.rounds) for case in cases]


def one_file(model: Path, plan: Plan) -> str:
    return page.table(("File", *COLUMNS), [(model.name, *measure(model, plan, _cases()))])


def files(plan: Plan) -> str:
    rows = {
        f"{size} {kind}": measure(peer.model_file(size, kind), plan, _cases(64 if size == "135M" else 32))
        for size, kind in _FILES
    }
    page.draw(COLUMNS, rows)
    return page.table(("SmolLM2", *COLUMNS), [(name, *outcomes) for name, outcomes in rows.items()])


def long_prompt(plan: Plan) -> str:
    history = turns.prompt(random.Random(0), _LONG_PROMPT)
    cases = [turns.prefill(_LONG_PROMPT), turns.decode(64, history)]
    with tempfile.TemporaryDirectory() as folder:
        file = random_llama.write(Path(folder) / "model.gguf", random_llama.SMOLLM3_8_LAYERS)
        outcomes = measure(file, plan, cases, 1, _LONG_PROMPT + 128)
    header = ("Shapes", f"Prefill, {_LONG_PROMPT:,} tokens", "Decode at that depth")
    return page.table(header, [("8 layers of SmolLM3-3B, Q4_K_M", *outcomes)])


def others(plan: Plan) -> str:
    history = turns.prompt(random.Random(0), _DEPTH)
    deep = [turns.decode(64, history), turns.prefill(512, history)]
    rows = [
        (f"135M Q8_0 at a depth of {_DEPTH:,}", *measure(peer.model_file("135M", "Q8_0"), plan, deep, 1, _DEPTH + 640))
    ]
    with tempfile.TemporaryDirectory() as folder:
        experts = models.random_experts(Path(folder) / "experts.gguf")
        name = f"Experts, {experts.stat().st_size / 1e9:.1f} GB of Q4_K"
        rows.append((name, *measure(experts, plan, _cases()[:2], 1)))
    return page.table(("Model", *COLUMNS[:2]), rows)


def by_family(plan: Plan) -> str:
    rows = []
    for name, shape in families.SHAPES.items():
        if plan.families and shape.architecture not in plan.families:
            continue
        with tempfile.TemporaryDirectory() as folder:
            file = families.write(shape, Path(folder) / f"{shape.architecture}.gguf")
            rows.append((name, f"{file.stat().st_size / 1e9:.1f} GB", *measure(file, plan, _cases(16))))
    return page.table(("Shape", "File", *COLUMNS), rows)


def types(plan: Plan) -> str:
    rows = []
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.quantmesh(peer.model_file("135M", "Q8_0"), plan.threads) as product,
    ):
        for kind in plan.types or [*READERS, *models.NEWER_TYPES]:
            print(kind, flush=True)
            file = models.random_dense(Path(folder) / "model.gguf", kind)
            product.replace_model(file, plan.threads)
            with _llama_servers(file, plan, 1) as peers:
                cases = turns.decode(24), turns.prefill(128)
                rows.append((kind, *(turns.compare(case, product, peers, plan.rounds) for case in cases)))
    return page.table(("Type", "Decode", "Prefill, 128 tokens"), rows)


def vllm_is_fast() -> bool:
    """Below AVX-512, vLLM has no fast int8 kernel: decode takes minutes, and the other cases far longer."""
    return "avx512" in instruction_sets()


def vllm(plan: Plan) -> str:
    cases = _cases(16) if vllm_is_fast() else _cases(16)[:1]
    with (
        servers.quantmesh(peer.smol_folder("1.7B"), plan.threads, "--quantization", "int8") as product,
        servers.vllm(models.w8a8_folder(), plan.threads) as rival,
    ):
        outcomes = [turns.compare(case, product, [rival], plan.rounds) for case in cases]
    return page.table(("SmolLM2", *COLUMNS[: len(cases)]), [("1.7B, int8 against W8A8", *outcomes)])
