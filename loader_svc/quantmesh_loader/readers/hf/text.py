"""A folder's tokenizer, special tokens and chat template."""

from pathlib import Path

from tokenizers import Tokenizer

from quantmesh_loader.readers.hf import remote_code
from quantmesh_loader.readers.hf.added_tokens import add_listed_tokens
from quantmesh_loader.readers.hf.templates import read_templates
from quantmesh_loader.readers.special_tokens import add_tokenizer, token_ids
from quantmesh_loader.settings import Settings
from quantmesh_protos.sampling import read_defaults
from quantmesh_protos.v1.model_pb2 import TextSpec

_OLDER_FILES = ("tokenizer.model", "vocab.json", "vocab.txt")


def read_text(tokenizer_file: Path, trust_remote_code: bool) -> TextSpec:
    """Reads the text spec from a tokenizer.json and the files beside it."""
    folder = tokenizer_file.parent
    config = Settings.from_json(folder / "tokenizer_config.json")
    templates = read_templates(folder, config)
    special_tokens, unnamed_special_tokens = read_special_tokens(folder, config)
    generation = Settings.from_json(folder / "generation_config.json").values
    spec = TextSpec(
        chat_template=templates.get("default", ""),
        end_token_ids=_end_token_ids(folder),
        tool_template=templates.get("tool_use", ""),
        sampling_defaults=read_defaults(generation),
        suppressed_token_ids=token_ids(generation.get("suppress_tokens")),
    )
    if config.values.get("fast_tokenizer_files"):
        spec.tokenizer_problem = f"{config.origin}: fast_tokenizer_files, which names other files, is not supported"
        return spec
    try:
        own_class = trust_remote_code and "auto_map" in config and any(folder.glob("*.py"))
        older_files = not tokenizer_file.exists() and any((folder / name).exists() for name in _OLDER_FILES)
        if own_class or older_files:
            tokenizer = remote_code.load_tokenizer(folder, trust_remote_code)
        else:
            tokenizer = Tokenizer.from_str(tokenizer_file.read_text("utf-8-sig"))
            add_listed_tokens(tokenizer, folder, config, [*special_tokens.values(), *unnamed_special_tokens])
    except Exception as error:  # The libraries raise nothing narrower.
        problem = f"{tokenizer_file} cannot be read: {error!s:.300}"
        if "auto_map" in config and not trust_remote_code:
            problem += "; --trust-remote-code lets the checkpoint's own tokenizer class load"
        spec.tokenizer_problem = problem
        return spec

    return add_tokenizer(
        spec,
        tokenizer,
        special_tokens,
        add_bos=config.get("add_bos_token", bool, False),
        add_eos=config.get("add_eos_token", bool, False),
    )


def read_special_tokens(folder: Path, config: Settings) -> tuple[dict[str, str], list[str]]:
    """Lists the special tokens: those with a name such as "bos_token", and the others."""
    named = {}
    others = []
    for settings in (Settings.from_json(folder / "special_tokens_map.json"), config):
        for name, given in settings.values.items():
            if name.endswith("_token") and (text := _content(given)) is not None:
                named[name] = text
            elif name in ("additional_special_tokens", "extra_special_tokens") and isinstance(given, list):
                others += [text for token in given if (text := _content(token))]
    return named, others


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _end_token_ids(folder: Path) -> list[int]:
    config = Settings.from_json(folder / "config.json")
    sources = config, config.section("text_config"), Settings.from_json(folder / "generation_config.json")
    return [token_id for source in sources for token_id in token_ids(source.values.get("eos_token_id"))]
