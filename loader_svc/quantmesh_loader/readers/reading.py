"""Makes the `Checkpoint` that will be stored, from a model's files and the user's options."""

from dataclasses import replace

from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.load_options import LoadOptions
from quantmesh_loader.progress import Report
from quantmesh_loader.quant import quantize
from quantmesh_loader.quant.config_keys import WAIVER
from quantmesh_loader.quant.recipe import USER
from quantmesh_loader.readers import own_format
from quantmesh_loader.readers.calibrator import CachingCalibrator
from quantmesh_loader.readers.gguf import model as gguf_model
from quantmesh_loader.readers.hf import methods
from quantmesh_loader.readers.hf import model as hf_model
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.source import Source
from quantmesh_loader.spec.family import Family
from quantmesh_protos.entry import runs_only_on_cpu
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.options import WeightOptions

_LOAD_TIME = ", ".join(quantize.METHODS)


def read_model(
    source: Source,
    load: LoadOptions,
    report: Report,
    statistics: str = "",
    prediction_head: bool = False,
    assistant: Family | None = None,
) -> Checkpoint:
    """Reads a model's headers, and sets up any quantization at load.

    `statistics` is the digest of the calibration statistics to use, if this node has them. With
    `prediction_head`, that is read too, as a last layer. With the family of an `assistant`, the source holds one.
    """
    options = load.weights
    folder = None
    files = []
    stored_method: str | None
    if source.is_gguf:
        stored_method = "gguf"
    elif own_format.is_own(source):
        stored_method = own_format.NAME
    else:
        folder = hf_model.open_folder(source, assistant)
        files = folder.quantization_files
        stored_method = methods.detect(files, folder.arrays)
    load_method = _load_time_method(source, options, stored_method, files)
    overrides = options.quant_kwargs or {}
    if overrides and not load_method and stored_method in (None, "gguf", own_format.NAME):
        raise InvalidArgumentError(
            f"{USER}: {source.name} has no quantization settings to override; "
            f"name a load-time method with --quantization: {_LOAD_TIME}"
        )

    if folder:
        # With a load-time method, the user's options are that method's, and the reader gets only the waiver.
        waivers = {key: value for key, value in overrides.items() if key == WAIVER}
        checkpoint = hf_model.read_checkpoint(
            folder, stored_method, waivers if load_method else overrides, prediction_head
        )
    elif assistant:
        checkpoint = gguf_model.read_assistant(source, assistant)
    elif source.is_gguf:
        checkpoint = gguf_model.read_checkpoint(source, prediction_head)
    else:
        checkpoint = own_format.read_checkpoint(source, prediction_head)
    if checkpoint.spec.HasField("pooling"):
        _check_pooling(checkpoint, load)
    if runs_only_on_cpu(checkpoint.spec) and (load.target.device, load.target.engine) == ("cuda", "native"):
        raise invalid(
            "device",
            f"the GPU back end has neither the residual nor the attention of {checkpoint.spec.architecture} models; "
            "use --device cpu, or --engine vllm",
        )

    if load_method:
        # The config of a dense checkpoint may hold options for the method.
        configs = [
            file
            for file in files
            if stored_method is None and file.values.get("quant_method", load_method) == load_method
        ]
        calibrator = CachingCalibrator(source, load.text, report, statistics)
        checkpoint = quantize.quantize(checkpoint, load_method, configs, overrides, calibrator, load.target)
    checkpoint = _apply_dtype(checkpoint, load)
    origin = "--quantization" if options.quantization and load_method else "the checkpoint"
    method = Settings(origin, {"quant_method": load_method or stored_method})
    return replace(checkpoint, quantization=method.over(checkpoint.quantization))


def _apply_dtype(checkpoint: Checkpoint, load: LoadOptions) -> Checkpoint:
    if load.weights.dtype != "auto":
        return quantize.cast(checkpoint, load.weights.dtype)
    # The Triton kernels round each product's input to the dtype, and in any model that may exceed float16's range.
    runs_on_triton = load.target.device == "cuda" and load.target.engine == "native"
    if checkpoint.dtype == "float16" and (checkpoint.family.overflows_float16 or runs_on_triton):
        # The stored tensors keep their own types.
        return replace(checkpoint, dtype="bfloat16")
    return checkpoint


def _check_pooling(checkpoint: Checkpoint, load: LoadOptions) -> None:
    """Refuses the options that only a model which generates text can have."""
    if load.weights.is_auto or load.weights.calibration:
        raise invalid("quantization", "auto and calibration need a model that generates text; use int8")
    if load.target.engine == "vllm":
        raise invalid("engine", "embedding models and cross-encoders need the native engine")
    if len(load.target.stage_shares) > 1:
        raise invalid("pipeline_parallel_size", "only a model that generates text has stages; use --replicas")
    if load.target.ranks > 1 and checkpoint.spec.HasField("encoder"):
        raise invalid("tensor_parallel_size", "an encoder has one rank; use --replicas")


def _load_time_method(
    source: Source, options: WeightOptions, stored_method: str | None, files: list[Settings]
) -> str | None:
    """Finds the method to quantize with at load, if there is one.

    Naming the method that a checkpoint was made with is only a check.
    """
    if options.quantization is None:
        declared = methods.declared(files)
        return declared if stored_method is None and declared in quantize.METHODS.keys() - {"auto"} else None
    named = options.quantization.lower()
    if (
        stored_method
        and methods.ALIASES.get(named) == stored_method
        and "requantize" not in (options.quant_kwargs or {})
    ):
        return None
    if named in quantize.METHODS:
        return named
    if named not in methods.ALIASES:
        raise InvalidArgumentError(
            f"quantization: {named!r} is not a method; checkpoints are detected, and the load-time methods are: "
            f"{_LOAD_TIME}"
        )
    if methods.ALIASES[named] == stored_method:
        raise InvalidArgumentError(f"{USER}: requantize needs a load-time method: {_LOAD_TIME}")
    description = f"a {stored_method} checkpoint" if stored_method else "dense"
    raise InvalidArgumentError(
        f"quantization: {source.name} is {description}, and {named} cannot be "
        f"applied at load; leave the option out, or choose a load-time method: {_LOAD_TIME}"
    )
