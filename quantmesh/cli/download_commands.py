"""The subcommands for models that have been downloaded from the Hub. `app.py` says what each is for."""

import json
import time
from typing import Annotated

import typer

from quantmesh.cli import reports
from quantmesh.cli.flags import JsonFlag
from quantmesh_loader.sources import downloads


def list_downloads(as_json: JsonFlag = False) -> None:
    rows = [
        {
            "name": download.name,
            "bytes": download.size,
            "modified": time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(download.modified)),
        }
        for download in downloads.list_downloads()
    ]
    if as_json:
        print(json.dumps({"models": rows}, indent=2))
    else:
        reports.print_downloads(rows)


def remove(names: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As quantmesh list shows it.")]) -> None:
    for name in names:
        removed, freed_bytes = downloads.remove_download(name)
        print(f"Deleted {removed}, {freed_bytes / 1e6:,.1f} MB")
