"""Priorities, equal shares for callers, and prompts that wait for a shared prefix."""

import collections
import random

import pytest

from quantmesh import LLM, SamplingParams
from quantmesh_infer.engine.request import Request
from tests.support import tiny
from tests.support.scheduling import make_scheduler, step


def add(scheduler, name, prompt=8, output=1000, **fields):
    request = Request(name, [name] * prompt, prompt + output, **fields)
    scheduler.add(request)
    return request


def steps_to_first_token(scheduler, request):
    prompt = len(request.tokens)
    for count in range(1, 1000):
        step(scheduler)
        if len(request.tokens) > prompt:
            return count
    raise AssertionError("it got no token")


@pytest.mark.parametrize(("pages", "slots", "cause"), [(10_000, 4, "more urgent"), (24, 64, "cache was full")])
def test_an_urgent_request_takes_only_the_steps_of_its_own_prompt(pages, slots, cause):
    scheduler = make_scheduler(pages, slots, token_budget=68)
    scheduler.prefill_budget = 16
    batch = [add(scheduler, name, prompt=80, output=200, priority=1) for name in range(1, 2000)]
    for _ in range(30):
        step(scheduler)
    assert steps_to_first_token(scheduler, add(scheduler, 0, prompt=3 * 64, output=10)) == 3
    assert any(cause in given for request in batch for given in request.preemptions)


def test_a_less_urgent_request_preempts_nobody():
    scheduler = make_scheduler(1000, 2, token_budget=64)
    running = [add(scheduler, name, caller="a") for name in (1, 2)]
    step(scheduler)
    add(scheduler, 3, priority=1, caller="b")
    step(scheduler)
    assert list(scheduler.running) == running
    assert not scheduler.preemptions


def test_callers_of_one_priority_get_equal_shares_of_the_slots():
    scheduler = make_scheduler(10_000, 6, token_budget=64)
    for name in range(1, 60):
        add(scheduler, name, caller="batch")
    step(scheduler)
    for name in range(100, 110):
        add(scheduler, name, caller="a" if name % 2 else "b")
    for _ in range(10):
        step(scheduler)
    assert collections.Counter(request.caller for request in scheduler.running) == {"batch": 2, "a": 2, "b": 2}
    assert scheduler.preemptions == 4


def test_callers_take_turns_in_a_single_slot():
    scheduler = make_scheduler(1000, 1, token_budget=64)
    for name in range(1, 7):
        add(scheduler, name, output=2, caller="a" if name < 5 else "b")
    order = [step(scheduler).chunks[0].request.id for _ in range(12)]
    assert list(dict.fromkeys(order)) == [1, 5, 2, 6, 3, 4]


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_whatever_the_priorities_and_callers_are(seed):
    chance = random.Random(seed)
    scheduler = make_scheduler(20, chance.randint(1, 6), token_budget=48, retained=20)
    requests = []
    for name in range(1, 40):
        fields = {"priority": chance.randint(-1, 1), "caller": chance.choice("abc")}
        group = object()
        for _ in range(chance.randint(1, 3)):
            requests.append(add(scheduler, name, chance.randint(1, 150), chance.randint(1, 60), group=group, **fields))
        step(scheduler)
    for _ in range(20_000):
        if not scheduler.running and not scheduler.waiting:
            break
        assert step(scheduler).chunks
    assert all(len(request.tokens) == request.max_length for request in requests)


def test_prompts_that_come_together_compute_their_shared_prefix_once():
    scheduler = make_scheduler(1000, 8, token_budget=128, retained=1000)
    for name in range(1, 9):
        scheduler.add(Request(name, [0] * 320 + [name] * 5, 326))
    computed = []
    while scheduler.running or scheduler.waiting:
        computed += step(scheduler).tokens
    assert computed.count(0) == 320


def test_a_preemption_by_priority_leaves_the_text_as_it_was(llama):
    params = SamplingParams(max_tokens=40, seed=1, ignore_eos=True)
    with LLM(llama, max_num_seqs=1, speculative_config="method=none") as llm:
        [expected] = llm.generate(tiny.TOKENS, params)
        stream = llm.generate_stream(tiny.TOKENS, params, priority=5)
        first = next(stream)
        llm.generate("The", params)
        assert llm._driver._engine.load().preemptions == 1
        assert (
            first.token_ids + [token for piece in stream for token in piece.token_ids] == expected.outputs[0].token_ids
        )
