"""A GGUF file's tokenizer, special tokens and chat template."""

from pathlib import Path

from quantmesh_loader.gguf_reader.header import read_header
from quantmesh_loader.gguf_reader.vocabulary import build_tokenizer
from quantmesh_loader.special_tokens import describe_text
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import TextSpec

_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_ENDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


def read_text(path: Path) -> TextSpec:
    metadata = read_header(path).metadata
    tokens: list[str] = metadata.get("tokenizer.ggml.tokens", list, [])
    defaults = _SENTENCEPIECE_IDS if metadata.get("tokenizer.ggml.model", str, "") == "llama" else {}
    given = {
        name: metadata.count(f"tokenizer.ggml.{name}_token_id", defaults.get(name, -1), least=-1, most=2**32)
        for name in (*_TEMPLATE_NAMES, *_ENDS)
    }
    ids = {name: index for name, index in given.items() if 0 <= index < len(tokens)}
    ends = [ids[name] for name in _ENDS if name in ids]
    template = metadata.get("tokenizer.chat_template", str, "")
    try:
        tokenizer, adds_bos = build_tokenizer(metadata)
    except InvalidArgumentError as error:
        return TextSpec(tokenizer_problem=str(error), chat_template=template, end_token_ids=ends)
    return describe_text(
        tokenizer,
        {known: tokens[ids[name]] for name, known in _TEMPLATE_NAMES.items() if name in ids},
        add_bos=metadata.get("tokenizer.ggml.add_bos_token", bool, adds_bos),
        add_eos=metadata.get("tokenizer.ggml.add_eos_token", bool, False),
        end_token_ids=ends,
        chat_template=template,
    )
