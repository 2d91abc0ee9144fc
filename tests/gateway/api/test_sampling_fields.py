"""`SamplingParams` declares the sampling fields once. REST and gRPC must carry each of them unchanged."""

import json
import typing

import pytest
from google.protobuf.descriptor import FieldDescriptor

from quantmesh import SamplingParams
from quantmesh_gateway.api.openai.requests import CompletionRequest
from quantmesh_protos import sampling
from quantmesh_protos.v1 import inference_pb2

PYTHON_TYPES = {
    FieldDescriptor.TYPE_INT32: int,
    FieldDescriptor.TYPE_INT64: int,
    FieldDescriptor.TYPE_DOUBLE: float,
    FieldDescriptor.TYPE_BOOL: bool,
    FieldDescriptor.TYPE_STRING: str,
}
# Every field has a value here that is not its default.
EVERY_FIELD = {
    "max_tokens": 2**31 - 1,
    "temperature": 0.0,
    "top_p": 0.1,
    "top_k": -1,
    "seed": -(2**63),
    "stop": ["a", "b"],
    "ignore_eos": True,
    "n": 2,
    "stop_token_ids": [0, 7],
    "min_tokens": 3,
    "presence_penalty": -0.3,
    "frequency_penalty": 0.7,
    "repetition_penalty": 1.1,
    "min_p": 0.05,
    "logit_bias": {5: -0.1},
    "logprobs": 0,
    "prompt_logprobs": 0,
    "structured_outputs": {"choice": ["yes", "no"]},
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "thinking_token_budget": 0,
}


def python_type(field):
    if field.message_type and field.is_repeated:
        key, value = map(python_type, field.message_type.fields)
        return dict[key, value]
    if field.message_type:
        return dict[str, typing.Any]
    scalar = PYTHON_TYPES[field.type]
    return tuple[scalar, ...] if field.is_repeated else scalar


def mismatched_fields(declaration):
    """Names the fields in which gRPC's message differs from a declaration."""
    on_wire = inference_pb2.SamplingParams.DESCRIPTOR.fields_by_name
    annotations = typing.get_type_hints(declaration)
    mismatched = set(on_wire) ^ set(declaration.model_fields)
    for name in set(on_wire) & set(declaration.model_fields):
        wire_type = python_type(on_wire[name])
        has_same_type = annotations[name] in (wire_type, wire_type | None)
        # Without presence a zero arrives as an unset field, so zero must be the default.
        keeps_zero = on_wire[name].has_presence or not declaration.model_fields[name].default
        if not has_same_type or not keeps_zero:
            mismatched.add(name)
    return mismatched


def test_the_grpc_message_has_the_declared_names_types_and_defaults():
    assert mismatched_fields(SamplingParams) == set()


def test_a_declaration_that_drifts_from_the_grpc_message_is_noticed():
    class Drifted(SamplingParams):
        typical_p: float = 1.0
        top_k: float = 0
        min_tokens: int = 1

    assert mismatched_fields(Drifted) == {"typical_p", "top_k", "min_tokens"}


def through_grpc(fields):
    sent = sampling.to_message(SamplingParams(**fields)).SerializeToString()
    return sampling.given_fields(inference_pb2.SamplingParams.FromString(sent))


def through_rest(fields):
    return CompletionRequest.read(json.dumps({"prompt": "a", **fields}).encode()).generation_request().sampling


@pytest.mark.parametrize("carry", [through_grpc, through_rest])
def test_every_field_arrives_with_its_value(carry):
    params = SamplingParams(**EVERY_FIELD)
    assert params.model_dump(exclude_defaults=True).keys() == SamplingParams.model_fields.keys()
    assert sampling.from_fields(carry(EVERY_FIELD)) == params
