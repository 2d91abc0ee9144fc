"""Derives a command's flags from option classes, so that an option is declared once."""

import inspect
import os
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer
from pydantic.fields import FieldInfo

from quantmesh_protos.options import MeshOptions, ModelOptions
from quantmesh_protos.validation import Checked

C = TypeVar("C", bound=Checked)
_Command = Callable[..., None]

# The flags of these options may be given several times.
_REPEATED = ("lora_modules", "allowed_media_domains")
_ALIASES = {"quantization": ("vllm_quantization",)}

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=ModelOptions.model_fields["model"].description)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SystemPromptFlag = Annotated[str | None, typer.Option(help="A system message.")]
ImageFlag = Annotated[
    list[Path] | None, typer.Option("--image", help="A picture for the first message. It may be repeated.")
]
TemperatureFlag = Annotated[float | None, typer.Option(min=0, help="Default: the model's.")]
MaxTokensFlag = Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="For each reply.")]


def with_flags(
    *classes: type[Checked], only: tuple[str, ...] | None = None, repeated: tuple[str, ...] = ()
) -> Callable[[_Command], _Command]:
    """Replaces a command's `**values` by a parameter for each option that has a default.

    In this command, the flags of the `repeated` options may be given several times too.
    """

    def decorate(command: _Command) -> _Command:
        declared = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in declared if parameter.kind != parameter.VAR_KEYWORD]
        for options in classes:
            for name, field in options.model_fields.items():
                if not field.is_required() and (only is None or name in only):
                    parameters.append(_parameter(name, field, options is MeshOptions, name in (*_REPEATED, *repeated)))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def pick(options: type[C], values: Mapping[str, Any], **more: Any) -> C:
    """Builds one class of options from those of a command's values that it declares."""
    return options(**{name: value for name, value in values.items() if name in options.model_fields}, **more)


def given_flags(context: typer.Context, values: Mapping[str, Any], variables: bool = True) -> dict[str, Any]:
    """Picks the values that came from the command line, and with `variables` also those from the environment."""
    wanted = ("COMMANDLINE", "ENVIRONMENT") if variables else ("COMMANDLINE",)
    sources = {name: context.get_parameter_source(name) for name in values}
    given = {name: values[name] for name, source in sources.items() if source and source.name in wanted}
    # Typer splits a repeated flag's variable at spaces, which would make each word of a passphrase a key.
    if "api_key" in given and getattr(sources["api_key"], "name", "") == "ENVIRONMENT":
        given["api_key"] = os.environ["QUANTMESH_API_KEY"]
    return given


def _parameter(name: str, field: FieldInfo, is_mesh_option: bool, is_repeated: bool) -> inspect.Parameter:
    flags = [f"--{spelling.replace('_', '-')}" for spelling in (name, *_ALIASES.get(name, ()))]
    if field.annotation is bool:
        flags = [f"{flag}/--no-{flag.removeprefix('--')}" for flag in flags]
    default = typer.Option(
        field.default,
        *flags,
        help=field.description,
        envvar=f"QUANTMESH_{name.upper()}" if is_mesh_option else None,
        rich_help_panel="Mesh options" if is_mesh_option else "Model options",
    )
    annotation = list[str] if is_repeated else _flag_type(field)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flag_type(field: FieldInfo) -> Any:
    """Returns the type that typer parses. A richer type arrives as text, and the option's validator parses that."""
    kind = field.annotation
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        kind = typing.get_args(kind)[0]
    return kind if kind in (int, float, bool) or typing.get_origin(kind) is Literal else str
