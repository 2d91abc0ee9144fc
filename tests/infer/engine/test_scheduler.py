from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantmesh_infer.engine.cache.layout import pages_needed
from quantmesh_infer.engine.cache.manager import CacheManager
from quantmesh_infer.engine.request import Request
from quantmesh_infer.engine.scheduler import Scheduler


def request(name, prompt, output=100):
    return Request(name, [name] * prompt, prompt + output)


def make_scheduler(pages, max_running, token_budget, retained=0, windows=(0,), slots=0):
    return Scheduler(CacheManager(pages, windows, retained, slots), max_running, token_budget)


def step(scheduler):
    """Gives the batch, as lists. Each request's model only ever says the request's name."""
    chunks = scheduler.schedule()
    batch = scheduler.batch(chunks)
    for each, _, stop, *_ in chunks:
        if stop == len(each.tokens):
            each.tokens.append(each.id)
            each.quarantined = False
        scheduler.commit(each, stop)
        if len(each.tokens) == each.max_length:
            scheduler.remove(each)
    return SimpleNamespace(
        chunks=chunks, arrays=batch, tokens=batch["tokens"].tolist(), selected=batch["selected"].tolist()
    )


def test_a_long_prompt_is_chunked_while_others_keep_decoding():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=10)
    scheduler.add(request(1, 3))
    step(scheduler)
    scheduler.add(request(2, 20))
    batches = [step(scheduler) for _ in range(4)]
    assert [batch.tokens for batch in batches] == [[1] + [2] * 9, [1] + [2] * 9, [1, 2, 2], [1, 2]]
    assert [batch.selected for batch in batches] == [[0], [0], [0, 2], [0, 1]]


def test_streams_wait_for_only_a_share_of_new_prompts():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=100)
    scheduler.prefill_budget = 8
    scheduler.add(request(1, 50, output=3))
    assert len(step(scheduler).tokens) == 50
    scheduler.add(request(2, 10))
    scheduler.add(request(3, 60))
    assert [step(scheduler).tokens for _ in range(3)] == [[1] + [2] * 8, [1, 2, 2] + [3] * 6, [2] + [3] * 8]


def test_a_full_cache_preempts_the_youngest_which_returns_first():
    scheduler = make_scheduler(pages=2, max_running=8, token_budget=100)
    for name in (1, 2, 3):
        scheduler.add(request(name, 16, output=2))
    assert [step(scheduler).tokens for _ in range(3)] == [[1] * 16 + [2] * 16, [1], [2] * 17]
    assert scheduler.preemptions == 1


def test_a_known_prefix_is_not_computed_again():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=100, retained=3)
    lengths = []
    for name, prompt in [(1, 40), (1, 40), (1, 32), (2, 40), (1, 40)]:  # the fourth pushes out a page of the first
        scheduler.add(request(name, prompt, output=1))
        lengths.append(len(step(scheduler).tokens))
    assert lengths == [40, 8, 16, 40, 24]


def test_a_scored_prompt_gives_every_position_once_and_bypasses_the_prefix_cache():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=512, retained=50)
    scheduler.add(request(1, 300, output=1))
    step(scheduler)
    scheduler.add(Request(1, [1] * 300, 301, unscored=range(299)))
    steps = [step(scheduler).chunks[0].logit_positions for _ in range(3)]
    assert steps == [list(range(128)), list(range(128, 256)), list(range(256, 300))]


def test_a_quarantined_request_has_steps_to_itself_in_turn_with_the_streams():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=10)
    scheduler.prefill_budget = 8
    scheduler.add(request(1, 3))
    step(scheduler)
    scheduler.add(Request(2, [2] * 15, 16, quarantined=True))
    assert [step(scheduler).tokens for _ in range(4)] == [[2] * 8, [1], [2] * 7, [1]]


def steps_until_it_starts(scheduler, late):
    scheduler.add(late)
    prompt = len(late.tokens)
    return next(count for count in range(1, 1000) if step(scheduler) and len(late.tokens) > prompt)


@pytest.mark.parametrize(("pages", "slots"), [(1000, 8), (16, 64)], ids=["slots", "pages"])
def test_a_request_with_many_outputs_makes_way_for_another(pages, slots):
    scheduler = make_scheduler(pages, slots, token_budget=100)
    for _ in range(128):
        scheduler.add(Request(1, [1] * 17, 200, group="many"))
    for _ in range(5):
        step(scheduler)
    assert len(scheduler.running) == 8
    assert steps_until_it_starts(scheduler, request(2, 20)) == 1


