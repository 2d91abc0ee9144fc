import os
import tracemalloc
from collections import defaultdict

import psutil
import pytest
import torch

from quantmesh import QuantmeshError, SamplingParams
from quantmesh_infer.engine.backends import machine
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_protos.sampling import to_message
from quantmesh_protos.v1.worker_pb2 import Group, Submit
from tests.support import loading, tiny

# The factors are keys and values, layers, the KV width, positions and float32's size.
PAGE_BYTES = 2 * 2 * 64 * 16 * 4


def add(engine, name, prompt, params=None, **fields):
    params = params or SamplingParams(max_tokens=None)
    group = RequestGroup(Group(prompts=[{"ids": prompt}], sampling=to_message(params)), engine.vocab_size)
    engine.add(name, group, Submit(seed=params.seed, **fields))


def generate(engine, requests):
    for name, (prompt, params) in requests.items():
        add(engine, name, prompt, params)
    outputs = defaultdict(list)
    while engine.busy:
        for name, output in engine.step():
            outputs[name].append(output.failure.message or output.token_id)
    return outputs


def test_greedy_output_after_a_chunked_prompt_equals_transformers(llama):
    # This is more than one step takes.
    prompt = tiny.TOKENS * 9
    expected = tiny.load(llama).generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False, eos_token_id=None)
    outputs = generate(loading.engine(llama), {0: (prompt, SamplingParams(temperature=0, max_tokens=20))})
    assert outputs[0] == expected[0, len(prompt) :].tolist()


def test_preempted_requests_give_what_they_give_alone(llama):
    requests = {n: (tiny.TOKENS[n : 20 + 3 * n], SamplingParams(seed=n, max_tokens=50, top_p=0.9)) for n in range(6)}
    engine = loading.engine(llama, kv_cache_memory_bytes=8 * PAGE_BYTES)
    together = generate(engine, requests)
    assert engine.scheduler.preemptions > 0
    assert engine.cache.pool.used == 0
    roomy = loading.engine(llama)
    assert together == {name: generate(roomy, {name: request})[name] for name, request in requests.items()}


def test_a_seed_decides_the_text(llama):
    requests = {n: ([5], SamplingParams(seed=seed)) for n, seed in enumerate([0, 0, -1, 1])}
    outputs = generate(loading.engine(llama), requests)
    assert outputs[0] == outputs[1]
    assert len({tuple(output) for output in outputs.values()}) == 3


def test_what_a_requests_outputs_share_is_held_once(llama):
    engine = loading.engine(llama)
    params = SamplingParams(logit_bias=dict.fromkeys(range(323), 1.0))
    group = RequestGroup(Group(prompts=[{"ids": [300] * 1000}], sampling=to_message(params)), engine.vocab_size)
    sizes = []
    tracemalloc.start()
    for name in range(101):
        engine.add(name, group, Submit())
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    # A copy of the bias would take 3,876 bytes, and one of the prompt 8,000.
    assert (sizes[-1] - sizes[0]) / 100 < 2500


def test_an_abort_frees_the_pages_of_running_and_waiting_requests(llama):
    engine = loading.engine(llama, max_num_seqs=1)
    for name in "ab":
        add(engine, name, tiny.TOKENS)
    engine.step()
    assert (engine.cache.pool.used, engine.scheduler.waiting) == (5, 1)
    for name in "bac":
        engine.abort(name)
    assert (engine.busy, engine.cache.pool.used, engine.scheduler.waiting) == (False, 0, 0)


def test_nan_logits_fail_one_request_and_do_not_reach_the_next(tmp_path):
    model = tiny.make()
    model.model.embed_tokens.weight.data[7] = torch.nan
    engine = loading.engine(tiny.save(tmp_path, model))
    good = ([5, 6], SamplingParams(temperature=0, max_tokens=4))
    before = generate(engine, {"good": good})["good"]
    mixed = generate(engine, {"bad": ([7] * 12, SamplingParams()), "good": good})
    assert ["not finite" in message for message in mixed["bad"]] == [True]
    assert mixed["good"] == generate(engine, {"good": good})["good"] == before


