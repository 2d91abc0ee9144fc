"""Checkpoints for the compile tests: one layer, with the heads and windows of published models.

Most share their widths, and differ from a dense Llama in one thing. So most of their kernels are compiled only once.
"""

import gguf
import numpy as np
import torch

from quantmesh_loader.readers.gguf.blocks import READERS
from tests.support import compressed, gguf_export, gptq, tiny
from tests.support.families import FAMILIES, heads
from tests.support.weights import random_blocks

# This is the smallest width at which decoding splits a product's sum.
WIDTH = 1024
SMOLLM2 = heads(9, 3, 64) | {"hidden_size": 576, "intermediate_size": 1536, "tie_word_embeddings": True}
LLAMA_8B = heads(32, 8, 128) | {"hidden_size": 4096, "intermediate_size": 4096}


def dense(folder, family="llama", **settings):
    defaults = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    defaults |= {"max_position_embeddings": 8192, **FAMILIES[family].published}
    return tiny.save(folder, dtype=torch.bfloat16, model_type=family, **defaults | settings)


def write_gguf(source, path, types):
    """`types` gives a type to each matrix whose name holds its key. The others stay bfloat16."""

    def type_of(name):
        return gguf.GGMLQuantizationType[next((kind for part, kind in types.items() if part in name), "BF16")]

    tensors = {}
    for name, values in gguf_export.read_tensors(source):
        # The gguf package cannot round to most block types, so these get random blocks.
        if values.ndim == 2 and gguf.GGML_QUANT_SIZES[type_of(name)][0] > 1:
            tensors[name] = np.tile(random_blocks(type_of(name), 1, values.shape[1]), (len(values), 1))
    return gguf_export.export(source, path, type_of, tensors=tensors)


# Each of these gives models and their options. In each model, the down projection alone is quantized, and the
# embedding if the format can do that.
ONLY_DOWN = {"ignore": ["re:(?!.*down_proj)"]}


def gguf_types(source, folder):
    for kind in READERS:
        yield write_gguf(source, folder / f"{kind}.gguf", {"token_embd": kind, "ffn_down": kind}), {}


def gptq_and_awq(source, folder):
    schemes = [{"bits": 3}, {"desc_act": True, "sym": False}, {"method": "awq"}]
    for index, scheme in enumerate(schemes):
        gptq.write(source, folder / f"gptq{index}", layer=lambda name: None if "down_proj" in name else False, **scheme)
        yield folder / f"gptq{index}", {"quant_kwargs": ONLY_DOWN}


def compressed_tensors(source, folder):
    targets = ["re:.*down_proj"]
    weights = [
        {"num_bits": 7, "group_size": 8},
        {"num_bits": 6, "type": "float", "group_size": 32, "scale_dtype": "torch.uint8"},
    ]
    schemes = [{preset: targets} for preset in ("W4A16", "W8A8", "FP8_BLOCK", "MXFP8", "NVFP4")]
    schemes += [{"group_0": {"targets": targets, "weights": scheme}} for scheme in weights]
    for index, scheme in enumerate(schemes):
        compressed.write(source, folder / f"compressed{index}", scheme)
        yield folder / f"compressed{index}", {}


def rounded_at_load(source, folder):
    for method, settings in [("int4", {}), ("int8", {}), ("fp8", {}), ("deepspeedfp", {"num_bits": 6})]:
        yield source, {"quantization": method, "quant_kwargs": ONLY_DOWN | settings}


FORMATS = (gguf_types, gptq_and_awq, compressed_tensors, rounded_at_load)
