"""`apply`, with a mesh file that has been edited. `test_changed_files.py` has the files that such a file names."""

import yaml

from tests.support.traffic import LONG, stream, text


def test_apply_undoes_a_scale_and_keeps_a_loaded_adapter(server, mesh_file, files):
    server.cli("scale", "rare", "--max-replicas", 2)
    server.cli("load-adapter", "rare", "b", files / "b")
    assert server.cli("apply", mesh_file).splitlines() == [
        "scale rare: max_replicas 2 -> null",
        "keep the adapter b: only --prune removes it",
    ]
    assert server.listed()["b"] == "rare"
    assert "is not loaded; these are: a, b" in server.cli_error("unload-adapter", "c")


def test_apply_changes_only_what_differs_and_drops_no_stream(server, mesh_file, files, llama, texts, restore_options):
    server.cli("deploy", llama, "--served-model-name", "other")
    busy, _ = yaml.safe_load(mesh_file.read_text())["models"]
    models = [
        busy | {"lora_modules": [f"a={files / 'b'}"]},
        {"model": str(llama), "served_model_name": "other", "max_model_len": 99},
    ]
    edited = files / "edited.yaml"
    edited.write_text(yaml.safe_dump({"models": models}))
    plan = ["load the adapter a for m", "replace other: max_model_len null -> 99"]
    workers = {name: server.workers(name) for name in ("m", "other")}

    assert server.cli("apply", edited, "--dry-run").splitlines() == [*plan, "keep rare: only --prune removes it"]
    assert server.workers("other") == workers["other"]

    pieces = stream(server.url, LONG, "a")
    first = next(pieces)
    assert server.cli("apply", edited, "--prune").splitlines() == [*plan, "undeploy rare"]
    assert first + "".join(pieces) == texts["a"]
    assert text(server.url, LONG, "a") == texts["b"]
    assert server.workers("m") == workers["m"]
    assert server.listed().keys() == {"m", "a", "other"}
