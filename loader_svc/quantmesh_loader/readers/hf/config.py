"""A folder's config.json, put into the words of one supported architecture."""

from pathlib import Path

from quantmesh_loader.families.architectures import ARCHITECTURES, Architecture
from quantmesh_loader.quant.recipe import respell
from quantmesh_loader.readers.hf import remote_code
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.source import QUANTIZATION_FILES

_FIRST_PHI_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_key_value_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
    "activation_function": "hidden_act",
}


def read_config(folder: Path, trust_remote_code: bool) -> tuple[Architecture, Settings]:
    config = Settings.from_json(folder / "config.json")
    has_own_class = "AutoConfig" in config.section("auto_map")
    if has_own_class and trust_remote_code and any(folder.glob("*.py")):
        config = remote_code.load_config(folder, config)
    name = config.get("model_type", str)
    if name == "gemma3":  # with a vision tower, which text does not pass through
        kept = {key: config.values.get(key) for key in ("dtype", "torch_dtype", "tie_word_embeddings") if key in config}
        name, config = "gemma3_text", config.section("text_config").over(kept)
    if name not in ARCHITECTURES:
        hint = (
            "; --trust-remote-code lets its own config class name one"
            if has_own_class and not trust_remote_code
            else ""
        )
        raise config.error(
            f"the architecture {name!r:.60} is not supported; these are: {', '.join(sorted(ARCHITECTURES))}{hint}"
        )
    return ARCHITECTURES[name], _from_first_phi(config) if name == "phi-msft" else config


def quantization_files(folder: Path) -> list[Settings]:
    """Those that have settings, in rising order of precedence."""
    config = Settings.from_json(folder / "config.json")
    files = [
        *(Settings.from_json(folder / name) for name in QUANTIZATION_FILES),
        config.section("compression_config"),
        config.section("text_config").section("quantization_config"),
        config.section("quantization_config"),
    ]
    return [respell(file) for file in files if file.values]


def _from_first_phi(config: Settings) -> Settings:
    values = {new: config.values[old] for old, new in _FIRST_PHI_KEYS.items() if old in config}
    hidden = config.count("n_embd")
    head_size = max(1, hidden // config.count("n_head"))
    values.setdefault("intermediate_size", 4 * hidden)
    values["partial_rotary_factor"] = min(config.count("rotary_dim", 32), head_size) / head_size
    return Settings(config.origin, values).over(config)
