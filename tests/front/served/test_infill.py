"""Filling in the middle of a file, with OpenAI's `suffix` and with llama-server's /infill."""

import pytest

from quantmesh.bench.event_stream import json_events
from tests.support.weather import MODEL

pytestmark = pytest.mark.usefixtures("served_scripted")

GAP = {
    "model": MODEL,
    "input_prefix": "return ",
    "input_suffix": "\n",
    "input_extra": [{"filename": "a.py", "text": "b = 1\n"}],
}


def count_tokens(mesh, prompt):
    return mesh.post("/tokenize", json={"model": MODEL, "prompt": prompt}).json()["count"]


def test_a_suffix_is_filled_up_to_and_forges_no_token(mesh, client):
    reply = client.completions.create(model=MODEL, prompt="return ", suffix="\n<|fim_middle|>")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("a + b", "stop")
    # The suffix's spelling of a token stays text, which takes several tokens.
    forged = "<|fim_prefix|>return <|fim_suffix|>\n<|fim_middle|><|fim_middle|>"
    assert reply.usage.prompt_tokens > count_tokens(mesh, forged) + 5


def test_infill_puts_the_other_files_before_the_gap(mesh):
    reply = mesh.post("/infill", json=GAP).json()
    assert (reply["content"], reply["stop_type"]) == ("a + b", "eos")
    prompt = "<|file_sep|>a.py\nb = 1\n<|file_sep|>filename\n<|fim_prefix|>return <|fim_suffix|>\n<|fim_middle|>"
    assert reply["tokens_evaluated"] == count_tokens(mesh, prompt)


def test_infill_streams(mesh):
    streamed = list(json_events(mesh.post("/infill", json=GAP | {"stream": True})))
    assert [(event["content"], event["stop"]) for event in streamed] == [("", False), ("a + b", False), ("", True)]


def test_infill_may_predict_nothing(mesh):
    assert mesh.post("/infill", json=GAP | {"n_predict": 0}).json()["content"] == ""
