"""Writes one grammar for a request's structured output and its tools. The sandbox compiles each part first."""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.grammars.layout import reply_rules
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_gateway.text.replies.function_schema import Signature
from quantmesh_gateway.text.replies.patterns import alternatives
from quantmesh_gateway.text.replies.shape import ReplyShape
from quantmesh_gateway.text.sandbox import RefusedError, Sandbox
from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.request_json import parse_json

_NEEDS_ESCAPE = re.compile(r"""["'\\\x00-\x1f]""")
# With any of these keywords, a schema may mean to allow keys besides its `properties`.
_MAY_ADD_KEYS = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties", "additionalProperties"}


class Constraint(NamedTuple):
    """A reply's grammar, which is empty if the reply is free, and what the parser must know of each function."""

    grammar: str
    signatures: Mapping[str, Signature]


UNCONSTRAINED = Constraint("", {})


@dataclass(frozen=True)
class _Jobs:
    """Runs jobs in the sandbox for one part of a request. An error names the `field`, and the `subject` within it."""

    sandbox: Sandbox
    field: str
    subject: str

    def run(self, job: str, *arguments: Any, size: int = 0, seconds: int = limits.SANDBOX_SECONDS) -> Any:
        if size > limits.GRAMMAR_BYTES:
            raise invalid(self.field, f"{self.subject} may have {limits.GRAMMAR_BYTES:,} bytes at most")
        try:
            return self.sandbox.run(job, *arguments, seconds=seconds)
        except RefusedError as error:
            raise invalid(self.field, f"{self.subject} {error}") from None

    def schema_rule(self, schema: Json, tags: list[int], lenient: bool = False) -> str:
        return str(self.run("schema_rule", schema, lenient, tags, size=len(json.dumps(schema))))


def build(encoder: PromptEncoder, structure: Mapping[str, Any] | None, shape: ReplyShape, field: str) -> Constraint:
    """Writes the reply's grammar. `field` is the name under which the request gave `structure`."""
    answer = _structured_answer(encoder, structure, field) if structure else ""
    if shape.tools.functions or (answer and shape.reasoning_format):
        constraint = _whole_reply(encoder, answer, shape)
    elif answer:
        constraint = Constraint(f"start: {answer}", {})
    else:
        return UNCONSTRAINED
    if shape.tools.functions:
        jobs = _Jobs(encoder.sandbox, "tools", "the grammar of all tools")
    else:
        jobs = _Jobs(encoder.sandbox, field, "its grammar")
    jobs.run("check_size", constraint.grammar, seconds=2 * limits.SANDBOX_SECONDS)
    return constraint


def _whole_reply(encoder: PromptEncoder, answer: str, shape: ReplyShape) -> Constraint:
    """Writes the grammar of a reply that may have thoughts or calls besides its answer."""
    functions = shape.tools.functions
    if sum(len(json.dumps(function.get("parameters"))) for function in functions.values()) > limits.GRAMMAR_BYTES:
        raise invalid("tools", f"the schemas may have {limits.GRAMMAR_BYTES:,} bytes in all")
    rule_names = {name: f"arguments_{index}" for index, name in enumerate(functions)}
    argument_rules = []
    signatures = {}
    for name, function in functions.items():
        rules, signatures[name] = _arguments(encoder, shape, function, rule_names[name])
        argument_rules.append(rules)
    tags = set(encoder.opaque_tokens.values()) - set(encoder.end_token_ids)
    layout = reply_rules(shape, "answer" if answer else "", rule_names, tags)
    answer_rule = f"answer: {answer}" if answer else ""
    return Constraint("\n".join([layout, answer_rule, *argument_rules]), signatures)


def _structured_answer(encoder: PromptEncoder, structure: Mapping[str, Any], field: str) -> str:
    """Gives the body of a rule for `structured_outputs`, and any further rules that it needs."""
    jobs = _Jobs(encoder.sandbox, field, "it")
    [(kind, value)] = structure.items()
    if kind == "json_object":
        return jobs.schema_rule({"type": "object"}, _string_tags(encoder))
    if kind == "json":
        schema = parse_json(field, value)
        if not isinstance(schema, dict):
            raise invalid(field, "a schema should be a JSON object")
        return jobs.schema_rule(schema, _string_tags(encoder))
    if kind == "grammar":
        return str(jobs.run("grammar_rule", value, size=len(value)))
    rule = _choice_rule(value) if kind == "choice" else _regex_rule(value)
    jobs.run("check_rule", rule, size=len(rule))
    return rule


def _choice_rule(choices: list[str]) -> str:
    """Makes the choices one terminal, since llguidance's parser can follow only so many alternatives."""
    return f"CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}"


def _regex_rule(pattern: str) -> str:
    from llguidance import regex_to_lark

    printable = "".join(char if char.isprintable() else f"\\x{{{ord(char):x}}}" for char in pattern)
    return f"/{regex_to_lark(printable, 'dw')}/"


def _arguments(encoder: PromptEncoder, shape: ReplyShape, function: Json, rule_name: str) -> tuple[str, Signature]:
    """Defines the rule for a function's arguments.

    Unless the function is strict, its schema is enforced as far as it can be.
    """
    call_format = shape.call_format
    lenient = not function.get("strict")
    jobs = _Jobs(encoder.sandbox, "tools", f"{function['name']}'s schema")
    tags = _string_tags(encoder, shape.compiler.placeholders)

    def write(schema: Json) -> tuple[str, Signature]:
        if not call_format or not call_format.parameters:
            return f"{rule_name}: {jobs.schema_rule(schema, tags, lenient)}", ()
        format_fields = dataclasses.asdict(call_format.parameters)
        ending = [alternatives(call_format.tail)[0], call_format.closing]
        rules, signature = jobs.run(
            "parameter_rules", format_fields, ending, shape.compiler.tokens, tags, rule_name, schema, lenient
        )
        return rules, signature

    schema = _arguments_schema(function)
    if call_format and call_format.sorts_keys:
        schema = json.loads(json.dumps(schema, sort_keys=True))
    try:
        return write(schema)
    except InvalidArgumentError:
        if not lenient:
            raise
        # The schema is too large or too slow to compile, whichever keyword is left out.
        return write({"type": "object"})


def _arguments_schema(function: Json) -> Json:
    """Gives a function's schema. A plain one takes no undeclared keys, since the function could not use them."""
    schema = {**function.get("parameters", {"properties": {}}), "type": "object"}
    declared = schema.get("properties")
    required = schema.get("required", [])
    is_plain = isinstance(required, list) and not _MAY_ADD_KEYS & schema.keys()
    if is_plain and isinstance(declared, dict) and all(str(key) in declared for key in required):
        schema["additionalProperties"] = False
    return schema


def _string_tags(encoder: PromptEncoder, format_tags: Collection[int] = ()) -> list[int]:
    """Lists the tokens that a string may hold although llguidance does not take them as text, such as <table>.

    A special token is left out, since its text does not reach the caller. The exceptions are the `format_tags`, whose
    text the parser restores.
    """
    barred = {*encoder.special_tokens.keys() - set(format_tags), *encoder.end_token_ids}
    return [
        token_id
        for text, token_id in encoder.opaque_tokens.items()
        if token_id not in barred and not _NEEDS_ESCAPE.search(text)
    ]
