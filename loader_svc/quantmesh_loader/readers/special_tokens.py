"""The tokens that begin and end a sequence, whatever file the tokenizer came from."""

from collections.abc import Mapping

import numpy as np
from tokenizers import Tokenizer, processors

from quantmesh_protos.v1.model_pb2 import TextSpec

# Many checkpoints name only the end of the document as EOS, while their chat turns end in one of these.
END_SPELLINGS = frozenset(
    "<|eot_id|> <|eom_id|> <|end_of_text|> <|im_end|> <|end|> <|endoftext|> <end_of_turn> <turn|> <|tool_response> "
    "<|return|> <|call|> <|calls|> <|flush|> <|eot|> <\uff5cend▁of▁sentence\uff5c>".split()
)
# These end a text in some vocabularies, and are ordinary text in others: Gemma's </s> is an HTML tag.
AMBIGUOUS_END_SPELLINGS = frozenset(("</s>", "<eos>", "<EOT>"))
# Beside one of these pairs, as in gpt-oss and Solar Open, <|end|> only ends one channel's message.
_CHANNEL_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
# No vocabulary has a token for this character, so encoding it tests the tokenizer's fallback.
_ODD_TEXT = "a \U0010fffd"


def token_ids(given: object) -> list[int]:
    """Picks the ids out of a setting that is one id, or a list."""
    if isinstance(given, np.ndarray):
        given = given.tolist()
    values = given if isinstance(given, list) else [given]
    return [value for value in values if type(value) is int and 0 <= value < 2**31]


def add_tokenizer(
    spec: TextSpec, tokenizer: Tokenizer, special_tokens: Mapping[str, str], *, add_bos: bool, add_eos: bool
) -> TextSpec:
    """Stores a tokenizer and its special tokens in `spec`, and returns that.

    `add_bos` and `add_eos` apply only if the tokenizer's own post-processor adds nothing.
    """
    # A published tokenizer may be set to truncate or pad every text silently.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    try:
        tokenizer.encode(_ODD_TEXT)
    except Exception as error:  # The library raises nothing narrower.
        spec.tokenizer_problem = f"the tokenizer cannot encode every text: {error!s:.300}"
        return spec
    bos_id = tokenizer.token_to_id(special_tokens["bos_token"]) if "bos_token" in special_tokens else None
    eos_id = tokenizer.token_to_id(special_tokens["eos_token"]) if "eos_token" in special_tokens else None
    if not tokenizer.encode("").ids:
        _frame_texts(tokenizer, bos_id if add_bos else None, eos_id if add_eos else None)

    ends = {*spec.end_token_ids, *_unnamed_ends(spec, tokenizer)}
    if eos_id is not None:
        ends.add(eos_id)
    spec.tokenizer_json = tokenizer.to_str()
    spec.special_tokens.update(special_tokens)
    spec.end_token_ids[:] = sorted(ends)
    return spec


def _frame_texts(tokenizer: Tokenizer, bos_id: int | None, eos_id: int | None) -> None:
    """Makes the tokenizer put these tokens before and after each text."""
    before = {} if bos_id is None else {"bos": bos_id}
    after = {} if eos_id is None else {"eos": eos_id}
    tokens = [
        {"id": name, "ids": [token_id], "tokens": [tokenizer.id_to_token(token_id)]}
        for name, token_id in (before | after).items()
    ]
    if tokens:
        tokenizer.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=tokens)


def _unnamed_ends(spec: TextSpec, tokenizer: Tokenizer) -> list[int]:
    """Finds the end tokens that a checkpoint has, whether or not it names them."""
    added = tokenizer.get_added_tokens_decoder()
    spellings = {token.content for token in added.values()}
    special = {token.content for token in added.values() if token.special}
    if "<eos>" in special:  # That is the vocabulary's end of a document, whatever type a converter gave to </s>.
        special.discard("</s>")
    templates = spec.chat_template + spec.tool_template
    ends = {*END_SPELLINGS, *(text for text in AMBIGUOUS_END_SPELLINGS if text in special or text in templates)}
    if any(pair <= spellings for pair in _CHANNEL_ENDS):
        ends.remove("<|end|>")
    return [index for index, token in added.items() if token.content in ends]
