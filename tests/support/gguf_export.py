"""Writes a Hugging Face folder as a GGUF file, with the `gguf` package and nothing of quantmesh.

test_families.py and test_real_models.py have llama.cpp reproduce transformers' logits from such files,
which proves this writer.
"""

import json
import math
import re
from pathlib import Path

import gguf
import numpy as np
from safetensors import safe_open
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

Type = gguf.GGMLQuantizationType


# It writes only the first families. Tests take files from it where they change metadata or tensors.
ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "phi": "phi2",
    "gemma3_text": "gemma3",
}


def architecture(config):
    return ARCHITECTURES.get(config["model_type"], config["model_type"])


def read_tensors(folder):
    """Yields a folder's tensors by their GGUF names, as float32, with the changes that llama.cpp's converter makes."""
    config = json.loads((Path(folder) / "config.json").read_text())
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture(config))
    names = gguf.get_tensor_name_map(kind, config["num_hidden_layers"])
    experts = {}
    for file in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                values = tensors.get_tensor(name).float().numpy()
                if heads := rope_heads(config, name):
                    values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
                if config["model_type"].startswith("gemma") and name.endswith("norm.weight"):
                    values = values + 1
                if expert := re.fullmatch(r"model\.layers\.(\d+)\..*experts\.(\d+)\.(\w+)\.weight", name):
                    role = {"w1": "gate", "w3": "up", "w2": "down"}.get(expert[3], expert[3].removesuffix("_proj"))
                    experts.setdefault(f"blk.{expert[1]}.ffn_{role}_exps.weight", {})[int(expert[2])] = values
                else:
                    yield names.get_name(name, try_suffixes=(".weight", ".bias")), values
    yield from ((name, np.stack([stack[i] for i in sorted(stack)])) for name, stack in experts.items())
    yield from _rope_tensors(folder, config)


def rope_heads(config, name):
    if architecture(config) not in ("llama", "smollm3"):
        return 0
    if "q_proj" in name:
        return config["num_attention_heads"]
    return config["num_key_value_heads"] if "k_proj" in name else 0


def _rope(config):
    rope = config.get("rope_parameters", config)
    return rope.get("full_attention", rope)


def _rope_tensors(folder, config):
    rope = _rope(config)
    if rope.get("rope_type") == "llama3":
        scaled = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(folder))[0].numpy()
        plain = rope["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        yield "rope_freqs.weight", (plain / scaled).astype(np.float32)
    if rope.get("rope_type") == "longrope":
        yield from ((f"rope_factors_{n}.weight", np.float32(rope[f"{n}_factor"])) for n in ("long", "short"))


def export(folder, path, types=Type.F16, metadata=None, tensors=None, **splitting):
    """`types` is a type, or a function from a matrix's name to one.

    `metadata` and `tensors` add to or replace what the folder gives; a None removes it.
    """
    values = {**_model_metadata(Path(folder)), **_tokenizer_metadata(Path(folder)), **(metadata or {})}
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"), **splitting)
    for key, value in values.items():
        if value is not None:
            unsigned = type(value) is int
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            )
    for name, tensor in _merged(read_tensors(folder), tensors or {}):
        kind = Type.F32
        if tensor.ndim > 1 and "gate_inp" not in name:
            kind = types(name) if callable(types) else types
        writer.add_tensor(name, tensor if tensor.dtype == np.uint8 else gguf.quantize(tensor, kind), raw_dtype=kind)
    finish(writer)
    return path


def finish(writer):
    """Writes all that a `GGUFWriter` has been given, and closes it."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _merged(original, changes):
    yield from ((name, tensor) for name, tensor in original if name not in changes)
    yield from ((name, tensor) for name, tensor in changes.items() if tensor is not None)


def _model_metadata(folder):
    config = json.loads((folder / "config.json").read_text())
    name = architecture(config)
    rope = _rope(config)
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    values = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps"),
        "attention.layer_norm_epsilon": config.get("layer_norm_eps"),
        "attention.sliding_window": config.get("sliding_window"),
        "attn_logit_softcapping": config.get("attn_logit_softcapping"),
        "final_logit_softcapping": config.get("final_logit_softcapping"),
        "expert_count": config.get("num_local_experts", config.get("num_experts")),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "rope.dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    original = rope.get("original_max_position_embeddings")
    if rope.get("rope_type") in ("linear", "yarn"):
        values |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope.get("rope_type") in ("yarn", "longrope"):
        values["rope.scaling.original_context_length"] = original
    if rope.get("rope_type") == "longrope":
        values["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(values["context_length"] / original, original))
    return {"general.architecture": name} | {f"{name}.{key}": value for key, value in values.items()}


def _tokenizer_metadata(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    added_types = {
        text: (gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED).value
        for text, token in added.items()
    }
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [added_types.get(token, gguf.TokenType.NORMAL.value) for token in tokens],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": ids[config["bos_token"]],
        "tokenizer.ggml.eos_token_id": ids[config["eos_token"]],
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": config["chat_template"],
    }
