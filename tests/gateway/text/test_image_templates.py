"""Images go through the published templates of the families that see."""

import pytest

from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.images.layouts import LAYOUTS
from quantmesh_protos.v1.vision_pb2 import ImageRules, Tiling
from tests.support import templates
from tests.support.replies import model_of, template
from tests.support.vision import picture, said

TILINGS = {
    templates.QWEN: Tiling(kind=Tiling.QWEN, token_side=32, max_pixels=1 << 20),
    templates.GEMMA_4: Tiling(kind=Tiling.GEMMA4, token_side=48, max_pixels=1 << 16),
    templates.MINISTRAL: Tiling(kind=Tiling.PIXTRAL, token_side=28, longest_side=1540),
}
FIRST = picture(64, 64)
SECOND = picture(200, 64)


def prompt(name, messages):
    layout = LAYOUTS[TILINGS[name].kind]
    rules = ImageRules(tiling=TILINGS[name], max_images=9)
    model = model_of(template(name), template(name) + layout.as_written, images=rules)
    return model.encoder.prompt(Conversation(messages, templates.TOOLS)), model.encoder.tokenizer


@pytest.mark.parametrize("name", TILINGS)
def test_a_users_images_stand_where_transformers_puts_them(name):
    def chat(first, second):
        return [
            {"role": "user", "content": [first, {"type": "text", "text": "What is it?"}]},
            {"role": "assistant", "content": "A cat."},
            {"role": "user", "content": [{"type": "text", "text": "And"}, second]},
        ]

    expected = templates.by_transformers(name, chat({"type": "image"}, {"type": "image"}))
    assert prompt(name, chat(*said(FIRST, SECOND)["content"]))[0].text == expected


@pytest.mark.parametrize("name", TILINGS)
def test_each_tools_image_stands_in_its_result(name):
    ids = ["aaaaaaaaa", "bbbbbbbbb"]
    calls = [{"id": one, "function": {"name": "first", "arguments": {"text": one}}} for one in ids]
    results = [said("SQUARE", FIRST, role="tool"), said("WIDE", SECOND, role="tool")]
    # The results come in another order than the calls.
    answered = [result | {"tool_call_id": one} for result, one in zip(results, reversed(ids), strict=True)]
    made, tokenizer = prompt(name, [templates.ASK, {"role": "assistant", "tool_calls": calls}, *answered])
    assert len(made.images) == 2
    for image in made.images:
        [tile] = image.tiles
        before = tokenizer.decode(made.token_ids[: image.positions[0]])
        assert ("SQUARE" if tile.rows == tile.columns else "WIDE") in before[-20:]
