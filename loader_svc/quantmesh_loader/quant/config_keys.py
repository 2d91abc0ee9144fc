"""The keys of the quantizers' configs that no reader looks at, and why that is safe or not.

A key that is neither a method's option nor listed here is refused, since it may change the arithmetic.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from quantmesh_loader.settings import Settings

WAIVER = "ignore_keys"  # the key of quant_kwargs that lets unknown keys pass


@dataclass(frozen=True)
class OtherKeys:
    inert: Collection[str] = ()  # they cannot change an answer
    # The values that can be read, for keys that describe the layout. The stored tensors need no more than that.
    checked: Mapping[str, Collection[object]] = field(default_factory=dict)


_ROTATED = "the weights were rotated, and need their inputs rotated to match"
# With any method.
_REFUSED = {
    **dict.fromkeys(
        ["rotation", "rotation_config", "rotation_configs", "hadamard_config", "spinquant_config"], _ROTATED
    ),
    **dict.fromkeys(["super_bits", "super_group_size"], "the scales are quantized too"),
    "adapter": "the weights need a LoRA adapter",
    "weight_scale_semantics": "GPTQModel's FP8 scales divide the weights",
    "fp8_dtype_flavor": "the weights are for Gaudi 2's kind of FP8",
}
# They ask for rounding at run time. Leaving that out brings the model closer to the one that was quantized.
_UNUSED = {
    **dict.fromkeys(
        ["activation", "act_bits", "attention_input_activations", "static_attention_dtype"],
        "activations are kept at least as precisely",
    ),
    **dict.fromkeys(
        ["kv_cache_scheme", "kv_cache_quant_algo", "static_kv_dtype"],
        "the KV cache is kept in at least 16 bits, which is more exact",
    ),
}

# How GPTQ's and AWQ's writers found the weights. They move many of these into `meta`, which no loader computes from.
_CALIBRATION = (
    "act_group_aware batch_size cache_block_outputs damp_auto_increment damp_percent dataset fallback foem gptaq "
    "hessian max_input_length meta mock_quantization model_seqlen module_name_preceding_first_block moe mse "
    "pad_token_id preprocessors scale_search_chunked_activations smoother static_groups tokenizer true_sequential "
    "weight_only"
).split()
# Where and with which kernels the writer ran.
_MACHINERY = (
    "auto_forward_data_parallel backend calibration_data_device dense_vram_strategy dense_vram_strategy_devices device "
    "disable_exllama do_fuse exllama_config fuse_max_seq_len gc_mode model_file_base_name model_name_or_path "
    "modules_to_fuse moe_vram_strategy moe_vram_strategy_devices offload_to_disk offload_to_disk_path pack_impl "
    "telemetry use_cuda_fp16 use_exllama use_exllama_v2 wait_for_submodule_finalizers"
).split()
# AutoRound adds these to the config of whichever method it exports to: its tuning, the details of keys in `_UNUSED`,
# and what the stored tensors show, which is the layers that are quantized and the types of their scales.
_AUTO_ROUND = (
    "amp autoround_version batch_size dataset enable_alg_ext enable_minmax_tuning enable_norm_bias_tuning "
    "enable_quanted_input gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr n_samples nsamples provider "
    "model_free seqlen train_bs use_quant_input "
    "act_data_type act_dynamic act_group_size act_sym static_attention_granularity static_kv_granularity "
    "block_name_to_quantize extra_config quant_block_list regex_config scale_dtype supported_types to_quant_block_names"
).split()
# What GPTQ's and AWQ's tensors show for themselves: the zero points, the order of inputs, and the quantized layers.
_SHOWN = ("symmetric", "zero_point", "desc_act", "lm_head", "modules_in_block_to_quantize")

GPTQ_AND_AWQ = OtherKeys(
    (*_CALIBRATION, *_MACHINERY, *_AUTO_ROUND, *_SHOWN, "format", "is_marlin_format"),
    {
        "pack_dtype": ("int32", "torch.int32"),
        "data_type": ("int", "int_sym", "int_asym"),
        "awq_gemm_checkpoint": (False,),
    },
)
# In one of GPTQModel's `dynamic` rules.
DYNAMIC_RULE = OtherKeys((*_CALIBRATION, *_SHOWN, "scale_dtype"), GPTQ_AND_AWQ.checked)
COMPRESSED_TENSORS = OtherKeys(
    (
        *("global_compression_ratio", "quantization_status", "version"),
        *("run_compressed", "dequantize", "use_optimized_inference"),  # how transformers runs it
        *_AUTO_ROUND,
    )
)
SPARSITY = OtherKeys(
    ("format", "global_sparsity", "sparsity_structure", "targets", "ignore", "registry_requires_subclass")
)
# A transform that is part of the weights leaves nothing to compute, however it was drawn.
TRANSFORMS = OtherKeys(("config_groups",))
TRANSFORM_SCHEME = OtherKeys(("type", "apply", "randomize", "requires_grad", "head_dim", "precision"))
TRANSFORM_STEP = OtherKeys(("targets", "location", "inverse", "ignore"))
# These say how activations are rounded and how transformers runs the model, or repeat what the stored scales show.
_FP8_DESCRIPTION = (
    "act_per_tensor activation_scheme dequantize is_checkpoint_fp8_serialized weight_per_tensor"
).split()
FP8 = OtherKeys(
    (
        *_FP8_DESCRIPTION,
        *("modules_to_convert", "data_type", "group_size", "packing_format", "symmetric", *_AUTO_ROUND),
    ),
    {"fmt": ("e4m3",), "scale_fmt": ("float", "ue8m0"), "expert_dtype": ("fp8",), "num_bits": (8,)},
)
MXFP4 = OtherKeys(("dequantize",))
MLX = OtherKeys(("num_bits", "group_size"), {"mode": ("affine",), "rope_traditional": (False,)})
MODELOPT = OtherKeys(
    ("config_groups", "exclude_modules", "group_size", "producer", "quantized_layers"),
    {"quant_algo": ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")},
)
BITSANDBYTES = OtherKeys(
    (
        *("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant"),
        *("llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight", "llm_int8_skip_modules"),
        *("llm_int8_threshold", "load_in_4bit", "_load_in_4bit", "_load_in_8bit"),
    ),
    {"load_in_8bit": (False,)},
)
# In the config of dense weights that names a load-time method. Only the method's own options say how they are rounded.
LOAD_TIME = OtherKeys(_FP8_DESCRIPTION, FP8.checked)


def check_keys(settings: Settings, read: Collection[str], others: OtherKeys, waived: Collection[str]) -> list[str]:
    """Refuses the keys that could change an answer and are not `read`. Gives notices of the ones that are left out."""
    notices, unknown = [], []
    for key, value in settings.values.items():
        if key in read or key in others.inert or value in (None, {}, []):
            continue
        if key in others.checked:
            if value not in others.checked[key]:
                allowed = " or ".join(map(str, others.checked[key]))
                raise settings.error(f"{key}={value!r:.60} is not supported; use a checkpoint with {allowed}", key)
        elif key in _REFUSED:
            if value:
                raise settings.error(f"{key} is not supported: {_REFUSED[key]}; use a checkpoint made without it", key)
        elif key in _UNUSED:
            notices.append(f"{key} is unused: {_UNUSED[key]}")
        else:
            unknown.append(key)
    if refused := [key for key in unknown if key not in waived]:
        names = ",".join(refused)
        raise settings.error(
            f"unknown keys may change how the weights are to be read: {names:.300}; if these do not, "
            f"set {WAIVER}={names:.300} in quant_kwargs"
        )
    if unknown:
        notices.append(f"{settings.origin}: ignoring unknown keys: {', '.join(unknown)}")
    return notices
