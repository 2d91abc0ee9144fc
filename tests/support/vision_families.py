"""The settings of tiny random models that see, in which every feature of a family matters within a few small images."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from tests.support import families

SIGLIP = {"hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 4}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}


class Seeing(NamedTuple):
    wrapper: str
    text: dict
    vision: dict
    # These name transformers' image processor, and give its settings here and in a published model.
    image_processor: str
    tiny: dict
    published: dict
    # The template writes this for an image.
    written: str
    # These are its special tokens. A tokenizer knows those whose names end in "_token" by those names.
    tokens: dict
    # These are further settings of the whole model.
    settings: Mapping = MappingProxyType({})


def _text(model_type, name, **changes):
    return {"model_type": model_type, **families.FAMILIES[model_type].tiny[name], **changes}


def _grid(pattern, side):
    return {f"cell{row}{column}": pattern.format(row + 1, column + 1) for row in range(side) for column in range(side)}


_QWEN = Seeing(
    "qwen3_vl",
    _text("qwen3_vl_text", "qwen3_vl", num_hidden_layers=3),
    {
        "hidden_size": 96,
        "intermediate_size": 80,
        "depth": 3,
        "num_heads": 4,
        "patch_size": 8,
        "out_hidden_size": 256,
        "num_position_embeddings": 36,
        "deepstack_visual_indexes": [0, 1],
    },
    "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil",
    {"patch_size": 8, "size": {"shortest_edge": 256 * 256, "longest_edge": 4096 * 16 * 16}, **COLOURS},
    {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}},
    "<|vision_start|><|image_pad|><|vision_end|>",
    {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
        "video_token": "<|video_pad|>",
    },
)
_GEMMA4 = Seeing(
    "gemma4",
    _text("gemma4_text", "gemma4_e2b"),
    {
        **SIGLIP,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "patch_size": 4,
        "position_embedding_size": 900,
        "use_clipped_linears": True,
    },
    "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil",
    {"patch_size": 4},
    {},
    "<|image|>",
    {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "video_token": "<|video|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
)
SEEING = {
    "idefics3": Seeing(
        "idefics3",
        {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
        {**SIGLIP, "image_size": 64, "patch_size": 8},
        "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil",
        {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}, **COLOURS},
        {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
        "<image>",
        {
            "image_token": "<image>",
            "fake": "<fake_token_around_image>",
            "overview": "<global-img>",
            "end": "<end_of_utterance>",
            **_grid("<row_{}_col_{}>", 4),
        },
    ),
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN._replace(
        wrapper="qwen3_5",
        text=_text("qwen3_5_text", "qwen3_5"),
        vision={key: value for key, value in _QWEN.vision.items() if not key.startswith("deepstack")},
    ),
    "qwen4_exp": _QWEN._replace(
        wrapper="qwen4_exp",
        text=_text("qwen4_exp_text", "qwen4_exp"),
        vision={key: value for key, value in _QWEN.vision.items() if not key.startswith("deepstack")},
    ),
    "gemma4_e2b": _GEMMA4,
    "gemma4_a4b": _GEMMA4._replace(
        text=_text("gemma4_text", "gemma4_a4b", use_bidirectional_attention="vision"),
        vision=_GEMMA4.vision | {"use_clipped_linears": False, "standardize": True},
    ),
    "gemma4_12b": _GEMMA4._replace(
        wrapper="gemma4_unified",
        text=_text("gemma4_unified_text", "gemma4_12b"),
        vision={"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 300},
        image_processor="gemma4_unified.image_processing_gemma4_unified.Gemma4UnifiedImageProcessor",
        settings={"audio_config": {"audio_embed_dim": 16, "audio_samples_per_token": 16}},
    ),
    "gemma3": Seeing(
        "gemma3",
        _text("gemma3_text", "gemma3"),
        {**SIGLIP, "image_size": 96, "patch_size": 4},
        "gemma3.image_processing_pil_gemma3.Gemma3ImageProcessorPil",
        {"size": {"height": 96, "width": 96}, "image_seq_length": 36, **COLOURS},
        {"size": {"height": 896, "width": 896}},
        "<start_of_image>",
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        {"mm_tokens_per_image": 36},
    ),
    "mistral3": Seeing(
        "mistral3",
        _text("ministral3", "ministral3"),
        {"model_type": "pixtral", **SIGLIP, "head_dim": 24, "image_size": 120, "patch_size": 6, "hidden_act": "silu"},
        "pixtral.image_processing_pil_pixtral.PixtralImageProcessorPil",
        {"size": {"longest_edge": 120}, "patch_size": 6},
        {"size": {"longest_edge": 1540}, "patch_size": 14},
        "[IMG]",
        {"image_token": "[IMG]", "row_end": "[IMG_BREAK]", "end": "[IMG_END]"},
    ),
    "lfm2_vl": Seeing(
        "lfm2_vl",
        _text("lfm2", "lfm2", architectures=["Lfm2ForCausalLM"]),
        {**SIGLIP, "num_patches": 576, "vision_use_head": False},
        "lfm2_vl.image_processing_lfm2_vl.Lfm2VlImageProcessor",
        {"tile_size": 128, "max_tiles": 4, "max_pixels_tolerance": 0.25, "resample": 3, **COLOURS},
        {},
        "<image>",
        {
            "image_token": "<image>",
            "start": "<|image_start|>",
            "end": "<|image_end|>",
            "overview": "<|img_thumbnail|>",
            **_grid("<|img_row_{}_col_{}|>", 10),
        },
        {"projector_hidden_size": 128},
    ),
}
