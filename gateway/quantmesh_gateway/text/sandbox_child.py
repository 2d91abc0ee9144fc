"""The child process of `sandbox.py`.

    python -m quantmesh_gateway.text.sandbox_child MEMORY_BYTES

It receives `[seconds, job, *arguments]` as JSON, and replies with `[problem, result]`. A job refuses its input by
raising `ValueError`. Any other exception ends the process, as going over a limit does.
"""

import importlib
import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from quantmesh_gateway.text.prompts import jinja
from quantmesh_protos.runtime.child_process import ParentConnection

# Every thread of a worker has a larger stack, so a grammar that compiles here compiles there.
_STACK_BYTES = 1 << 20
_CACHE_BYTES = 8 << 20
_MAX_PROBLEM_LENGTH = 1000
# These modules are imported when they are first needed, since most children only ever render templates.
_MODULE_OF_GRAMMAR_JOB = {
    "check_rule": "quantmesh_gateway.text.json_grammar.schemas",
    "check_size": "quantmesh_gateway.text.json_grammar.schemas",
    "schema_rule": "quantmesh_gateway.text.json_grammar.schemas",
    "grammar_rule": "quantmesh_gateway.text.json_grammar.schemas",
    "parameter_rules": "quantmesh_gateway.text.grammars.parameters",
}


def main(memory_bytes: int) -> None:
    _lower_limit(resource.RLIMIT_AS, memory_bytes)
    _lower_limit(resource.RLIMIT_CORE, 0)
    # By default this signal ends the process, even while it is inside native code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)

    # An agent sends the same tools on every turn, so the replies to grammar jobs are cached.
    cache: dict[bytes, bytes] = {}
    cached_bytes = 0
    parent = ParentConnection()
    for request in parent:
        if request in cache:
            parent.send(cache[request])
            continue
        seconds, job, *arguments = json.loads(request)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        reply = _reply_to(job, arguments)
        parent.send(reply)
        if cached_bytes > _CACHE_BYTES:
            cache.clear()
            cached_bytes = 0
        # A template may read the clock, so its text is never cached.
        if job != "render":
            cache[request] = reply
            cached_bytes += len(request) + len(reply)


def _lower_limit(kind: int, limit: int) -> None:
    _, hard_limit = resource.getrlimit(kind)
    if hard_limit != resource.RLIM_INFINITY:
        limit = min(limit, hard_limit)
    resource.setrlimit(kind, (limit, hard_limit))


def _reply_to(job: str, arguments: list[Any]) -> bytes:
    try:
        result = jinja.render(*arguments) if job == "render" else _run_on_small_stack(job, arguments)
        return json.dumps([None, result]).encode()
    except ValueError as error:
        return json.dumps([str(error)[:_MAX_PROBLEM_LENGTH], None]).encode()


def _run_on_small_stack(job: str, arguments: list[Any]) -> Any:
    function = getattr(importlib.import_module(_MODULE_OF_GRAMMAR_JOB[job]), job)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


if __name__ == "__main__":
    main(int(sys.argv[1]))
