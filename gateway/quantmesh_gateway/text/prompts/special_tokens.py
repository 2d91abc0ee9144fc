"""Keeps a request's text from being read as the tokens that give a chat its structure.

Before the template runs, a mark is put inside each spelling of such a token in the request, so only the template's own
spellings stay whole. Those get secret names, the marks are removed, and a tokenizer that knows the tokens by those
names alone reads the prompt in one pass. Spaces around the tokens are therefore tokenized as they always are.
"""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

# These are rare letters that have no case, so they pass through a template's filters. Knowing them forges nothing.
_MARK = "\ua66e\ua4f7"
_THINK_TAG = re.compile(r"[<\[]/?think[>\]]", re.IGNORECASE)
# A template may build a token such as <|user|> from a role, so that its source does not have the spelling.
_TAG_WITH_BARS = re.compile("<[|\uff5c].+[|\uff5c]>")
_MODEL_WRITTEN_KEYS = ("content", "reasoning", "reasoning_content")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


def trie_pattern(words: Iterable[str]) -> re.Pattern[str]:
    """Compiles a pattern for the longest of some words. As a trie, thousands of words are as quick as a few."""

    def branches(suffixes: list[str]) -> str:
        by_first_character = itertools.groupby(filter(None, suffixes), lambda suffix: suffix[0])
        options = [re.escape(first) + branches([suffix[1:] for suffix in group]) for first, group in by_first_character]
        if "" in suffixes:
            options.append("")
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    sorted_words = sorted(words)
    return re.compile(branches(sorted_words) if sorted_words else "(?!)")


def unmark(text: str) -> str:
    return text.replace(_MARK, "")


def restore_marks(rendered: str) -> str:
    """Brings back the marks in a rendered text. A template that writes JSON in ASCII has escaped them."""
    return rendered.replace(json.dumps(_MARK)[1:-1], _MARK)


