"""A model's tokenizer and chat template, with the user's overrides."""

import os
from pathlib import Path

from quantmesh_loader.load_options import LoadOptions
from quantmesh_loader.progress import Report
from quantmesh_loader.sources import source
from quantmesh_protos.documents import read_text_file
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError
from quantmesh_protos.options import TextOptions
from quantmesh_protos.v1.model_pb2 import ModelSpec, TextSpec


def read_text(path: Path, trust_remote_code: bool = False) -> TextSpec:
    """Reads a model's tokenizer and template from a folder, a tokenizer.json or a GGUF file.

    If the tokenizer cannot be built, the reason is put in `tokenizer_problem`, since the user may name another.
    """
    # These are imported here, so that finding an entry does not pay for the readers' libraries.
    from quantmesh_loader.readers.gguf import text as gguf_text
    from quantmesh_loader.readers.hf import text as hf_text

    if path.is_dir():
        return hf_text.read_text(path / "tokenizer.json", trust_remote_code)
    return hf_text.read_text(path, trust_remote_code) if path.suffix == ".json" else gguf_text.read_text(path)


def find_text(name: str, report: Report = lambda *_: None, trust_remote_code: bool = False) -> TextSpec:
    text = read_text(source.find_text_files(name, report, trust_remote_code), trust_remote_code)
    if text.tokenizer_problem:
        raise InvalidArgumentError(text.tokenizer_problem)
    return text


def apply_overrides(stored: TextSpec, options: TextOptions, report: Report) -> TextSpec:
    text = TextSpec()
    text.CopyFrom(stored)
    if options.tokenizer is not None:
        text = find_text(options.tokenizer, report, options.trust_remote_code)
        if not text.chat_template:
            text.chat_template = stored.chat_template
            text.tool_template = stored.tool_template
        text.sampling_defaults.MergeFrom(stored.sampling_defaults)
        text.end_token_ids[:] = sorted({*text.end_token_ids, *stored.end_token_ids})
        text.suppressed_token_ids[:] = sorted({*text.suppressed_token_ids, *stored.suppressed_token_ids})
        for name, token in stored.special_tokens.items():
            text.special_tokens.setdefault(name, token)
    elif stored.tokenizer_problem:
        raise InvalidArgumentError(f"{stored.tokenizer_problem}; name the original model's tokenizer with --tokenizer")
    if options.chat_template is not None:
        text.chat_template = _read_template(options.chat_template)
        text.tool_template = ""
    text.parse_special_tokens = options.parse_special_tokens
    return text


def for_serving(stored: TextSpec, options: LoadOptions, spec: ModelSpec, report: Report) -> TextSpec:
    """Applies the overrides, and settles how replies are parsed."""
    text = apply_overrides(stored, options.text, report)
    text.reasoning_parser = options.text.reasoning_parser or "auto"
    text.tool_call_parser = options.text.tool_call_parser
    if spec.HasField("pooling"):
        text.pooling.CopyFrom(spec.pooling)
    return text


def _read_template(given: str) -> str:
    """Reads the `chat_template` option, which is a file's path or the template itself."""
    path = os.path.expanduser(given)
    if os.path.isfile(path):
        return read_text_file(Path(path))
    if "{" not in given:
        raise NotFoundError(f"chat_template: {given!r:.200} is neither a file nor a Jinja template")
    return given
