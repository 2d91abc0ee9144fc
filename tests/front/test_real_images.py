"""SmolVLM-256M-Instruct gives transformers' greedy answers about pictures."""

import json

import pytest
import transformers

from quantmesh import LLM, SamplingParams
from tests.support import converter, processors, tiny, vision
from tests.support.cases import slow_except
from tests.support.compare import EXACT
from tests.support.vision import said, sign
from tests.support.vision_families import SEEING

TOKENS = 24
CHATS = {
    # A strip has few tiles, so transformers is quick with it.
    "strip": [said(sign("HARBOUR 1874", (1000, 240)), "What does the sign say?")],
    "photo": [said(sign("STOP"), "Describe this picture.")],
    "turns": [
        said(sign("ONE", (800, 200), "blue"), "What colour is the disc?"),
        said("Blue.", role="assistant"),
        said("And what does ", sign("TWO", (300, 700), "green"), " say?"),
    ],
}


@pytest.fixture(scope="module")
def folder():
    return vision.download_smolvlm()


@pytest.mark.parametrize(
    ("name", "kind"),
    slow_except([(name, kind) for name in CHATS for kind in ("folder", "gguf")], ("strip", "folder")),
)
def test_greedy_answers_equal_those_of_transformers(folder, tmp_path, name, kind):
    reference = tiny.load(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    processor = processors.processor(SEEING["idefics3"], tokenizer, settings, reference.config)
    inputs = vision.read_chat(processor, CHATS[name])
    expected = reference.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0].tolist()

    model = folder
    if kind == "gguf":
        model = tmp_path / "smolvlm-f32.gguf"
        for flags in ([model], [tmp_path / "mmproj-smolvlm-f32.gguf", "--mmproj"]):
            converter.run_script("convert_hf_to_gguf.py", folder, "--outtype", "f32", "--outfile", *flags)
    for options in ({}, EXACT):
        with LLM(model, **options) as llm:
            [output] = llm.chat(CHATS[name], SamplingParams(temperature=0, max_tokens=TOKENS))
        assert [*output.prompt_token_ids, *output.outputs[0].token_ids] == expected, output.outputs[0].text
