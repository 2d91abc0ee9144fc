"""Runs in an environment with bitsandbytes, MLX, ModelOpt and AutoRound: quantizes a folder with one of them, then
saves the weights that the tool itself decodes.

write_others.py JOB.json
"""

import copy
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def bitsandbytes(dense, folder, settings):
    from bitsandbytes.functional import dequantize_4bit

    config = BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = AutoModelForCausalLM.from_pretrained(dense, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    weights = {name.removesuffix(".weight"): weight for name, weight in model.named_parameters()}
    return {
        name: dequantize_4bit(weight.data, weight.quant_state).float().numpy()
        for name, weight in weights.items()
        if hasattr(weight, "quant_state")
    }


def mlx(dense, folder, settings):
    import mlx.core as mx
    import mlx_lm

    config = json.loads(Path(dense, "config.json").read_text())
    if "num_local_experts" in config:  # MLX reads the keys that were published
        config |= {"num_experts": config["num_local_experts"], "head_dim": 32, **config["rope_parameters"]}
        Path(dense, "config.json").write_text(json.dumps(config))
    mlx_lm.convert(dense, folder, quantize=True, **settings)
    found = {}
    for name, module in mlx_lm.load(folder)[0].named_modules():
        if "scales" in module:
            scales = module.scales.astype(mx.float32)
            biases = module.biases.astype(mx.float32)
            found[name] = np.array(mx.dequantize(module.weight, scales, biases, module.group_size, module.bits))
    return found


def modelopt(dense, folder, settings):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import QUANTIZATION_FP8, from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from safetensors.torch import load_file

    model = AutoModelForCausalLM.from_pretrained(dense)
    mtq.quantize(model, getattr(mtq, settings["recipe"]), lambda model: model(torch.tensor([job["tokens"]])))
    export_hf_checkpoint(model, export_dir=folder)
    stored = load_file(Path(folder, "model.safetensors"))
    found = {}
    for name in (key.removesuffix(".weight_scale") for key in stored if key.endswith(".weight_scale")):
        codes = stored[f"{name}.weight"]
        scale = stored[f"{name}.weight_scale"]
        if codes.dtype == torch.uint8:
            packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
            weight = packed.dequantize(scale=scale, double_scale=stored[f"{name}.weight_scale_2"], block_sizes={-1: 16})
        else:
            weight = from_quantized_weight(codes, scale.reshape(-1, 1), QUANTIZATION_FP8, torch.float32)
        found[name] = weight.float().numpy()
    return found


def auto_round(dense, folder, settings):
    from auto_round import AutoRound

    layout = settings.pop("format", "auto_round")
    settings |= {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}
    model, layers = AutoRound(dense, **copy.deepcopy(settings)).quantize()
    found = {
        name: model.get_submodule(name).weight.detach().float().numpy() for name in layers if layers[name]["bits"] < 16
    }
    # It can pack for AWQ only while it rounds, and it chooses a folder of its own. Plain rounding gives the same again.
    _, written = AutoRound(dense, **settings).quantize_and_save(f"{folder}-parent", format=layout)
    shutil.copytree(written[0] if isinstance(written, list) else written, folder, dirs_exist_ok=True)
    return found


if __name__ == "__main__":  # AutoRound starts processes, which import this file
    job = json.loads(Path(sys.argv[1]).read_text())
    tool = {function.__name__: function for function in (bitsandbytes, mlx, modelopt, auto_round)}[
        job["settings"].pop("tool")
    ]
    save_file(
        {
            name: np.ascontiguousarray(weight)
            for name, weight in tool(job["dense"], job["folder"], job["settings"]).items()
        },
        job["found"],
    )
    AutoTokenizer.from_pretrained(job["dense"]).save_pretrained(job["folder"])
