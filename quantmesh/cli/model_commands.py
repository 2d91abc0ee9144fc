"""The subcommands that work on a model, without a mesh. `app.py` says what each is for."""

import json
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize, Field, TypeAdapter

from quantmesh.cli.flags import (
    ImageFlag,
    JsonFlag,
    MaxTokensFlag,
    ModelArgument,
    SystemPromptFlag,
    TemperatureFlag,
    given_flags,
    pick,
    with_flags,
)
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import DeployOptions, MeshOptions, ModelOptions, StoreOptions

# The first options say how a model is read, and the second how it runs.
_READING_OPTIONS = (
    "revision",
    "load_format",
    "quantization",
    "quant_kwargs",
    "dtype",
    "tokenizer",
    "trust_remote_code",
)
_RUNNING_OPTIONS = ("activations", "kv_cache_dtype", "max_model_len")


@with_flags(
    ModelOptions, MeshOptions, only=(*ModelOptions.model_fields, "store", "prefix_cache_dir", "prefix_cache_max_bytes")
)
def run(
    model: ModelArgument,
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Answer only this, followed by any text that is piped in.")
    ] = None,
    system_prompt: SystemPromptFlag = None,
    image: ImageFlag = None,
    temperature: TemperatureFlag = None,
    max_tokens: MaxTokensFlag = None,
    **values: Any,
) -> None:
    options = pick(ModelOptions, values, model=model)
    given = {"temperature": temperature, "max_tokens": max_tokens}
    sampling = {name: value for name, value in given.items() if value is not None}
    from quantmesh.cli import run

    run.run(options, pick(StoreOptions, values), sampling, system_prompt, prompt, image or ())


@with_flags(DeployOptions, MeshOptions, only=(*ModelOptions.model_fields, "replicas", "store", "api_key"))
def bench(
    context: typer.Context,
    target: Annotated[
        str, typer.Argument(metavar="MODEL|URL", help="A model to serve and measure, or a running server's base URL.")
    ],
    input_len: Annotated[int, typer.Option(min=1, max=1 << 20, help="The prompt of prefill, in tokens.")] = 512,
    output_len: Annotated[int, typer.Option(min=2, help="The tokens of each reply.")] = 64,
    max_concurrency: Annotated[int, typer.Option(min=1, max=1024, help="The clients that ask at once.")] = 16,
    rounds: Annotated[int, typer.Option(min=1, help="How often each rate is measured.")] = 3,
    as_json: JsonFlag = False,
    **values: Any,
) -> None:
    from quantmesh.bench import rates, temporary_server
    from quantmesh.bench.endpoint import Endpoint
    from quantmesh.cli import bench

    load = rates.Load(input_len, output_len, max_concurrency, rounds)
    if target.startswith(("http://", "https://")):
        for name in given_flags(context, values, variables=False).keys() - {"served_model_name", "api_key"}:
            raise InvalidArgumentError(f"{name} is for a model that bench starts, and {target} is already running")
        return bench.bench(Endpoint.find(target, values["api_key"], values["served_model_name"]), load, as_json)
    options = pick(DeployOptions, values, model=target)
    with temporary_server.serving(options, values["store"]) as url:
        bench.bench(Endpoint.find(url, None, options.name), load, as_json)


@with_flags(ModelOptions, MeshOptions, only=(*ModelOptions.model_fields, "store", "store_max_bytes"))
def pull(model: ModelArgument, **values: Any) -> None:
    options = pick(ModelOptions, values, model=model)
    mesh = pick(MeshOptions, values)
    from quantmesh import local

    size, reused = local.pull(options, mesh)
    print(f"{model} is {'already' if reused else 'now'} in the store: {size / 1e6:,.1f} MB")


@with_flags(
    ModelOptions,
    MeshOptions,
    only=(*_READING_OPTIONS, *_RUNNING_OPTIONS, "chat_template", "reasoning_parser", "tool_call_parser", "store"),
)
def inspect(
    model: ModelArgument,
    as_json: JsonFlag = False,
    save_plan: Annotated[Path | None, typer.Option(help="Write auto's plan to a new file, for --quant-kwargs.")] = None,
    node_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Count the nodes needed with this memory each, such as 64GiB.")
    ] = None,
    **values: Any,
) -> None:
    options = pick(ModelOptions, values, model=model)
    if save_plan and not options.is_auto:
        raise InvalidArgumentError("--save-plan needs --quantization auto")
    from quantmesh import inspection
    from quantmesh.cli import reports

    plan_file = save_plan.expanduser() if save_plan else None
    found = inspection.inspect(options, plan_file, values["store"], _read_size(node_memory))
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        reports.print_inspection(found)


def _read_size(text: str | None) -> int | None:
    if text is None:
        return None
    try:
        return int(TypeAdapter(Annotated[ByteSize, Field(gt=0)]).validate_python(text))
    except ValueError:
        raise InvalidArgumentError(f"--node-memory takes a size such as 64GiB, not {text!r:.40}") from None


@with_flags(ModelOptions, MeshOptions, only=(*_READING_OPTIONS, *_RUNNING_OPTIONS, "threads", "device", "store"))
def evaluate(
    model: ModelArgument,
    text: Annotated[Path, typer.Option(help="The text file to predict.")],
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A reference, which is run as it is stored.")
    ] = None,
    window: Annotated[int, typer.Option(min=2, help="Tokens that are read together.")] = 512,
    as_json: JsonFlag = False,
    **values: Any,
) -> None:
    options = pick(ModelOptions, values, model=model)
    from quantmesh import evaluation
    from quantmesh.cli import reports

    results = evaluation.evaluate(options, against, text, window, values["store"])
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        reports.print_evaluation(results)


@with_flags(ModelOptions, only=(*_READING_OPTIONS, "chat_template"))
def export(
    model: ModelArgument,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder, or a new .gguf file.")],
    **values: Any,
) -> None:
    options = pick(ModelOptions, values, model=model)
    from quantmesh.progress import LoadProgress
    from quantmesh_loader.exporter.export import export

    folder = folder.expanduser()
    # Exiting unwinds the stack, which removes the partial output.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with LoadProgress() as show:
        notices = export(options, folder, show)
    for notice in notices:
        logging.warning(notice)
    files = folder.iterdir() if folder.is_dir() else [folder]
    size = sum(file.stat().st_size for file in files)
    print(f"Wrote {folder}: {size / 1e6:,.1f} MB")
