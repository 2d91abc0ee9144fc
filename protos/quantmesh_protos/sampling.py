"""How a request's tokens are chosen. `SamplingParams` is the one declaration for REST, gRPC and `LLM`.

The fields of the REST bodies are derived from it, and so are the conversions to and from gRPC's message. That message
must list the fields for its numbers' sake, and a test holds its names, types and defaults to this class. So a new
field is a line here and a line in inference.proto.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError, invalid, too_long
from quantmesh_protos.request_json import check_depth
from quantmesh_protos.v1 import inference_pb2
from quantmesh_protos.validation import Checked, suggest

_CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar")
# For each field to which a model may give a default, this has its key in generation_config.json.
_GENERATION_CONFIG_KEYS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_tokens": "max_new_tokens",
}
# A user may give defaults to these fields too.
OVERRIDE_KEYS = {
    **_GENERATION_CONFIG_KEYS,
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "seed": "seed",
    "stop": "stop_strings",
    "stop_token_ids": "eos_token_id",
}

_TokenId = Annotated[int, Field(ge=0, lt=2**31)]
_Stop = Annotated[str, StringConstraints(min_length=1, max_length=limits.STOP_LENGTH)]
_STOP_COUNT = Field(max_length=limits.STOPS, fail_fast=True)


def _as_sequence(value: Any) -> Any:
    if value is None:
        return ()
    return (value,) if isinstance(value, str) else value


def _minus_one_as_none(value: Any) -> Any:
    return None if value == -1 else value


def _one_constraint(given: dict[str, Any] | None) -> dict[str, Any] | None:
    """Checks that there is one constraint. A schema becomes JSON text."""
    asked = [(kind, value) for kind, value in (given or {}).items() if value is not None and value is not False]
    for kind, _ in asked:
        if kind not in _CONSTRAINTS:
            raise ValueError(f"{kind:.40} is not supported; give one of {', '.join(_CONSTRAINTS)}")
    match asked:
        case []:
            return None
        case [("json", dict() as schema)]:
            try:
                return {"json": json.dumps(check_depth("structured_outputs", schema))}
            except TypeError as error:
                raise ValueError(str(error)) from None
        case [("json" | "regex" | "grammar" as kind, str() as value)] | [("json_object" as kind, True as value)]:
            return {kind: value}
        case [("choice", [_, *_] as choices)] if all(isinstance(choice, str) for choice in choices):
            return {"choice": list(choices)}
    raise ValueError(f"give one of {', '.join(_CONSTRAINTS)}")


class SamplingParams(Checked):
    """How tokens are sampled, and when an output ends. The names and defaults are vLLM's."""

    max_tokens: int | None = Field(
        default=16,
        ge=1,
        lt=2**31,
        description="With no limit, the output goes on until the model stops or its context is full.",
    )
    temperature: float = Field(default=1.0, ge=0, description="Zero takes the likeliest token.")
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31, description="0 or -1 keeps every token.")
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63, description="Null or -1 takes a random one.")
    stop: Annotated[tuple[_Stop, ...], _STOP_COUNT, BeforeValidator(_as_sequence)] = ()
    ignore_eos: bool = False
    n: int = Field(default=1, ge=1, le=limits.N, description="Outputs for each prompt.")
    stop_token_ids: Annotated[tuple[_TokenId, ...], _STOP_COUNT, BeforeValidator(_as_sequence)] = ()
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6)
    min_p: float = Field(default=0.0, ge=0, le=1)
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        default=None, description="Added to the logits: from -100 to 100, by token id."
    )
    logprobs: int | None = Field(default=None, ge=0, le=limits.LOGPROBS)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=limits.LOGPROBS)
    structured_outputs: Annotated[dict[str, Any] | None, AfterValidator(_one_constraint)] = Field(
        default=None, description="One of json (a schema), json_object, regex, choice and grammar (GBNF or Lark)."
    )
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    thinking_token_budget: Annotated[
        Annotated[int, Field(ge=0, lt=2**31)] | None, BeforeValidator(_minus_one_as_none)
    ] = Field(
        default=None, description="In a chat, a thought is closed after this many tokens. Null or -1 sets no limit."
    )


