"""The changes that `apply` plans where names pass between models and adapters."""

import pytest

from quantmesh.mesh.apply import plan
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import DeployOptions
from quantmesh_protos.v1.admin_pb2 import LoadFailure, ModelComparison, ModelStatus, StatusResponse


def model(name, *adapters, **options):
    paths = {adapter: f"owner/{adapter}" for adapter in adapters}
    return DeployOptions(model="owner/base", served_model_name=name, lora_modules=paths, **options)


def summaries(running, wanted, prune=False, failures=()):
    models = [
        ModelStatus(name=options.name, options=options.model_dump_json(), adapters=options.lora_modules)
        for options in running
    ]
    status = StatusResponse(models=models, failures=failures)
    return [change.summary for change in plan(status, wanted, [ModelComparison()] * len(wanted), prune)]


def test_an_adapter_that_the_file_lacks_goes_only_with_prune():
    assert summaries([model("m", "a")], [model("m")]) == ["keep the adapter a: only --prune removes it"]
    assert summaries([model("m", "a")], [model("m")], prune=True) == ["unload the adapter a"]
    assert summaries([model("m", "a")], [model("m", threads=1)], prune=True) == [
        "replace m: threads null -> 1, without the adapter a"
    ]


def test_a_base_is_replaced_only_after_its_adapter_has_moved():
    assert summaries([model("m", "a"), model("n")], [model("m", threads=1), model("n", "a")]) == [
        "load the adapter a for n",
        "replace m: threads null -> 1",
    ]


def test_a_name_passes_between_a_model_and_an_adapter_only_with_prune():
    as_model = [model("m"), model("a")]
    as_adapter = [model("m", "a")]
    assert summaries(as_model, as_adapter, prune=True) == ["undeploy a", "load the adapter a for m"]
    assert summaries(as_adapter, as_model, prune=True) == ["deploy a"]
    for running, wanted in ((as_model, as_adapter), (as_adapter, as_model)):
        with pytest.raises(InvalidArgumentError, match=r"'a' is taken.*--prune"):
            summaries(running, wanted)


@pytest.mark.parametrize("wanted", [[model("m", "a"), model("n", "a")], [model("m", "n"), model("n")]])
def test_a_name_that_the_file_gives_twice_is_refused(wanted):
    with pytest.raises(InvalidArgumentError, match="twice"):
        summaries([], wanted)


def test_what_has_failed_is_tried_again():
    failures = [LoadFailure(name="n"), LoadFailure(name="a", base="m")]
    wanted = [model("m", "a"), model("n")]
    assert summaries(wanted[:1], wanted, failures=failures) == ["load the adapter a for m", "deploy n"]
