"""Renders chat templates as transformers does. They come with the model, so this runs in the sandbox."""

import functools
import io
import json
from collections.abc import Generator, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _GenerationTag(ext.Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for training, and does nothing with it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(sandbox.SandboxedEnvironment):
    """Has short cuts for the lookups that are always safe. Some templates make them for each pair of messages."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict:
            if attribute == "get":
                return obj.get
            if attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        elif type(obj) is Namespace and not attribute.startswith("_"):
            try:
                value = getattr(obj, attribute)
            except AttributeError:
                return super().getattr(obj, attribute)
            if not callable(value):
                return value
        return super().getattr(obj, attribute)


def _end_idle_loops(tree: nodes.Template) -> None:
    """Adds a `break` to loops that imitate one with a flag, and then run on without doing anything.

    Gemma 4's template has two such loops over the history for each message.
    """
    for loop in list(tree.find_all(nodes.For)):
        if len(loop.body) != 1 or loop.else_ or loop.test:
            continue
        [branch] = loop.body
        if not isinstance(branch, nodes.If):
            continue
        if not branch.body:
            flag = branch.test
            idle_body = branch.body
        elif isinstance(branch.test, nodes.Not) and not branch.elif_ and not branch.else_:
            flag = branch.test.node
            idle_body = branch.else_
        else:
            continue
        # Nothing runs in the idle branch, so nothing changes the flag again, unless it belongs to the loop's item.
        match flag, loop.target:
            case nodes.Getattr(node=nodes.Name(name=holder)), nodes.Name(name=item) if holder not in ("loop", item):
                idle_body.append(nodes.Break(lineno=branch.lineno))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own filter, which escapes for HTML, and refuses the generators that its other filters give."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_generator_to_list, **options)


def _generator_to_list(value: Any) -> list[Any]:
    if not isinstance(value, Generator):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return list(value)


@functools.lru_cache(4)
def _compile(source: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda pattern: datetime.now().strftime(pattern)
    )
    try:
        tree = environment.parse(source)
        _end_idle_loops(tree)
        return environment.from_string(tree)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise ValueError(f"is broken ({error}); give one with --chat-template, or use completions") from None


def render(source: str, variables: Mapping[str, Any], max_length: int) -> str:
    """Renders a template. A `ValueError` completes the sentence "the chat template ..."."""
    template = _compile(source)
    text = io.StringIO()
    try:
        for part in template.generate(variables):
            text.write(part)
            if text.tell() > max_length:
                raise OverflowError(f"its text is longer than {max_length:,} characters")
    except MemoryError:
        raise
    except Exception as error:
        # A template is a program, and can raise anything.
        raise ValueError(f"refused these messages: {error}") from None
    return text.getvalue()
