"""vLLM in the native engine's place. Its scheduler runs in this process, so a killed worker leaves nothing behind."""

import dataclasses
import itertools
import os
from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from quantmesh_infer.engine.cache.sizing import Claim
from quantmesh_infer.engine.interface import Announce, Capabilities, Result
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.engine.sampling.logits_processor import LEAST_LOGPROB
from quantmesh_infer.model.decoder import rope_switches
from quantmesh_protos import limits
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import InternalError, InvalidArgumentError, QuantmeshError, invalid
from quantmesh_protos.failures import failed
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.inference_pb2 import Logprob, TokenLogprobs
from quantmesh_protos.v1.worker_pb2 import Load, Output, Submit
from quantmesh_protos.validation import suggest

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Left alone, vLLM reports its use, and finds its address by a route to a public host.
_QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has threads
}
_SAME_OPTIONS = {"dtype", "tensor_parallel_size", "trust_remote_code", "max_num_seqs", "kv_cache_memory_bytes"}
_SAME_PARAMS = {"temperature", "top_p", "top_k", "min_p", "logit_bias", "logprobs"}
_SAME_PARAMS |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}


def _context_length(entry: Entry, options: ModelOptions) -> int:
    """vLLM takes LongRoPE's long factors for every sequence if its context is long, which is wrong for short ones."""
    switches = rope_switches(entry.manifest.spec)
    if not switches:
        return options.max_model_len or -1  # That is as much as fits.
    if (options.max_model_len or 0) > switches[0]:
        reason = f"beyond {switches[0]}, vLLM gives short prompts LongRoPE's long factors"
        raise invalid("max_model_len", f"{reason}; lower it, or give --engine native")
    return options.max_model_len or switches[0]


def engine_arguments(entry: Entry, options: ModelOptions) -> dict[str, Any]:
    arguments = options.model_dump(include=_SAME_OPTIONS) | {
        "max_model_len": _context_length(entry, options),
        "gpu_memory_utilization": options.gpu_memory_utilization,
        "distributed_executor_backend": "uni" if options.tensor_parallel_size == 1 else "mp",
        "structured_outputs_config": {"backend": "guidance"},
        "generation_config": "vllm",  # the gateway has applied the model's
        "max_logprobs": limits.LOGPROBS,
        "disable_log_stats": True,
    }
    if options.kv_cache_dtype != "auto":
        arguments["kv_cache_dtype"] = options.kv_cache_dtype
    if not options.enable_prefix_caching:
        arguments["enable_prefix_caching"] = False
    if entry.manifest.passed_through:
        arguments |= options.model_dump(include={"model", "revision", "tokenizer", "quantization", "load_format"})
        arguments["model"] = os.path.expanduser(options.model)
    else:
        arguments |= {"model": str(entry.path), "load_format": "quantmesh"}
    return arguments | (options.engine_kwargs or {})


