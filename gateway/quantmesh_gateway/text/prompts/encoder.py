"""Turns a prompt or a conversation into a model's token ids, and ids back into text."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tokenizers import Tokenizer

from quantmesh_gateway.text.conversation import Conversation, Message, plain_messages
from quantmesh_gateway.text.images.chat_images import ChatImages
from quantmesh_gateway.text.images.checked import CheckedImages
from quantmesh_gateway.text.images.layouts import LAYOUTS
from quantmesh_gateway.text.prompts import infill
from quantmesh_gateway.text.prompts.chat_template import ChatTemplate
from quantmesh_gateway.text.prompts.infill import Infill
from quantmesh_gateway.text.prompts.special_tokens import ControlTokens, trie_pattern, unmark
from quantmesh_gateway.text.replies.shape import ReplyShape
from quantmesh_gateway.text.sandbox import Sandbox
from quantmesh_protos import limits, sampling
from quantmesh_protos.errors import InvalidArgumentError, too_long
from quantmesh_protos.v1.model_pb2 import TextSpec
from quantmesh_protos.v1.vision_pb2 import Image

Input = str | Sequence[int] | Conversation | Infill

# A long text is read in chunks of so many characters, since the tokenizer takes 150 bytes of memory for each.
CHUNK_CHARACTERS = 1 << 16
# A cut in a text changes at most so many tokens beside it.
CUT_TOKENS = 16
_USUAL_CHARACTERS_PER_TOKEN = 4
# Byte-level vocabularies spell a printable byte as itself, and the others with the characters from U+0100 on.
_PRINTABLE_BYTES = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTE_OF_CHARACTER = {
    **{chr(byte): byte for byte in _PRINTABLE_BYTES},
    **{chr(256 + index): byte for index, byte in enumerate(_OTHER_BYTES)},
}


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt.

    Attributes:
        text: This is None if the prompt came as ids. It has one placeholder for each image.
        end_token_ids: These end its outputs, besides the model's own end tokens.
    """

    token_ids: Sequence[int]
    text: str | None = None
    reply: ReplyShape = field(default_factory=ReplyShape)
    end_token_ids: Sequence[int] = ()
    images: Sequence[Image] = ()


