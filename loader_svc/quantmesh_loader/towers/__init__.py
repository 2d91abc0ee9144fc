"""The vision towers. Each public module here describes one kind, and defines `TOWER`; nothing else has to list it."""

import functools
import importlib
import pkgutil

from quantmesh_loader.spec.tower import Tower


@functools.cache
def all_towers() -> list[Tower]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return [importlib.import_module(f"{__name__}.{name}").TOWER for name in names]
