"""The subcommand `run-batch`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from quantmesh.cli.flags import given_flags, pick, with_flags
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import DeployOptions, MeshOptions, ModelOptions, StoreOptions

_DEFAULT_URL = "http://127.0.0.1:8000"
_OPTIONS = (*ModelOptions.model_fields, "replicas", "lora_modules", "store", "store_max_bytes", "api_key")


@with_flags(DeployOptions, MeshOptions, only=_OPTIONS, repeated=("served_model_name",))
def run_batch(
    context: typer.Context,
    input_file: Annotated[Path, typer.Option("--input-file", "-i", help="The requests, one JSON object on each line.")],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", help="The results. Lines that it has are skipped.")
    ],
    model: Annotated[str | None, typer.Option("--model", "-m", help="A model to serve for this batch alone.")] = None,
    url: Annotated[
        str | None, typer.Option(help=f"A running mesh, in place of --model. Default: {_DEFAULT_URL}.")
    ] = None,
    priority: Annotated[
        int,
        typer.Option(
            min=-(2**63), max=2**63 - 1, help="For lines that have none. Other requests have 0, which is sooner."
        ),
    ] = 100,
    max_concurrency: Annotated[int, typer.Option(min=1, max=1024, help="The requests that are open at once.")] = 128,
    **values: Any,
) -> None:
    import uvloop

    from quantmesh.batch import run

    mesh: run.RunningMesh | run.PrivateMesh
    if model and url:
        context.fail("Give either --model or --url.")
    if model:
        from quantmesh_loader.sources.source import check_name

        check_name(model)
        mesh = run.PrivateMesh(pick(DeployOptions, values, model=model), pick(StoreOptions, values))
    else:
        for name in given_flags(context, values, variables=False).keys() - {"api_key"}:
            raise InvalidArgumentError(f"{name} needs --model, since a running mesh has its own")
        mesh = run.RunningMesh(url or _DEFAULT_URL, values["api_key"])
    summary = uvloop.run(
        run.run_batch(input_file.expanduser(), output_file.expanduser(), mesh, priority, max_concurrency)
    )
    earlier = f", {summary.earlier:,} of them from an earlier run" if summary.earlier else ""
    print(f"{output_file} has all {summary.lines:,} results{earlier}; {summary.errors:,} are errors")
