"""Asks a grammar what it lets a model write, as a worker would."""

import copy

import jsonschema
from llguidance import LLMatcher, LLTokenizer

from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.generation import GenerationRequest, plan
from quantmesh_gateway.text.json_grammar import schemas
from quantmesh_gateway.text.model_text import ModelText
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_infer.engine.sampling.grammars import Grammars
from quantmesh_protos.v1.model_pb2 import TextSpec
from tests.support import tiny
from tests.support.replies import END, SANDBOX

BYTES = LLTokenizer("byte")
TEXT = {"type": "string"}
MODEL = ModelText(
    PromptEncoder(
        TextSpec(tokenizer_json=tiny.tokenizer_json(), chat_template=tiny.TEMPLATE, end_token_ids=[END]), SANDBOX
    ),
    323,
    9000,
)
GRAMMARS = Grammars(MODEL.vocabulary())


def follows(request, text):
    """Tells whether each token is in its mask. The matcher must not fail on the way."""
    matcher = GRAMMARS.start(plan(MODEL, request)[0].group.grammar)
    for token in [*MODEL.encoder.encode(text), END]:
        mask = matcher.compute_bitmask()
        assert not matcher.get_error()
        if not mask[token // 8] >> token % 8 & 1:
            return False
        matcher.consume_token(token)
    return True


def allows(text, **structure):
    return follows(GenerationRequest(["a"], {"structured_outputs": structure}), text)


def allows_arguments(text, schema, strict=False):
    tools = [{"function": {"name": "f", "parameters": schema, "strict": strict}}]
    chat = Conversation([{"role": "user", "content": "Hi"}], tools, "required")
    return follows(GenerationRequest([chat], {}), f'<tool_call>{{"name": "f", "arguments": {text}}}</tool_call>')


def matcher_of(schema, lenient=False):
    matcher = LLMatcher(BYTES, f"start: {schemas.schema_rule(copy.deepcopy(schema), lenient)}", log_level=0)
    assert not matcher.get_error()
    return matcher


def takes(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.try_consume_tokens(list(text.encode())) == len(text.encode()) and matcher.is_accepting()


def is_valid(schema, value):
    return jsonschema.Draft202012Validator(schema).is_valid(value)


def closed(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}
