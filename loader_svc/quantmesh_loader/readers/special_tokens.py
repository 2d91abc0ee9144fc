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
_ODD_TEXT = "a \U0010fffd"  # no vocabulary has that character whole


def token_ids(given: object) -> list[int]:
    """Picks the ids out of a setting that is one id, or a list."""
    listed = given.tolist() if isinstance(given, np.ndarray) else given if isinstance(given, list) else [given]
    return [each for each in listed if type(each) is int and 0 <= each < 2**31]


def add_tokenizer(
    spec: TextSpec, tokenizer: Tokenizer, special_tokens: Mapping[str, str], *, add_bos: bool, add_eos: bool
) -> TextSpec:
    """Completes `spec`. `add_bos` and `add_eos` add to what the tokenizer's own post-processor does."""
    tokenizer.no_truncation()  # a published tokenizer may be set to cut every text, without a word
    tokenizer.no_padding()
    try:
        tokenizer.encode(_ODD_TEXT)
    except Exception as error:  # the library raises nothing narrower
        spec.tokenizer_problem = f"the tokenizer cannot encode every text: {error!s:.300}"
        return spec
    bos_id, eos_id = (
        tokenizer.token_to_id(special_tokens[name]) if name in special_tokens else None
        for name in ("bos_token", "eos_token")
    )
    if not tokenizer.encode("").ids:
        before = {"bos": bos_id} if add_bos and bos_id is not None else {}
        after = {"eos": eos_id} if add_eos and eos_id is not None else {}
        if before or after:
            added = [{"id": k, "ids": [i], "tokens": [tokenizer.id_to_token(i)]} for k, i in (before | after).items()]
            tokenizer.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=added)

    ends = {*spec.end_token_ids, *([] if eos_id is None else [eos_id]), *_unnamed_ends(spec, tokenizer)}
    spec.tokenizer_json = tokenizer.to_str()
    spec.special_tokens.update(special_tokens)
    spec.end_token_ids[:] = sorted(ends)
    return spec


def _unnamed_ends(spec: TextSpec, tokenizer: Tokenizer) -> list[int]:
    """Finds the end tokens that a checkpoint has, whether or not it names them."""
    added = tokenizer.get_added_tokens_decoder()
    spellings = {token.content for token in added.values()}
    special = {token.content for token in added.values() if token.special}
    if "<eos>" in special:  # That is the vocabulary's end of a document, whatever type a converter gave to </s>.
        special.discard("</s>")
    templates = spec.chat_template + spec.tool_template
    ends = {*END_SPELLINGS, *(each for each in AMBIGUOUS_END_SPELLINGS if each in special or each in templates)}
    if any(pair <= spellings for pair in _CHANNEL_ENDS):
        ends.remove("<|end|>")
    return [index for index, token in added.items() if token.content in ends]
