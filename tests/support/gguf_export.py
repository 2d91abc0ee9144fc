"""Writes a Hugging Face folder as a GGUF file, with the `gguf` package and nothing of quantmesh.

test_real_models.py has llama.cpp reproduce transformers' logits from such a file, which proves this writer.
"""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors import safe_open

Type = gguf.GGMLQuantizationType


def read_tensors(folder):
    """By GGUF name, as float32, with the changes that llama.cpp's converter makes."""
    config = json.loads((Path(folder) / "config.json").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                values = tensors.get_tensor(name).float().numpy()
                if heads := rope_heads(config, name):
                    values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
                yield names.get_name(name, try_suffixes=(".weight", ".bias")), values


def rope_heads(config, name):
    return (
        config["num_attention_heads"] if "q_proj" in name else config["num_key_value_heads"] if "k_proj" in name else 0
    )


def export(folder, path, types=Type.F16, metadata=None, tensors=None):
    """`types` is a type, or a function from a matrix's name to one.

    `metadata` and `tensors` add to or replace what the folder gives; a None removes it.
    """
    values = {**_model_metadata(Path(folder)), **_tokenizer_metadata(Path(folder)), **(metadata or {})}
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"))
    for key, value in values.items():
        if value is not None:
            unsigned = type(value) is int
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            )
    for name, tensor in _merged(read_tensors(folder), tensors or {}):
        kind = Type.F32 if tensor.ndim == 1 else types(name) if callable(types) else types
        writer.add_tensor(name, tensor if tensor.dtype == np.uint8 else gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _merged(own, changes):
    yield from ((name, tensor) for name, tensor in own if name not in changes)
    yield from ((name, tensor) for name, tensor in changes.items() if tensor is not None)


def _model_metadata(folder):
    config = json.loads((folder / "config.json").read_text())
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.key_length": head_size,
        "llama.attention.value_length": head_size,
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.dimension_count": head_size,
        "llama.rope.freq_base": float(config.get("rope_parameters", config)["rope_theta"]),
    }


def _tokenizer_metadata(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1 if t not in added else 3 if added[t]["special"] else 4 for t in tokens],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": ids[config["bos_token"]],
        "tokenizer.ggml.eos_token_id": ids[config["eos_token"]],
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": config["chat_template"],
    }
