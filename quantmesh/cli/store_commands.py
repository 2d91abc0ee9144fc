"""The subcommands of `quantmesh store`."""

import json
import time
from typing import Any

from quantmesh.cli import reports
from quantmesh.cli.flags import JsonFlag, pick, with_flags
from quantmesh_loader.entries.store import Store
from quantmesh_protos.options import MeshOptions, StoreOptions
from quantmesh_protos.runtime.prefix_files import PrefixFolder, find_folders

_FLAGS = ("store", "prefix_cache_dir")


@with_flags(MeshOptions, only=_FLAGS)
def list_store(as_json: JsonFlag = False, **values: Any) -> None:
    store, folders = _open(values)
    entries = [row for part in store.parts for row in part.describe()]
    prefixes = [row for folder in folders for row in folder.describe()]
    for row in (*entries, *prefixes):
        row["last_used"] = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(row["last_used"]))
    if as_json:
        print(json.dumps({"entries": entries, "prefix_cache": prefixes}, indent=2))
    else:
        reports.print_store(entries, prefixes)


@with_flags(MeshOptions, only=_FLAGS)
def prune(**values: Any) -> None:
    store, folders = _open(values)
    sizes = [size for part in store.parts for size in part.prune()]
    print(f"Removed {len(sizes)} {'entry' if len(sizes) == 1 else 'entries'}, {sum(sizes) / 1e6:,.1f} MB")
    if prefix_bytes := sum(folder.evict() for folder in folders):
        print(f"Removed the prefix cache, {prefix_bytes / 1e6:,.1f} MB")


def _open(values: dict[str, Any]) -> tuple[Store, list[PrefixFolder]]:
    options = pick(StoreOptions, values)
    store = Store(options.store)
    return store, find_folders(store.path, options.prefix_cache_dir)
