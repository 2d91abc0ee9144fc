"""Tells which method a folder's weights were quantized with, and finds its reader."""

from collections.abc import Mapping, Sequence
from typing import Any

from quantmesh_kernels.weight import E4M3
from quantmesh_loader.checkpoint import StoredArray
from quantmesh_loader.quant import quantize
from quantmesh_loader.quant.recipe import Recipe
from quantmesh_loader.readers.hf import auto_round, bitsandbytes, gptq, mlx, modelopt, mxfp4, scaled_experts
from quantmesh_loader.readers.hf.modules import Reader
from quantmesh_loader.settings import Settings

# vLLM names a method and its kernel in one word.
ALIASES = {
    **dict.fromkeys(["gptq", "gptq_marlin", "gptq_bitblas", "auto_gptq", "marlin"], "gptq"),
    **dict.fromkeys(["awq", "awq_marlin", "auto_awq"], "awq"),
    **dict.fromkeys(["compressed-tensors", "compressed_tensors", "sparseml"], "compressed-tensors"),
    "fp8": "fp8",
    **dict.fromkeys(["auto-round", "auto_round", "intel/auto-round"], "auto-round"),
    **dict.fromkeys(["modelopt", "modelopt_fp4", "modelopt_mixed"], "modelopt"),
    **{name: name for name in ("bitsandbytes", "mlx", "mxfp4", "gguf")},
}
_OPENERS = {
    "gptq": gptq.open_gptq,
    "awq": gptq.open_awq,
    "auto-round": auto_round.open_auto_round,
    "bitsandbytes": bitsandbytes.open_bitsandbytes,
    "mlx": mlx.open_mlx,
    "modelopt": modelopt.open_modelopt,
    "mxfp4": mxfp4.open_mxfp4,
    scaled_experts.METHOD: scaled_experts.open_scaled_experts,
}


def declared(files: Sequence[Settings]) -> str | None:
    """Gives the method that the config of the highest precedence names."""
    names = [file.get("quant_method", str).lower() for file in files if "quant_method" in file]
    return names[-1] if names else None


def detect(files: Sequence[Settings], arrays: Mapping[str, StoredArray]) -> str | None:
    """Names the method that the weights are stored in.

    It gives None for dense weights, also where the config asks for a load-time method.
    """
    name = declared(files)
    if name == "fp8" and any(array.dtype == E4M3 for array in arrays.values()):
        return name
    if name in quantize.METHODS and name != "auto":
        return None
    if name is not None:
        if ALIASES.get(name) in (None, "gguf"):
            known = ", ".join(method for method in dict.fromkeys(ALIASES.values()) if method != "gguf")
            raise files[-1].error(f"the method {name!r:.60} is not supported; these are: {known}")
        return ALIASES[name]
    if any("config_groups" in file for file in files):
        return "compressed-tensors"
    # Without a config, the shapes tell: AWQ packs along the outputs, and GPTQ along the inputs.
    for tensor, packed in arrays.items():
        if tensor.endswith(scaled_experts.MARKER):
            return scaled_experts.METHOD
        if tensor.endswith(".qweight"):
            scales = arrays.get(tensor.removesuffix("qweight") + "scales")
            return "awq" if scales and scales.shape[-1:] != packed.shape[-1:] else "gptq"
    return None


def open_reader(method: str, files: Sequence[Settings], overrides: Mapping[str, Any]) -> tuple[Recipe, Reader]:
    if method in _OPENERS:
        return _OPENERS[method](files, overrides)
    # This is imported late, because its library imports torch and transformers.
    from quantmesh_loader.readers.hf import compressed

    return (compressed.open_fp8 if method == "fp8" else compressed.open_compressed)(files, overrides)
