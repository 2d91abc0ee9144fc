"""A tokenizer and its template as GGUF metadata, which can only name one of a few ways to split text."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import TokenType
from tokenizers import Tokenizer

from quantmesh_loader.readers.gguf.splittings import SPLITTINGS
from quantmesh_loader.readers.gguf.text import SAMPLING_NAMES, TEMPLATE_NAMES
from quantmesh_loader.readers.gguf.vocabulary import build_tokenizer
from quantmesh_loader.settings import Settings
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.sampling import given_fields
from quantmesh_protos.v1.model_pb2 import TextSpec

# It has what the known ways to split text disagree on.
_PROBE = (
    "It's 1234567 o'CLOCK, HE'LL say.\n\n  camelCaseWord ABCdef x=y+1; a/b//c!\n/\t\t(tabs)   \r\n$5.00 <p>"
    "na\u00efve e\u0301 \u0928\u092e\u0938\u094d\u0924\u0947 \u4f60\u597d\u4e16\u754c\uff0c\u3053\u3093"
    " \U0001f600 _id .name end  "
)


def vocabulary_metadata(words: TextSpec, vocab_size: int) -> dict[str, Any]:
    tokenizer = Tokenizer.from_str(words.tokenizer_json)
    model, added = json.loads(words.tokenizer_json)["model"], tokenizer.get_added_tokens_decoder()
    if model["type"] != "BPE" or tokenizer.get_vocab_size() > vocab_size:
        raise QuantmeshError("GGUF cannot hold this tokenizer: it is no BPE, or has more tokens than the model")
    known = [tokenizer.id_to_token(index) for index in range(vocab_size)]
    tokens = [f"[PAD{index}]" if token is None else token for index, token in enumerate(known)]
    types = np.array([TokenType.UNUSED if token is None else TokenType.NORMAL for token in known], np.int32)
    for index, token in added.items():
        types[index] = (
            TokenType.UNKNOWN
            if token.content == model.get("unk_token")
            else TokenType.CONTROL
            if token.special
            else TokenType.USER_DEFINED
        )
    merges = [each.split(" ", 1) if isinstance(each, str) else each for each in model["merges"]]
    for own in _candidates(tokenizer, model, tokens, types, merges):
        values = {
            f"tokenizer.ggml.{key}": value for key, value in {"tokens": tokens, "token_type": types, **own}.items()
        }
        if (
            build_tokenizer(Settings("", values))[0].encode(_PROBE).ids
            == tokenizer.encode(_PROBE, add_special_tokens=False).ids
        ):
            return values | _special_tokens(words, tokenizer) | _template_and_sampling(words)
    raise QuantmeshError("GGUF cannot hold this tokenizer: none of the known ways to split text gives its tokens")


def _candidates(
    tokenizer: Tokenizer, model: dict[str, Any], tokens: list[str], types: np.ndarray, merges: list[list[str]]
) -> Iterator[dict[str, Any]]:
    own: dict[str, Any]
    if model.get("byte_fallback"):
        ranks = {first + second: rank for rank, (first, second) in reversed(list(enumerate(merges)))}
        scores = np.array([-ranks.get(token, len(merges)) for token in tokens], np.float32)
        are_bytes = [len(token) == 6 and token.startswith("<0x") for token in tokens]
        own = {
            "model": "llama",
            "scores": scores,
            "token_type": np.where(are_bytes, TokenType.BYTE, types).astype(np.int32),
        }
        yield from (own | {"add_space_prefix": prefixed} for prefixed in (True, False))
        return
    own = {"model": "gpt2", "merges": [" ".join(pair) for pair in merges]}
    if tokenizer.normalizer and tokenizer.normalizer.normalize_str("e\u0301") == "\u00e9":
        own["normalizer.nfc"] = True
    pieces = [piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(_PROBE)] if tokenizer.pre_tokenizer else []
    for name, splitting in SPLITTINGS.items():
        if splitting.whole_words == bool(model.get("ignore_merges")):
            empty = {"model": "gpt2", "pre": name, "tokens": [], "merges": []}
            splitter = build_tokenizer(Settings("", {f"tokenizer.ggml.{key}": each for key, each in empty.items()}))[0]
            if [piece for piece, _ in splitter.pre_tokenizer.pre_tokenize_str(_PROBE)] == pieces:
                yield own | {"pre": name}


def _special_tokens(words: TextSpec, tokenizer: Tokenizer) -> dict[str, Any]:
    ids = {name: tokenizer.token_to_id(words.special_tokens.get(own, "")) for name, own in TEMPLATE_NAMES.items()}
    ids |= dict(zip(("eot", "eom"), (each for each in words.end_token_ids if each != ids["eos"]), strict=False))
    values: dict[str, Any] = {f"{name}_token_id": index for name, index in ids.items() if index is not None}
    marks = tokenizer.encode("a").special_tokens_mask
    values |= {"add_bos_token": bool(marks[0]), "add_eos_token": bool(marks[-1])}
    if words.suppressed_token_ids:
        values["suppress_tokens"] = np.array(words.suppressed_token_ids, np.int32)
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def _template_and_sampling(words: TextSpec) -> dict[str, Any]:
    templates = {
        "tokenizer.chat_template": words.chat_template,
        "tokenizer.chat_template.tool_use": words.tool_template,
    }
    defaults = given_fields(words.sampling_defaults)
    advice = {f"general.sampling.{key}": defaults[name] for key, name in SAMPLING_NAMES.items() if name in defaults}
    return {key: text for key, text in templates.items() if text} | advice
