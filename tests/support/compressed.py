"""Writes compressed-tensors checkpoints with that library's own matching, compressors and decoders."""

import shutil

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.support import tiny


def qparams(weight, arguments):
    tall, wide = arguments.block_structure or {"tensor": weight.shape}.get(
        arguments.strategy, (1, arguments.group_size or weight.shape[1])
    )
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % wide, 0, -weight.shape[0] % tall))
    tiles = padded.unflatten(1, (-1, wide)).unflatten(0, (-1, tall))
    low = tiles.amin((1, 3))
    high = tiles.amax((1, 3))
    state = {}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
    if arguments.strategy == "tensor":
        scale = scale.reshape(1)
        zero = zero.reshape(1)
    return state | {"weight_scale": scale, "weight_zero_point": zero}


def write(dense, folder, groups, ignore=("lm_head",), **extra):
    """Gives a second folder, which holds the weights that the library decodes."""
    reference = shutil.copytree(dense, folder.with_name(f"{folder.name}-reference"))
    shutil.copytree(dense, folder)
    config = QuantizationConfig(config_groups=groups, ignore=list(ignore))
    for scheme in config.config_groups.values():
        scheme.format = infer_module_format(torch.nn.Linear, scheme)
    model = tiny.load(dense)
    apply_quantization_config(model, config, show_progress=False)
    packed = {}
    values = {}
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            compressor = BaseCompressor.get_value_from_registry(scheme.format.value)
            state = compressor.compress(
                {"weight": module.weight.data} | qparams(module.weight.data, scheme.weights), scheme
            )
            if scheme.input_activations and scheme.input_activations.dynamic is not True:
                state["input_global_scale" if scheme.input_activations.dynamic else "input_scale"] = torch.ones(1)
            packed |= {f"{name}.weight": None} | {f"{name}.{key}": value.contiguous() for key, value in state.items()}
            values[f"{name}.weight"] = compressor.decompress(state, scheme)["weight"].float().contiguous()
    formats = {scheme.format.value for scheme in config.config_groups.values()}
    config.format = formats.pop() if len(formats) == 1 else "mixed-precision"
    config.quantization_status = "compressed"
    tiny.edit_tensors(folder, packed)
    tiny.edit_tensors(reference, values)
    tiny.edit_json(folder / "config.json", quantization_config=config.model_dump(mode="json", warnings=False) | extra)
    return reference


def linear(**weights):
    return {"group_0": {"targets": ["Linear"], "weights": weights}}
