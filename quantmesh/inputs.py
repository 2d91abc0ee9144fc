"""The forms in which `LLM` and `Client` take prompts, conversations and their parameters."""

import numbers
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from quantmesh_gateway.text.conversation import Conversation, Message
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.validation import suggest

# Text, token ids, or vLLM's {"prompt": text} and {"prompt_token_ids": ids}, which may have a "cache_salt".
PromptInput = str | Sequence[int] | Mapping[str, Any]
Prompts = PromptInput | Sequence[PromptInput]
Conversations = Sequence[Message] | Sequence[Sequence[Message]]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class LoRARequest:
    """Names a LoRA adapter, as in vLLM. It is loaded when it is first used; another id loads its files again."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]  # a PEFT folder, a GGUF file or a Hub id


Adapters = LoRARequest | Sequence[LoRARequest | None] | None


@dataclass(frozen=True)
class Asked:
    """One prompt or conversation of a call, with what goes with it."""

    input: str | list[int] | Conversation
    sampling: dict[str, Any]
    cache_salt: str

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.get("prompt_logprobs") is not None


class ChatOptions(TypedDict, total=False):
    """As in the OpenAI API and vLLM."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    reasoning_effort: str | None


def token_ids(values: Any) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise InvalidArgumentError(f"token ids are a list of whole numbers, not {values!r:.80}") from None


def list_prompts(prompts: Any) -> list[str | list[int]]:
    return [_prompt(each) for each in _each_prompt(prompts)]


def _each_prompt(prompts: Any) -> list[Any]:
    many = list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping) else [prompts]
    return [many] if many and isinstance(many[0], numbers.Integral) else many


def _prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, Mapping):
        for name in ("multi_modal_data", "prompt_embeds"):
            if prompt.get(name) is not None:
                raise invalid(name, "it is not supported; give text or token ids")
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt", prompt))
    return prompt if isinstance(prompt, str) else token_ids(prompt)


def list_pairs(queries: Any, documents: Any) -> tuple[list[str], list[str]]:
    """Gives a query for each document, and the documents."""
    firsts, seconds = (list(each) if isinstance(each, list | tuple) else [each] for each in (queries, documents))
    if len(firsts) not in (1, len(seconds)) or not all(isinstance(each, str) for each in (*firsts, *seconds)):
        raise InvalidArgumentError("score takes texts: one query, or one for each document")
    return firsts * len(seconds) if len(firsts) == 1 else firsts, seconds


def generate_requests(prompts: Any, params: Params, cache_salt: str | None) -> list[Asked]:
    """Makes a request for each prompt."""
    given = _each_prompt(prompts)
    return [
        Asked(_prompt(prompt), fields, _cache_salt(cache_salt, prompt))
        for prompt, fields in zip(given, _sampling_fields(params, len(given)), strict=True)
    ]


def chat_requests(messages: Any, params: Params, cache_salt: str | None, options: ChatOptions) -> list[Asked]:
    """Makes a request for each conversation."""
    for name in options.keys() - ChatOptions.__optional_keys__:
        raise InvalidArgumentError(f"chat has no option {name!r}; {suggest(name, ChatOptions.__optional_keys__)}")
    many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    given = messages if many else [messages]
    return [
        Asked(Conversation(each, **options), fields, _cache_salt(cache_salt))
        for each, fields in zip(given, _sampling_fields(params, len(given)), strict=True)
    ]


def for_stream(requests: Sequence[Asked]) -> Asked:
    if len(requests) != 1:
        raise InvalidArgumentError("a stream takes one prompt or conversation; open a stream for each")
    if requests[0].scores_prompt:
        raise invalid("prompt_logprobs", "it is not supported in a stream")
    return requests[0]


def _cache_salt(of_call: Any, prompt: Any = None) -> str:
    of_prompt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    if not isinstance(of_call, str | None) or not isinstance(of_prompt, str | None):
        raise invalid("cache_salt", "give a string")
    if of_call and of_prompt and of_call != of_prompt:
        raise invalid("cache_salt", "a prompt has another one than the call; give one of them")
    return of_call or of_prompt or ""


def _sampling_fields(params: Params, count: int) -> list[dict[str, Any]]:
    """Gives the sampling fields of each of `count` requests.

    As in vLLM, the model's own defaults count only where there is no `SamplingParams` at all.
    """
    if params is None:
        return [{"max_tokens": SamplingParams().max_tokens}] * count
    each = params if isinstance(params, Sequence) else [params] * count
    if len(each) != count or not all(isinstance(one, SamplingParams) for one in each):
        raise InvalidArgumentError(f"sampling_params: give one SamplingParams, or one for each of {count} prompts")
    return [one.model_dump() for one in each]
