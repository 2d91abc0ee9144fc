"""Chats with a model that writes what a test tells it to, if the grammar lets it."""

import functools
import re

from tokenizers import AddedToken, Tokenizer

from quantmesh.outputs import collect
from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.generation import GenerationRequest, plan
from quantmesh_gateway.text.model_text import ModelText
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_gateway.text.replies.known_formats import CALL_FORMATS
from quantmesh_gateway.text.sandbox import Sandbox
from quantmesh_infer.engine.sampling.grammars import Grammars
from quantmesh_protos.v1.model_pb2 import TextSpec
from quantmesh_protos.v1.worker_pb2 import Output
from tests.support import converter, tiny

TEMPLATES = converter.SOURCE / "models/templates"
END = tiny.SPECIALS.index("</s>")
USER = [{"role": "user", "content": "Hi"}]
# Real vocabularies have these tags as single tokens. Those with bars are special, and most others are plain.
_SPECIAL = re.compile(r"<[|\uff5c][^<>\s{}]+>|<\w+\|>|\[/?[A-Z_]{3,}\]|\uff5cDSML\uff5c|\]<\]minimax\[>\[")
_ADDED = re.compile(r"</?(?:\w+[:|])?(?:think|tool_calls?|tool_response|arg_key|arg_value)(?::\w+)?>")
# The tests share one sandbox, since a child takes a while to start.
SANDBOX = Sandbox()


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def model_of(source, tags=None, **spec):
    """Makes a model. Its vocabulary has a token for each tag in `tags`, or else in the template."""
    tokenizer = Tokenizer.from_str(tiny.tokenizer_json())
    tags = source if tags is None else tags
    tokenizer.add_special_tokens(sorted(set(_SPECIAL.findall(tags))))
    tokenizer.add_tokens([AddedToken(tag) for tag in sorted(set(_ADDED.findall(tags)))])
    spec = {"special_tokens": {"bos_token": "<s>", "eos_token": "</s>"}} | spec
    text = TextSpec(tokenizer_json=tokenizer.to_str(), chat_template=source, end_token_ids=[END], **spec)
    return ModelText(PromptEncoder(text, SANDBOX), tokenizer.get_vocab_size(), 20_000)


@functools.cache
def real_model(name, **spec):
    return model_of(template(name), **spec)


@functools.cache
def model_named(name, tokens=True):
    """Gives the model of a real template, or of a format whose template knows nothing of tools.

    Unless `tokens`, the vocabulary has no token for any tag.
    """
    call_format = next((row for row in CALL_FORMATS if name in row.names), None)
    if call_format is None:
        return real_model(name) if tokens else model_of(template(name), "")
    return model_of(tiny.TEMPLATE, call_format.marker + call_format.closing if tokens else "", tool_call_parser=name)


def start(model, messages=USER, sampling=None, split=None, **options):
    [generation] = plan(
        model, GenerationRequest([Conversation(messages, **options)], sampling or {}, split_reasoning=split)
    )
    return generation


def written(model, text, ending="stop", **options):
    """Gives the output for a text, or None if the grammar would not let a model write that."""
    generation = start(model, **options)
    tokens = model.encoder.encode(text) + [END] * (ending == "stop")
    if generation.group.grammar:
        matcher = Grammars(model.vocabulary()).start(generation.group.grammar)
        assert not matcher.get_error()
        said = tokens[: -1 if ending == "stop" else None]
        if matcher.try_consume_tokens(said) < len(said) or (ending == "stop" and not matcher.is_accepting()):
            return None
    endings = [""] * (len(tokens) - 1) + [ending]
    pieces = [
        generation.advance(Output(token_id=token, finish_reason=reason))
        for token, reason in zip(tokens, endings, strict=True)
    ]
    [output] = collect(pieces, False).outputs
    assert len({call["id"] for call in output.tool_calls}) == len(output.tool_calls)
    return output
