"""`quantmesh bench`: measures a server, and prints each rate as it is known."""

import json
import sys
from dataclasses import asdict

from quantmesh.bench import rates
from quantmesh.bench.endpoint import Endpoint


def bench(endpoint: Endpoint, load: rates.Load, as_json: bool) -> None:
    if not endpoint.ignores_eos:
        print("Note: the server refuses ignore_eos, so its replies may be shorter than asked", file=sys.stderr)
    if as_json:
        found = {name: asdict(rates.measure(endpoint, load, name)) for name in rates.CASES}
        print(json.dumps({"model": endpoint.model, **asdict(load), **found}, indent=2))
        return
    titles = {
        "decode": f"Decode, {load.output_len:,} tokens",
        "prefill": f"Prefill, {load.input_len:,} tokens",
        "concurrent": f"{load.max_concurrency:,} clients at once",
    }
    print(f"{endpoint.model!r}, in tokens per second: the median of {load.rounds} rounds, and their range", flush=True)
    for name, title in titles.items():
        rate = rates.measure(endpoint, load, name)
        print(f"  {title:22}{rate.median:10,.1f}   ({rate.low:,.1f} to {rate.high:,.1f})", flush=True)
