"""The forms in which `LLM` and `Client` take prompts, conversations and their parameters."""

import numbers
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

from quantmesh_gateway.text.conversation import Conversation, Message
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.validation import suggest

T = TypeVar("T")

# Text, token ids, or vLLM's {"prompt": text} and {"prompt_token_ids": ids}.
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
    many = list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping) else [prompts]
    return [token_ids(many)] if many and isinstance(many[0], numbers.Integral) else [_prompt(each) for each in many]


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


def list_conversations(messages: Any, options: ChatOptions) -> list[Conversation]:
    for name in options.keys() - ChatOptions.__optional_keys__:
        raise InvalidArgumentError(f"chat has no option {name!r}; {suggest(name, ChatOptions.__optional_keys__)}")
    many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    return [Conversation(each, **options) for each in (messages if many else [messages])]


def for_stream(given: Sequence[T], params: Params) -> tuple[T, dict[str, Any]]:
    """Pairs a stream's input with its sampling fields."""
    if len(given) != 1:
        raise InvalidArgumentError("a stream takes one prompt or conversation; open a stream for each")
    [(one, fields)] = with_params(given, params)
    if fields.get("prompt_logprobs") is not None:
        raise invalid("prompt_logprobs", "it is not supported in a stream")
    return one, fields


def with_params(requests: Sequence[T], params: Params) -> list[tuple[T, dict[str, Any]]]:
    """Pairs each input with its sampling fields.

    As in vLLM, the model's own defaults count only where there is no `SamplingParams` at all.
    """
    if params is None:
        return [(request, {"max_tokens": SamplingParams().max_tokens}) for request in requests]
    each = params if isinstance(params, Sequence) else [params] * len(requests)
    if len(each) != len(requests) or not all(isinstance(one, SamplingParams) for one in each):
        raise InvalidArgumentError(
            f"sampling_params: give one SamplingParams, or one for each of {len(requests)} prompts"
        )
    return [(request, one.model_dump()) for request, one in zip(requests, each, strict=True)]
