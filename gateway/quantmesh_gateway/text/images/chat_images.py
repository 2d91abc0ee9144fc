"""Takes the images of one conversation through its chat template, and gives each its tokens.

While a history is fitted to a template, its messages are plain text, and may be joined or moved. So an image is a
random marker in that text. Only as the template runs does the marker become a part, or the family's placeholder where
the template takes no such part. The placeholders in the prompt are then expanded.
"""

import contextlib
import hashlib
import logging
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantmesh_gateway.text.content import Content, ImagePart, Part, TextPart, flatten
from quantmesh_gateway.text.conversation import Json, Message, with_read_contents
from quantmesh_gateway.text.images import files
from quantmesh_gateway.text.images.layouts import LAYOUTS
from quantmesh_gateway.text.images.tiling import cut
from quantmesh_protos import image_files
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.v1.vision_pb2 import Image, ImageRules

logger = logging.getLogger(__name__)

NOTE = "[An image is left out here, because you cannot see images.]"
_NO_TOWER = "it has no vision tower, which for a GGUF model is the file beside it or in --mmproj"
_LOW_DETAIL_TOKENS = 256
_MISPLACED = "the chat template leaves out an image, or the text spells an image's token"


@dataclass(frozen=True)
class _Found:
    part: ImagePart
    field: str


class ChatImages:
    """A conversation's images. Its `messages` have a marker for each, or a note if the model cannot see."""

    def __init__(self, rules: ImageRules, messages: Sequence[Message]) -> None:
        self._rules = rules
        self._label = secrets.token_hex(8)
        self._marker = re.compile(rf"{self._label}(\d+)x")
        self._found: list[_Found] = []
        # These are the numbers of the images, as the template last got them.
        self._order: list[int] = []
        # This has the length of each run of padding tokens in the expanded prompt.
        self._runs: list[int] = []
        self.images: list[Image] = []
        self.messages = with_read_contents(messages)
        if rules.HasField("tiling"):
            self._mark_images()
        else:
            self._replace_by_notes()

    def __len__(self) -> int:
        return len(self._found)

    @property
    def added_tokens(self) -> int:
        """The tokens that the prompt gains once each run has its length."""
        return sum(self._runs) - len(self._runs)

    def for_template(self, messages: list[Json], takes_parts: bool) -> list[Json]:
        """Turns the markers into what a template takes. With `takes_parts`, it takes them in a user's message."""
        self._order = []
        written = []
        for message in messages:
            pieces = self._marker.split(message["content"]) if isinstance(message["content"], str) else []
            texts = pieces[::2]
            self._order += map(int, pieces[1::2])
            if len(texts) < 2:
                written.append(message)
            elif takes_parts and message["role"] == "user":
                parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
                written.append(message | {"content": [part for part in parts[1:] if part.get("text") != ""]})
            else:
                written.append(message | {"content": LAYOUTS[self._rules.tiling.kind].as_written.join(texts)})
        return written

    def expand(self, prompt: str, padding: str) -> str:
        """Reads each image's size, and replaces its placeholder. One `padding` token stands for each run of them."""
        layout = LAYOUTS[self._rules.tiling.kind]
        first_text, *later_texts = prompt.split(layout.placeholder)
        if len(later_texts) != len(self) or sorted(self._order) != list(range(len(self))):
            raise invalid("messages", _MISPLACED)
        sources = [found.part.source for found in self._found]
        with _blaming("messages"):
            downloaded = files.download(map(str, filter(files.is_remote, sources)), self._rules.allowed_domains)
        expanded = [first_text]
        for number, text in zip(self._order, later_texts, strict=True):
            part = self._found[number].part
            with _blaming(self._found[number].field):
                source = part.source
                if isinstance(source, str):
                    source = downloaded[source] if source in downloaded else files.decode_data_url(source)
                tiles = cut(self._rules.tiling, image_files.read_size(source), self._max_tokens(part))
            image = Image(tiles=tiles.in_order)
            image.digest = hashlib.sha256(hashlib.sha256(source).digest() + image.SerializeToString()).digest()
            image.file = source
            self.images.append(image)
            pieces = list(layout.expand(tiles))
            self._runs += [piece for piece in pieces if isinstance(piece, int)]
            expanded += [*(piece if isinstance(piece, str) else padding for piece in pieces), text]
        return "".join(expanded)

    def lengthen_runs(self, token_ids: Sequence[int], padding_id: int) -> list[int]:
        """Gives the tokens of the expanded prompt with all of their padding, and tells each image its positions."""
        is_padding = np.equal(token_ids, padding_id)
        if is_padding.sum() != len(self._runs):
            raise invalid("messages", _MISPLACED)
        repeats = np.ones(len(token_ids), np.intp)
        repeats[is_padding] = self._runs
        positions = np.flatnonzero(np.repeat(is_padding, repeats))
        for image in self.images:
            count = sum(tile.rows * tile.columns for tile in image.tiles)
            image.positions.extend(positions[:count].tolist())
            positions = positions[count:]
        lengthened: list[int] = np.repeat(token_ids, repeats).tolist()
        return lengthened

    def _max_tokens(self, part: ImagePart) -> int:
        bounds = [self._rules.max_tokens, _LOW_DETAIL_TOKENS if part.is_low_detail else 0]
        return min(filter(None, bounds), default=0)

    def _mark_images(self) -> None:
        for index, message in enumerate(self.messages):

            def mark(part: ImagePart, field: str = f"messages[{index}].content") -> str:
                self._found.append(_Found(part, field))
                return f"{self._label}{len(self._found) - 1}x"

            message["content"] = flatten(message["content"], mark)
        if len(self) > self._rules.max_images:
            raise invalid(
                "messages", f"this model takes {self._rules.max_images} images in a request; see --limit-mm-per-prompt"
            )

    def _replace_by_notes(self) -> None:
        """Refuses an image that the user has just sent. Any other must not end the conversation for good."""
        problem = self._rules.problem or _NO_TOWER
        roles = [message["role"] for message in self.messages]
        last_question = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
        # A last message of the assistant's may be the start of its answer.
        is_answered = "assistant" in roles[last_question + 1 : -1]
        replaced = 0
        for index, message in enumerate(self.messages):
            content: Content = message["content"]
            images = [part for part in content.parts if isinstance(part, ImagePart)]
            if index == last_question and not is_answered and not all(image.is_earlier for image in images):
                raise invalid(f"messages[{index}].content", f"this model takes no images: {problem}")
            if images:
                parts: list[Part] = [part if isinstance(part, TextPart) else TextPart(NOTE) for part in content.parts]
                message["content"] = replace(content, parts=tuple(parts))
                replaced += len(images)
        if replaced:
            logger.warning(
                "A note replaces %d of a request's images, since the model takes none: %s", replaced, problem
            )


@contextlib.contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise invalid(field, str(error)) from None
