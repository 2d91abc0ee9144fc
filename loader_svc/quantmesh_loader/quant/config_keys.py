"""Lists the keys of quantizers' configs that no reader uses, and says for each whether it is safe to ignore.

A key that is neither a method's option nor listed here is refused, since it may change the arithmetic.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from quantmesh_loader.settings import Settings

# This option of quant_kwargs lists unknown keys that the user allows to be ignored.
WAIVER = "ignore_keys"


@dataclass(frozen=True)
class OtherKeys:
    """The keys that a config may hold besides its method's options."""

    # These cannot change an answer, whatever their values.
    inert: Collection[str] = ()
    # These describe the layout, and are accepted only with one of the listed values.
    checked: Mapping[str, Collection[object]] = field(default_factory=dict)


_ROTATED = "the weights were rotated, and need their inputs rotated to match"
# These keys are refused with any method, for the given reason.
_REFUSED = {
    **dict.fromkeys(
        ["rotation", "rotation_config", "rotation_configs", "hadamard_config", "spinquant_config"], _ROTATED
    ),
    **dict.fromkeys(["super_bits", "super_group_size"], "the scales are quantized too"),
    "adapter": "the weights need a LoRA adapter",
    "weight_scale_semantics": "GPTQModel's FP8 scales divide the weights",
    "fp8_dtype_flavor": "the weights are for Gaudi 2's kind of FP8",
}
# These keys ask for rounding at run time, and are ignored with a notice. Leaving that rounding out brings the model
# closer to the original.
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

# These record how GPTQ or AWQ was run. Writers move many of them into `meta`, which no loader computes from.
_CALIBRATION = (
    "act_group_aware batch_size cache_block_outputs damp_auto_increment damp_percent dataset fallback foem gptaq "
    "hessian max_input_length meta mock_quantization model_seqlen module_name_preceding_first_block moe mse "
    "pad_token_id preprocessors scale_search_chunked_activations smoother static_groups tokenizer true_sequential "
    "weight_only"
).split()
# These record on which devices and with which kernels the writer ran.
_WRITER_RUNTIME = (
    "auto_forward_data_parallel backend calibration_data_device dense_vram_strategy dense_vram_strategy_devices device "
    "disable_exllama do_fuse exllama_config fuse_max_seq_len gc_mode model_file_base_name model_name_or_path "
    "modules_to_fuse moe_vram_strategy moe_vram_strategy_devices offload_to_disk offload_to_disk_path pack_impl "
    "telemetry use_cuda_fp16 use_exllama use_exllama_v2 wait_for_submodule_finalizers"
).split()
# AutoRound adds these to the config of whichever method it exports to. They record its tuning, the details of keys in
# `_UNUSED`, and things that the stored tensors show: which layers are quantized, and the types of their scales.
_AUTO_ROUND = (
    "amp autoround_version batch_size dataset enable_alg_ext enable_minmax_tuning enable_norm_bias_tuning "
    "enable_quanted_input gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr n_samples nsamples provider "
    "model_free seqlen train_bs use_quant_input "
    "act_data_type act_dynamic act_group_size act_sym static_attention_granularity static_kv_granularity "
    "block_name_to_quantize extra_config quant_block_list regex_config scale_dtype supported_types to_quant_block_names"
).split()
# These repeat what GPTQ's and AWQ's tensors show: the zero points, the order of inputs, and the quantized layers.
_SHOWN_BY_TENSORS = ("symmetric", "zero_point", "desc_act", "lm_head", "modules_in_block_to_quantize")

GPTQ_AND_AWQ = OtherKeys(
    (*_CALIBRATION, *_WRITER_RUNTIME, *_AUTO_ROUND, *_SHOWN_BY_TENSORS, "format", "is_marlin_format"),
    {
        "pack_dtype": ("int32", "torch.int32"),
        "data_type": ("int", "int_sym", "int_asym"),
        "awq_gemm_checkpoint": (False,),
    },
)
# These may stand in one of GPTQModel's `dynamic` rules.
DYNAMIC_RULE = OtherKeys((*_CALIBRATION, *_SHOWN_BY_TENSORS, "scale_dtype"), GPTQ_AND_AWQ.checked)
COMPRESSED_TENSORS = OtherKeys(
    (
        *("global_compression_ratio", "quantization_status", "version"),
        *("run_compressed", "dequantize", "use_optimized_inference"),  # These say how transformers runs the model.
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
    {"fmt": ("e4m3",), "scale_fmt": ("float", "ue8m0"), "expert_dtype": ("fp8", "fp4"), "num_bits": (8,)},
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
# These may stand in a dense checkpoint's config that names a load-time method. They do not affect the rounding.
LOAD_TIME = OtherKeys(_FP8_DESCRIPTION, FP8.checked)


def check_keys(settings: Settings, read: Collection[str], others: OtherKeys, waived: Collection[str]) -> list[str]:
    """Refuses keys that could change an answer and that no reader uses. Returns notices about keys that are ignored.

    `read` lists the keys that the method's reader uses, and `waived` the unknown ones that the user allows.
    """
    notices = []
    unknown = []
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
