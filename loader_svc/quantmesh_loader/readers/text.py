"""A model's tokenizer and chat template, with the user's overrides."""

import json
import os
from pathlib import Path

from quantmesh_loader.load_options import LoadOptions
from quantmesh_loader.progress import Report
from quantmesh_loader.sources import source
from quantmesh_protos.documents import read_text_file
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, invalid
from quantmesh_protos.options import ImageOptions, TextOptions
from quantmesh_protos.sampling import read_overrides
from quantmesh_protos.v1.model_pb2 import ModelSpec, TextSpec
from quantmesh_protos.v1.vision_pb2 import ImageRules, Tiling, VisionSpec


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
    _set_defaults(text, options.text, spec)
    if spec.HasField("pooling"):
        text.pooling.CopyFrom(spec.pooling)
    if spec.HasField("vision"):
        text.images.CopyFrom(_image_rules(spec.vision, options.images))
    elif not options.images.max_images:
        text.images.problem = "--limit-mm-per-prompt allows none"
    elif options.target.engine == "vllm":
        text.images.problem = "they need the native engine"
    elif stored.images.problem:
        text.images.problem = stored.images.problem
    return text


def _set_defaults(text: TextSpec, options: TextOptions, spec: ModelSpec) -> None:
    for name in ("override_generation_config", "default_chat_template_kwargs", "default_system_prompt"):
        if spec.HasField("pooling") and getattr(options, name):
            raise invalid(name, "this model generates no text; leave it out")
    overrides = read_overrides(options.override_generation_config or {})
    if max(overrides.stop_token_ids, default=0) >= spec.vocab_size > 0:
        raise invalid("override_generation_config", f"eos_token_id should be below {spec.vocab_size}")
    text.end_token_ids[:] = dict.fromkeys([*text.end_token_ids, *overrides.stop_token_ids])
    overrides.ClearField("stop_token_ids")
    text.sampling_defaults.MergeFrom(overrides)
    if options.default_chat_template_kwargs:
        text.default_chat_template_kwargs = json.dumps(options.default_chat_template_kwargs)
    text.default_system_prompt = options.default_system_prompt or ""


def _image_rules(vision: VisionSpec, options: ImageOptions) -> ImageRules:
    max_tokens = options.image_max_tokens or 0
    rules = ImageRules(
        tiling=vision.tiling,
        max_images=options.max_images,
        max_tokens=max_tokens,
        allowed_domains=options.allowed_media_domains,
    )
    tiling = rules.tiling
    if tiling.kind == Tiling.GEMMA4 and max_tokens > vision.max_span:
        raise invalid("image_max_tokens", f"this model takes at most {vision.max_span} tokens for an image")
    if tiling.kind in (Tiling.QWEN, Tiling.GEMMA4) and max_tokens:
        # These models were trained on many sizes, so the option may also raise the bound.
        tiling.max_pixels = max_tokens * tiling.token_side**2
    least = (tiling.tile_side // tiling.token_side) ** 2 if tiling.kind in (Tiling.IDEFICS3, Tiling.GEMMA3) else 1
    if 0 < max_tokens < least:
        raise invalid("image_max_tokens", f"this model needs at least {least} tokens for an image")
    return rules


def _read_template(given: str) -> str:
    """Reads the `chat_template` option, which is a file's path or the template itself."""
    path = os.path.expanduser(given)
    if os.path.isfile(path):
        template = read_text_file(Path(path))
        if not template.strip():
            raise invalid("chat_template", f"{given} is empty")
        return template
    if "{" not in given:
        raise NotFoundError(f"chat_template: {given!r:.200} is neither a file nor a Jinja template")
    return given
