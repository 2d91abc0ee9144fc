"""What the tests ask of the model in `scripted.py`, in each dialect, and what it answers."""

import pydantic

from tests.support import scripted

# The shared mesh serves the model under both names. The second is deployed with --reasoning-parser.
MODEL = "scripted"
MODEL_WITH_PARSER = "split"

THOUGHT = "".join(scripted.THOUGHT)
ANSWER = "".join(scripted.ANSWER)
ARGUMENTS = {"city": "K\u00f6ln"}

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = [{"role": "user", "content": "The weather?"}]
ENDLESS = [{"role": "user", "content": "Go on"}]

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells the weather", "parameters": CITY}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION, "strict": False}]
MESSAGES_TOOLS = [{"name": "weather", "input_schema": CITY}]


class Sky(pydantic.BaseModel):
    sunny: bool


def thought_cut_to(tokens):
    return "".join(scripted.THOUGHT[:tokens])
