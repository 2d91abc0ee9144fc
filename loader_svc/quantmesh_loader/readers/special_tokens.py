"""The tokens that begin and end a sequence, whatever file the tokenizer came from."""

from collections.abc import Mapping

import numpy as np
from tokenizers import Tokenizer, processors

from quantmesh_protos.v1.model_pb2 import TextSpec

# Many checkpoints name only the end of the document as EOS, while their chat turns end in one of these.
END_SPELLINGS = frozenset(
    "<|eot_id|> <|eom_id|> <|end_of_text|> <|im_end|> <|end|> <|endoftext|> <end_of_turn> <eos> </s> <EOT> "
    "<turn|> <|tool_response> <|return|> <|call|> <|eot|> <\uff5cend▁of▁sentence\uff5c>".split()
)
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

    ends = {*spec.end_token_ids, *([] if eos_id is None else [eos_id])}
    added_ids = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
    ends |= {added_ids[spelling] for spelling in END_SPELLINGS & added_ids.keys()}
    if added_ids.keys() >= {"<|return|>", "<|call|>", "<|end|>"}:  # in gpt-oss, that only ends one channel's message
        ends.remove(added_ids["<|end|>"])
    spec.tokenizer_json = tokenizer.to_str()
    spec.special_tokens.update(special_tokens)
    spec.end_token_ids[:] = sorted(ends)
    return spec
