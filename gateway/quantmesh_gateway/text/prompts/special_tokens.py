"""Keeps a request's text from being read as the tokens that give a chat its structure.

Before the template runs, a mark is put inside each spelling of such a token in the request, so only the template's own
spellings stay whole. Those get secret names, the marks go, and a tokenizer that knows the tokens by those names alone
reads the prompt in one pass. So spaces around the tokens fare as they always do.
"""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

# Rare letters that have no case, so they pass through a template's filters. Knowing them forges nothing.
_MARK = "\ua66e\ua4f7"
_THINKING = re.compile(r"[<\[]/?think[>\]]", re.IGNORECASE)
_BARRED = re.compile("<[|\uff5c].+[|\uff5c]>")  # a template may build these from a role
_REPLY_KEYS = ("content", "reasoning", "reasoning_content")


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of some words. It is a trie, so that thousands of words are as quick as a few."""

    def branches(endings: list[str]) -> str:
        groups = itertools.groupby(filter(None, endings), lambda ending: ending[0])
        options = [re.escape(first) + branches([ending[1:] for ending in group]) for first, group in groups]
        options += [""] if "" in endings else []
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    listed = sorted(words)
    return re.compile(branches(listed) if listed else "(?!)")


def unmark(text: str) -> str:
    return text.replace(_MARK, "")


class ControlTokens:
    """A model's special tokens, and the added ones that its templates use as tags, such as `<tool_response>`."""

    def __init__(self, tokenizer: Tokenizer, templates: str, call_markers: Collection[str]) -> None:
        def is_control(token: AddedToken) -> bool:
            text = token.content
            is_tag = text[0] + text[-1] in ("<>", "[]") and (text in templates or text in call_markers)
            return len(text) > 1 and bool(token.special or is_tag or _BARRED.fullmatch(text))

        self._tokenizer = tokenizer
        self._added: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
        controls = {index: token for index, token in self._added.items() if is_control(token)}
        self._spellings = {index: token.content for index, token in controls.items()}
        secret = secrets.token_hex(16)
        self._names = {index: f"{secret}{index}x" for index in controls}
        self._spelled = any_of(self._spellings.values())
        self._openers = {spelling[0] for spelling in self._spellings.values()}
        self._insides = {spelling[1:-1] for spelling in self._spellings.values()} - {""}
        # A reply's text has these where the model wrote the token. The other special tokens are skipped.
        self._written = any_of(
            token.content
            for token in controls.values()
            if not token.special or token.content in call_markers or _THINKING.fullmatch(token.content)
        )

    def mark_spellings(self, text: str) -> str:
        return self._spelled.sub(lambda found: self._mark_openers(found[0]), text)

    def mark_fragments(self, text: str) -> str:
        """Also marks what a template could make into a spelling, by joining texts or by cutting a part out of one."""
        return _MARK + text if text in self._insides else self._mark_openers(text)

    def _mark_openers(self, text: str) -> str:
        for opener in self._openers:
            text = text.replace(opener, opener + _MARK)
        return text

    def mark_message(self, message: Mapping[str, Any], mark: Callable[[str], str]) -> dict[str, Any]:
        """Marks the control tokens that a message spells.

        The tags in an assistant's text go back as the model wrote them.
        """
        marked: dict[str, Any] = mark_values(message, mark)
        if message["role"].isidentifier():
            marked["role"] = message["role"]
        for key in _REPLY_KEYS if message["role"] == "assistant" else ():
            if isinstance(text := message.get(key), str):
                between, tags = map(mark, self._written.split(text)), [*self._written.findall(text), ""]
                marked[key] = "".join(part + tag for part, tag in zip(between, tags, strict=True))
        return marked

    def breaks_any(self, marked: str) -> bool:
        """Whether the text would spell more tokens without its marks."""
        return _MARK in marked and self._spelled.findall(marked) != self._spelled.findall(unmark(marked))

    def encode(self, marked: str) -> list[int]:
        """Tokenizes a marked text. A spelling with a mark in it is read as text."""
        [found] = self._tokenizer.encode_batch([marked], add_special_tokens=False)
        parts, done = [], 0
        for token_id, (start, end) in zip(found.ids, found.offsets, strict=True):
            if token_id in self._names and (at := marked.find(self._spellings[token_id], max(start, done), end)) >= 0:
                parts += [marked[done:at], self._names[token_id]]
                done = at + len(self._spellings[token_id])
        renamed, meanings = self._renamed
        [read] = renamed.encode_batch_fast([unmark("".join(parts) + marked[done:])], add_special_tokens=False)
        return [token_id for each in read.ids for token_id in meanings.get(each, [each])]

    @functools.cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[int, list[int]]]:
        """The tokenizer with the secret names, and the model's ids for those of its ids that differ."""
        original = self._tokenizer
        renamed = Tokenizer(original.model)  # the vocabulary is shared, not copied
        renamed.normalizer, renamed.pre_tokenizer = original.normalizer, original.pre_tokenizer
        # New ids begin at the vocabulary's size, which is too early if it has gaps.
        gaps = max(original.get_vocab().values()) + 1 - renamed.get_vocab_size()
        renamed.add_tokens([secrets.token_hex(16) for _ in range(gaps)])
        contents = {index: self._names.get(index, token.content) for index, token in self._added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        renamed.add_tokens(
            [
                AddedToken(contents[index], **{flag: getattr(token, flag) for flag in flags})
                for index, token in self._added.items()
            ]
        )
        meanings: dict[Any, list[int]] = {}
        for index, spelling in self._spellings.items():
            # A vocabulary that has the spelling as a piece may reach it by merging, so that is taken apart.
            if original.model.token_to_id(spelling) == index and spelling != getattr(original.model, "unk_token", None):
                meanings[index] = [token.id for character in spelling for token in original.model.tokenize(character)]
        meanings.update({renamed.token_to_id(content): [index] for index, content in contents.items()})
        return renamed, meanings


def mark_values(value: Any, mark: Callable[[str], str]) -> Any:
    """A copy of some JSON, with `mark` applied to every string and key."""
    if isinstance(value, Mapping):
        return {mark_values(key, mark): mark_values(inner, mark) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [mark_values(inner, mark) for inner in value]
    return mark(value) if isinstance(value, str) else value


def restore_marks(rendered: str) -> str:
    """Brings back the marks in a rendered text. A template that writes JSON in ASCII has escaped them."""
    return rendered.replace(json.dumps(_MARK)[1:-1], _MARK)
