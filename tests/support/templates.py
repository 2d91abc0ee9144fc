"""Renders chats through the real templates of llama.cpp's collection, as the gateway does and as transformers does."""

import re

import pytest
import transformers
from tokenizers import Tokenizer

from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.prompts import jinja as jinja
from tests.support import tiny
from tests.support.replies import TEMPLATES, real_model, template

QWEN = "Qwen3.5-4B"
GEMMA_4 = "google-gemma-4-31B-it"
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
GPT_OSS = "openai-gpt-oss-120b"
# The templates that turn text into speech, translate or transcribe have no chats, so they are left out.
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not re.search("tts|translate|ASR", path.stem))
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Some"}}, "required": ["text"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does", "parameters": PARAMETERS}}
    for name in ("first", "second")
]


def every_template(quick):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in NAMES]


def said(role, text):
    return {"role": role, "content": text}


def prompt(name, messages, tools=TOOLS):
    # With no parser, a template whose format of calls is unknown takes tools too.
    model = real_model(name)
    if not model.encoder.chat_template.traits.call_format:
        model = real_model(name, tool_call_parser="none")
    return model.encoder.chat_template.render(Conversation(messages, tools))[0]


def by_transformers(name, messages, tools=TOOLS):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tiny.tokenizer_json()), bos_token="<s>", eos_token="</s>"
    )
    options = {"chat_template": template(name), "tokenize": False, "add_generation_prompt": True}
    return tokenizer.apply_chat_template(messages, tools, **options)


ASK = said("user", "ASK")
