"""The `quantmesh` command. Each subcommand imports what it needs, so that help comes at once."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from quantmesh import mesh_commands
from quantmesh.flags import JsonFlag, ModelArgument, hyphenate, pick, with_flags
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import MeshOptions, ModelOptions

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

app.add_typer(mesh_commands.app)
app.add_typer(mesh_commands.store_app, name="store")

_READING = ("revision", "load_format", "quantization", "quant_kwargs", "dtype", "tokenizer", "trust_remote_code")
_RUNNING = ("activations", "kv_cache_dtype", "max_model_len")


@app.callback()
def quantmesh() -> None:
    """Serve quantized language models over the OpenAI API and gRPC."""


@app.command()
@with_flags(ModelOptions, only=(*_READING, *_RUNNING))
def inspect(model: ModelArgument, as_json: JsonFlag = False, **values: Any) -> None:
    """Show a model's formats, kernels, memory and settings, from its headers alone."""
    options = pick(ModelOptions, values, model=model)
    from quantmesh import reports
    from quantmesh_infer import machine, sizing
    from quantmesh_loader import inspection

    found, spec = inspection.inspect(options, lambda *_: None)
    found |= {
        "context": sizing.context_length(spec, options),
        "instruction_set": machine.instruction_set(),
        "kv_bytes_per_token": sizing.token_bytes(spec, sizing.cache_dtype(found["dtype"], options)),
    }
    print(json.dumps(found, indent=2)) if as_json else reports.print_inspection(found)


@app.command("eval")
@with_flags(ModelOptions, MeshOptions, only=(*_READING, *_RUNNING, "threads", "device", "store"))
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
    """Measure perplexity, and with --against also KL divergence and top-1 agreement."""
    options = pick(ModelOptions, values, model=model)
    from quantmesh import evaluation, reports

    results = evaluation.evaluate(options, against, text, window, values["store"])
    print(json.dumps(results, indent=2)) if as_json else reports.print_evaluation(results)


@app.command()
@with_flags(ModelOptions, only=(*_READING, "chat_template"))
def export(
    model: ModelArgument,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    **values: Any,
) -> None:
    """Write the same weights as a compressed-tensors checkpoint, or say why that cannot be exact."""
    options = pick(ModelOptions, values, model=model)
    from quantmesh.progress import LoadProgress
    from quantmesh_loader.exporter.folder import export

    with LoadProgress() as show:
        notices = export(options, folder, show)
    for notice in notices:
        logging.warning(notice)
    print(f"Wrote {folder}: {sum(file.stat().st_size for file in folder.iterdir()) / 1e6:,.1f} MB")


def main() -> None:
    logging.basicConfig(format="%(message)s")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # every fork here is followed by an exec
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it logs each connection that a stopping service closes
    try:
        app(hyphenate(sys.argv[1:]), prog_name="quantmesh")
    except QuantmeshError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}")
