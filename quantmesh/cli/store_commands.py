"""The subcommands of `quantmesh store`."""

import json
import time
from typing import Any

from quantmesh.cli import reports
from quantmesh.cli.flags import JsonFlag, with_flags
from quantmesh_loader.entries.store import Store
from quantmesh_protos.options import MeshOptions


@with_flags(MeshOptions, only=("store",))
def list_store(as_json: JsonFlag = False, **values: Any) -> None:
    entries = Store(values["store"]).describe()
    for entry in entries:
        entry["last_used"] = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(entry["last_used"]))
    if as_json:
        print(json.dumps({"entries": entries}, indent=2))
    else:
        reports.print_store(entries)


@with_flags(MeshOptions, only=("store",))
def prune(**values: Any) -> None:
    sizes = Store(values["store"]).prune()
    print(f"Removed {len(sizes)} {'entry' if len(sizes) == 1 else 'entries'}, {sum(sizes) / 1e6:,.1f} MB")
