"""llama.cpp, as the independent writer and reader of GGUF files."""

import ctypes

import gguf
import llama_cpp
import numpy as np
import torch

from tests.support import tiny
from tests.support.gguf_export import rope_heads


def quantize(source, target, kind, pure=False, again=False):
    """What `llama-quantize SOURCE TARGET KIND` calls."""
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    params.pure = pure
    params.allow_requantize = again
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)) == 0
    return target


def logits(path, tokens):
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), min(2, torch.get_num_threads()))
    model = llama_cpp.Llama(str(path), logits_all=True, n_ctx=512, verbose=False, **threads)
    model.eval(tokens)
    scores = np.array(model.scores[: len(tokens)])
    model.close()
    return scores


def vocabulary(path):
    return llama_cpp.Llama(str(path), vocab_only=True, verbose=False)


def dequantized_model(folder, path):
    """The folder's transformers model, with the weights that `gguf.dequantize` finds in the file."""
    model = tiny.load(folder)
    config = model.config.to_dict()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight", ".bias"))]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if heads := rope_heads(config, name):
            values = values.reshape(heads, -1, 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        parameter.data = torch.tensor(values)
    return model
