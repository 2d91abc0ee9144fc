"""Tiny random models from transformers, and their float32 logits."""

import functools
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.families import FAMILIES

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIALS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 323  # This is no multiple of any tile.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROSE = (
    "The lighthouse at the end of the harbour was built in 1874, after two ships were lost on the rocks in a single "
    "winter. Its keeper climbed the stairs four times each night to trim the wick and wind the clockwork that turned "
    "the lens. Electricity arrived in 1931, and the last keeper left fifty years later. Today the tower is a museum, "
    "and visitors who reach the top can see the islands to the north on a clear day.\n\n"
    "def mean(values):\n    if not values:\n        raise ValueError('no values')\n"
    "    return sum(values) / len(values)\n\n"
    "To make the soup, soften two onions in butter, add the carrots and a litre of stock, and simmer for twenty "
    "minutes. Blend it until smooth, then season with salt and a little orange juice. Water boils at a lower "
    "temperature on a mountain because the air presses less heavily on its surface, so cooking there takes longer. "
    "A train that leaves at nine and covers 240 kilometres at 80 kilometres an hour will arrive at noon."
)
# A vision tower of next to no size, under the keys of each family that has one.
VISION = dict.fromkeys(
    ["hidden_size", "intermediate_size", "out_hidden_size", "head_dim", "num_position_embeddings"], 16
)
VISION |= dict.fromkeys(["mm_embed_dim", "mm_posemb_size", "output_proj_dims", "position_embedding_size"], 16)
VISION |= {
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "depth": 1,
    "num_attention_heads": 1,
    "num_heads": 1,
    "deepstack_visual_indexes": [],
}
TOKENS = np.random.default_rng(0).integers(len(SPECIALS), VOCABULARY, 70).tolist()

transformers.logging.disable_progress_bar()


@functools.cache
def tokenizer_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    return tokenizer.to_str()


def download(repo, shards=1):
    """Downloads a SmolLM model from the Hub, and gives its folder."""
    names = ["config", "generation_config", "tokenizer", "tokenizer_config", "special_tokens_map"]
    weights = ["model.safetensors"]
    if shards > 1:
        names.append("model.safetensors.index")
        weights = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    paths = [hf_hub_download(repo, file) for file in (*(f"{name}.json" for name in names), *weights)]
    return Path(paths[0]).parent


def _auto_class(config):
    is_wrapper = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


def make_config(model_type="llama", **settings):
    defaults = {
        "vocab_size": VOCABULARY,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(model_type, **defaults | settings)
    if wrapper := model_type in FAMILIES and FAMILIES[model_type].wrapper:
        tied = config.tie_word_embeddings
        config = transformers.AutoConfig.for_model(
            wrapper, text_config=config.to_dict(), vision_config=dict(VISION), tie_word_embeddings=tied
        )
    return config


def make(model_type="llama", seed=0, **settings):
    """Makes a model with sharp attention and random norms and biases. A fresh one would hide faults in RoPE."""
    return randomize(make_config(model_type, **settings), model_type, seed)


def randomize(config, model_type, seed=0):
    torch.manual_seed(seed)
    model = _auto_class(config).from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # With a fast decay, a state would forget its faults.
            parameter.data.normal_(-2.5, 1)
        elif name.endswith((".scale", ".query", "position_bias", "position_bias.proj")) and model_type.startswith(
            ("deepseek_v4", "inkling")
        ):
            parameter.data.normal_(name.endswith("scale"), 0.2 if name.endswith("scale") else 1)
        elif parameter.ndim == 1:
            centred = name.endswith("bias") or model_type.startswith(("gemma2", "gemma3"))
            parameter.data.normal_(0 if centred else 1, 0.2)
            if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):  # Its scores have no other scale.
                parameter.data *= 0.3
        else:
            sharp = any(part in name for part in ("q_proj", "k_proj", "qkv_proj"))
            parameter.data.normal_(0, (1.5 if sharp else 1) * parameter.shape[-1] ** -0.5)
            # This makes some values reach the clamp.
            if model_type in ("gpt_oss", "deepseek_v4") and name.endswith("gate_up_proj"):
                parameter.data *= 5
    for name, buffer in model.named_buffers():
        if name.endswith(("_bias", "layer_scalar")):
            buffer.normal_(name.endswith("layer_scalar"), 0.2)
        if name.endswith("tid2eid"):
            buffer.copy_(torch.rand(len(buffer), config.n_routed_experts).argsort()[:, : buffer.shape[1]])
    return model


def save(folder, model=None, dtype=torch.float32, **settings):
    folder = Path(folder)
    (make(**settings) if model is None else model).to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    if settings.get("model_type") == "granitemoehybrid":
        # llama.cpp's converter needs the published names of the layers' types.
        kinds = ["attention" if kind == "full_attention" else "mamba" for kind in settings["layer_types"]]
        edit_json(folder / "config.json", layer_types=kinds)
    if settings.get("model_type") == "qwen4_exp_text":
        publish_qwen4_layer_types(folder)
    return folder


def publish_qwen4_layer_types(folder):
    """llama.cpp's converter knows a layer with an indexer only by the name that published checkpoints give it."""
    config = Path(folder, "config.json")
    config.write_text(config.read_text().replace("indexed_attention", "full_attention"))


def save_tokenizer(folder):
    (folder / "tokenizer.json").write_text(tokenizer_json())
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def edit_tensors(folder, changes):
    """Replaces or adds tensors in a folder. A value of None removes a tensor."""
    file = Path(folder) / "model.safetensors"
    tensors = load_file(file) | changes
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items() if tensor is not None},
        file,
        {"format": "pt"},
    )


def load(folder, **options):
    return _auto_class(
        transformers.AutoConfig.from_pretrained(folder, trust_remote_code=options.get("trust_remote_code"))
    ).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options)


def logits(model, tokens=TOKENS):
    """Gives transformers' logits for a model, or for the model in a folder."""
    model = model if isinstance(model, torch.nn.Module) else load(model)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().numpy()
