"""How a request's tokens are chosen: one declaration for REST, gRPC and `LLM`."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints

from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1 import inference_pb2
from quantmesh_protos.validation import Checked


def _as_many(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str) else value


class SamplingParams(Checked):
    """The names and defaults are vLLM's."""

    max_tokens: int | None = Field(
        default=16, ge=1, lt=2**31, description="None: until the model stops or its context is full."
    )
    temperature: float = Field(default=1.0, ge=0, description="Zero takes the likeliest token.")
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31, description="0 or -1: every token.")
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: Annotated[tuple[Annotated[str, StringConstraints(min_length=1)], ...], BeforeValidator(_as_many)] = ()
    ignore_eos: bool = False


def to_message(params: SamplingParams) -> inference_pb2.SamplingParams:
    return inference_pb2.SamplingParams(**params.model_dump(exclude_none=True))


def from_message(message: inference_pb2.SamplingParams) -> SamplingParams:
    values: dict[str, Any] = {"max_tokens": None}
    values |= {field.name: list(value) if field.is_repeated else value for field, value in message.ListFields()}
    return SamplingParams(**values)


def check_prompt(token_ids: Sequence[int], vocab_size: int, max_model_len: int) -> None:
    """Refuse a prompt that the model cannot read, or that leaves no room for one more token."""
    if not len(token_ids):
        raise InvalidArgumentError("the prompt is empty; give at least one token")
    if len(token_ids) >= max_model_len:
        raise InvalidArgumentError(
            f"the prompt has {len(token_ids)} tokens, and the model's maximum context length is {max_model_len}, "
            "output included; shorten the prompt"
        )
    check_token_ids(token_ids, vocab_size)


def check_token_ids(token_ids: Sequence[int], vocab_size: int) -> None:
    for token_id in (min(token_ids), max(token_ids)):
        if not 0 <= token_id < vocab_size:
            raise InvalidArgumentError(f"token id {token_id} is out of range; this model has 0 to {vocab_size - 1}")