def mark_values(value: Any, mark: Callable[[str], str]) -> Any:
    """Copies some JSON, with `mark` applied to every string and key."""
    if isinstance(value, Mapping):
        return {mark_values(key, mark): mark_values(inner, mark) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [mark_values(inner, mark) for inner in value]
    return mark(value) if isinstance(value, str) else value


class ControlTokens:
    """A model's special tokens, and the added ones that its templates use as tags, such as `<tool_response>`.

    `reply_tags` are the tags of calls and thoughts that the model itself writes in a reply.
    """

    def __init__(self, tokenizer: Tokenizer, templates: str, reply_tags: Collection[str]) -> None:
        def is_control(token: AddedToken) -> bool:
            text = token.content
            is_tag = text[0] + text[-1] in ("<>", "[]") and (text in templates or text in reply_tags)
            return len(text) > 1 and bool(token.special or is_tag or _TAG_WITH_BARS.fullmatch(text))

        self._tokenizer = tokenizer
        self._added: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
        controls = {token_id: token for token_id, token in self._added.items() if is_control(token)}
        self._spellings = {token_id: token.content for token_id, token in controls.items()}
        secret = secrets.token_hex(16)
        self._secret_names = {token_id: f"{secret}{token_id}x" for token_id in controls}
        self._any_spelling = trie_pattern(self._spellings.values())
        self._first_characters = {spelling[0] for spelling in self._spellings.values()}
        self._without_brackets = {spelling[1:-1] for spelling in self._spellings.values()} - {""}
        # A reply's text has these where the model wrote the token. The other special tokens are skipped in it.
        self._model_written = trie_pattern(
            token.content
            for token in controls.values()
            if not token.special or token.content in reply_tags or _THINK_TAG.fullmatch(token.content)
        )

    def mark_spellings(self, text: str) -> str:
        """Marks each whole spelling of a control token."""
        return self._any_spelling.sub(lambda found: self._mark_first_characters(found[0]), text)

    def mark_fragments(self, text: str) -> str:
        """Also marks what a template could make into a spelling, by joining texts or by cutting a part out of one."""
        return _MARK + text if text in self._without_brackets else self._mark_first_characters(text)

    def _mark_first_characters(self, text: str) -> str:
        for character in self._first_characters:
            text = text.replace(character, character + _MARK)
        return text

    def mark_message(self, message: Mapping[str, Any], mark: Callable[[str], str]) -> dict[str, Any]:
        """Marks the control tokens that a message spells.

        The tags in an assistant's text go back as the model wrote them.
        """
        marked: dict[str, Any] = mark_values(message, mark)
        if message["role"].isidentifier():
            marked["role"] = message["role"]
        if message["role"] == "assistant":
            for key in _MODEL_WRITTEN_KEYS:
                if isinstance(message.get(key), str):
                    marked[key] = self._mark_between_tags(message[key], mark)
        return marked

    def _mark_between_tags(self, text: str, mark: Callable[[str], str]) -> str:
        parts = self._model_written.split(text)
        tags = [*self._model_written.findall(text), ""]
        return "".join(mark(part) + tag for part, tag in zip(parts, tags, strict=True))

    def marks_break_a_spelling(self, marked: str) -> bool:
        """Tells whether the text would spell more tokens without its marks."""
        return _MARK in marked and self._any_spelling.findall(marked) != self._any_spelling.findall(unmark(marked))

    def encode(self, marked: str) -> list[int]:
        """Tokenizes a marked text. A spelling with a mark in it is read as text."""
        tokenizer, original_ids = self._secret_tokenizer
        [encoding] = tokenizer.encode_batch_fast([unmark(self._with_secret_names(marked))], add_special_tokens=False)
        return [token_id for new_id in encoding.ids for token_id in original_ids.get(new_id, [new_id])]

    def _with_secret_names(self, marked: str) -> str:
        """Replaces each spelling that the model's tokenizer reads as a control token."""
        [encoding] = self._tokenizer.encode_batch([marked], add_special_tokens=False)
        parts = []
        copied_to = 0
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id not in self._secret_names:
                continue
            # The token's span may include spaces that it strips.
            spelling = self._spellings[token_id]
            position = marked.find(spelling, max(start, copied_to), end)
            if position >= 0:
                parts += [marked[copied_to:position], self._secret_names[token_id]]
                copied_to = position + len(spelling)
        return "".join(parts) + marked[copied_to:]

    @functools.cached_property
    def _secret_tokenizer(self) -> tuple[Tokenizer, dict[int, list[int]]]:
        """The tokenizer with the secret names, and the model's ids for those of its ids that differ."""
        original = self._tokenizer
        # The vocabulary is shared, and not copied.
        tokenizer = Tokenizer(original.model)
        tokenizer.normalizer = original.normalizer
        tokenizer.pre_tokenizer = original.pre_tokenizer
        # New ids begin at the vocabulary's size, which is too early if it has gaps.
        gap_count = max(original.get_vocab().values()) + 1 - tokenizer.get_vocab_size()
        tokenizer.add_tokens([secrets.token_hex(16) for _ in range(gap_count)])

        names = {token_id: self._secret_names.get(token_id, token.content) for token_id, token in self._added.items()}
        renamed_tokens = [
            AddedToken(names[token_id], **{flag: getattr(token, flag) for flag in _TOKEN_FLAGS})
            for token_id, token in self._added.items()
        ]
        tokenizer.add_tokens(renamed_tokens)

        model = original.model
        original_ids: dict[Any, list[int]] = {}
        for token_id, spelling in self._spellings.items():
            # A vocabulary that has the spelling as a piece may reach it by merging, so that piece is taken apart.
            if model.token_to_id(spelling) == token_id and spelling != getattr(model, "unk_token", None):
                original_ids[token_id] = [token.id for character in spelling for token in model.tokenize(character)]
        original_ids.update({tokenizer.token_to_id(name): [token_id] for token_id, name in names.items()})
        return tokenizer, original_ids
