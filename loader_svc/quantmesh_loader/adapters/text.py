"""Reads the chat template and the special tokens that an adapter was trained with, where they are not its base's."""

from collections.abc import Mapping

from tokenizers import Tokenizer

from quantmesh_loader.progress import Report
from quantmesh_loader.readers.hf.templates import read_templates
from quantmesh_loader.readers.hf.text import read_special_tokens
from quantmesh_loader.readers.text import apply_overrides
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.gguf_header import read_header
from quantmesh_loader.sources.source import Source
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import TextOptions
from quantmesh_protos.v1.model_pb2 import TextSpec


def read_adapter_text(source: Source, base: TextSpec, options: TextOptions, report: Report) -> TextSpec | None:
    """Gives what the adapter changes in the checkpoint's own text, or None if that is nothing.

    Trainers save the base's template beside most adapters. That changes nothing, so --chat-template still counts.
    """
    trained = _read_gguf(source) if source.is_gguf else _read_folder(source)
    changes = TextSpec()
    templates = (trained.chat_template, trained.tool_template)
    if any(templates) and templates != (base.chat_template, base.tool_template):
        changes.chat_template = trained.chat_template
        changes.tool_template = trained.tool_template
    template_text = "".join(templates) or base.chat_template
    for name, spelling in trained.special_tokens.items():
        if spelling != base.special_tokens.get(name) and (name == "eos_token" or name in template_text):
            changes.special_tokens[name] = spelling
    if not changes.ListFields():
        return None

    served = apply_overrides(base, options.model_copy(update={"chat_template": None}), report)
    tokenizer = Tokenizer.from_str(served.tokenizer_json)
    for spelling, token_id in _added_tokens(source).items():
        # A run of spaces in a template is its indentation.
        is_in_template = spelling.strip() and spelling in template_text
        is_used = is_in_template or spelling in changes.special_tokens.values()
        if is_used and tokenizer.token_to_id(spelling) != token_id:
            raise _unknown_token_error(source, spelling)
    if end_token := changes.special_tokens.get("eos_token"):
        end_id = tokenizer.token_to_id(end_token)
        if end_id is None:
            raise _unknown_token_error(source, end_token)
        changes.end_token_ids.append(end_id)
    return changes


def _read_gguf(source: Source) -> TextSpec:
    metadata = read_header(source.path).metadata
    return TextSpec(
        chat_template=metadata.get("tokenizer.chat_template", str, ""),
        tool_template=metadata.get("tokenizer.chat_template.tool_use", str, ""),
    )


def _read_folder(source: Source) -> TextSpec:
    config = Settings.from_json(source.path / "tokenizer_config.json")
    templates = read_templates(source.path, config)
    return TextSpec(
        chat_template=templates.get("default", ""),
        tool_template=templates.get("tool_use", ""),
        special_tokens=read_special_tokens(source.path, config)[0],
    )


def _added_tokens(source: Source) -> Mapping[str, object]:
    """Gives the ids of the tokens that the adapter's tokenizer adds to its vocabulary, by their spellings."""
    if source.is_gguf:
        return {}
    config = Settings.from_json(source.path / "tokenizer_config.json")
    tokens = [
        token | {"id": int(index)}
        for index, token in config.get("added_tokens_decoder", dict, {}).items()
        if isinstance(token, dict) and index.isdecimal()
    ]
    tokens += Settings.from_json(source.path / "tokenizer.json").get("added_tokens", list, [])
    return {str(token.get("content")): token.get("id") for token in tokens if isinstance(token, dict)}


def _unknown_token_error(source: Source, spelling: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{source.name}: it was trained with the token {spelling!r:.60}, which its base's tokenizer lacks or numbers "
        "otherwise; give the base this adapter's folder as its --tokenizer, or merge the adapter into its model"
    )
