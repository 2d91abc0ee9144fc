"""What the bodies of all dialects share: the sampling fields, and the other names that servers have for them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from quantmesh_gateway.api.openai.field_types import FAIL_FAST, Priority, SamplingFields
from quantmesh_gateway.api.openai.request_fields import (
    REFUSED,
    REFUSED_IN_GENERATION,
    Refusal,
    check_fields,
    check_spelling,
    conflicting_synonym,
)
from quantmesh_gateway.api.openai.translations import translate_options
from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_gateway.text.prompts.encoder import Input
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.request_json import parse_json
from quantmesh_protos.sampling import SamplingParams

_ANY_OBJECT = {"json_object": True}


class Body(BaseModel):
    """The JSON body of a request. `refused` has the fields that its route refuses by name."""

    model_config = ConfigDict(extra="allow")
    refused: ClassVar[Mapping[str, Refusal]] = REFUSED

    model: str | None = Field(default=None, description="May be left out when one model is served.")

    @classmethod
    def read(cls, data: bytes) -> Self:
        """Parses a body, and refuses each field that would change the answer but is not honoured."""
        values = parse_json("body", data)
        if not isinstance(values, dict):
            raise InvalidArgumentError("the body should be a JSON object")
        cls._translate(values)
        try:
            body = cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise _first_problem(error) from None
        check_fields(body.model_extra or {}, cls.refused)
        check_spelling(values, cls.model_fields, cls.refused)
        return body

    @classmethod
    def _translate(cls, values: Json) -> None:
        """Rewrites the fields of other servers that this route honours."""

    def _value_of_synonyms(self, *names: str) -> Any:
        """Gives the value of a field that has several names, or None. Two different values are refused."""
        given = [name for name in names if getattr(self, name) is not None]
        if not given:
            return None
        first, *others = given
        for name in others:
            if getattr(self, name) != getattr(self, first):
                raise conflicting_synonym(name, first)
        return getattr(self, first)


def _first_problem(error: pydantic.ValidationError) -> InvalidArgumentError:
    problem = error.errors()[0]
    name = str(problem["loc"][0])
    # Pydantic would describe only the first of a prompt's four forms.
    if name == "prompt" and problem["type"] != "missing":
        return invalid(name, "give a string, token ids, or a list of either")
    return invalid(name, problem["msg"])


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    model_config = ConfigDict(extra="allow")

    definition: Json | None = Field(default=None, alias="schema", description="Left out: any object.")

    @property
    def is_bare_schema(self) -> bool:
        """Tells whether the caller put the schema's own keys here, and not under `schema`."""
        return bool({"type", "properties"} & (self.model_extra or {}).keys())


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: Json | None = Field(default=None, alias="schema", description="Where llama-server takes the schema.")

    def constraint(self) -> Json | None:
        """Gives the format in the form of `structured_outputs`."""
        if self.type == "text":
            return None
        if self.type == "json_schema":
            if self.json_schema and self.json_schema.definition is not None:
                return {"json": self.json_schema.definition}
            if self.definition is None and (not self.json_schema or self.json_schema.is_bare_schema):
                raise invalid("response_format", "give the schema as json_schema.schema")
        return {"json": self.definition} if self.definition else _ANY_OBJECT


