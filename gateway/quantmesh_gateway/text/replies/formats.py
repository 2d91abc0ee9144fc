"""Describes how a model writes its thoughts and tool calls. `known_formats.py` has a row for each format.

A pattern is literal text, or a tuple of such texts to choose from, with these exceptions:

    ~                   optional whitespace; a space or a newline after it is what an example has there
    $name, $key, $type  the function's name, a parameter's, and the word for a value's type
    $id, $n             an id and a number that the model makes up
    $channel, $syntax   in Harmony, a channel that may have a recipient, and an optional word for the arguments' syntax
"""

from dataclasses import dataclass
from typing import Literal

Pattern = str | tuple[str, ...]
ValueSyntax = Literal["raw", "gemma", "python", "elements"]


@dataclass(frozen=True)
class ParameterFormat:
    """How arguments are written when they come one by one, and not as a JSON object.

    Attributes:
        closing: It ends a raw value.
        values: A raw string has no quotes, and other raw values are JSON. With "elements", values are nested XML.
        prefix: It comes before each tag of an element.
        padding: It stands on both sides of a raw value.
        types: The words for $type. The first is for a string, and the others are for the remaining types.
        reprs: A raw list or object may also be in Python's syntax.
        cdata: A raw string may be in a CDATA section.
    """

    opening: str
    closing: str = ""
    separator: str = ""
    values: ValueSyntax = "raw"
    prefix: str = ""
    padding: str = ""
    types: tuple[str, ...] = ()
    reprs: bool = False
    cdata: bool = False


@dataclass(frozen=True)
class CallFormat:
    """How tool calls are written.

        calls = marker opening call (separator call)* closing
        call  = head ARGUMENTS tail

    Attributes:
        marker: It ends the text before the calls.
        separator: A format without one has a single call in a reply.
        parameters: This is None where the arguments are one JSON object.
        marker_optional: A reply may also begin with a head.
        common_marker: Ordinary text may hold the marker, so only a head after it makes a call.
        text_opening: It comes before any text.
        ends_thought: The marker may replace a thought's closing. Otherwise calls in a thought must end the reply.
        sorts_keys: The keys of its JSON objects are sorted.
        short_ids: The templates insist on ids of nine letters and digits.
        hints: A template that writes no calls has this format if all of these are in its prompt or vocabulary.
    """

    names: tuple[str, ...]
    marker: str
    head: Pattern
    tail: Pattern = ""
    separator: Pattern = ""
    opening: str = ""
    closing: str = ""
    parameters: ParameterFormat | None = None
    marker_optional: bool = False
    common_marker: bool = False
    text_opening: str = ""
    ends_thought: bool = False
    sorts_keys: bool = False
    short_ids: bool = False
    hints: tuple[str, ...] = ()

    def has_values(self, syntax: ValueSyntax) -> bool:
        return self.parameters is not None and self.parameters.values == syntax


@dataclass(frozen=True)
class ReasoningFormat:
    """How thoughts are written. In some formats the answer has tags too, and each such part is called a channel.

        reply = (opening THOUGHT closing)? ANSWER? CALLS?

    Attributes:
        channel_separator: It may stand between any two channels.
        efforts: The model knows only these values of reasoning_effort, although its template passes any on.
        recurs: A thought, or its closing alone, may also come in the middle of the answer.
    """

    names: tuple[str, ...]
    opening: str
    closing: str
    answer_opening: Pattern = ""
    answer_closing: Pattern = ""
    channel_separator: str = ""
    efforts: tuple[str, ...] = ()
    recurs: bool = False