def _start(entry: Entry, options: ModelOptions) -> Any:
    threads = {"OMP_NUM_THREADS": str(options.threads)} if options.threads else {}
    os.environ.update({**_QUIET, **os.environ, **threads, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    from vllm import EngineArgs, LLMEngine
    from vllm.config import StructuredOutputsConfig
    from vllm.platforms import current_platform

    if current_platform.device_type != options.device:
        own = f"runs on {current_platform.device_type}" if current_platform.device_type else "finds no GPU"
        raise invalid("engine", f"this build of vLLM {own}, and the device is {options.device}; try --engine native")
    arguments, known = engine_arguments(entry, options), {field.name for field in dataclasses.fields(EngineArgs)}
    for name in arguments.keys() - known:
        raise invalid("engine_kwargs", f"vLLM has no argument {name!r}; {suggest(name, known)}")
    try:
        arguments["structured_outputs_config"] = StructuredOutputsConfig(**arguments["structured_outputs_config"])
        return LLMEngine.from_engine_args(EngineArgs(**arguments))
    except Exception as error:  # it raises many kinds, and another attempt would end the same way
        raise QuantmeshError(f"vLLM cannot start {options.model}: {error!s:.1000}") from error


class VllmEngine:
    """An `Engine` over vLLM's own, which schedules, samples and sizes its KV cache by itself."""

    capabilities = Capabilities()
    claim: Claim | None = None
    touched_pages = 0

    def __init__(self, entry: Entry, options: ModelOptions) -> None:
        self._engine = _start(entry, options)
        import vllm

        self.kernels = f"vLLM {vllm.__version__}"
        self.notices: list[str] = []
        self.vocab_size: int = self._engine.model_config.get_vocab_size()
        self.max_model_len: int = self._engine.model_config.max_model_len
        self._scheduler = self._engine.engine_core.engine_core.scheduler
        self._counter = itertools.count()
        self._names: dict[Hashable, str] = {}
        self._requests: dict[str, tuple[Hashable, RequestGroup, Submit]] = {}
        self._fresh: set[str] = set()  # that have no token yet
        self._unannounced: list[str] = []

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def close(self) -> None:
        """Does nothing: vLLM gives its memory back when its engine is collected."""

    def share_cores(self, ranks: int) -> None:
        """Does nothing, since vLLM settles its threads when it starts."""

    def take_progress(self) -> bool:
        """Reports none, since nothing can be seen within one of vLLM's steps."""
        return False

    def add(
        self, request_id: Hashable, shared: RequestGroup, submit: Submit, matcher: "LLMatcher | None" = None
    ) -> None:
        """Queues a request. vLLM makes a matcher of its own from the grammar."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        if request_id in self._names:
            raise InvalidArgumentError(f"the request id {submit.id} is in use")
        tokens, limit = shared.check_output(submit, self.max_model_len)
        name, params, resumed = str(next(self._counter)), shared.params, list(submit.resumed_token_ids)
        try:
            theirs = SamplingParams(
                **{key: getattr(params, key) for key in _SAME_PARAMS},
                seed=submit.seed,
                max_tokens=limit - len(tokens),
                min_tokens=min(max(0, params.min_tokens - len(resumed)), limit - len(tokens)),
                prompt_logprobs=None if resumed else params.prompt_logprobs,
                stop_token_ids=list(shared.end_token_ids),
                structured_outputs=StructuredOutputsParams(grammar=shared.grammar) if shared.grammar else None,
                ignore_eos=True,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
            )
            salted = {"cache_salt": shared.salt.hex()} if shared.salt else {}
            inner = self._engine.add_request(name, {"type": "token", "prompt_token_ids": list(tokens)} | salted, theirs)
        except Exception as error:  # its errors for a bad request have no common class
            raise InvalidArgumentError(f"vLLM refuses the request: {error!s:.300}") from None
        self._names[request_id], self._requests[name] = name, (request_id, shared, submit)
        self._fresh.add(name)
        self._unannounced.append(name)
        if shared.grammar and resumed:  # vLLM takes the earlier output for a part of the prompt
            grammar = self._scheduler.requests[inner].structured_output_request._grammar
            grammar = grammar.result() if isinstance(grammar, Future) else grammar
            if not grammar.accept_tokens(inner, resumed):
                raise InvalidArgumentError("the output so far does not follow the request's schema")

    def abort(self, request_id: Hashable) -> None:
        if name := self._names.pop(request_id, None):
            del self._requests[name]
            self._fresh.discard(name)
            self._engine.abort_request([name])

    def step(self, announce: Announce = lambda *_: None) -> list[Result]:
        """Runs vLLM's step. A quarantined request gets no step to itself here, but is announced as if it did."""
        while self._unannounced:
            if (name := self._unannounced.pop()) in self._requests:
                request_id, _, submit = self._requests[name]
                announce(request_id, submit.quarantined)
        results = []
        for reply in self._engine.step():
            if reply.request_id in self._requests:
                request_id, shared, submit = self._requests[reply.request_id]
                results += [Result(request_id, output) for output in self._read(reply, shared, submit)]
                if reply.finished:
                    self.abort(request_id)
        return results

    def _read(self, reply: Any, shared: RequestGroup, submit: Submit) -> list[Output]:
        [own] = reply.outputs
        outputs = [Output(token_id=token) for token in own.token_ids]
        for output, choices in zip(outputs, own.logprobs or (), strict=False):
            output.logprobs.CopyFrom(_score(choices, output.token_id, shared.params.logprobs or 0))
        if outputs and reply.request_id in self._fresh:
            self._fresh.remove(reply.request_id)
            outputs[0].cached_tokens = reply.num_cached_tokens or 0
            for token, choices in zip(shared.tokens_of(submit)[1:], (reply.prompt_logprobs or ())[1:], strict=False):
                outputs[0].prompt_logprobs.append(_score(choices, token, shared.params.prompt_logprobs or 0))
        if reply.finished and outputs and own.finish_reason in ("stop", "length"):
            outputs[-1].finish_reason = own.finish_reason
        elif reply.finished:
            outputs.append(failed(InternalError(f"vLLM ended the request: {own.finish_reason}")))
        return outputs

    def load(self) -> Load:
        running, waiting = self._scheduler.get_request_counts()
        pages = self._engine.vllm_config.cache_config.num_gpu_blocks
        used = round(self._scheduler.get_kv_cache_usage() * pages)
        return Load(running=running, waiting=waiting, used_pages=used, total_pages=pages)


def _score(choices: Mapping[int, Any], token: int, count: int) -> TokenLogprobs:
    def describe(token: int) -> Logprob:
        return Logprob(token_id=token, logprob=max(choices[token].logprob, LEAST_LOGPROB), rank=choices[token].rank)

    top = sorted(choices, key=lambda each: choices[each].rank)[:count]
    return TokenLogprobs(chosen=describe(token), top=map(describe, top))
