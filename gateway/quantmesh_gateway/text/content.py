"""The content of a message as typed parts, whichever dialect it came in.

A dialect names its types of part in a `PartSyntax`, and reads them with `read_content` or `read_part`. The parts stay
apart until a message goes to the chat template, and `flatten` is the only code that joins them. Text is the only kind
of part. Another kind needs a class in `Part`, a branch in `read_part` and one in `flatten`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from quantmesh_protos.errors import invalid


@dataclass(frozen=True)
class TextPart:
    text: str


Part = TextPart


@dataclass(frozen=True)
class Content:
    parts: tuple[Part, ...] = ()
    # This goes between two parts when they are flattened.
    separator: str = "\n"

    @classmethod
    def of(cls, parts: Iterable[Part], separator: str = "\n") -> "Content":
        return cls(tuple(parts), separator)

    def __bool__(self) -> bool:
        """Tells whether the model would read anything."""
        return bool(flatten(self))

    def with_prefix(self, prefix: str) -> "Content":
        """Puts text directly before the first part, with no separator."""
        first, *rest = self.parts or [TextPart("")]
        return replace(self, parts=(TextPart(prefix + first.text), *rest))


@dataclass(frozen=True)
class PartSyntax:
    """How a dialect writes a part in JSON, and how its errors speak of one."""

    # For each `type` of text part, this has the key that holds the text.
    text_keys: Mapping[str, str]
    noun: str = "part"
    refusal: str = "is not supported"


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
    part_type = given.get("type") if isinstance(given, Mapping) else None
    if not isinstance(part_type, str) or part_type not in syntax.text_keys:
        raise invalid(field, f"a {syntax.noun} of type {part_type!r:.40} {syntax.refusal}; only text is")
    text_key = syntax.text_keys[part_type]
    text = given.get(text_key)
    if not isinstance(text, str):
        raise invalid(field, f"a {syntax.noun} has no {text_key}")
    return TextPart(text)


def flatten(content: Content) -> str:
    """Joins the parts into the one string that a chat template takes."""
    return content.separator.join(part.text for part in content.parts)
