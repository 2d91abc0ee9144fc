"""Compares the files that a model's options name with those that are served, for `apply`."""

import contextlib

from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.ray.loaders import Loaders
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import DeployOptions
from quantmesh_protos.v1.admin_pb2 import ModelComparison
from quantmesh_protos.v1.loader_pb2 import AdapterSource, LoadRequest


async def compare(
    loaders: Loaders, wanted: DeployOptions, running: Deployment | None, model_root: str, controller_node: str
) -> ModelComparison:
    """Has a loader look at the files. `running` is the deployment of that name, and `model_root` bounds the caller."""
    served = running.served_adapters if running else {}
    request = LoadRequest(options=wanted.for_model().model_dump_json(), model_root=model_root, goal=LoadRequest.FIND)
    node = controller_node
    # With other options, the model is deployed again whatever its files are.
    if running and all(running.asked[key] == value for key, value in wanted.for_model().model_dump().items()):
        # The settled options lead to its store entry, which knows the version without reading the checkpoint.
        options = running.model_options().model_copy(update={"revision": wanted.revision})
        request = LoadRequest(
            options=options.model_dump_json(), model_root=running.model_root, goal=LoadRequest.FIND_VERSIONS
        )
        node = running.some_node() or controller_node
    paths = wanted.lora_modules or {}
    unmoved = {name: served[name] for name, path in paths.items() if name in served and served[name].path == path}
    for name, path in paths.items():
        root = unmoved[name].model_root if name in unmoved else model_root
        request.adapters.append(AdapterSource(path=path, model_root=root, may_fail=True))

    try:
        async with contextlib.AsyncExitStack() as held:
            found = await loaders.load(node, request, lambda _: None, held)
    except QuantmeshError as error:
        return ModelComparison(problem=str(error))

    adapters = dict(zip(paths, found.adapters, strict=True))
    comparison = ModelComparison(
        adapter_problems={name: each.problem for name, each in adapters.items() if each.problem}
    )
    if running and request.goal == LoadRequest.FIND_VERSIONS:
        comparison.changed_files.extend(
            option for option, version in running.file_versions.items() if found.file_versions[option] != version
        )
        comparison.changed_adapters.extend(
            name
            for name, loaded in unmoved.items()
            if (adapters[name].revision or adapters[name].version) != (loaded.revision or loaded.version)
        )
    return comparison