class PromptEncoder:
    """One model's tokenizer and chat template.

    Attributes:
        special_tokens: The text of each special token, by its id.
        opaque_tokens: The ids, by text, of the tokens that llguidance matches by their id and never as text.
        bos: The token that the tokenizer puts before a text. The list is empty if it puts none.
        token_bytes: Gives the bytes of a token.
    """

    def __init__(self, spec: TextSpec, sandbox: Sandbox | None = None) -> None:
        self.spec = spec
        self.tokenizer = Tokenizer.from_str(spec.tokenizer_json)
        self.end_token_ids = tuple(spec.end_token_ids)
        self.defaults = sampling.given_fields(spec.sampling_defaults)
        self.sandbox = sandbox or Sandbox()
        self.checked_images = CheckedImages()
        added = self.tokenizer.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {index: token.content for index, token in added.items() if token.special}
        self.special_token_pattern = trie_pattern(self.special_tokens.values())
        self._infill_tokens = {token.content: index for index, token in added.items() if token.content in infill.TOKENS}
        self.opaque_tokens: dict[str, int] = {
            token.content: index
            for index, token in added.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        self.chat_template = ChatTemplate(spec, self.tokenizer, self.opaque_tokens, self.sandbox)
        sample = self.tokenizer.encode("a")
        self.bos: list[int] = sample.ids[:1] if sample.special_tokens_mask[:1] == [1] else []
        self.token_bytes = functools.cache(functools.partial(_token_bytes, self.tokenizer, self.encode("a", False)))

    def encode(self, text: str, add_special_tokens: bool = True, max_model_len: int | None = None) -> list[int]:
        """Tokenizes a text.

        A text that begins with BOS does not get a second. One far beyond the context is refused unread.
        """
        check_unicode(text)
        if len(text) > max(max_model_len or limits.TOKENIZED, CHUNK_CHARACTERS):
            self._refuse_too_long(text, max_model_len)
        ids = self._encode(text, add_special_tokens)
        has_second_bos = add_special_tokens and self.bos and ids[:2] == self.bos * 2
        return ids[1:] if has_second_bos else ids

    def _refuse_too_long(self, text: str, max_model_len: int | None, counted: int = 0) -> None:
        """Counts a text's tokens a chunk at a time, on top of those `counted`, and stops when they are too many."""
        max_tokens = max_model_len or limits.TOKENIZED
        for start in range(0, len(text), CHUNK_CHARACTERS):
            counted += len(self._encode(text[start : start + CHUNK_CHARACTERS], False)) - CUT_TOKENS
            if counted > max_tokens and max_model_len:
                raise too_long(f"more than {max_tokens}", max_model_len)
            if counted > max_tokens:
                raise InvalidArgumentError(f"the text has more than {max_tokens} tokens; tokenize it in parts")

    def _refuse_huge_history(self, chat: Conversation, max_model_len: int | None) -> None:
        """Spares the template a history that cannot fit.

        A template may shorten the assistant's messages, so each of those counts as one token.
        """
        messages = plain_messages(chat.messages)
        texts = [message["content"] for message in messages if message["role"] != "assistant"]
        is_long = sum(map(len, texts)) > max(
            _USUAL_CHARACTERS_PER_TOKEN * (max_model_len or limits.TOKENIZED), CHUNK_CHARACTERS
        )
        if is_long or len(messages) > limits.RENDERED_IN_A_SECOND:
            text = "\n".join(texts) + "\n"
            check_unicode(text)
            self._refuse_too_long(text, max_model_len, counted=len(messages) - len(texts))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Of the tokenizer's methods, only those for batches release the GIL.
        ids: list[int] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode_batch([list(token_ids)], skip_special_tokens=False)[0])

    def prompt(
        self,
        given: Input,
        add_special_tokens: bool = True,
        max_model_len: int | None = None,
        skip_thought: bool = False,
    ) -> Prompt:
        """Makes a prompt of any input. A conversation has one BOS if the template or the tokenizer asks for it."""
        if isinstance(given, str):
            return Prompt(self.encode(given, add_special_tokens, max_model_len), given)
        if isinstance(given, Conversation):
            return self._chat_prompt(given, max_model_len, skip_thought)
        if isinstance(given, Infill):
            return self._infill_prompt(given, add_special_tokens, max_model_len)
        return Prompt(given)

    def _chat_prompt(self, chat: Conversation, max_model_len: int | None, skip_thought: bool) -> Prompt:
        images = ChatImages(self.spec.images, chat.messages)
        chat = replace(chat, messages=self._with_default_system_prompt(images.messages))
        self._refuse_huge_history(chat, max_model_len)
        marked, reply = self.chat_template.render(chat, skip_thought, images)

        def unmarked(text: str) -> str:
            return text if self.spec.parse_special_tokens else unmark(text)

        def encode(text: str) -> list[int]:
            ids = self._encode_marked(unmarked(text), text, self.chat_template.controls, max_model_len)
            return ids if ids[:1] == self.bos else self.bos + ids

        if not images:
            return Prompt(encode(marked), unmarked(marked), reply)
        padding, padding_id = self._image_padding()
        ids = encode(images.expand(marked, padding))
        if (length := len(ids) + images.added_tokens) > (max_model_len or limits.TOKENIZED):
            raise too_long(str(length), max_model_len or limits.TOKENIZED)
        return Prompt(images.lengthen_runs(ids, padding_id), unmarked(marked), reply, images=images.images)

    def _with_default_system_prompt(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not self.spec.default_system_prompt or messages[0]["role"] in ("system", "developer"):
            return messages
        return [{"role": "system", "content": self.spec.default_system_prompt}, *messages]

    def _image_padding(self) -> tuple[str, int]:
        paddings = LAYOUTS[self.spec.images.tiling.kind].paddings
        for padding in paddings:
            if (token_id := self.tokenizer.token_to_id(padding)) is not None:
                return padding, token_id
        raise InvalidArgumentError(f"this model's tokenizer lacks {paddings[0]}, which images need; see --tokenizer")

    @property
    def can_infill(self) -> bool:
        return infill.has_tokens(self._infill_tokens)

    def _infill_prompt(self, gap: Infill, add_special_tokens: bool, max_model_len: int | None) -> Prompt:
        marked = gap.render(self._infill_tokens, self._infill_controls.mark_spellings)
        text = unmark(marked)
        ids = self._encode_marked(text, marked, self._infill_controls, max_model_len)
        bos = self.bos if add_special_tokens else []
        return Prompt(bos + ids, text, end_token_ids=[*self._infill_tokens.values()])

    def _encode_marked(self, text: str, marked: str, controls: ControlTokens, max_model_len: int | None) -> list[int]:
        # This comes first in any case, since it also refuses a text that is too long or is not Unicode.
        ids = self.encode(text, add_special_tokens=False, max_model_len=max_model_len)
        return controls.encode(marked) if text != marked and controls.marks_break_a_spelling(marked) else ids

    @functools.cached_property
    def _infill_controls(self) -> ControlTokens:
        return ControlTokens(self.tokenizer, "".join(self._infill_tokens), ())


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"the text is not valid Unicode at character {error.start}") from None


def _token_bytes(tokenizer: Tokenizer, before: list[int], token_id: int) -> bytes:
    """Gives a token's bytes as they read after other text: a decoder may drop the space at the very start."""
    text: str = tokenizer.decode([*before, token_id], skip_special_tokens=False)[len(tokenizer.decode(before)) :]
    if "\N{REPLACEMENT CHARACTER}" in text:
        piece = tokenizer.id_to_token(token_id) or ""
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if set(piece) <= _BYTE_OF_CHARACTER.keys():
            return bytes(map(_BYTE_OF_CHARACTER.__getitem__, piece))
    return text.encode()
