"""A new engine goes on from the prefixes that an earlier one has stored, and gives the bits of a cold run."""

import shutil

import pytest
import torch

from quantmesh_infer.engine.prefixes import identity
from quantmesh_kernels import cpu
from quantmesh_loader.adapters.entry import ensure_adapter
from quantmesh_loader.entries.store import Store
from quantmesh_protos.runtime import memory
from quantmesh_protos.v1.loader_pb2 import AdapterSource
from tests.support import adapters, loading, prefixes, tiny
from tests.support.cases import slow_except
from tests.support.families import FIRST_MODELS, MODELS
from tests.support.prediction_head import add_head

PROMPT = prefixes.prompt(150)
RESTORE_BYTES = "quantmesh_infer.engine.prefixes.store._RESTORE_BYTES"


def assert_a_conversation_goes_on(model, folder, **options):
    """The next turn and a repeated prompt each meet an engine that has just started."""
    first = prefixes.ask(model, folder, PROMPT, **options)
    assert first.cached_tokens == 0
    next_turn = [*PROMPT, *first.token_ids, *prefixes.prompt(30, seed=1)]
    cold = prefixes.ask(model, None, next_turn, **options)
    assert prefixes.ask(model, folder, next_turn, **options) == (160, cold.tokens)
    again = prefixes.ask(model, folder, PROMPT, **options)
    # A recurrent state has its snapshot a little before the prompt's end.
    assert again.cached_tokens in (128, 144)
    assert again.tokens == first.tokens


@pytest.mark.parametrize("name", slow_except(MODELS, *FIRST_MODELS))
def test_every_family_gives_the_same_bits_after_a_restore(name, tmp_path):
    assert_a_conversation_goes_on(tiny.save(tmp_path / "model", **MODELS[name]), tmp_path)


@pytest.mark.parametrize("dtype", ["int8", "int16", "bfloat16"])
def test_every_cache_type_gives_the_same_bits_after_a_restore(llama, tmp_path, dtype):
    assert_a_conversation_goes_on(llama, tmp_path, kv_cache_dtype=dtype)


@pytest.mark.parametrize("name", slow_except(["qwen3", "gemma3", "qwen3_5"], "qwen3_5"))
def test_several_ranks_give_the_same_bits_after_a_restore(name, tmp_path):
    assert_a_conversation_goes_on(tiny.save(tmp_path / "model", **MODELS[name]), tmp_path, tensor_parallel_size=2)


def test_a_block_that_one_rank_lacks_is_computed_again_by_all(llama, tmp_path):
    with prefixes.engine(llama, tmp_path, tensor_parallel_size=2) as engine:
        expected = prefixes.reply(engine, PROMPT)
    files = prefixes.block_files(tmp_path)
    second_rank = sorted((file for file in files if "rank1" in file.name), key=lambda file: -file.stat().st_mtime_ns)
    for file in second_rank[3:]:
        file.unlink()
    assert prefixes.ask(llama, tmp_path, PROMPT, tensor_parallel_size=2) == (48, expected.tokens)
    assert prefixes.block_files(tmp_path) == files


def test_a_model_with_a_prediction_head_is_restored(tmp_path):
    folder = tiny.save(tmp_path / "model", **MODELS["qwen3_5"])
    add_head(folder)
    assert_a_conversation_goes_on(folder, tmp_path, speculative_config={"method": "mtp", "num_speculative_tokens": 3})


def test_a_draft_model_has_its_prefix_restored_too(llama, tmp_path, monkeypatch):
    options = {
        "draft": llama,
        "speculative_config": {"method": "draft_model", "model": str(llama), "num_speculative_tokens": 3},
    }
    expected = prefixes.ask(llama, tmp_path, PROMPT, **options)
    with prefixes.engine(llama, tmp_path, **options) as engine:
        sizes = []
        launch = engine._draft_runner.launch

        def noted(batch, *more):
            sizes.append(len(batch["tokens"]))
            launch(batch, *more)

        monkeypatch.setattr(engine._draft_runner, "launch", noted)
        assert prefixes.reply(engine, PROMPT) == (144, expected.tokens)
        assert 0 < max(sizes) <= 16
        # The model is its own draft, so every guess is right if the draft's cache is.
        assert engine.load().accepted_tokens == engine.load().draft_tokens > 0


