"""The `quantmesh` command. Each subcommand imports what it needs, so that help comes at once."""

import logging
import os
import sys
from typing import Any

import typer

from quantmesh.flags import hyphenate, pick, with_flags
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import MeshOptions, ModelOptions

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def quantmesh() -> None:
    """Serve quantized language models over the OpenAI API and gRPC."""


@app.command()
@with_flags(ModelOptions, MeshOptions)
def serve(**values: Any) -> None:
    """Run the loader, a worker and the gateway on this machine."""
    model, mesh = pick(ModelOptions, values), pick(MeshOptions, values)
    import uvloop

    from quantmesh import serve

    uvloop.run(serve.serve(model, mesh))


def main() -> None:
    logging.basicConfig(format="%(message)s")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # every fork here is followed by an exec
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it logs each connection that a stopping service closes
    try:
        app(hyphenate(sys.argv[1:]), prog_name="quantmesh")
    except QuantmeshError as error:
        sys.exit(f"error: {error}")