def to_message(params: SamplingParams) -> inference_pb2.SamplingParams:
    return inference_pb2.SamplingParams(**params.model_dump(exclude_none=True))


def from_fields(given: Mapping[str, Any]) -> SamplingParams:
    """Builds parameters from a message's fields. On the wire, output has no limit unless one is given."""
    fields: dict[str, Any] = {"max_tokens": None, **given}
    return SamplingParams(**fields)


def given_fields(message: Any) -> dict[str, Any]:
    """Gives the fields of a protobuf message that are set, as plain values."""
    return {field.name: _plain_value(field, value) for field, value in message.ListFields()}


def _plain_value(field: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if field.is_repeated:
        return [given_fields(item) for item in value] if field.message_type else list(value)
    return given_fields(value) if field.message_type else value


def read_defaults(config: Mapping[str, Any]) -> inference_pb2.SamplingParams:
    """Reads a generation config's defaults. They are only advice, so one out of range is passed over."""
    defaults = {}
    for name, key in _GENERATION_CONFIG_KEYS.items():
        if config.get(key) is not None:
            with contextlib.suppress(InvalidArgumentError):
                checked = SamplingParams(**{name: config[key]})
                defaults[name] = getattr(checked, name)
    return inference_pb2.SamplingParams(**defaults)


def read_overrides(config: Mapping[str, Any]) -> inference_pb2.SamplingParams:
    """Reads `override_generation_config`. These are the user's own, so a key that is unknown or wrong is an error."""
    option = "override_generation_config"
    known = [*OVERRIDE_KEYS.values(), "do_sample"]
    for key in config.keys() - known:
        raise invalid(option, f"{key!r:.60} is not supported; {suggest(key, known)}")
    fields = {name: config[key] for name, key in OVERRIDE_KEYS.items() if config.get(key) is not None}
    if not isinstance(config.get("do_sample"), bool | None):
        raise invalid(option, "do_sample is true or false")
    if config.get("do_sample") is False:
        fields["temperature"] = 0
    if isinstance(fields.get("stop_token_ids"), int):
        fields["stop_token_ids"] = [fields["stop_token_ids"]]
    try:
        checked = SamplingParams(**fields)
    except InvalidArgumentError as error:
        raise invalid(option, str(error)) from None
    return inference_pb2.SamplingParams(**checked.model_dump(include=set(fields)))


def write_defaults(defaults: inference_pb2.SamplingParams) -> dict[str, Any]:
    """Writes sampling defaults as the keys of a generation config."""
    given = given_fields(defaults)
    config = {key: given[name] for name, key in _GENERATION_CONFIG_KEYS.items() if name in given}
    # transformers refuses to save sampling settings without `do_sample`.
    if config.keys() & {"temperature", "top_p", "top_k", "min_p"}:
        config["do_sample"] = True
    return config


def check_params(params: SamplingParams, vocab_size: int) -> None:
    """Refuses token ids in the parameters that the model does not have."""
    for name in ("stop_token_ids", "logit_bias"):
        largest = max(getattr(params, name) or [0])
        if largest >= vocab_size:
            raise invalid(name, f"token id {largest} is out of range; this model has 0 to {vocab_size - 1}")


def check_prompt(token_ids: Sequence[int], vocab_size: int, max_model_len: int) -> None:
    """Refuses a prompt that the model cannot read, or that leaves no room for one more token."""
    if not len(token_ids):
        raise InvalidArgumentError("the prompt is empty; give at least one token")
    if len(token_ids) >= max_model_len:
        raise too_long(str(len(token_ids)), max_model_len)
    check_token_ids(token_ids, vocab_size)


def check_token_ids(token_ids: Sequence[int], vocab_size: int) -> None:
    for token_id in (min(token_ids), max(token_ids)):
        if not 0 <= token_id < vocab_size:
            raise InvalidArgumentError(f"token id {token_id} is out of range; this model has 0 to {vocab_size - 1}")
