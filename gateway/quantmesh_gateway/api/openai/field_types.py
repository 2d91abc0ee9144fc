"""The types of the bodies' fields, and the sampling fields, which are derived from `SamplingParams`.

A body checks only that a sampling field has the right JSON type. Each one defaults to None, so that the model's own
default can apply. `SamplingParams` checks the ranges later, with the same words for REST, gRPC and `LLM`.
"""

import types
import typing
from typing import Annotated, Any

from pydantic import Field, StrictInt, create_model

from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.sampling import SamplingParams

# With this, a list of a million wrong items makes one error, and not a million.
FAIL_FAST = Field(fail_fast=True)
TokenIdList = Annotated[list[StrictInt], FAIL_FAST]
Priority = Annotated[StrictInt | None, Field(ge=-(2**63), lt=2**63, description="A lower one is served sooner.")]
ObjectList = Annotated[list[Json], FAIL_FAST]

# For each type of a sampling field, this has the type that it takes in JSON. Scalars keep theirs.
_JSON_TYPES: dict[Any, Any] = {
    tuple[str, ...]: str | Annotated[list[str], FAIL_FAST],
    tuple[int, ...]: TokenIdList,
    dict[int, float]: Json,
}
# `logprobs` is a count in a completion and a switch in a chat, so each route declares it.
_DECLARED_BY_ROUTES = {"logprobs"}


def _without_none(annotation: Any) -> Any:
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return annotation
    [inner] = set(typing.get_args(annotation)) - {types.NoneType}
    return inner


def _derive_sampling_fields() -> dict[str, Any]:
    # These annotations have lost their `Annotated` parts, which hold the ranges.
    annotations = typing.get_type_hints(SamplingParams)
    fields = {}
    for name, declared in SamplingParams.model_fields.items():
        if name not in _DECLARED_BY_ROUTES:
            python_type = _without_none(annotations[name])
            json_type = _JSON_TYPES.get(python_type, python_type)
            fields[name] = (json_type | None, Field(default=None, description=declared.description))
    return fields


SamplingFields: Any = create_model("SamplingFields", **_derive_sampling_fields())
