"""Writes the grammar of arguments in Python's syntax. This runs in the sandbox.

Templates write a parameter's string without escapes, and so do their models. A quote therefore ends the string only if
the list of calls goes on after it: with a parameter that may still come, with the call of a tool, or with its closing.
llguidance cannot look ahead. Instead, each of those is one lazy lexeme, which competes with more of the string.

A string also ends where the model ends the call too early. The missing parameters are then forced, and the parser
skips that ending.
"""

from quantmesh_gateway.text.grammars.rules import ReplyRules
from quantmesh_gateway.text.grammars.values import ValueWriter, all_bits_set, key_pattern, mark_written
from quantmesh_gateway.text.json_grammar.json_rules import TRACKED_MEMBERS
from quantmesh_gateway.text.json_grammar.references import Json
from quantmesh_gateway.text.replies.formats import ParameterFormat
from quantmesh_gateway.text.replies.function_schema import FunctionSchema, KeywordArguments
from quantmesh_gateway.text.replies.patterns import as_lark, concatenate
from quantmesh_gateway.text.replies.syntax import CALL_ENDING, QUOTES, python_text


class KeywordWriter:
    """Writes one function's keyword arguments. `ending` is the pattern that follows the last call's arguments."""

    def __init__(
        self, parameters: ParameterFormat, ending: str, rules: ReplyRules, schema: FunctionSchema, values: ValueWriter
    ) -> None:
        self._format = parameters
        self._ending = ending
        self._rules = rules
        self._schema = schema
        self._values = values

    def arguments(self, arguments: Json) -> tuple[str, KeywordArguments]:
        """Matches the parameters in any order, each at most once. It also gives the keys, for the parser.

        The rules take a bit mask, which has a bit for each parameter that has been written.
        """
        rules = self._rules
        parameters = self._values.all_members(arguments)
        required_count = self._values.required_count(arguments)
        tracked = [key for key, _ in parameters if key is not None][:TRACKED_MEMBERS]
        untracked = [key for key, _ in parameters[len(tracked) :]]
        keywords = KeywordArguments(required=tracked[:required_count], once=tracked, repeatable=untracked)
        if not parameters:
            return '""', keywords

        free_string = rules.add(" | ".join(map(self._free_string, QUOTES)))
        next_parameter = rules.new_name()
        after_value = rules.new_name()
        after_string = rules.new_name() if required_count else after_value
        first_options = []
        later_options = []
        for bit, (key, schema) in enumerate(parameters):
            first_opening = rules.compiler.lark(self._format.opening, key=key_pattern(key))
            later_opening = rules.lazy(concatenate(self._format.separator, self._format.opening), key=key_pattern(key))
            literals = dict.fromkeys(
                self._values.literal(branch, free_string) for branch in self._schema.branches(schema)
            )
            mask = mark_written(bit, key)
            values = []
            if other_literals := " | ".join(literal for literal in literals if literal != free_string):
                values.append(f"({other_literals}) {after_value}::{mask}")
            if free_string in literals:
                values.append(f"{free_string} {after_string}::{mask}")
            first_options += [f"{first_opening} {value}" for value in values]
            later_options += [f"{later_opening} {value}" for value in values]

        is_complete = all_bits_set(required_count)
        rules.define(f"{next_parameter}::_", " | ".join(later_options))
        rules.define(f"{after_value}::_", f'"" %if {is_complete} | {next_parameter}::_')
        if required_count:
            ended_early = f"{CALL_ENDING} {next_parameter}::_ %if not({is_complete})"
            rules.define(f"{after_string}::_", f"{after_value}::_ | {ended_early}")
        start = rules.new_name()
        rules.define(f"{start}::_", " | ".join([f'"" %if {is_complete}', *first_options]))
        return f"{start}::0x0", keywords

    def _free_string(self, quote: str) -> str:
        """Matches a string that may go on after each of its quotes."""
        rules = self._rules
        text = rules.terminal(f"/{python_text(quote)}/")
        up_to_quote = rules.terminal(f"{text} /{quote}/")
        quoted = rules.terminal(f"/{quote}/ {up_to_quote}")
        if not rules.tags:
            return f"{quoted} {up_to_quote}*"

        # Where two sets of tokens overlap, llguidance follows only one of them. So the tag that closes the list of
        # calls is kept apart from the others.
        closing_tag = rules.compiler.first_token(self._ending)
        tags = []
        tags_after_quote = []
        if other_tag := rules.any_tag(barred=[closing_tag]):
            tags.append(other_tag)
            tags_after_quote.append(f"{text} {other_tag}")
        if closing_tag is not None and closing_tag in rules.tags:
            tags.append(as_lark([closing_tag]))
            text_unlike_ending = rules.terminal(f"{text} & ~/{rules.compiler.pieces(self._ending)[0]}/")
            tags_after_quote.append(f"{text_unlike_ending} {as_lark([closing_tag])}")

        any_tag = rules.add(" | ".join(tags))
        after_tag = rules.add(f"({text} {any_tag})* {up_to_quote}")
        opening = rules.terminal(f"/{quote}/ {text}")
        beginning = f"({quoted} | {opening} {any_tag} {after_tag})"
        continuation = f"({up_to_quote} | ({' | '.join(tags_after_quote)}) {after_tag})"
        return f"{beginning} {continuation}*"