def test_a_replica_keeps_more_conversations_than_its_context_and_requests_could_fill(llama):
    prompts = [prefixes.prompt(200, seed) for seed in range(6)]
    with prefixes.engine(llama, None, max_model_len=256, max_num_seqs=1) as engine:
        prefixes.replies(engine, prompts)
        assert [reply.cached_tokens for reply in prefixes.replies(engine, prompts)] == [192] * 6


def test_finished_pages_give_way_when_memory_is_short_and_come_back_from_the_store(llama, tmp_path, monkeypatch):
    prompts = [prefixes.prompt(200, seed) for seed in range(4)]
    with prefixes.engine(llama, tmp_path, max_model_len=256) as engine:
        expected = prefixes.replies(engine, prompts)
        engine.finish_saving()
        assert engine.touched_pages > 50
        with monkeypatch.context() as patch:
            patch.setattr(memory.Memory, "is_short", True)
            prefixes.reply(engine, prefixes.prompt(200, seed=9))
        assert engine.touched_pages == 16
        assert prefixes.replies(engine, prompts) == [(192, reply.tokens) for reply in expected]


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "qwen3_5"])
def test_requests_that_crowd_a_small_cache_get_what_they_get_alone(name, tmp_path, monkeypatch):
    model = tiny.save(tmp_path / "model", **MODELS[name])
    prompts = [[*prefixes.prompt(60, seed % 3), *prefixes.prompt(20 * seed, seed)] for seed in range(7)]
    expected = [prefixes.ask(model, None, tokens, {"max_tokens": 40}).tokens for tokens in prompts]
    # Each step then reads one block.
    monkeypatch.setattr(RESTORE_BYTES, 1)
    restored = 0
    for _ in range(3):
        with prefixes.engine(model, tmp_path, max_model_len=256, max_num_seqs=4) as engine:
            engine.limit_cache(18 * len(engine._runner.windows))
            for _ in range(2):
                assert [reply.tokens for reply in prefixes.replies(engine, prompts, max_tokens=40)] == expected
            restored += engine.load().restored_tokens
    assert restored > 500


def test_a_stream_goes_on_while_a_prefix_is_read_and_equal_prompts_read_it_once(llama, tmp_path, monkeypatch):
    prefixes.ask(llama, tmp_path, PROMPT)
    monkeypatch.setattr(RESTORE_BYTES, 1)
    with prefixes.engine(llama, tmp_path, speculative_config="method=none") as engine:
        prefixes.add(engine, "stream", [5], max_tokens=100)
        engine.step()
        for name in range(3):
            prefixes.add(engine, name, PROMPT)
        assert [[name for name, _ in engine.step()] for _ in range(3)] == [["stream"]] * 3
        cached = []
        while engine.busy:
            cached += [output.cached_tokens for _, output in engine.step() if output.cached_tokens]
        assert (cached, engine.load().restored_tokens) == ([144] * 3, 144)


def test_a_request_that_ends_while_its_prefix_is_read_leaves_no_unread_page_behind(llama, tmp_path, monkeypatch):
    expected = prefixes.ask(llama, tmp_path, PROMPT)
    monkeypatch.setattr(RESTORE_BYTES, 1)
    with prefixes.engine(llama, tmp_path) as engine:
        prefixes.add(engine, "stream", [5], max_tokens=100)
        engine.step()
        prefixes.add(engine, "left", PROMPT)
        engine.step()
        engine.abort("left")
        engine.abort("stream")
        assert prefixes.reply(engine, PROMPT) == (144, expected.tokens)


# Each part of the key, changed alone.


