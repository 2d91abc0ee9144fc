"""Each family's tokens and log-probabilities for chats with pictures, beside those of transformers."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from quantmesh import QuantmeshError
from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_loader.sources.companions import projector_of
from tests.support import compressed, gptq, loading, processors, tiny, vision
from tests.support.cases import slow_except
from tests.support.compare import EXACT, MATCH
from tests.support.vision import CHAT, Opened, picture, said, worst_error
from tests.support.vision_families import SEEING

SHORT_CHAT = [said(picture(70, 50), "What is it?")]
# With these changes, a tiny tower has the patches and tiles of a published one.
PUBLISHED_SHAPES = {
    "idefics3": ({"image_size": 512, "patch_size": 16}, {"scale_factor": 4}),
    "qwen3_vl": ({"patch_size": 16}, {}),
    "gemma4_e2b": ({"patch_size": 16}, {}),
    "gemma4_12b": ({"patch_size": 16}, {}),
    "gemma3": ({"image_size": 896, "patch_size": 14}, {"mm_tokens_per_image": 256}),
    "mistral3": ({"image_size": 1540, "patch_size": 14}, {}),
    "lfm2_vl": ({}, {}),
}


def error_from_transformers(model, folder, name, chat=SHORT_CHAT, **options):
    completion = Opened(model, **EXACT, **options).chat(chat)
    return worst_error(completion, vision.expected(folder, name, chat, completion.token_ids[:])[1])


@pytest.mark.parametrize("name", SEEING)
def test_safetensors_and_gguf_match_transformers(seeing, tmp_path, name):
    folder = seeing(name)
    scored = Opened(folder, **EXACT).chat(CHAT, prompt_logprobs=20)
    prompt, expected = vision.expected(folder, name, CHAT, scored.token_ids[:])
    assert scored.prompt_token_ids == prompt
    assert len(scored.prompt_logprobs) == len(prompt) - 1
    assert worst_error(scored, expected) < MATCH

    from_gguf = Opened(vision.to_gguf(folder, tmp_path), tokenizer=str(folder), **EXACT).chat(CHAT)
    assert (from_gguf.prompt_token_ids, from_gguf.token_ids) == (prompt, scored.token_ids)
    assert worst_error(from_gguf, expected) < MATCH


@pytest.mark.parametrize("count", slow_except([8, 200], 8))
@pytest.mark.parametrize("name", PUBLISHED_SHAPES)
def test_pictures_of_random_sizes_get_the_tokens_of_transformers(tmp_path, name, count):
    tower, settings = PUBLISHED_SHAPES[name]
    family = SEEING[name]
    family = family._replace(vision=family.vision | tower, settings=settings, tiny=family.published)
    text = loading.served_text(vision.save(tmp_path, name, family))
    encoder = PromptEncoder(text, vision.SANDBOX)
    processor = processors.processor(family, vision.make_tokenizer(family), family.tiny, vision.make_config(family))
    for size in np.geomspace(16, 3000, 1000).astype(int)[np.random.default_rng(count).integers(0, 1000, (count, 2))]:
        chat = [said("A", Image.new("RGB", tuple(size)), "\nB")]
        expected = vision.read_chat(processor, chat)["input_ids"][0].tolist()
        assert encoder.prompt(Conversation(chat)).token_ids == expected, size


def test_a_quantized_tower_and_a_dense_one_beside_a_quantized_decoder_load(seeing, tmp_path):
    folder = seeing("qwen3_5")
    scheme = compressed.linear(num_bits=8, strategy="channel")
    reference = compressed.write(folder, tmp_path / "whole", scheme)
    assert error_from_transformers(tmp_path / "whole", reference, "qwen3_5") < MATCH

    folder = seeing("qwen3_vl")
    reference = gptq.write(folder, tmp_path / "decoder", "awq", layer=lambda name: False if "visual" in name else None)
    assert error_from_transformers(tmp_path / "decoder", reference, "qwen3_vl") < MATCH


def test_quantizing_at_load_keeps_the_tower(seeing):
    folder = seeing("idefics3")
    assert MATCH < error_from_transformers(folder, folder, "idefics3", quantization="int8") < 0.2


def test_a_limit_of_zero_leaves_the_tower_out(seeing):
    sizes = []
    for count in (1, 0):
        with loading.entry(seeing("idefics3"), limit_mm_per_prompt={"image": count}) as entry:
            sizes.append(sum(file.stat().st_size for file in entry.path.iterdir()))
    assert sizes[0] - sizes[1] > 500_000
    with pytest.raises(QuantmeshError, match="takes no images: --limit-mm-per-prompt allows none"):
        Opened(seeing("idefics3"), limit_mm_per_prompt='{"image": 0}').chat(SHORT_CHAT)
    with pytest.raises(QuantmeshError, match="takes 2 images in a request"):
        Opened(seeing("idefics3"), limit_mm_per_prompt="image=2").chat(CHAT)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma4_e2b", "mistral3", "lfm2_vl"])
def test_an_image_keeps_within_the_option_for_its_tokens(seeing, name):
    def tokens(**options):
        [generation] = Opened(seeing(name), **options).plan([said(picture(600, 400))])
        return len(generation.prompt.images[0].positions)

    assert 0 < tokens(image_max_tokens=50) <= 50 < tokens()


@pytest.mark.parametrize(
    ("tensors", "problem"),
    [
        ({"model.vision_model.extra.weight": torch.ones(3)}, "nothing in the tower uses the tensor"),
        ({"model.vision_model.post_layernorm.bias": None}, "post_layernorm.bias is missing"),
        ({"model.connector.modality_projection.proj.weight": torch.ones(8, 8)}, "proj.weight has shape"),
    ],
)
def test_a_model_with_a_faulty_tower_serves_text_and_names_the_fault(seeing, tmp_path, tensors, problem):
    folder = shutil.copytree(seeing("idefics3"), tmp_path / "model")
    tiny.edit_tensors(folder, tensors)
    model = Opened(folder)
    assert model.chat([said("Hello")]).token_ids
    with pytest.raises(QuantmeshError, match=f"takes no images: .*{problem}"):
        model.chat(SHORT_CHAT)


def test_a_projector_that_is_not_beside_its_model_is_named_by_the_option(seeing, tmp_path):
    folder = seeing("idefics3")
    model = vision.to_gguf(folder, tmp_path)
    projector = (tmp_path / "mmproj-tiny-f32.gguf").rename(tmp_path / "mmproj-other-f32.gguf")
    with pytest.raises(QuantmeshError, match=r"takes no images: .*--mmproj"):
        Opened(model).chat(SHORT_CHAT)
    assert error_from_transformers(model, folder, "idefics3", tokenizer=str(folder), mmproj=str(projector)) < MATCH
    for wrong, message in [(model, "is no projector"), (tmp_path / "missing", "is no file")]:
        with pytest.raises(QuantmeshError, match=message):
            Opened(model, mmproj=str(wrong))


@pytest.mark.parametrize(
    ("beside", "expected"),
    [
        ("mmproj-F16 mmproj-F32 Qwen-4B-Q8_0", "mmproj-F16"),
        ("mmproj-Qwen-4B-f16 mmproj-Qwen-4B-Q8_0 mmproj-F16", "mmproj-Qwen-4B-Q8_0"),
        ("mmproj-model-f16", "mmproj-model-f16"),
        ("Qwen-4B.mmproj-f16 Gemma-4B-Q4_K_M", "Qwen-4B.mmproj-f16"),
        ("mmproj-F16 Gemma-4B-Q4_K_M", None),
        ("mmproj-Qwen-9B-f16", None),
    ],
)
def test_only_a_models_own_projector_is_found_beside_it(beside, expected):
    files = [f"{name}.gguf" for name in ("Qwen-4B-Q4_K_M", *beside.split())]
    assert projector_of(files[0], files) == (expected and f"{expected}.gguf")
