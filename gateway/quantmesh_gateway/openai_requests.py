"""The bodies of OpenAI's requests."""

from typing import Any

from pydantic import BaseModel, ConfigDict, StrictInt

from quantmesh_gateway.codec import Codec, Prompt
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.sampling import SamplingParams

# Parameters of OpenAI and vLLM that would change the answer, each with the values that ask for nothing.
# Any other unknown field is ignored.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "logit_bias": ({},),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "truncate_prompt_tokens": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None

    def sampling(self) -> SamplingParams:
        for name, value in (self.model_extra or {}).items():
            asks_for_chosen_logprob = name == "logprobs" and value is not False  # 0 is a request, unlike false
            if (
                name in _UNSUPPORTED
                and value is not None
                and (value not in _UNSUPPORTED[name] or asks_for_chosen_logprob)
            ):
                raise InvalidArgumentError(f"{name} is not supported; leave it out")
        given = self.model_dump(include=set(SamplingParams.model_fields), exclude_none=True)
        given["max_tokens"] = self.output_limit()
        return SamplingParams(**given)

    def output_limit(self) -> int | None:
        return self.max_tokens


class CompletionRequest(GenerationRequest):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int | None = 16

    def make_prompt(self, codec: Codec) -> Prompt:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise InvalidArgumentError("prompt: a batch of prompts is not supported; send one in each request")
            [prompt] = prompt
        return codec.completion_prompt(prompt)


class ChatRequest(GenerationRequest):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None

    def make_prompt(self, codec: Codec) -> Prompt:
        return codec.chat_prompt(self.messages)

    def output_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