@pytest.fixture(scope="module")
def filled(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefixes")
    prefixes.ask(llama, folder, PROMPT)
    return folder


@pytest.fixture
def folder(filled, tmp_path):
    """It has the blocks of `PROMPT` under the default options."""
    return shutil.copytree(filled, tmp_path / "prefixes")


@pytest.mark.parametrize(
    "options",
    [{}, {"threads": 2}, {"max_model_len": 200}, {"max_num_seqs": 2}, {"speculative_config": "method=none"}],
    ids=str,
)
def test_an_option_that_changes_no_value_keeps_the_prefix(llama, folder, options):
    assert prefixes.ask(llama, folder, PROMPT, **options).cached_tokens == 144


def test_a_copy_of_the_checkpoint_keeps_the_prefix_and_one_changed_weight_does_not(llama, folder, tmp_path):
    copy = shutil.copytree(llama, tmp_path / "copy")
    assert prefixes.ask(copy, folder, PROMPT).cached_tokens == 144
    name = "model.layers.0.self_attn.k_proj.weight"
    weight = tiny.load(llama).state_dict()[name].clone()
    weight[5, 7] = torch.nextafter(weight[5, 7], torch.tensor(9.0))
    tiny.edit_tensors(copy, {name: weight})
    assert prefixes.ask(copy, folder, PROMPT).cached_tokens == 0


def test_another_config_shares_nothing(llama, folder, tmp_path):
    copy = shutil.copytree(llama, tmp_path / "copy")
    tiny.edit_json(copy / "config.json", rms_norm_eps=1e-3)
    assert prefixes.ask(copy, folder, PROMPT).cached_tokens == 0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"quantization": "int8"}),
        ({"quantization": "int4"}, {"quantization": "int4", "quant_kwargs": "group_size=64"}),
        ({"kv_cache_dtype": "float32"}, {"kv_cache_dtype": "float32", "dtype": "bfloat16"}),
        # These two have pages of the same size.
        ({"kv_cache_dtype": "float16"}, {"kv_cache_dtype": "bfloat16"}),
        ({"quantization": "int4"}, {"quantization": "int4", "activations": "float"}),
        ({}, {"tensor_parallel_size": 2}),
        ({}, {"enable_prefix_caching": False}),
    ],
    ids=str,
)
def test_an_option_that_changes_the_values_shares_nothing(llama, tmp_path, first, second):
    prefixes.ask(llama, tmp_path, PROMPT, **first)
    assert prefixes.ask(llama, tmp_path, PROMPT, **second).cached_tokens == 0
    assert prefixes.ask(llama, tmp_path, PROMPT, **first).cached_tokens == 144


@pytest.mark.skipif(len(cpu.instruction_sets()) < 2, reason="this processor has one instruction set")
def test_another_instruction_set_shares_nothing(llama, folder, monkeypatch):
    monkeypatch.setenv("QUANTMESH_ISA", cpu.instruction_sets()[-1])
    assert prefixes.ask(llama, folder, PROMPT).cached_tokens == 0


def test_another_release_shares_nothing(llama, folder, monkeypatch):
    monkeypatch.setattr(identity, "_source_digest", lambda: "another")
    assert prefixes.ask(llama, folder, PROMPT).cached_tokens == 0


def test_another_salt_shares_nothing(llama, folder):
    salts = ["a", "b", "a"]
    assert [prefixes.ask(llama, folder, PROMPT, {"cache_salt": salt}).cached_tokens for salt in salts] == [0, 0, 144]


def test_an_adapter_counts_by_its_content_and_not_by_its_name(llama, folder, tmp_path, store):
    def ask(name, seed, prefix_folder=folder):
        source = AdapterSource(path=str(adapters.save(llama, tmp_path / "adapter", seed)))
        with loading.entry(llama) as base, prefixes.engine(llama, prefix_folder) as engine:
            entry, _ = ensure_adapter(source, base, Store(store), lambda *_: None)
            with entry:
                engine.set_adapters({name: [str(entry.path)]})
            return prefixes.reply(engine, PROMPT, adapter=name)

    first = ask("a", seed=0)
    assert first.cached_tokens == 0
    assert ask("a", seed=1) == ask("a", seed=1, prefix_folder=None)
    assert ask("b", seed=0) == (144, first.tokens)


def test_a_prompt_beyond_the_rope_switch_shares_nothing_with_one_before_it(tmp_path):
    [name] = [name for name, settings in MODELS.items() if "longrope" in str(settings)][:1]
    model = tiny.save(tmp_path / "model", **MODELS[name])
    prefixes.ask(model, tmp_path, PROMPT[:20], {"max_tokens": 1})
    assert prefixes.ask(model, tmp_path, PROMPT[:20], {"max_tokens": 1}).cached_tokens == 16
    assert prefixes.ask(model, tmp_path, PROMPT) == prefixes.ask(model, None, PROMPT)
