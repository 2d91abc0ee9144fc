"""Which mesh options need a restart, and which conflict with a running service."""

import pytest

from quantmesh_infer.control import api_key_changes, mesh_settings
from quantmesh_infer.control.ray import records
from quantmesh_protos.api_keys import labels_by_digest
from quantmesh_protos.mesh_digests import digest_options
from quantmesh_protos.options import MeshOptions

VALUES = {
    "host": "::1",
    "port": 9000,
    "grpc_port": 9001,
    "store": "/store",
    "store_max_bytes": 5,
    "prefix_cache_dir": "/prefixes",
    "prefix_cache_max_bytes": 6,
    "ray_address": "auto",
    "api_key": "a",
    "admin_key": "b",
    "model_root": "/models",
    "ssl_certfile": "/chain.pem",
    "ssl_keyfile": "/key.pem",
    "allowed_origins": "*",
    "max_queue_length": 7,
}


@pytest.fixture(autouse=True)
def records_in_memory(monkeypatch):
    """Stands in for Ray's key-value store."""
    stored = {}
    monkeypatch.setattr(records, "put", stored.__setitem__)
    monkeypatch.setattr(records, "get", stored.get)


def start(in_file, flags=None):
    mesh = MeshOptions(**in_file | (flags or {}))
    mesh_settings.record_controller(mesh, is_on_cluster=bool(mesh.ray_address))
    mesh_settings.record_gateway(mesh)
    api_key_changes.start_with(labels_by_digest(mesh.api_key))
    mesh_settings.record_mesh_file(digest_options(MeshOptions(**in_file), in_file))


def needing_restart(in_file):
    return mesh_settings.needing_restart(digest_options(MeshOptions(**in_file), in_file))


def test_api_keys_are_replaced_without_a_restart_but_not_taken_away():
    start({"api_key": "a"})
    assert needing_restart({"api_key": "b"}) == []
    assert needing_restart({}) == ["api_key"]


@pytest.mark.parametrize("name", [name for name in MeshOptions.model_fields if name != "api_key"])
def test_every_other_option_needs_a_restart_when_it_is_added_or_taken_out(name):
    start({})
    assert needing_restart({name: VALUES[name]}) == [name]
    start({name: VALUES[name]})
    assert needing_restart({name: VALUES[name]}) == []
    assert needing_restart({}) == ([] if name == "ray_address" else [name])


def test_an_option_that_a_flag_overrides_counts_only_once_the_file_changes_it():
    start({"port": 1}, {"port": 2, "api_key": "a"})
    assert [needing_restart(in_file) for in_file in ({"port": 1}, {"port": 2}, {}, {"api_key": "a"})] == [[]] * 4
    assert needing_restart({"port": 3, "api_key": "b"}) == ["port"]


def test_another_spelling_or_a_default_needs_no_restart():
    start({"allowed_origins": "http://a, http://b", "store": "/a/b", "port": 8000})
    assert needing_restart({"allowed_origins": ["http://b", "http://a"], "store": "/a/./b/", "host": "127.0.0.1"}) == []


def test_a_certificate_that_is_replaced_under_its_path_needs_a_restart(tmp_path):
    in_file = {"ssl_certfile": tmp_path / "chain.pem"}
    in_file["ssl_certfile"].write_text("first")
    start(in_file)
    assert needing_restart(in_file) == []
    in_file["ssl_certfile"].write_text("second")
    assert needing_restart(in_file) == ["ssl_certfile"]


@pytest.mark.parametrize("name", VALUES)
def test_a_given_option_conflicts_with_a_service_that_runs_without_it(name):
    given = MeshOptions(**{name: VALUES[name]})
    assert mesh_settings.conflicting(given, running=MeshOptions(), names=list(VALUES)) == [name]
    start({name: VALUES[name]})
    assert mesh_settings.conflicting(given, running=given, names=list(VALUES)) == []


def test_an_option_that_is_left_out_or_spelled_another_way_does_not_conflict():
    running = MeshOptions(**VALUES | {"allowed_origins": "http://a, http://b"})
    given = MeshOptions(store="/store/", allowed_origins="http://b, http://a", api_key=None)
    assert mesh_settings.conflicting(given, running, list(VALUES)) == []
