"""Reads a folder's config.json, finds its family, and collects its quantization settings."""

from pathlib import Path

from quantmesh_loader.families import all_families, find_family
from quantmesh_loader.quant.recipe import respell
from quantmesh_loader.readers.hf import remote_code
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.source import MODELOPT_FILE, QUANTIZATION_FILES
from quantmesh_loader.spec.family import Family


def read_config(folder: Path, trust_remote_code: bool) -> tuple[Family, Settings]:
    config = Settings.from_json(folder / "config.json")
    has_own_class = "AutoConfig" in config.section("auto_map")
    if has_own_class and trust_remote_code and any(folder.glob("*.py")):
        config = remote_code.load_config(folder, config)
    name = config.get("model_type", str)
    family = find_family(name)
    if family is None:
        hint = ""
        if has_own_class and not trust_remote_code:
            hint = "; --trust-remote-code lets its own config class name one"
        raise config.error(
            f"the architecture {name!r:.60} is not supported; these are: {', '.join(sorted(all_families()))}; "
            f"--engine vllm may run it{hint}"
        )
    if name in family.wrappers:
        # The checkpoint is multimodal. Its vision tower is read apart from its text model.
        config = _text_config(config)
        family = all_families().get(config.get("model_type", str, ""), family)
    return family, family.adapt_config(config)


def _text_config(wrapper: Settings) -> Settings:
    """Gives a multimodal config's text model. Its head is tied if either level says so; the outer does by default."""
    text = wrapper.section("text_config")
    tied = text.get("tie_word_embeddings", bool, False) or wrapper.get("tie_word_embeddings", bool, True)
    kept = {key: wrapper.values[key] for key in ("dtype", "torch_dtype") if key in wrapper}
    return text.over(kept).updated({"tie_word_embeddings": tied})


def quantization_files(folder: Path) -> list[Settings]:
    """Reads the files that have quantization settings, in rising order of precedence."""
    config = Settings.from_json(folder / "config.json")
    mlx = config.section("quantization")
    if "group_size" in mlx:
        # MLX names no method, and repeats this section as `quantization_config`. The entries that are objects or
        # booleans describe single layers, whose tensors show the same.
        values = {key: value for key, value in mlx.values.items() if not isinstance(value, dict | bool)}
        values |= {"quant_method": "mlx", "rope_traditional": config.values.get("rope_traditional")}
        return [respell(Settings(mlx.origin, values))]
    modelopt = Settings.from_json(folder / MODELOPT_FILE).section("quantization")
    files = [
        modelopt.over({"quant_method": "modelopt"} if modelopt.values else {}),
        *(Settings.from_json(folder / name) for name in QUANTIZATION_FILES),
        config.section("compression_config"),
        config.section("text_config").section("quantization_config"),
        config.section("quantization_config"),
    ]
    return [respell(file) for file in files if file.values]
