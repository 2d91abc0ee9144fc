"""Compares the files that a model's options name with those that are served, for `apply`."""

import contextlib

from quantmesh_infer.control.deployment import Adapter, Deployment
from quantmesh_infer.control.loading import ignore
from quantmesh_infer.control.ray.loaders import Loaders
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import DeployOptions
from quantmesh_protos.v1.admin_pb2 import ModelComparison
from quantmesh_protos.v1.loader_pb2 import AdapterSource, LoadedAdapter, LoadRequest


async def compare(
    loaders: Loaders, wanted: DeployOptions, running: Deployment | None, model_root: str, controller_node: str
) -> ModelComparison:
    """Has a loader look at the files.

    `running` is the deployment of that name, if there is one. `model_root` bounds the files that the caller may name.
    """
    # With other options, the model is deployed again whatever its files are, so their versions do not matter.
    unchanged = running if running and _has_same_options(running, wanted) else None
    if unchanged:
        # The settled options lead to the store entry, which knows the version without reading the checkpoint.
        options = unchanged.model_options().model_copy(update={"revision": wanted.revision})
        request = LoadRequest(
            model_root=unchanged.model_root, version=unchanged.version, goal=LoadRequest.FIND_VERSIONS
        )
        part = unchanged.any_part()
        node_id = part.node_id if part else controller_node
    else:
        options = wanted.for_model()
        request = LoadRequest(model_root=model_root, goal=LoadRequest.FIND)
        node_id = controller_node
    request.options = options.model_dump_json()

    served = running.served_adapters if running else {}
    adapter_paths = wanted.lora_modules or {}
    at_same_path = {}
    for name, path in adapter_paths.items():
        adapter_root = model_root
        if name in served and served[name].path == path:
            at_same_path[name] = served[name]
            adapter_root = served[name].model_root
        request.adapters.append(AdapterSource(path=path, model_root=adapter_root, may_fail=True))

    try:
        async with contextlib.AsyncExitStack() as leases:
            found = await loaders.load(node_id, request, ignore, leases)
    except QuantmeshError as error:
        return ModelComparison(problem=str(error))

    found_adapters = dict(zip(adapter_paths, found.adapters, strict=True))
    problems = {name: adapter.problem for name, adapter in found_adapters.items() if adapter.problem}
    comparison = ModelComparison(adapter_problems=problems)
    if unchanged:
        for option, version in unchanged.file_versions.items():
            if found.file_versions[option] != version:
                comparison.changed_files.append(option)
        for name, adapter in at_same_path.items():
            if _identity(found_adapters[name]) != _identity(adapter):
                comparison.changed_adapters.append(name)
    return comparison


def _has_same_options(running: Deployment, wanted: DeployOptions) -> bool:
    return all(running.asked[name] == value for name, value in wanted.for_model().model_dump().items())


def _identity(adapter: Adapter | LoadedAdapter) -> str:
    """Returns the commit of an adapter from the Hub, and the digest of a local one."""
    return adapter.revision or adapter.version
