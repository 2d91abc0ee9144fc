"""Derives a command's flags from option classes, so that an option is declared once."""

import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

import typer
from pydantic.fields import FieldInfo

from quantmesh_protos.options import MeshOptions, ModelOptions
from quantmesh_protos.validation import Checked

C = TypeVar("C", bound=Checked)
_Command = Callable[..., None]

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=ModelOptions.model_fields["model"].description)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SystemPromptFlag = Annotated[str | None, typer.Option(help="A system message.")]
TemperatureFlag = Annotated[float | None, typer.Option(min=0, help="Default: the model's.")]
MaxTokensFlag = Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="For each reply.")]


def with_flags(*classes: type[Checked], only: tuple[str, ...] | None = None) -> Callable[[_Command], _Command]:
    """Replaces a command's `**values` by a parameter for each option that has a default."""

    def decorate(command: _Command) -> _Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        derived = [p for c in classes for p in _parameters(c) if only is None or p.name in only]
        command.__signature__ = inspect.Signature([*own, *derived])  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in (*own, *derived)}
        return command

    return decorate


def pick(options: type[C], values: Mapping[str, Any], **more: Any) -> C:
    return options(**{name: value for name, value in values.items() if name in options.model_fields}, **more)


def given_flags(context: typer.Context, values: Mapping[str, Any], variables: bool = True) -> dict[str, Any]:
    """Picks the values from the command line, and with `variables` also those from the environment."""
    wanted = ("COMMANDLINE", "ENVIRONMENT") if variables else ("COMMANDLINE",)
    sources = {name: context.get_parameter_source(name) for name in values}
    return {name: values[name] for name, source in sources.items() if source and source.name in wanted}


def _parameters(options: type[Checked]) -> Iterator[inspect.Parameter]:
    for name, field in options.model_fields.items():
        if not field.is_required():
            flags = [f"--{each.replace('_', '-')}" for each in (name, *_ALIASES.get(name, ()))]
            default = typer.Option(
                field.default,
                *(f"{flag}/--no-{flag[2:]}" if field.annotation is bool else flag for flag in flags),
                help=field.description,
                envvar=f"QUANTMESH_{name.upper()}" if options is MeshOptions else None,
                rich_help_panel="Mesh options" if options is MeshOptions else "Model options",
            )
            kind = list[str] if name in _REPEATED else _flag_type(field)
            yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


_REPEATED = ("lora_modules",)
_ALIASES = {"quantization": ("vllm_quantization",)}


def _flag_type(field: FieldInfo) -> Any:
    kind = field.annotation
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        kind = typing.get_args(kind)[0]
    return kind if kind in (int, float, bool) or typing.get_origin(kind) is Literal else str
