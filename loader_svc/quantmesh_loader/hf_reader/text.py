"""A folder's tokenizer, special tokens and chat template."""

from pathlib import Path

from tokenizers import Tokenizer

from quantmesh_loader.hf_reader import remote_code
from quantmesh_loader.settings import Settings
from quantmesh_loader.special_tokens import add_tokenizer
from quantmesh_protos.sampling import read_defaults
from quantmesh_protos.v1.model_pb2 import TextSpec

_OLDER_FILES = ("tokenizer.model", "vocab.json")


def read_text(tokenizer_file: Path, trust_remote_code: bool) -> TextSpec:
    """From a tokenizer.json and the files beside it."""
    folder = tokenizer_file.parent
    config = Settings.from_json(folder / "tokenizer_config.json")
    spec = TextSpec(
        chat_template=_chat_template(folder, config),
        end_token_ids=_end_token_ids(folder),
        tool_template=_named_template(config, "tool_use"),
        sampling_defaults=read_defaults(Settings.from_json(folder / "generation_config.json").values),
    )
    try:
        own_class = trust_remote_code and "auto_map" in config and any(folder.glob("*.py"))
        older_files = not tokenizer_file.exists() and any((folder / name).exists() for name in _OLDER_FILES)
        if own_class or older_files:
            tokenizer = remote_code.load_tokenizer(folder, trust_remote_code)
        else:
            tokenizer = Tokenizer.from_file(str(tokenizer_file))
    except Exception as error:  # the libraries raise nothing narrower
        problem = f"{tokenizer_file} cannot be read: {error!s:.300}"
        if "auto_map" in config and not trust_remote_code:
            problem += "; --trust-remote-code lets the checkpoint's own tokenizer class load"
        spec.tokenizer_problem = problem
        return spec

    special_tokens = {}
    for settings in (Settings.from_json(folder / "special_tokens_map.json"), config):
        for name, token in settings.values.items():
            text = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(text, str):
                special_tokens[name] = text
    return add_tokenizer(
        spec,
        tokenizer,
        special_tokens,
        add_bos=config.get("add_bos_token", bool, False),
        add_eos=config.get("add_eos_token", bool, False),
    )


def _chat_template(folder: Path, config: Settings) -> str:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text("utf-8-sig", errors="replace")
    if isinstance(config.values.get("chat_template"), list):
        return _named_template(config, "default")
    return config.get("chat_template", str, "")


def _named_template(config: Settings, name: str) -> str:
    several = config.values.get("chat_template")
    for each in several if isinstance(several, list) else []:
        if isinstance(each, dict) and each.get("name") == name:
            return Settings(config.origin, each).get("template", str)
    return ""


def _end_token_ids(folder: Path) -> list[int]:
    ids: list[object] = []
    for name in ("config.json", "generation_config.json"):
        given = Settings.from_json(folder / name).values.get("eos_token_id")
        ids += given if isinstance(given, list) else [given]
    return [index for index in ids if type(index) is int and 0 <= index < 2**32]
