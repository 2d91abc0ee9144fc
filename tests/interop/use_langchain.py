"""Prints, as JSON, what LangChain gets from the base URL in its argument."""

import json
import sys
from typing import Literal

from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Capital(BaseModel):
    """A country's capital."""

    city: Literal["Berlin", "Paris", "Rome"]


model = ChatOpenAI(base_url=sys.argv[1], api_key="key", model="smol", temperature=0, max_tokens=80, stream_usage=True)
question = HumanMessage("What is the capital of France?")
whole = model.invoke([question])
(first, *rest) = model.stream([question])
streamed = sum(rest, first)
calling = model.bind_tools([Capital], tool_choice="Capital")
asked = calling.invoke([question])
(first, *rest) = calling.stream([question])
found = {
    "texts": [whole.content, streamed.content],
    "tokens": [reply.usage_metadata["total_tokens"] for reply in (whole, streamed)],
    "structured": model.with_structured_output(Capital).invoke([question]).city,
    "calls": [[call["name"], call["args"]] for reply in (asked, sum(rest, first)) for call in reply.tool_calls],
    "after": model.invoke([question, asked, ToolMessage("Paris", tool_call_id=asked.tool_calls[0]["id"])]).content,
}
print(json.dumps(found))
