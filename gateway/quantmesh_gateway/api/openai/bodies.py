"""What the bodies of all dialects share: OpenAI's sampling fields, with additions of vLLM and llama-server."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field, StrictInt

from quantmesh_gateway.api.openai.request_fields import (
    REFUSED,
    REFUSED_IN_GENERATION,
    Refusal,
    check_fields,
    check_spelling,
)
from quantmesh_gateway.api.openai.translations import translate_options
from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_gateway.text.prompts.encoder import Input
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.request_json import parse_json
from quantmesh_protos.sampling import SamplingParams

FAIL_FAST = Field(fail_fast=True)  # a million wrong items make one error, not a million
TokenIdList = Annotated[list[StrictInt], FAIL_FAST]
ObjectList = Annotated[list[Json], FAIL_FAST]
_ANY_OBJECT = {"json_object": True}


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")
    refused: ClassVar[Mapping[str, Refusal]] = REFUSED

    model: str | None = Field(default=None, description="May be left out when one model is served.")

    @classmethod
    def read(cls, data: bytes) -> Self:
        if not isinstance(values := parse_json("body", data), dict):
            raise InvalidArgumentError("the body should be a JSON object")
        cls._translate(values)
        try:
            body = cls.model_validate(values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            wrong_prompt = name == "prompt" and first["type"] != "missing"
            raise invalid(
                name, "give a string, token ids, or a list of either" if wrong_prompt else first["msg"]
            ) from None
        check_fields(body.model_extra or {}, cls.refused)
        check_spelling(values, cls.model_fields, cls.refused)
        return body

    @classmethod
    def _translate(cls, values: Json) -> None:
        """Rewrites the fields of other servers that this route honours."""

    def _agreed(self, *names: str) -> Any:
        """The value of a field that has several names, or None."""
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        first = next(iter(given), "")
        for name, value in given.items():
            if value != given[first]:
                raise invalid(name, f"it differs from {first}, which means the same; give one of them")
        return given.get(first)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    model_config = ConfigDict(extra="allow")

    definition: Json | None = Field(default=None, alias="schema", description="Left out: any object.")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: Json | None = Field(default=None, alias="schema", description="Where llama-server takes the schema.")

    def structure(self) -> Json | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema and self.json_schema.definition is not None:
            return {"json": self.json_schema.definition}
        if self.type == "json_schema" and self.definition is None:
            misplaced = self.json_schema and {"type", "properties"} & (self.json_schema.model_extra or {}).keys()
            if not self.json_schema or misplaced:
                raise invalid("response_format", "give the schema as json_schema.schema")
        return {"json": self.definition} if self.definition else _ANY_OBJECT


class SamplingBody(Body):
    """The fields that completions and chats share. `SamplingParams` checks the ranges."""

    refused = REFUSED_IN_GENERATION

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    best_of: int | None = Field(default=None, description="Only the same as n.")
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(default=None, description="In place of max_tokens.")
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = Field(default=None, description="-1: a random one.")
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json | None = Field(default=None, description="From -100 to 100, by token id.")
    stop: str | Annotated[list[str], FAIL_FAST] | None = None
    stop_token_ids: TokenIdList | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Json | None = Field(
        default=None, description="One of json, json_object, regex, choice and grammar."
    )
    cache_salt: str | None = Field(default=None, description="Only requests with the same one share cached prefixes.")
    grammar: str | None = Field(default=None, description="In GBNF or in Lark.")
    thinking_token_budget: int | None = Field(default=None, description="A thought is closed after this many tokens.")
    # The names of llama-server, and the older ones of vLLM.
    n_predict: int | None = Field(default=None, ge=-1, description="As max_tokens; -1 is no limit.")
    n_cmpl: int | None = Field(default=None, description="As n.")
    repeat_penalty: float | None = Field(default=None, description="As repetition_penalty.")
    thinking_budget_tokens: int | None = Field(default=None, description="As thinking_token_budget.")
    reasoning_budget_tokens: int | None = Field(default=None, description="As thinking_token_budget.")
    json_schema: Json | None = Field(default=None, description="As structured_outputs.json.")
    guided_json: Annotated[Json | str, Field(min_length=1)] | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: Annotated[list[str], FAIL_FAST] | None = None
    format: Literal["json", ""] | Json | None = Field(default=None, description="Ollama's: json, or a schema.")

    @classmethod
    def _translate(cls, values: Json) -> None:
        translate_options(values)

    def model_post_init(self, _: Any) -> None:
        """Puts what came under another name in the usual field."""
        self.n = self._agreed("n", "n_cmpl")
        self.repetition_penalty = self._agreed("repetition_penalty", "repeat_penalty")
        budget = self._agreed("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
        self.thinking_token_budget = None if budget == -1 else budget
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.n_predict is not None and "max_tokens" not in self.model_fields_set:
            self.max_tokens = None  # not the route's default
        if self.n_predict != -1:
            self.max_tokens = self._agreed("max_tokens", "n_predict")

    def _generation_request(
        self,
        inputs: Sequence[Input],
        add_special_tokens: bool = True,
        split_reasoning: bool | None = None,
        **overrides: Any,
    ) -> GenerationRequest:
        if self.best_of not in (None, self.n or 1):
            raise invalid("best_of", "it is not supported, unless it equals n")
        if self.stream and self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "it is not supported in a stream; use echo with logprobs")
        penalized = self.repetition_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty
        if penalized and (self.model_extra or {}).get("repeat_last_n") not in (None, -1):
            raise invalid("repeat_last_n", "it is not supported, since penalties have no window; leave it out")
        name, structure = self._structure()
        given = {key: getattr(self, key) for key in SamplingParams.model_fields.keys() - overrides} | overrides
        given["structured_outputs"] = structure
        sampling = {key: value for key, value in given.items() if value is not None}
        return GenerationRequest(inputs, sampling, add_special_tokens, name, self.cache_salt or "", split_reasoning)

    def _structure(self) -> tuple[str, Json | None]:
        """The one field that constrains the output, and its meaning as `structured_outputs`."""
        forms = {
            "structured_outputs": self.structured_outputs,
            "response_format": self.response_format and self.response_format.structure(),
            "json_schema": _ANY_OBJECT if self.json_schema == {} else self.json_schema and {"json": self.json_schema},
            "format": _ANY_OBJECT if self.format in ("json", {}) else self.format and {"json": self.format},
            "guided_json": self.guided_json is not None and {"json": self.guided_json},
            "grammar": self.grammar and {"grammar": self.grammar},
            "guided_grammar": self.guided_grammar is not None and {"grammar": self.guided_grammar},
            "guided_regex": self.guided_regex is not None and {"regex": self.guided_regex},
            "guided_choice": self.guided_choice is not None and {"choice": self.guided_choice},
        }
        given = {name: form for name, form in forms.items() if isinstance(form, dict) and form}
        if given.get("response_format") == _ANY_OBJECT and "json_schema" in given:  # llama-server takes the pair
            del given["response_format"]
        given |= self._dialect_structure()
        first, *others = given or ["structured_outputs"]
        if others:
            raise invalid(others[0], f"it cannot be combined with {first}")
        return first, given.get(first)

    def _dialect_structure(self) -> dict[str, Json]:
        """A route's own field that constrains the output, if the request has it."""
        return {}


class SingleOutputBody(SamplingBody):
    """For routes whose replies have one output, and no log-probabilities."""

    refused = REFUSED_IN_GENERATION | {"logprobs": Refusal("use /v1/chat/completions or /v1/completions", (False,))}

    def _single_request(self, given: Input, **overrides: Any) -> GenerationRequest:
        for name, neutral in (("n", 1), ("prompt_logprobs", None), ("include_stop_str_in_output", False)):
            if getattr(self, name) not in (None, neutral):
                raise invalid(name, "it is not supported on this route; use /v1/chat/completions or /v1/completions")
        return self._generation_request([given], split_reasoning=True, logprobs=None, **overrides)
