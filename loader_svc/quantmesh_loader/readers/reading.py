"""From a model's files and the user's options to the `Checkpoint` that will be stored."""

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
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.options import WeightOptions

_LOAD_TIME = ", ".join(quantize.METHODS)


def read_model(source: Source, load: LoadOptions, report: Report, statistics: str = "") -> Checkpoint:
    """`statistics` is the digest of those that calibration should use, if this node has them."""
    options, prediction_head, is_own = load.weights, load.target.prediction_head, own_format.is_own(source)
    folder = None if source.is_gguf or is_own else hf_model.open_folder(source)
    files = folder.quantization_files if folder else []
    stored = methods.detect(files, folder.arrays) if folder else own_format.NAME if is_own else "gguf"
    wanted = _load_time_method(source, options, stored, files)
    overrides = options.quant_kwargs or {}
    if overrides and not wanted and stored in (None, "gguf", own_format.NAME):
        raise InvalidArgumentError(
            f"{USER}: {source.name} has no quantization settings to override; "
            f"name a load-time method with --quantization: {_LOAD_TIME}"
        )

    if folder:
        waivers = {key: value for key, value in overrides.items() if key == WAIVER}
        checkpoint = hf_model.read_checkpoint(folder, stored, waivers if wanted else overrides, prediction_head)
    elif is_own:
        checkpoint = own_format.read_checkpoint(source, prediction_head)
    else:
        checkpoint = gguf_model.read_checkpoint(source, prediction_head)
    if checkpoint.spec.HasField("pooling"):
        _check_pooling(checkpoint, load)
    if wanted:
        own = [file for file in files if stored is None and file.values.get("quant_method", wanted) == wanted]
        checkpoint = quantize.quantize(
            checkpoint, wanted, own, overrides, CachingCalibrator(source, load.text, report, statistics)
        )
    if options.dtype != "auto":
        checkpoint = quantize.cast(checkpoint, options.dtype)
    elif checkpoint.dtype == "float16" and (checkpoint.family.overflows_float16 or _is_for_triton(load)):
        checkpoint = replace(checkpoint, dtype="bfloat16")  # the stored tensors keep their own types
    origin = "--quantization" if options.quantization and wanted else "the checkpoint"
    method = Settings(origin, {"quant_method": wanted or stored})
    return replace(checkpoint, quantization=method.over(checkpoint.quantization))


def _is_for_triton(load: LoadOptions) -> bool:
    """The GPU's kernels round each product's input to the dtype, and any model's may be beyond float16's range."""
    return load.target.device == "cuda" and load.target.engine == "native"


def _check_pooling(checkpoint: Checkpoint, load: LoadOptions) -> None:
    """Refuses the options that only a model which generates text can have."""
    if load.weights.is_auto or load.weights.calibration:
        raise invalid("quantization", "auto and calibration need a model that generates text; use int8")
    if load.target.engine == "vllm":
        raise invalid("engine", "embedding models and cross-encoders need the native engine")
    if load.target.ranks > 1 and checkpoint.spec.HasField("encoder"):
        raise invalid("tensor_parallel_size", "an encoder has one rank; use --replicas")


def _load_time_method(source: Source, options: WeightOptions, stored: str | None, files: list[Settings]) -> str | None:
    """Finds the method to quantize with at load, if there is one.

    Naming the method that a checkpoint was made with is only a check.
    """
    if options.quantization is None:
        declared = methods.declared(files)
        return declared if stored is None and declared in quantize.METHODS.keys() - {"auto"} else None
    named = options.quantization.lower()
    if stored and methods.ALIASES.get(named) == stored and "requantize" not in (options.quant_kwargs or {}):
        return None
    if named in quantize.METHODS:
        return named
    if named not in methods.ALIASES:
        raise InvalidArgumentError(
            f"quantization: {named!r} is not a method; checkpoints are detected, and the load-time methods are: "
            f"{_LOAD_TIME}"
        )
    if methods.ALIASES[named] == stored:
        raise InvalidArgumentError(f"{USER}: requantize needs a load-time method: {_LOAD_TIME}")
    raise InvalidArgumentError(
        f"quantization: {source.name} is {f'a {stored} checkpoint' if stored else 'dense'}, and {named} cannot be "
        f"applied at load; leave the option out, or choose a load-time method: {_LOAD_TIME}"
    )