def test_two_requests_with_many_outputs_share_the_slots_and_then_keep_them():
    scheduler = make_scheduler(pages=1000, max_running=8, token_budget=100)
    for name in (1, 2):
        for _ in range(20):
            scheduler.add(Request(name, [name] * 3, 50, group=name))
        batches = [sorted(step(scheduler).tokens) for _ in range(10)]
    assert (batches[-1], scheduler.preemptions) == ([1] * 4 + [2] * 4, 4)


@pytest.mark.parametrize("pages", [10_000, 130], ids=["roomy", "full"])
def test_a_short_prompt_starts_at_once_behind_long_ones(pages):
    scheduler = make_scheduler(pages, max_running=64, token_budget=100)
    for name in range(8):
        scheduler.add(request(name, 2000, output=1))
    step(scheduler)
    assert steps_until_it_starts(scheduler, request(9, 40)) == 1


def test_a_long_prompt_goes_on_under_a_flood_of_short_ones():
    scheduler = make_scheduler(pages=1000, max_running=64, token_budget=100)
    scheduler.add(long := request(1, 500))
    for _ in range(10):
        for _ in range(10):
            scheduler.add(request(2, 20, output=1))
        step(scheduler)
    assert len(long.tokens) == 501


def test_outputs_of_one_prompt_compute_it_once_even_beside_a_longer_one():
    scheduler = make_scheduler(pages=1000, max_running=64, token_budget=64, retained=500)
    scheduler.add(request(1, 5000))
    outputs = [Request(2, [2] * 321, 322, group="both") for _ in range(2)]
    for each in outputs:
        scheduler.add(each)
    computed = sum(step(scheduler).tokens.count(2) for _ in range(14))
    assert ([len(each.tokens) for each in outputs], computed) == ([322, 322], 322)


def test_a_queue_of_mixed_lengths_preempts_nobody_for_a_slot():
    scheduler = make_scheduler(pages=1000, max_running=4, token_budget=32)
    for name in range(40):
        scheduler.add(request(name, 1 + name * 37 % 90, output=1 + name % 7))
    while scheduler.running or scheduler.waiting:
        step(scheduler)
    assert scheduler.preemptions == 0


def test_a_lower_limit_empties_the_pages_beyond_it_once_their_requests_end():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=1000, retained=100)
    scheduler.add(long := request(1, 160, output=20))
    step(scheduler)
    scheduler.cache.pool.limit = 4
    assert not scheduler.cache.pool.shrink()
    while scheduler.running:
        step(scheduler)
    assert (len(long.tokens), scheduler.cache.pool.shrink(), scheduler.cache.pool.touched) == (180, True, 4)
    scheduler.add(request(1, 160, output=1))
    assert len(step(scheduler).tokens) == 160 - 4 * 16


def test_a_step_that_is_not_committed_is_planned_again():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=64, retained=100)
    scheduler.add(request(1, 100))
    first = scheduler.schedule()
    assert (scheduler.schedule(), scheduler.cache.pool.used) == (first, 4)
    scheduler.remove(first[0].request)
    scheduler.add(request(1, 100))
    assert step(scheduler).chunks[0].start == 0  # nothing of it has entered the prefix cache


def test_committing_a_part_of_a_step_rolls_the_rest_back():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=64, retained=100, windows=(0, 16))
    scheduler.add(request(1, 100))
    [chunk] = scheduler.schedule()
    scheduler.commit(chunk.request, 20)
    assert (chunk.stop, scheduler.cache.pool.used) == (64, 4)
    assert step(scheduler).chunks[0][1:3] == (20, 84)


def run_alone(scheduler, tokens, output=1, **fields):
    """Gives the tokens that came from the prefix cache."""
    scheduler.add(own := Request(0, list(tokens), len(tokens) + output, **fields))
    while scheduler.running or scheduler.waiting:
        step(scheduler)
    return own.cached_tokens


def test_a_salt_keeps_prefixes_apart():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=100, retained=100)
    assert [run_alone(scheduler, range(40), salt=salt) for salt in (b"", b"a", b"b", b"a", b"")] == [0, 0, 0, 32, 32]


@pytest.mark.parametrize("windows", [(0, 64, 64), (64,)], ids=["hybrid", "all sliding"])
def test_windows_keep_what_a_repeat_a_next_turn_and_an_edit_near_the_end_need(windows):
    scheduler = make_scheduler(pages=1000, max_running=8, token_budget=100, retained=1000, windows=windows)
    prompt = list(range(1, 801))
    assert run_alone(scheduler, prompt, output=200) == 0
    assert run_alone(scheduler, [*prompt, *[0] * 200, 7, 7]) == 992
    assert run_alone(scheduler, prompt) == 784
    assert run_alone(scheduler, [*prompt[:770], 7, 7]) == 768


