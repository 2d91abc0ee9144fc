"""The content of a message as typed parts, whichever dialect it came in.

A dialect names its types of part in a `PartSyntax`, and reads them with `read_content` or `read_part`. The parts stay
apart until a message goes to the chat template, and `flatten` is the only code that joins them.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from quantmesh_protos.errors import invalid


@dataclass(frozen=True)
class TextPart:
    text: str


@dataclass(frozen=True)
class ImagePart:
    """An image, of which nothing is read until a model is known to take it."""

    # This is the content of a file, or a URL.
    source: bytes | str
    is_low_detail: bool = False
    # This is true where a dialect has joined an earlier message to the next one.
    is_earlier: bool = False


Part = TextPart | ImagePart


@dataclass(frozen=True)
class Content:
    parts: tuple[Part, ...] = ()
    # This goes between two texts when they are flattened.
    separator: str = "\n"

    @classmethod
    def of(cls, parts: Iterable[Part], separator: str = "\n") -> "Content":
        return cls(tuple(parts), separator)

    def __bool__(self) -> bool:
        """Tells whether the model would read anything."""
        return self.has_images or bool(flatten(self))

    @property
    def has_images(self) -> bool:
        return any(isinstance(part, ImagePart) for part in self.parts)

    def with_prefix(self, prefix: str) -> "Content":
        """Puts text directly before the first part, with no separator."""
        first, *rest = self.parts or [TextPart("")]
        opening = [TextPart(prefix + first.text)] if isinstance(first, TextPart) else [TextPart(prefix), first]
        return replace(self, parts=(*opening, *rest))


@dataclass(frozen=True)
class PartSyntax:
    """How a dialect writes a part in JSON, and how its errors speak of one."""

    # For each `type` of text part, this has the key that holds the text.
    text_keys: Mapping[str, str]
    noun: str = "part"
    refusal: str = "is not supported"
    # For each `type` of image part, this has the function that reads one. It is also given the field's name.
    image_readers: Mapping[str, Callable[[Mapping[str, Any], str], ImagePart]] = field(default_factory=dict)


def read_content(given: Any, syntax: PartSyntax, field: str) -> Content:
    """Reads a string, a list of parts or None. Content that a dialect has already read is returned as it is."""
    if isinstance(given, Content):
        return given
    if given is None:
        return Content()
    if isinstance(given, str):
        return Content.of([TextPart(given)])
    if not isinstance(given, list):
        raise invalid(field, f"give a string or a list of {syntax.noun}s")
    return Content.of(read_part(part, syntax, field) for part in given)


def read_part(given: Any, syntax: PartSyntax, field: str) -> Part:
    if syntax.image_readers and isinstance(given, Mapping):
        # As in vLLM, an image's part may lack its type, and then has that as a key.
        part_type = given.get("type") or next((key for key in syntax.image_readers if key in given), None)
        if isinstance(part_type, str) and part_type in syntax.image_readers:
            return syntax.image_readers[part_type](given, field)
    return read_text_part(given, syntax, field)


def read_text_part(given: Any, syntax: PartSyntax, field: str) -> TextPart:
    part_type = given.get("type") if isinstance(given, Mapping) else None
    if not isinstance(part_type, str) or part_type not in syntax.text_keys:
        supported = "only text and images are" if syntax.image_readers else "only text is"
        raise invalid(field, f"a {syntax.noun} of type {part_type!r:.40} {syntax.refusal}; {supported}")
    text_key = syntax.text_keys[part_type]
    text = given.get(text_key)
    if not isinstance(text, str):
        raise invalid(field, f"a {syntax.noun} has no {text_key}")
    return TextPart(text)


def image_part(source: bytes | str, detail: Any, field: str) -> ImagePart:
    if detail not in (None, "auto", "low", "high", "original"):
        raise invalid(field, f"an image's detail is auto, low, high or original, and not {detail!r:.40}")
    return ImagePart(source, is_low_detail=detail == "low")


def read_image_url(given: Mapping[str, Any], field: str) -> ImagePart:
    """Reads OpenAI's part. In a chat its `image_url` is an object, and in the Responses dialect the URL itself."""
    image = given.get("image_url")
    if not isinstance(image, Mapping):
        image = {"url": image, "detail": given.get("detail")}
    url = image.get("url")
    if not isinstance(url, str):
        advice = "; files are not stored here" if given.get("file_id") else ""
        raise invalid(field, f"an image needs a URL in its image_url{advice}")
    return image_part(url, image.get("detail"), field)


def flatten(content: Content, write_image: Callable[[ImagePart], str] = lambda _: "") -> str:
    """Joins the parts into the one string that a chat template takes. No separator stands beside an image."""
    pieces = []
    for previous, part in zip([None, *content.parts], content.parts, strict=False):
        if isinstance(previous, TextPart) and isinstance(part, TextPart):
            pieces.append(content.separator)
        pieces.append(part.text if isinstance(part, TextPart) else write_image(part))
    return "".join(pieces)
