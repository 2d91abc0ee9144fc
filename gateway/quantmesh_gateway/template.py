"""Renders chat templates as transformers does. They come with the model, so they run in Jinja's sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from quantmesh_protos.errors import InvalidArgumentError

Message = Mapping[str, Any]


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to be accepted."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes for HTML


def compile_template(source: str, special_tokens: Mapping[str, str]) -> Callable[[Sequence[Message]], str]:
    """A missing or broken template fails when it is used, so that completions still work."""
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    problem = "" if source else "this model has no chat template"
    try:
        template = environment.from_string(source)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        problem = f"this model's chat template is broken ({error})"

    def render(messages: Sequence[Message]) -> str:
        if problem:
            raise InvalidArgumentError(f"{problem}; give one with --chat-template, or use completions")
        try:
            return template.render(
                {
                    **special_tokens,
                    "messages": messages,
                    "add_generation_prompt": True,
                    "tools": None,
                    "documents": None,
                }
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidArgumentError(f"the chat template refused these messages: {error}") from None

    return render
