"""Writes a tokenizer and its template as GGUF metadata.

GGUF cannot describe a pre-tokenizer, but only name one of a few. So each candidate is built as a reader would build it,
and the first that encodes a probe text as the original does is written.
"""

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

# This text has everything that the known pre-tokenizers disagree on.
_PROBE = (
    "It's 1234567 o'CLOCK, HE'LL say.\n\n  camelCaseWord ABCdef x=y+1; a/b//c!\n/\t\t(tabs)   \r\n$5.00 <p>"
    "na\u00efve e\u0301 \u0928\u092e\u0938\u094d\u0924\u0947 \u4f60\u597d\u4e16\u754c\uff0c\u3053\u3093"
    " \U0001f600 _id .name end  "
)


def vocabulary_metadata(text: TextSpec, vocab_size: int) -> dict[str, Any]:
    tokenizer = Tokenizer.from_str(text.tokenizer_json)
    model = json.loads(text.tokenizer_json)["model"]
    if model["type"] != "BPE" or tokenizer.get_vocab_size() > vocab_size:
        raise QuantmeshError("GGUF cannot hold this tokenizer: it is no BPE, or has more tokens than the model")
    tokens, types = _tokens_and_types(tokenizer, model.get("unk_token"), vocab_size)
    merges = [merge.split(" ", 1) if isinstance(merge, str) else merge for merge in model["merges"]]
    if model.get("byte_fallback"):
        candidates = _sentencepiece_candidates(tokens, types, merges)
    else:
        candidates = _byte_level_candidates(tokenizer, merges, bool(model.get("ignore_merges")))

    expected_ids = tokenizer.encode(_PROBE, add_special_tokens=False).ids
    for candidate in candidates:
        values = _with_prefix({"tokens": tokens, "token_type": types, **candidate})
        if _build(values).encode(_PROBE).ids == expected_ids:
            return values | _special_tokens(text, tokenizer) | _template_and_sampling(text)
    raise QuantmeshError("GGUF cannot hold this tokenizer: none of the known ways to split text gives its tokens")


def _tokens_and_types(tokenizer: Tokenizer, unknown_token: str | None, vocab_size: int) -> tuple[list[str], np.ndarray]:
    """Lists a token for each row of the embedding. The rows that the tokenizer lacks get padding tokens."""
    known = [tokenizer.id_to_token(index) for index in range(vocab_size)]
    tokens = [f"[PAD{index}]" if token is None else token for index, token in enumerate(known)]
    types = np.array([TokenType.UNUSED if token is None else TokenType.NORMAL for token in known], np.int32)
    for index, token in tokenizer.get_added_tokens_decoder().items():
        if token.content == unknown_token:
            types[index] = TokenType.UNKNOWN
        elif token.special:
            types[index] = TokenType.CONTROL
        else:
            types[index] = TokenType.USER_DEFINED
    return tokens, types


def _sentencepiece_candidates(
    tokens: list[str], types: np.ndarray, merges: list[list[str]]
) -> Iterator[dict[str, Any]]:
    """SentencePiece has scores in place of merges. A token's score follows from the first merge that makes it."""
    first_merge: dict[str, int] = {}
    for rank, (left, right) in enumerate(merges):
        first_merge.setdefault(left + right, rank)
    scores = np.array([-first_merge.get(token, len(merges)) for token in tokens], np.float32)
    is_byte = [len(token) == 6 and token.startswith("<0x") for token in tokens]
    types = np.where(is_byte, TokenType.BYTE, types).astype(np.int32)
    for add_space_prefix in (True, False):
        yield {"model": "llama", "scores": scores, "token_type": types, "add_space_prefix": add_space_prefix}


def _byte_level_candidates(
    tokenizer: Tokenizer, merges: list[list[str]], ignores_merges: bool
) -> Iterator[dict[str, Any]]:
    """Yields the pre-tokenizers that cut the probe as the original does. That is quick to test with no vocabulary."""
    values: dict[str, Any] = {"model": "gpt2", "merges": [" ".join(pair) for pair in merges]}
    if tokenizer.normalizer and tokenizer.normalizer.normalize_str("e\u0301") == "\u00e9":
        values["normalizer.nfc"] = True
    expected_pieces = _probe_pieces(tokenizer)
    for name, splitting in SPLITTINGS.items():
        if splitting.whole_words == ignores_merges:
            empty = _build(_with_prefix({"model": "gpt2", "pre": name, "tokens": [], "merges": []}))
            if _probe_pieces(empty) == expected_pieces:
                yield values | {"pre": name}


def _probe_pieces(tokenizer: Tokenizer) -> list[str]:
    if not tokenizer.pre_tokenizer:
        return []
    return [piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(_PROBE)]


def _build(values: dict[str, Any]) -> Tokenizer:
    return build_tokenizer(Settings("", values))[0]


def _with_prefix(values: dict[str, Any]) -> dict[str, Any]:
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def _special_tokens(text: TextSpec, tokenizer: Tokenizer) -> dict[str, Any]:
    ids = {
        gguf_name: tokenizer.token_to_id(text.special_tokens.get(template_name, ""))
        for gguf_name, template_name in TEMPLATE_NAMES.items()
    }
    # GGUF has keys for two further end tokens.
    other_end_ids = [token_id for token_id in text.end_token_ids if token_id != ids["eos"]]
    ids |= dict(zip(("eot", "eom"), other_end_ids, strict=False))
    values: dict[str, Any] = {f"{name}_token_id": token_id for name, token_id in ids.items() if token_id is not None}
    is_special = tokenizer.encode("a").special_tokens_mask
    values["add_bos_token"] = bool(is_special[0])
    values["add_eos_token"] = bool(is_special[-1])
    if text.suppressed_token_ids:
        values["suppress_tokens"] = np.array(text.suppressed_token_ids, np.int32)
    return _with_prefix(values)


def _template_and_sampling(text: TextSpec) -> dict[str, Any]:
    templates = {
        "tokenizer.chat_template": text.chat_template,
        "tokenizer.chat_template.tool_use": text.tool_template,
    }
    defaults = given_fields(text.sampling_defaults)
    sampling = {f"general.sampling.{key}": defaults[name] for key, name in SAMPLING_NAMES.items() if name in defaults}
    return {key: template for key, template in templates.items() if template} | sampling
