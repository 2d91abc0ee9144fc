"""vLLM in the native engine's place."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantmesh_infer.engine.cache.sizing import Claim
from quantmesh_infer.engine.interface import Announce, Capabilities, Result
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.engine.sampling.logits_processor import MIN_LOGPROB
from quantmesh_infer.engine.vllm_settings import start_vllm
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import InternalError, InvalidArgumentError
from quantmesh_protos.failures import failed
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.inference_pb2 import Logprob, TokenLogprobs
from quantmesh_protos.v1.worker_pb2 import Load, Output, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher

# These sampling parameters have the same name and meaning in vLLM.
_SAME_PARAMS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "logit_bias",
    "logprobs",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


@dataclass
class _Request:
    id: Hashable
    group: RequestGroup
    submit: Submit
    has_output: bool = False


class VllmEngine:
    """An `Engine` over vLLM's own, which schedules, samples and sizes its KV cache by itself."""

    capabilities = Capabilities()
    claim: Claim | None = None
    touched_pages = 0

    def __init__(self, entry: Entry, options: ModelOptions) -> None:
        self._engine = start_vllm(entry, options)
        import vllm

        self.kernels = f"vLLM {vllm.__version__}"
        self.notices: list[str] = []
        self.vocab_size: int = self._engine.model_config.get_vocab_size()
        self.max_model_len: int = self._engine.model_config.max_model_len
        self._scheduler = self._engine.engine_core.engine_core.scheduler
        # vLLM's request ids are strings, so each request gets a name from this counter.
        self._counter = itertools.count()
        self._names: dict[Hashable, str] = {}
        self._requests: dict[str, _Request] = {}
        self._unannounced: list[str] = []

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def close(self) -> None:
        """Does nothing: vLLM gives its memory back when its engine is collected."""

    def share_cores(self, ranks: int) -> None:
        """Does nothing, since vLLM fixes its threads when it starts."""

    def take_progress(self) -> bool:
        """Reports none, since nothing can be seen within one of vLLM's steps."""
        return False

    def load(self) -> Load:
        running, waiting = self._scheduler.get_request_counts()
        total_pages = self._engine.vllm_config.cache_config.num_gpu_blocks
        used_pages = round(self._scheduler.get_kv_cache_usage() * total_pages)
        return Load(running=running, waiting=waiting, used_pages=used_pages, total_pages=total_pages)

    def add(
        self, request_id: Hashable, group: RequestGroup, submit: Submit, matcher: "LLMatcher | None" = None
    ) -> None:
        """Queues a request. vLLM makes a matcher of its own from the grammar."""
        if request_id in self._names:
            raise InvalidArgumentError(f"the request id {submit.id} is in use")
        tokens, max_length = group.check_output(submit, self.max_model_len)
        name = str(next(self._counter))
        prompt = {"type": "token", "prompt_token_ids": list(tokens)}
        if group.salt:
            prompt["cache_salt"] = group.salt.hex()
        try:
            params = _sampling_params(group, submit, max_length - len(tokens))
            internal_id = self._engine.add_request(name, prompt, params, priority=group.priority)
        except Exception as error:
            # vLLM's errors for a bad request have no common class.
            raise InvalidArgumentError(f"vLLM refuses the request: {error!s:.300}") from None
        self._names[request_id] = name
        self._requests[name] = _Request(request_id, group, submit)
        self._unannounced.append(name)
        if group.grammar and submit.resumed_token_ids:
            self._resume_grammar(internal_id, submit.resumed_token_ids)

    def abort(self, request_id: Hashable) -> None:
        if name := self._names.pop(request_id, None):
            del self._requests[name]
            self._engine.abort_request([name])

    def step(self, announce: Announce = lambda *_: None) -> list[Result]:
        """Runs vLLM's step. It cannot give a quarantined request a step to itself, but announces it as if it did."""
        while self._unannounced:
            if request := self._requests.get(self._unannounced.pop()):
                announce(request.id, request.submit.quarantined)
        results = []
        for reply in self._engine.step():
            if request := self._requests.get(reply.request_id):
                results += [Result(request.id, output) for output in _read_outputs(reply, request)]
                if reply.finished:
                    self.abort(request.id)
        return results

    def _resume_grammar(self, internal_id: str, resumed: Sequence[int]) -> None:
        """Feeds the output from before a failover to the grammar, since vLLM takes it for a part of the prompt."""
        grammar = self._scheduler.requests[internal_id].structured_output_request._grammar
        if isinstance(grammar, Future):
            grammar = grammar.result()
        if not grammar.accept_tokens(internal_id, list(resumed)):
            raise InvalidArgumentError("the output so far does not follow the request's schema")


def _sampling_params(group: RequestGroup, submit: Submit, max_tokens: int) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    params = group.params
    resumed_count = len(submit.resumed_token_ids)
    return SamplingParams(
        **{name: getattr(params, name) for name in _SAME_PARAMS},
        seed=submit.seed,
        max_tokens=max_tokens,
        min_tokens=min(max(0, params.min_tokens - resumed_count), max_tokens),
        prompt_logprobs=None if resumed_count else params.prompt_logprobs,
        stop_token_ids=list(group.end_token_ids),
        structured_outputs=StructuredOutputsParams(grammar=group.grammar) if group.grammar else None,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def _read_outputs(reply: Any, request: _Request) -> list[Output]:
    """Turns vLLM's `RequestOutput` for one step into an `Output` for each token."""
    params = request.group.params
    [completion] = reply.outputs
    outputs = [Output(token_id=token) for token in completion.token_ids]
    for output, choices in zip(outputs, completion.logprobs or (), strict=False):
        output.logprobs.CopyFrom(_logprobs_message(choices, output.token_id, params.logprobs or 0))
    if outputs and not request.has_output:
        request.has_output = True
        outputs[0].cached_tokens = reply.num_cached_tokens or 0
        # The prompt's first token has no score.
        scored_tokens = request.group.tokens_of(request.submit)[1:]
        for token, choices in zip(scored_tokens, (reply.prompt_logprobs or ())[1:], strict=False):
            outputs[0].prompt_logprobs.append(_logprobs_message(choices, token, params.prompt_logprobs or 0))
    if reply.finished and outputs and completion.finish_reason in ("stop", "length"):
        outputs[-1].finish_reason = completion.finish_reason
    elif reply.finished:
        outputs.append(failed(InternalError(f"vLLM ended the request: {completion.finish_reason}")))
    return outputs


def _logprobs_message(choices: Mapping[int, Any], chosen_token: int, top_count: int) -> TokenLogprobs:
    def describe(token: int) -> Logprob:
        return Logprob(token_id=token, logprob=max(choices[token].logprob, MIN_LOGPROB), rank=choices[token].rank)

    top_tokens = sorted(choices, key=lambda token: choices[token].rank)[:top_count]
    return TokenLogprobs(chosen=describe(chosen_token), top=map(describe, top_tokens))