class SamplingBody(SamplingFields, Body):  # type: ignore[misc]
    """The body of a route that generates. It has every field of `SamplingParams`, and those that only REST has."""

    refused = REFUSED_IN_GENERATION

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    best_of: int | None = Field(default=None, description="Only the same as n.")
    max_completion_tokens: int | None = Field(default=None, description="In place of max_tokens.")
    response_format: ResponseFormat | None = None
    cache_salt: str | None = Field(default=None, description="Only requests with the same one share cached prefixes.")
    priority: Priority = None
    grammar: str | None = Field(default=None, description="In GBNF or in Lark.")
    # These are the names of llama-server, and the older ones of vLLM.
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
        self.n: int | None = self._value_of_synonyms("n", "n_cmpl")
        self.repetition_penalty = self._value_of_synonyms("repetition_penalty", "repeat_penalty")
        budget = self._value_of_synonyms("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
        self.thinking_token_budget = None if budget == -1 else budget
        if self.max_completion_tokens is not None:
            self.max_tokens: int | None = self.max_completion_tokens
        # `n_predict` replaces the route's default for `max_tokens`.
        if self.n_predict is not None and "max_tokens" not in self.model_fields_set:
            self.max_tokens = None
        if self.n_predict != -1:
            self.max_tokens = self._value_of_synonyms("max_tokens", "n_predict")

    def _generation_request(
        self,
        inputs: Sequence[Input],
        add_special_tokens: bool = True,
        split_reasoning: bool | None = None,
        **overrides: Any,
    ) -> GenerationRequest:
        """Makes the request that the gateway runs. `overrides` are the sampling fields that the route works out."""
        self._check_combinations()
        constraint_field, constraint = self._constraint()
        fields = {name: getattr(self, name) for name in SamplingParams.model_fields if name not in overrides}
        fields |= overrides
        fields["structured_outputs"] = constraint
        sampling = {name: value for name, value in fields.items() if value is not None}
        return GenerationRequest(
            inputs,
            sampling,
            add_special_tokens,
            structure_name=constraint_field,
            cache_salt=self.cache_salt or "",
            split_reasoning=split_reasoning,
            priority=self.priority or 0,
        )

    def _check_combinations(self) -> None:
        if self.best_of not in (None, self.n or 1):
            raise invalid("best_of", "it is not supported, unless it equals n")
        if self.stream and self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "it is not supported in a stream; use echo with logprobs")
        has_penalty = self.repetition_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty
        if has_penalty and (self.model_extra or {}).get("repeat_last_n") not in (None, -1):
            raise invalid("repeat_last_n", "it is not supported, since penalties have no window; leave it out")

    def _constraint(self) -> tuple[str, Json | None]:
        """Gives the name of the one field that constrains the output, and its meaning as `structured_outputs`."""
        candidates = {
            "structured_outputs": self.structured_outputs,
            "response_format": self.response_format.constraint() if self.response_format else None,
            "json_schema": _schema_constraint(self.json_schema),
            "format": _ANY_OBJECT if self.format == "json" else _schema_constraint(self.format),
            "guided_json": _constraint_of("json", self.guided_json),
            # llama-server's clients send an empty grammar when they want none.
            "grammar": _constraint_of("grammar", self.grammar or None),
            "guided_grammar": _constraint_of("grammar", self.guided_grammar),
            "guided_regex": _constraint_of("regex", self.guided_regex),
            "guided_choice": _constraint_of("choice", self.guided_choice),
        }
        given = {name: constraint for name, constraint in candidates.items() if constraint}
        # llama-server takes this pair, and means the schema.
        if given.get("response_format") == _ANY_OBJECT and "json_schema" in given:
            del given["response_format"]
        given |= self._dialect_constraints()
        if not given:
            return "structured_outputs", None
        first, *others = given
        if others:
            raise invalid(others[0], f"it cannot be combined with {first}")
        return first, given[first]

    def _dialect_constraints(self) -> dict[str, Json]:
        """Gives the constraints that the request has in its route's own fields, by the field's name."""
        return {}


def _constraint_of(kind: str, value: Any) -> Json | None:
    return None if value is None else {kind: value}


def _schema_constraint(schema: Json | str | None) -> Json | None:
    """Reads a field in which an empty schema stands for any object, and an empty string for no constraint."""
    if schema == {}:
        return _ANY_OBJECT
    return _constraint_of("json", schema or None)


class SingleOutputBody(SamplingBody):
    """The body of a route whose replies have one output, and no log-probabilities."""

    refused = REFUSED_IN_GENERATION | {"logprobs": Refusal("use /v1/chat/completions or /v1/completions", (False,))}

    def _single_request(self, prompt: Input, **overrides: Any) -> GenerationRequest:
        for name, neutral in (("n", 1), ("prompt_logprobs", None), ("include_stop_str_in_output", False)):
            if getattr(self, name) not in (None, neutral):
                raise invalid(name, "it is not supported on this route; use /v1/chat/completions or /v1/completions")
        return self._generation_request([prompt], split_reasoning=True, logprobs=None, **overrides)
