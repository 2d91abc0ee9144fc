"""Prints, as JSON, a tool loop of the OpenAI Agents SDK against the base URL in its argument."""

import asyncio
import json
import sys

import agents
import openai

agents.set_tracing_disabled(True)
client = openai.AsyncOpenAI(base_url=sys.argv[1], api_key="key")
asked = []


@agents.function_tool
def weather(city: str) -> str:
    """Tells the weather."""
    asked.append(city)
    return "Sunny"


async def loops():
    answers = []
    for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
        agent = agents.Agent("forecaster", instructions="Be brief.", tools=[weather], model=kind("m", client))
        answers.append((await agents.Runner.run(agent, "The weather?")).final_output)
        streamed = agents.Runner.run_streamed(agent, "The weather?")
        async for _ in streamed.stream_events():
            pass
        answers.append(streamed.final_output)
    return answers


print(json.dumps({"answers": asyncio.run(loops()), "asked": asked}))
