"""The vision tower and a decoder with images, on the GPU back end."""

import pytest

from tests.support import vision
from tests.support.cases import slow_except
from tests.support.compare import MATCH
from tests.support.vision import Opened, picture, said, worst_error
from tests.support.vision_families import SEEING

# The interpreter is slow, so these families get smaller images than in other tests.
SMALLER = {
    "qwen3_vl": {"size": {"shortest_edge": 32 * 32, "longest_edge": 96 * 96}},
    "gemma4": {"max_soft_tokens": 70},
    "idefics3": {"size": {"longest_edge": 64}},
}
# Qwen4's blocks are refused on a GPU.
ON_GPU = [name for name in SEEING if name != "qwen4_exp"]


@pytest.mark.parametrize("name", slow_except(ON_GPU, "qwen3_vl", "gemma4_12b"))
def test_a_chat_with_pictures_matches_transformers(name, tmp_path):
    family = SEEING[name]
    family = family._replace(tiny=family.tiny | SMALLER.get(family.wrapper, {}))
    folder = vision.save(tmp_path, name, family)
    chat = [said(picture(40, 30), "and", picture(50, 70, seed=1))]
    # transformers would take an image's token in the reply for a part of an image.
    image_token = vision.make_tokenizer(family).image_token_id
    opened = Opened(folder, device="cuda", dtype="float32")
    completion = opened.chat(chat, max_tokens=3, logit_bias={image_token: -100})
    _, expected = vision.expected(folder, name, chat, completion.token_ids[:], family=family)
    assert worst_error(completion, expected) < MATCH
