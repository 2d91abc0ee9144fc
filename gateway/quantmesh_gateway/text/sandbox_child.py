"""Does the sandbox's jobs: a line of JSON in, `[seconds, job, *arguments]`, and a line out, `[problem, result]`.

python -m quantmesh_gateway.text.sandbox_child BYTES
"""

import functools
import importlib
import json
import resource
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from quantmesh_gateway.text.prompts import jinja

_STACK_BYTES = 1 << 20  # less than any thread of a worker has, so what compiles here compiles there
_KEPT_BYTES = 8 << 20


def _on_small_stack(module: str, name: str, *arguments: Any) -> Any:
    job = getattr(importlib.import_module(f"quantmesh_gateway.text.{module}"), name)  # most children only ever render
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(job, *arguments).result()


_JOBS: dict[str, Callable[..., Any]] = {
    "render": jinja.render,
    "check_rule": functools.partial(_on_small_stack, "json_grammar.schemas", "check_rule"),
    "check_size": functools.partial(_on_small_stack, "json_grammar.schemas", "check_size"),
    "schema_rule": functools.partial(_on_small_stack, "json_grammar.schemas", "schema_rule"),
    "grammar_rule": functools.partial(_on_small_stack, "json_grammar.schemas", "grammar_rule"),
    "parameter_rules": functools.partial(_on_small_stack, "grammars.parameters", "parameter_rules"),
}


def main(memory: int) -> None:
    for kind, most in ((resource.RLIMIT_AS, memory), (resource.RLIMIT_CORE, 0)):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    kept: dict[bytes, str] = {}  # An agent sends the same tools on every turn.
    kept_bytes = 0
    for line in sys.stdin.buffer:
        if line in kept:
            print(kept[line], flush=True)
            continue
        seconds, job, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even inside native code
        try:
            reply = json.dumps([None, _JOBS[job](*arguments)])
        except ValueError as error:
            reply = json.dumps([str(error)[:1000], None])
        print(reply, flush=True)
        if kept_bytes > _KEPT_BYTES:
            kept.clear()
            kept_bytes = 0
        if job != "render":  # A template may read the clock.
            kept[line] = reply
            kept_bytes += len(line) + len(reply)


if __name__ == "__main__":
    main(int(sys.argv[1]))
