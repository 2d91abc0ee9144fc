"""Writes GGUF files of random weights in the shapes of real Llamas. Nothing is downloaded, not even a vocabulary."""

import itertools
import string
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf.constants import GGMLQuantizationType
from tokenizers.pre_tokenizers import ByteLevel

Q4_K = GGMLQuantizationType.Q4_K
Q6_K = GGMLQuantizationType.Q6_K
Q8_0 = GGMLQuantizationType.Q8_0

# Where each block holds its float16 factors, and values for them that give weights of about 0.02.
_FACTORS = {Q4_K: (slice(0, 4), [6e-5, 4.5e-4]), Q6_K: (slice(-2, None), [1.2e-5]), Q8_0: (slice(0, 2), [2.5e-4])}


@dataclass(frozen=True)
class Shapes:
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    vocab_size: int
    usual_type: GGMLQuantizationType
    finer_type: GGMLQuantizationType  # Of the output head, and of some layers' value and down projections.


LLAMA_8B = Shapes(32, 4096, 14336, 32, 8, 128256, Q4_K, Q6_K)
# These are the first 8 of SmolLM3-3B's 36 layers.
SMOLLM3_8_LAYERS = Shapes(8, 2048, 11008, 16, 4, 128256, Q4_K, Q6_K)
SMOL_135M = Shapes(30, 576, 1536, 9, 3, 49152, Q8_0, Q8_0)


def write(path: Path, shapes: Shapes) -> Path:
    """The types are mixed as `llama-quantize` mixes them for Q4_K_M."""
    writer = gguf.GGUFWriter(path, "llama")
    _add_settings(writer, shapes)
    _add_vocabulary(writer, shapes.vocab_size)
    rng = np.random.default_rng(0)
    hidden = shapes.hidden_size
    kv_width = hidden // shapes.heads * shapes.kv_heads

    def add_matrix(name: str, rows: int, columns: int, kind: GGMLQuantizationType = shapes.usual_type) -> None:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        words = rng.integers(1 << 64, size=rows * columns // block_weights * block_bytes // 8, dtype=np.uint64)
        blocks = words.view(np.uint8).reshape(-1, block_bytes)
        place, factors = _FACTORS[kind]
        blocks[:, place] = np.array(factors, np.float16).view(np.uint8)
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    add_matrix("token_embd", shapes.vocab_size, hidden)
    add_matrix("output", shapes.vocab_size, hidden, shapes.finer_type)
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    eighth = shapes.layers // 8
    for layer in range(shapes.layers):
        is_finer = layer < eighth or layer >= 7 * eighth or (layer - eighth) % 3 == 2
        sensitive_type = shapes.finer_type if is_finer else shapes.usual_type
        add_matrix(f"blk.{layer}.attn_q", hidden, hidden)
        add_matrix(f"blk.{layer}.attn_k", kv_width, hidden)
        add_matrix(f"blk.{layer}.attn_v", kv_width, hidden, sensitive_type)
        add_matrix(f"blk.{layer}.attn_output", hidden, hidden)
        add_matrix(f"blk.{layer}.ffn_gate", shapes.intermediate_size, hidden)
        add_matrix(f"blk.{layer}.ffn_up", shapes.intermediate_size, hidden)
        add_matrix(f"blk.{layer}.ffn_down", hidden, shapes.intermediate_size, sensitive_type)
        for norm in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{norm}.weight", np.ones(hidden, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_settings(writer: gguf.GGUFWriter, shapes: Shapes) -> None:
    writer.add_block_count(shapes.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(shapes.hidden_size)
    writer.add_feed_forward_length(shapes.intermediate_size)
    writer.add_head_count(shapes.heads)
    writer.add_head_count_kv(shapes.kv_heads)
    writer.add_rope_freq_base(5e5)
    writer.add_rope_dimension_count(shapes.hidden_size // shapes.heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shapes.vocab_size)


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """The bytes, and then runs of letters. Each has two merges, as Llama 3's tokens do, so it takes as long to load."""
    specials = ["<|begin_of_text|>", "<|end_of_text|>"]
    alphabet = sorted(ByteLevel.alphabet())
    runs = (letters for length in (2, 3, 4) for letters in itertools.product(string.ascii_lowercase, repeat=length))
    words = ["".join(letters) for letters in itertools.islice(runs, size - len(alphabet) - len(specials))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*alphabet, *words, *specials])
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - len(specials)) + [gguf.TokenType.CONTROL] * len(specials))
    writer.add_token_merges([f"{word[:cut]} {word[cut:]}" for word in words for cut in sorted({1, len(word) - 1})])
    writer.add_bos_token_id(size - 2)
    writer.add_eos_token_id(size - 1)
