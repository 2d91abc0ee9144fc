"""The families of models. Each public module here is one, and defines `FAMILY`; nothing else has to list it."""

import functools
import importlib
import pkgutil

from quantmesh_loader.spec.family import Family


@functools.cache
def all_families() -> dict[str, Family]:
    """Finds every family, by its model type."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return {module.FAMILY.model_type: module.FAMILY for module in modules}


def find_family(model_type: str) -> Family | None:
    """Finds the family of a config's model type, which may be that of a multimodal checkpoint around it."""
    for family in all_families().values():
        if model_type in (family.model_type, *family.wrappers):
            return family
    return None
