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

# A prompt is text, token ids, or vLLM's {"prompt": text} or {"prompt_token_ids": ids}, which may have a "cache_salt".
PromptInput = str | Sequence[int] | Mapping[str, Any]
Prompts = PromptInput | Sequence[PromptInput]
Conversations = Sequence[Message] | Sequence[Sequence[Message]]
Priority = int | Sequence[int] | None
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class LoRARequest:
    """Names a LoRA adapter, as in vLLM. It is loaded when it is first used; another id loads its files again."""

    lora_name: str
    lora_int_id: int
    # This is a PEFT folder, a GGUF file or a Hub id.
    lora_path: str | os.PathLike[str]


Adapters = LoRARequest | Sequence[LoRARequest | None] | None


@dataclass(frozen=True)
class PromptRequest:
    """One prompt or conversation of a call, with its sampling fields, its cache salt and its priority."""

    input: str | list[int] | Conversation
    sampling: dict[str, Any]
    cache_salt: str
    priority: int = 0

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.get("prompt_logprobs") is not None


class ChatOptions(TypedDict, total=False):
    """The keyword arguments of `chat`, which mean what they do in the OpenAI API and in vLLM."""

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
    """Turns one prompt or many into a list of texts and lists of token ids."""
    return [_text_or_ids(prompt) for prompt in _as_list(prompts)]


def _as_list(prompts: Any) -> list[Any]:
    is_sequence = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
    items = list(prompts) if is_sequence else [prompts]
    is_token_ids = bool(items) and isinstance(items[0], numbers.Integral)
    return [items] if is_token_ids else items


def _text_or_ids(prompt: Any) -> str | list[int]:
    if isinstance(prompt, Mapping):
        for name in ("multi_modal_data", "prompt_embeds"):
            if prompt.get(name) is not None:
                raise invalid(name, "it is not supported; give text or token ids, and give images to chat")
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt", prompt))
    return prompt if isinstance(prompt, str) else token_ids(prompt)


def list_pairs(queries: Any, documents: Any) -> tuple[list[str], list[str]]:
    """Returns the queries and the documents as lists of equal length. A single query is repeated."""
    queries = list(queries) if isinstance(queries, list | tuple) else [queries]
    documents = list(documents) if isinstance(documents, list | tuple) else [documents]
    repeated = queries * len(documents) if len(queries) == 1 else queries
    if len(repeated) != len(documents) or not all(isinstance(text, str) for text in (*queries, *documents)):
        raise InvalidArgumentError("score takes texts: one query, or one for each document")
    return repeated, documents


def generate_requests(
    prompts: Any, params: Params, cache_salt: str | None, priority: Priority = None
) -> list[PromptRequest]:
    """Makes a request for each prompt."""
    given = _as_list(prompts)
    settings = zip(_sampling_fields(params, len(given)), priorities(priority, len(given)), strict=True)
    return [
        PromptRequest(_text_or_ids(prompt), fields, _cache_salt(cache_salt, prompt), level)
        for prompt, (fields, level) in zip(given, settings, strict=True)
    ]


def chat_requests(
    messages: Any, params: Params, cache_salt: str | None, options: ChatOptions, priority: Priority = None
) -> list[PromptRequest]:
    """Makes a request for each conversation."""
    for name in options.keys() - ChatOptions.__optional_keys__:
        raise InvalidArgumentError(f"chat has no option {name!r}; {suggest(name, ChatOptions.__optional_keys__)}")
    is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    given = messages if is_batch else [messages]
    settings = zip(_sampling_fields(params, len(given)), priorities(priority, len(given)), strict=True)
    return [
        PromptRequest(Conversation(conversation, **options), fields, _cache_salt(cache_salt), level)
        for conversation, (fields, level) in zip(given, settings, strict=True)
    ]


def priorities(priority: Priority, count: int) -> list[int]:
    """Gives the priority of each of `count` requests."""
    levels = list(priority) if isinstance(priority, Sequence) else [priority or 0] * count
    if len(levels) != count or not all(isinstance(level, int) and -(2**63) <= level < 2**63 for level in levels):
        raise invalid("priority", f"give a whole number, or one for each of {count} prompts")
    return levels


def for_stream(requests: Sequence[PromptRequest]) -> PromptRequest:
    """Returns the only request of a call, if it can be streamed."""
    if len(requests) != 1:
        raise InvalidArgumentError("a stream takes one prompt or conversation; open a stream for each")
    if requests[0].scores_prompt:
        raise invalid("prompt_logprobs", "it is not supported in a stream")
    return requests[0]


def _cache_salt(call_salt: Any, prompt: Any = None) -> str:
    prompt_salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    if not isinstance(call_salt, str | None) or not isinstance(prompt_salt, str | None):
        raise invalid("cache_salt", "give a string")
    if call_salt and prompt_salt and call_salt != prompt_salt:
        raise invalid("cache_salt", "a prompt has another one than the call; give one of them")
    return call_salt or prompt_salt or ""


def _sampling_fields(params: Params, count: int) -> list[dict[str, Any]]:
    """Gives the sampling fields of each of `count` requests.

    As in vLLM, the model's own defaults count only where there is no `SamplingParams` at all.
    """
    if params is None:
        return [{"max_tokens": SamplingParams().max_tokens}] * count
    per_request = params if isinstance(params, Sequence) else [params] * count
    if len(per_request) != count or not all(isinstance(sampling, SamplingParams) for sampling in per_request):
        raise InvalidArgumentError(f"sampling_params: give one SamplingParams, or one for each of {count} prompts")
    return [sampling.model_dump() for sampling in per_request]