def test_a_context_that_does_not_fit_shrinks_unless_it_was_asked_for(llama):
    engine = loading.engine(llama, kv_cache_memory_bytes=3 * PAGE_BYTES)
    assert engine.max_model_len == 48
    assert "cut to 48 tokens" in engine.notices[0]
    assert len(generate(engine, {0: ([5] * 40, SamplingParams(max_tokens=100))})[0]) == 8
    with pytest.raises(QuantmeshError, match="lower --max-model-len"):
        loading.engine(llama, kv_cache_memory_bytes=3 * PAGE_BYTES, max_model_len=49)
    with pytest.raises(QuantmeshError, match="beyond the model's context of 1024"):
        loading.engine(llama, max_model_len=1025)


def test_the_instruction_set_can_be_overridden(llama, monkeypatch):
    monkeypatch.setenv("QUANTMESH_ISA", "portable")
    assert loading.engine(llama).kernels.endswith("portable")
    monkeypatch.setenv("QUANTMESH_ISA", "mmx")
    with pytest.raises(QuantmeshError, match=r"cannot run 'mmx'; it has .*portable"):
        loading.engine(llama)


def test_a_cached_prefix_changes_no_token_even_after_logits_borrowed_the_cache(llama):
    requests = [{0: (tiny.TOKENS[:length], SamplingParams(seed=1, max_tokens=20))} for length in (70, 50, 64, 70)]
    cached = loading.engine(llama)
    plain = loading.engine(llama, enable_prefix_caching=False)
    assert [generate(cached, request) for request in requests] == [generate(plain, request) for request in requests]
    cached.logits(tiny.TOKENS[::-1])
    assert generate(cached, requests[0]) == generate(plain, requests[0])


def test_a_smaller_share_of_the_cores_takes_effect_at_the_next_step(llama, monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 6)
    engine = loading.engine(llama)
    expected = engine.logits(tiny.TOKENS)
    threads = set(os.listdir("/proc/self/task"))
    engine.share_cores(3)
    assert (engine.logits(tiny.TOKENS) == expected).all()
    now = set(os.listdir("/proc/self/task"))
    assert (len(threads - now), len(now - threads), engine.kernels[:9]) == (5, 1, "2 threads")


def test_a_smaller_cache_gives_its_memory_back_and_changes_no_token(llama):
    requests = {n: ([5 + n] * 1000, SamplingParams(seed=n, max_tokens=8)) for n in range(16)}
    engine = loading.engine(llama)
    expected = generate(engine, requests)
    before = psutil.Process().memory_info().rss
    touched = engine.touched_pages
    engine.limit_cache(64)
    assert touched > 200
    assert before - psutil.Process().memory_info().rss > 0.9 * (touched - 64) * PAGE_BYTES
    assert (generate(engine, requests), engine.touched_pages) == (expected, 64)


def test_progress_shows_within_a_step_and_not_without_one(llama):
    engine = loading.engine(llama)
    assert not engine.take_progress()
    add(engine, 0, [5] * 1000)
    assert engine.step() == []
    assert [engine.take_progress(), engine.take_progress()] == [True, False]


def test_only_requests_that_run_are_announced(llama):
    engine = loading.engine(llama, max_num_seqs=2)
    heard = []
    add(engine, "stream", [5])
    engine.step(lambda *news: heard.append(news))
    add(engine, "quarantined", [6] * 1000, quarantined=True)
    add(engine, "queued", [7])
    for _ in range(2):
        engine.step(lambda *news: heard.append(news))
    assert heard == [("stream", False), ("quarantined", False), ("quarantined", True), ("quarantined", False)]


@pytest.mark.parametrize(("processors", "expected"), [(range(32), 16), (range(16), 16), ([0, 1, 16, 17], 4)])
def test_hyperthreads_count_only_on_a_small_machine(tmp_path, processors, expected):
    for index in range(32):
        (folder := tmp_path / f"cpu{index}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{index % 16},{index % 16 + 16}\n")
    assert machine.count_cores(processors, tmp_path) == expected
