"""The parts of a folder that only transformers can read: a checkpoint's own classes, and older tokenizer files."""

from pathlib import Path

from tokenizers import Tokenizer

from quantmesh_loader.families import all_families
from quantmesh_loader.settings import Settings


def load_config(folder: Path, plain: Settings) -> Settings:
    """Runs the checkpoint's config class. One that extends a supported architecture's counts as that architecture."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    except Exception as error:  # The checkpoint's code can raise anything.
        raise plain.error(f"its own config class failed: {error!s:.300}") from None
    lineage = [getattr(kind, "model_type", None) for kind in type(config).__mro__]
    name = next((name for name in lineage if name in all_families()), config.model_type)
    if name != config.model_type and "AutoModelForCausalLM" in plain.section("auto_map"):
        raise plain.error(f"{config.model_type!r} has modelling code of its own, which quantmesh cannot run")
    aliases = {alias: getattr(config, alias, None) for alias in config.attribute_map}
    return Settings(plain.origin, config.to_dict() | aliases | {"model_type": name})


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Tokenizer:
    import transformers

    loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if not hasattr(loaded, "backend_tokenizer"):
        raise ValueError(f"{type(loaded).__name__} is not built on the tokenizers library")
    tokenizer: Tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    return tokenizer
