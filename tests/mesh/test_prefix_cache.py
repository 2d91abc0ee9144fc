"""The prefix cache as users meet it: across workers, servers, `LLM` and the commands that show or clear it."""

import json
import shutil
import signal

import pytest

from quantmesh import LLM, SamplingParams
from quantmesh_loader.entries.store import Store
from quantmesh_protos.runtime.prefix_files import PrefixFolder
from tests.support import command_line, loading, prefixes, tiny
from tests.support.server import launch, wait_until

PROMPT = prefixes.prompt(150)
PARAMS = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
MESSAGE = tiny.PROSE[:300]


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Gives each test a store of its own, with the default prefix cache."""
    monkeypatch.setenv("QUANTMESH_STORE", str(tmp_path / "store"))
    monkeypatch.delenv("QUANTMESH_PREFIX_CACHE_MAX_BYTES", raising=False)
    return tmp_path / "store"


def complete(server, prompt=PROMPT, key="", **more):
    body = {"model": "m", "prompt": prompt, "seed": 1, "max_tokens": 20, "ignore_eos": True, **more}
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    reply = server.post("/v1/completions", json=body, headers=headers).json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["text"]


def generate(model, prompt=PROMPT, **options):
    with LLM(model, threads=1, **options) as llm:
        [result] = llm.generate([prompt], PARAMS)
    return result.num_cached_tokens, result.outputs[0].text


def test_a_prompt_outlives_a_kill_a_sleep_and_a_restart_and_all_on_the_node_share_it(llama, store):
    other = prefixes.prompt(150, seed=1)
    _, other_text = generate(llama, other)
    with launch(llama, "--served-model-name", "m", "--threads", 1) as launched:
        server = launched.wait()
        assert complete(server, other) == (144, other_text)
        cached, text = complete(server)
        assert cached == 0
        wait_until(lambda: len(prefixes.block_files(store)) == 20)

        server.worker.send_signal(signal.SIGKILL)
        assert complete(server) == (144, text)
        assert complete(server, cache_salt="another") == (0, text)

        server.cli("scale", "m", "--min-replicas", 0, "--idle-timeout", 0.1)
        wait_until(lambda: server.model_status()["asleep"] and not server.replicas())
        server.cli("scale", "m", "--idle-timeout", 300)
        assert complete(server) == (144, text)

        size = prefixes.stored_bytes(store)
        metrics = server.metrics()
        assert (metrics["prefix_cache_bytes"], metrics["prefix_cache_restored_total"]) == (size, 144)
        assert f"holds {size / 1e3:.1f} kB" in server.cli("status")
    assert generate(llama) == (144, text)


def test_a_named_folder_outlives_the_store_and_each_api_key_has_its_own_prefixes(llama, store, tmp_path):
    def ask(key):
        options = ["--served-model-name", "m", "--threads", 1, "--prefix-cache-dir", tmp_path / "disk"]
        with launch(llama, *options, "--api-key", key) as launched:
            return complete(launched.wait(), key=key)

    cached, text = ask("first")
    assert cached == 0
    assert prefixes.block_files(store) == []
    # A reboot empties the store.
    shutil.rmtree(store)
    assert generate(llama, prefix_cache_dir=tmp_path / "disk") == (0, text)
    assert ask("second") == (0, text)
    assert ask("first") == (144, text)


def test_run_leaves_its_prompt_for_llm(llama):
    command_line.output("run", llama, MESSAGE, "--max-tokens", 2)
    with LLM(llama) as llm:
        [result] = llm.chat([{"role": "user", "content": MESSAGE}], PARAMS)
    assert result.num_cached_tokens == (len(result.prompt_token_ids) - 1) // 16 * 16 > 0


def test_the_store_commands_show_and_clear_it_wherever_it_lies(llama, store, tmp_path):
    disk = tmp_path / "disk"
    generate(llama)
    generate(llama, prefix_cache_dir=disk)
    (disk / "quantmesh-prefixes" / "notes.txt").write_text("mine")
    rows = json.loads(command_line.output("store", "list", "--json"))["prefix_cache"]
    assert [(row["model"], row["bytes"]) for row in rows] == [(str(llama), prefixes.stored_bytes(store))] * 2
    assert str(disk) in command_line.output("store", "ls")

    assert "Removed the prefix cache" in command_line.output("store", "prune")
    assert [file.name for file in (disk / "quantmesh-prefixes").iterdir()] == ["notes.txt"]
    assert PrefixFolder(store).used_bytes() == 0
    assert generate(llama)[0] == 0


def test_it_gives_way_to_weights_and_counts_in_the_stores_bound(llama, store, tmp_path):
    generate(llama, prefixes.prompt(900))
    other = tiny.save(tmp_path / "other", tiny.make(seed=1))
    before = prefixes.stored_bytes(store)
    max_bytes = 2 * Store(str(store)).used_bytes() + before // 2
    with loading.entry(llama):
        command_line.output("pull", other, "--store-max-bytes", max_bytes)
    assert len(Store(str(store)).describe()) == 2
    assert 0 < prefixes.stored_bytes(store) <= before // 2

    with launch(other, "--served-model-name", "m", "--store-max-bytes", max_bytes) as launched:
        complete(launched.wait(), prefixes.prompt(900))
    assert Store(str(store)).used_bytes() + prefixes.stored_bytes(store) <= max_bytes
    assert generate(other, prefixes.prompt(900))[0] > 0
