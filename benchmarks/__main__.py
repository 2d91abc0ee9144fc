"""Measures the CPU engine beside its peers, and rewrites the tables and the chart in the docs."""

import argparse
import dataclasses
import shutil
from pathlib import Path

from benchmarks import (
    batch,
    behaviour,
    images,
    interfaces,
    kernels,
    nodes,
    ollama,
    page,
    prefix_cache,
    prose,
    serving,
    speculation,
    steps,
    team,
)

PARTS = {
    "files": serving.files,
    "long-prompt": serving.long_prompt,
    "prose": prose.compare,
    "restore": prefix_cache.restore,
    "prefix-cost": prefix_cache.cost,
    "agents": prefix_cache.agents,
    "batch": batch.compare,
    "images": images.first_token,
    "steps": steps.curve,
    "speculation": speculation.compare,
    "cores": steps.many_cores,
    "others": serving.others,
    "families": serving.by_family,
    "types": serving.types,
    "ollama": ollama.compare,
    "vllm": serving.vllm,
    "behaviour": behaviour.behaviour,
    "interfaces": interfaces.compare,
    "team": team.measure,
    "kernels": kernels.datasheet,
}
# These need root, so they run only when they are named.
PARTS_AS_ROOT = {"pipeline": nodes.pipeline, "capacity": nodes.capacity, "paged": nodes.paged}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="measure this .gguf file alone, and only print the result")
    can_run = {"vllm": serving.vllm_is_fast(), "ollama": bool(shutil.which("ollama"))}
    usual = [part for part in PARTS if can_run.get(part, True)]
    parser.add_argument("--parts", nargs="+", choices=PARTS | PARTS_AS_ROOT, default=usual)
    parser.add_argument("--types", nargs="+", help="measure these GGUF types alone, and only print the result")
    parser.add_argument("--families", nargs="+", help="do the same for these GGUF architectures")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    plan = serving.Plan(arguments.threads, arguments.rounds)
    if arguments.model:
        print(serving.one_file(arguments.model, plan))
    elif arguments.types:
        print(serving.types(dataclasses.replace(plan, types=arguments.types)))
    elif arguments.families:
        print(serving.by_family(dataclasses.replace(plan, families=arguments.families)))
    else:
        for part in arguments.parts:
            print(text := (PARTS | PARTS_AS_ROOT)[part](plan), flush=True)
            page.fill(part, text)


if __name__ == "__main__":
    main()
