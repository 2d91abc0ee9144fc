"""The `quantmesh` command. Only the subcommand that is named gets imported, so that help comes at once."""

import gc
import io
import logging
import os
import pkgutil
import sys
import threading
from collections.abc import Collection, Sequence
from typing import Annotated, Any

import typer

from quantmesh.cli.arguments import Rewritten, repeat_flags, respell, translate
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.runtime.variables import drop_service_links

# For each subcommand, this names its function and gives its line of help.
_COMMANDS = {
    "serve": ("mesh_commands:serve", "Run a whole mesh on this machine."),
    "run": ("model_commands:run", "Chat with a model in the terminal, in this process alone."),
    "bench": ("model_commands:bench", "Measure decode, prefill and many clients, for a model or any OpenAI server."),
    "run-batch": ("batch_command:run_batch", "Answer a file in OpenAI's batch format. It goes on where it stopped."),
    "chat": ("mesh_commands:chat", "Talk to a served model in the terminal, and see its tokens per second."),
    "deploy": ("mesh_commands:deploy", "Add or replace a model. On a Ray cluster, start any missing services."),
    "apply": ("mesh_commands:apply", "Bring a running mesh to what a mesh file says, changing only what differs."),
    "scale": ("mesh_commands:scale", "Change a model's number of replicas. Surplus ones finish their requests."),
    "undeploy": ("mesh_commands:undeploy", "Remove a model, once its requests have finished."),
    "load-adapter": ("mesh_commands:load_adapter", "Add a LoRA adapter to a running model, or replace one."),
    "unload-adapter": ("mesh_commands:unload_adapter", "Remove an adapter, once its requests have finished."),
    "status": ("mesh_commands:status", "Show each model's replicas and their ranks."),
    "stop": ("mesh_commands:stop", "End the mesh on a Ray cluster, once its requests have finished."),
    "pull": ("model_commands:pull", "Download and convert a model now, so that serve finds it in the store."),
    "list": ("download_commands:list_downloads", "Show the models that have been downloaded from the Hub."),
    "rm": ("download_commands:remove", "Delete a downloaded model, and nothing else."),
    "inspect": ("model_commands:inspect", "Show a model's formats, kernels, memory and settings, from its headers."),
    "eval": ("model_commands:evaluate", "Measure perplexity, and with --against also KL and top-1 agreement."),
    "export": ("model_commands:export", "Write the same weights as a folder or a GGUF file, without loss."),
    "gateway": ("mesh_commands:gateway", "Run one more gateway for a mesh."),
    "controller": ("mesh_commands:controller", "Start a controller first, to settle what a cluster's loaders may do."),
    "loader": ("mesh_commands:loader", "Run a loader alone, to fill this machine's store. A mesh starts its own."),
    "store ls": ("store_commands:list_store", "Show the entries and the prefix cache, the most recently used first."),
    "store list": ("store_commands:list_store", "The same as ls."),
    "store prune": ("store_commands:prune", "Remove every entry that nothing is using, and the prefix cache."),
}
_TAKE_FOREIGN_FLAGS = ("serve", "run", "bench", "deploy", "pull", "run-batch", "gateway")
# These take several values after one flag. Each has beside it whether it needs a MODEL argument.
_TAKE_SEVERAL_VALUES = {"serve": True, "deploy": True, "run-batch": False, "gateway": False}
_HELP = ["-h", "--help"]
_USAGE_ERROR_STATUS = 2
# A command has usually finished its imports after this time.
_IMPORT_SECONDS = 3


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"quantmesh {version('quantmesh')}")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Declares the flags that come before a subcommand."""


def make_app(named: Collection[str] = _COMMANDS) -> typer.Typer:
    """Builds the command line. Subcommands that are not `named` are only listed."""
    app = typer.Typer(
        help="Serve quantized language models over the OpenAI API and gRPC.",
        callback=_common_options,
        context_settings={"help_option_names": _HELP},
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        # Importing rich would double the time that the list of subcommands takes.
        rich_markup_mode="rich" if _COMMANDS.keys() & named else None,
    )
    store = typer.Typer(help="List or clear this machine's shard store.", no_args_is_help=True)
    for name, (location, summary) in _COMMANDS.items():
        function = pkgutil.resolve_name(f"quantmesh.cli.{location}") if name in named else lambda: None
        group = store if name.startswith("store ") else app
        group.command(name.removeprefix("store "), help=summary, short_help=summary)(function)
    app.add_typer(store, name="store")
    return app


def prepare(given: Sequence[str]) -> tuple[Any, Rewritten]:
    """Returns the root command, and the command line translated into quantmesh's flags."""
    drop_service_links()
    arguments = respell(given)
    if arguments and arguments[0].startswith("-") and arguments[0] not in (*_HELP, "--version"):
        # A command line of llama-server has no subcommand.
        arguments.insert(0, "serve")
    root: Any = typer.main.get_command(make_app([*arguments[:1], " ".join(arguments[:2])]))
    if not arguments or arguments[0] not in _TAKE_FOREIGN_FLAGS:
        return root, Rewritten(arguments)
    subcommand, *rest = arguments
    rewritten = translate(rest, _flags_of(root.commands[subcommand]))
    if subcommand in _TAKE_SEVERAL_VALUES:
        rewritten.arguments = repeat_flags(rewritten.arguments, needs_model=_TAKE_SEVERAL_VALUES[subcommand])
    rewritten.arguments.insert(0, subcommand)
    return root, rewritten


def _flags_of(command: Any) -> dict[str, bool]:
    """Maps each flag of a command to whether it takes a value."""
    takes_value = dict.fromkeys(_HELP, False)
    for parameter in command.params:
        if parameter.param_type_name == "option":
            for flag in (*parameter.opts, *parameter.secondary_opts):
                takes_value[flag] = not parameter.is_flag
    return takes_value


def _postpone_garbage_collection() -> None:
    """Collections find nothing while modules are imported, and would be a seventh of that time."""
    gc.disable()
    timer = threading.Timer(_IMPORT_SECONDS, gc.enable)
    timer.daemon = True
    timer.start()


def _set_up_process() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        # A model's name may have letters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    # gRPC need not survive a fork, because every fork here is followed by an exec.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # By default, gRPC logs each connection that a stopping service closes.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # By default, NumPy's threads spin for a while after it is imported.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


def _dispatch(arguments: Sequence[str]) -> None:
    root, line = prepare(arguments)
    if line.refusals:
        for refusal in line.refusals:
            print(f"error: {refusal}", file=sys.stderr)
        sys.exit(_USAGE_ERROR_STATUS)
    for notice in line.notices:
        print(f"Note: {notice}", file=sys.stderr)
    root(line.arguments, prog_name="quantmesh")


def run(arguments: Sequence[str]) -> None:
    """Runs a command line, and exits with its status. A user's error becomes one line, without a traceback."""
    try:
        _dispatch(arguments)
    except QuantmeshError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        file = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {file}{error.strerror or error}")


def main() -> None:
    _postpone_garbage_collection()
    _set_up_process()
    run(sys.argv[1:])