@pytest.mark.parametrize(("windows", "second"), [((0, 64), 0), ((64,), 400)], ids=["hybrid", "all sliding"])
def test_a_shared_beginning_far_from_any_end_is_reused_by_the_third_request(windows, second):
    scheduler = make_scheduler(pages=1000, max_running=8, token_budget=100, retained=1000, windows=windows)
    cached = [run_alone(scheduler, [*range(1, 401), *[question] * 400]) for question in (1, 2, 3)]
    assert cached == [0, second, 400]


@settings(deadline=None, derandomize=True, max_examples=200)
@given(
    st.lists(st.tuples(st.integers(1, 90), st.integers(1, 38), st.integers(0, 3)), min_size=1, max_size=12),
    st.integers(1, 50),
    st.sampled_from([0, 1, 4, 30]),
    st.sampled_from([(0,), (0,), (20,), (0, 1), (0, 16, 16), (0, 17, 40)]),
    st.integers(0, 6),
    st.sampled_from([0, 0, 1, 2, 3, 8]),
    st.randoms(use_true_random=False),
)
def test_every_request_ends_and_reads_only_its_own_prefix(arrivals, budget, retained, windows, spare, slots, chance):
    total = pages_needed(windows, 128) + spare
    scheduler = make_scheduler(
        total, max_running=3, token_budget=budget, retained=retained, windows=windows, slots=slots
    )
    pool, stored, states = scheduler.cache.pool, {}, {-1: []}

    def checked_step():
        scheduler.cache.limit(chance.choice([total, total, total, total // 2, 1]))
        if firsts := scheduler.cache.shrink():
            for slot in [slot for slot in states if slot >= firsts[1]]:
                del states[slot]
            for slot in [slot for slot in stored if slot[0] >= pool.touched]:
                del stored[slot]
        batch = step(scheduler)
        assert 1 <= len(batch.tokens) <= budget
        assert len(batch.chunks) <= 3
        if slots:
            sources, written = batch.arrays["state_sources"].tolist(), batch.arrays["state_slots"].tolist()
            assert len(set(written)) == len(written)
            for (each, start, stop, *_), source, slot in zip(batch.chunks, sources, written, strict=True):
                assert states[source] == each.tokens[:start]
                assert source == slot or source not in written
                states[slot] = each.tokens[:stop]
        for group, window in enumerate(windows):
            pages = batch.arrays[f"pages.{group}"].tolist()
            tables = zip(batch.arrays[f"page_counts.{group}"], batch.arrays[f"skipped_pages.{group}"], strict=True)
            for (each, start, stop, *_), (count, skipped) in zip(batch.chunks, tables, strict=True):
                table, pages = dict(enumerate(pages[:count], skipped)), pages[count:]
                for at in range(max(0, start + 1 - window) if window else 0, stop):
                    slot, content = (table[at // 16], at % 16), (group, *each.tokens[: at + 1])
                    if at >= start:
                        stored[slot] = content
                    assert stored[slot] == content

    requests = []
    for name, (prompt, output, pause) in enumerate(arrivals):
        shared = chance.randint(0, prompt)
        requests.append(each := Request(name % 2, [1] * shared + [name % 3] * (prompt - shared), prompt + output))
        each.group, each.quarantined = chance.randrange(3), budget > 3 and chance.random() < 0.2
        scheduler.add(each)
        for _ in range(pause):
            if scheduler.running or scheduler.waiting:
                checked_step()
    while scheduler.running or scheduler.waiting:
        checked_step()
    assert all(len(each.tokens) == each.max_length for each in requests)
    assert pool.used == 0
    assert not slots or scheduler.cache.states.pool.used == 0


@pytest.mark.parametrize("windows", [(0,), (0, 32)])
def test_a_recurrent_prompt_that_is_given_up_and_sent_again_goes_on_where_it_stopped(windows):
    scheduler = make_scheduler(pages=400, max_running=2, token_budget=100, retained=400, windows=windows, slots=4)
    scheduler.add(first := request(1, 2000))
    computed = sum(len(step(scheduler).tokens) for _ in range(10))
    scheduler.remove(first)
    scheduler.add(again := request(1, 2000))
    step(scheduler)
    assert again.cached_tokens == computed > 900
