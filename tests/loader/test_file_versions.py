"""What a loader tells `apply` about the files that a model's options name."""

import os
import shutil

import pytest

from quantmesh_loader.job import LoadJob
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.loader_pb2 import AdapterSource, LoadRequest
from tests.support import adapters, tiny
from tests.support.hub import mock_hub, use_hub


def ask(options, goal, *adapter_paths):
    sources = [AdapterSource(path=str(path)) for path in adapter_paths]
    with LoadJob(options, os.environ["QUANTMESH_STORE"], adapters=sources, goal=goal) as job:
        *_, last = job.events()
        return last.loaded


@pytest.mark.slow
def test_only_the_option_whose_files_have_other_content_gets_another_version(llama, tmp_path):
    model, tokenizer, draft = (shutil.copytree(llama, tmp_path / name) for name in ("model", "tokenizer", "draft"))
    options = ModelOptions(model=model, tokenizer=tokenizer, speculative_config={"model": str(draft)})
    versions = dict(ask(options, LoadRequest.LOAD).file_versions)
    for option, change in (
        (None, lambda: [file.touch() for file in tmp_path.glob("*/*")]),
        ("model", lambda: tiny.edit_json(model / "config.json", rms_norm_eps=1e-3)),
        ("tokenizer", lambda: tiny.edit_json(tokenizer / "tokenizer_config.json", eos_token="<|im_start|>")),
        ("speculative_config", lambda: tiny.save(draft, seed=3)),
    ):
        change()
        before = versions
        versions = dict(ask(options, LoadRequest.FIND_VERSIONS).file_versions)
        assert [name for name in before if before[name] != versions[name]] == ([option] if option else [])


@pytest.mark.slow
def test_a_hub_ids_version_is_its_commit_and_an_adapter_comes_with_its_template(llama, tmp_path, monkeypatch):
    adapter = adapters.save(llama, tmp_path / "adapter")
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    first = "a" * 40
    second = "b" * 40
    repos = {"owner/model": {first: llama}, "owner/adapter": {first: adapter}}
    options = ModelOptions(model="owner/model")
    with mock_hub(repos) as (address, downloads):
        use_hub(monkeypatch, address, tmp_path / "home")
        loaded = ask(options, LoadRequest.LOAD, "owner/adapter")
        assert (loaded.file_versions["model"], loaded.adapters[0].text.chat_template) == (first, "{{ messages }}")

        repos["owner/model"][second] = tiny.save(tmp_path / "newer", seed=2)
        repos["owner/adapter"][second] = adapter
        downloads.clear()
        found = ask(options, LoadRequest.FIND_VERSIONS, "owner/adapter")
        assert (found.file_versions["model"], found.adapters[0].revision, downloads) == (second, second, [])
