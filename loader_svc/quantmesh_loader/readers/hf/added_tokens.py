"""The added tokens that a folder lists outside its tokenizer.json, which transformers applies over that file's own."""

from collections.abc import Collection
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from quantmesh_loader.settings import Settings

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def add_listed_tokens(tokenizer: Tokenizer, folder: Path, config: Settings, special: Collection[str]) -> None:
    """Adds the listed tokens to a tokenizer.

    `config` is tokenizer_config.json, and `special` the tokens that the folder calls special.
    """
    present = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    if "added_tokens_decoder" in config:
        listed = config.section("added_tokens_decoder")
        tokens = [_token(listed.section(index)) for index in sorted(listed.values, key=int)]
    else:
        ids = Settings.from_json(folder / "added_tokens.json")
        texts = sorted(ids.values.keys() - present.keys(), key=lambda text: ids.count(text, least=0))
        tokens = [AddedToken(text, special=text in special, normalized=text not in special) for text in texts]
    tokenizer.add_tokens([token for token in tokens if repr(token) != repr(present.get(token.content))])

    # A special token that is not in the vocabulary at all has no embedding either.
    added = {*present, *(token.content for token in tokens)}
    tokenizer.add_special_tokens(
        [text for text in special if text not in added and tokenizer.token_to_id(text) is not None]
    )


def _token(fields: Settings) -> AddedToken:
    flags = {flag: fields.get(flag, bool) for flag in _FLAGS if flag in fields}
    return AddedToken(fields.get("content", str), **flags)
