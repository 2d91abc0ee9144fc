"""The public interface, as lines of text. Running it writes them to interface.txt."""

import dataclasses
import inspect
import typing
from pathlib import Path

import typer

import quantmesh
from quantmesh import inputs
from quantmesh.cli import app as cli
from quantmesh.cli import foreign_flags
from quantmesh_gateway.api import rest_api
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_gateway.routing.router import Router
from quantmesh_protos.options import DeployOptions, MeshOptions
from quantmesh_protos.v1 import admin_pb2, inference_pb2

RECORD = Path(__file__).with_name("interface.txt")


def messages(descriptors):
    for message in descriptors:
        yield from messages(message.nested_types)
        for field in message.fields:
            kind = field.message_type or field.enum_type
            presence = "optional" if field.has_presence else "plain"
            mode = "repeated" if field.is_repeated else presence
            yield f"proto {field.full_name} = {field.number} {mode} {kind.name if kind else f'type {field.type}'}"


def protos():
    for file in (inference_pb2.DESCRIPTOR, admin_pb2.DESCRIPTOR):
        yield from messages(file.message_types_by_name.values())
        for method in (method for service in file.services_by_name.values() for method in service.methods):
            given = "stream " * method.client_streaming
            reply = "stream " * method.server_streaming
            yield f"rpc {method.full_name}({given}{method.input_type.name}) {reply}{method.output_type.name}"


def flags(command, path="quantmesh"):
    arguments = [parameter.name for parameter in command.params if parameter.param_type_name == "argument"]
    required = [parameter.name for parameter in command.params if parameter.required]
    yield f"command {path} {arguments}, needing {required}"
    for parameter in command.params:
        if parameter.param_type_name == "option":
            yield from (f"flag {path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
            if parameter.envvar:
                yield f"variable {parameter.envvar}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{path} {name}")


def foreign():
    """Lists the flags of other servers that are accepted with at least one value."""
    for names, row in foreign_flags.FLAGS.items():
        outcomes = row.values() if isinstance(row, dict) else [row]
        if not all(isinstance(outcome, foreign_flags.Refusal) for outcome in outcomes):
            yield from (f"foreign flag {name}" for name in names.split())


def fields(model):
    required = [name for name, field in model.model_fields.items() if field.is_required()]
    yield f"options {model.__name__} needs {required}"
    for name, field in model.model_fields.items():
        yield f"option {model.__name__}.{name} = {field.default!r}"
        if typing.get_origin(field.annotation) is typing.Literal:
            yield from (f"choice {model.__name__}.{name} {choice}" for choice in typing.get_args(field.annotation))


def signature(name, function):
    parameters = list(inspect.signature(function).parameters.values())
    yield f"call {name} needs {[p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]}"
    for index, parameter in enumerate(parameters):
        place = index if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name.lower()
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"parameter {name} {place} {parameter.name}{default}"


def names():
    for name in quantmesh.__all__:
        yield f"name {name}"
        value = getattr(quantmesh, name)
        if dataclasses.is_dataclass(value):
            yield from (f"field {name}.{field.name}" for field in dataclasses.fields(value))
        elif inspect.isfunction(value):
            yield from signature(name, value)
        elif not hasattr(value, "model_fields"):
            for key, method in inspect.getmembers(value, inspect.isfunction):
                if not key.startswith("_") or key.endswith("__"):
                    yield from signature(f"{name}.{key}", method)
    yield from (f"chat option {name}" for name in inputs.ChatOptions.__optional_keys__)


def routes():
    front = rest_api.create_app(Dispatcher(Router(), 1), MeshOptions())
    # The routes under /page/ are private to the chat page.
    return (f"route {path}" for path in front._paths if not path.startswith("/page/"))


def describe():
    options = (
        line
        for model in (DeployOptions, MeshOptions, quantmesh.SamplingParams, *rest_api.BODIES)
        for line in fields(model)
    )
    return {*protos(), *flags(typer.main.get_command(cli.make_app())), *foreign(), *options, *names(), *routes()}


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(describe())))
