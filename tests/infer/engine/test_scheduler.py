import pytest

from quantmesh_infer.engine.request import Request
from tests.support.scheduling import make_scheduler, step


def make_request(name, prompt, output=100):
    """Makes a request whose prompt repeats its name."""
    return Request(name, [name] * prompt, prompt + output)


def test_a_long_prompt_is_chunked_while_others_keep_decoding():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=10)
    scheduler.add(make_request(1, 3))
    step(scheduler)
    scheduler.add(make_request(2, 20))
    batches = [step(scheduler) for _ in range(4)]
    assert [batch.tokens for batch in batches] == [[1] + [2] * 9, [1] + [2] * 9, [1, 2, 2], [1, 2]]
    assert [batch.selected for batch in batches] == [[0], [0], [0, 2], [0, 1]]


def test_streams_wait_for_only_a_share_of_new_prompts():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=100)
    scheduler.prefill_budget = 8
    scheduler.add(make_request(1, 50, output=3))
    assert len(step(scheduler).tokens) == 50
    scheduler.add(make_request(2, 10))
    scheduler.add(make_request(3, 60))
    assert [step(scheduler).tokens for _ in range(3)] == [[1] + [2] * 8, [1, 2, 2] + [3] * 6, [2] + [3] * 8]


def test_a_full_cache_preempts_the_youngest_which_returns_first():
    scheduler = make_scheduler(pages=2, max_running=8, token_budget=100)
    for name in (1, 2, 3):
        scheduler.add(make_request(name, 16, output=2))
    assert [step(scheduler).tokens for _ in range(3)] == [[1] * 16 + [2] * 16, [1], [2] * 17]
    assert scheduler.preemptions == 1


def test_a_known_prefix_is_not_computed_again():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=100, retained=3)
    lengths = []
    # The fourth request pushes out a page of the first.
    for name, prompt in [(1, 40), (1, 40), (1, 32), (2, 40), (1, 40)]:
        scheduler.add(make_request(name, prompt, output=1))
        lengths.append(len(step(scheduler).tokens))
    assert lengths == [40, 8, 16, 40, 24]


def test_a_scored_prompt_gives_every_position_once_and_bypasses_the_prefix_cache():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=512, retained=50)
    scheduler.add(make_request(1, 300, output=1))
    step(scheduler)
    scheduler.add(Request(1, [1] * 300, 301, unscored=range(299)))
    steps = [step(scheduler).chunks[0].logit_positions for _ in range(3)]
    assert steps == [list(range(128)), list(range(128, 256)), list(range(256, 300))]


def test_a_quarantined_request_has_steps_to_itself_in_turn_with_the_streams():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=10)
    scheduler.prefill_budget = 8
    scheduler.add(make_request(1, 3))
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
    assert steps_until_it_starts(scheduler, make_request(2, 20)) == 1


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
        scheduler.add(make_request(name, 2000, output=1))
    step(scheduler)
    assert steps_until_it_starts(scheduler, make_request(9, 40)) == 1


def test_a_long_prompt_goes_on_under_a_flood_of_short_ones():
    scheduler = make_scheduler(pages=1000, max_running=64, token_budget=100)
    scheduler.add(long := make_request(1, 500))
    for _ in range(10):
        for _ in range(10):
            scheduler.add(make_request(2, 20, output=1))
        step(scheduler)
    assert len(long.tokens) == 501


def test_outputs_of_one_prompt_compute_it_once_even_beside_a_longer_one():
    scheduler = make_scheduler(pages=1000, max_running=64, token_budget=64, retained=500)
    scheduler.add(make_request(1, 5000))
    outputs = [Request(2, [2] * 321, 322, group="both") for _ in range(2)]
    for request in outputs:
        scheduler.add(request)
    computed = sum(step(scheduler).tokens.count(2) for _ in range(14))
    assert ([len(request.tokens) for request in outputs], computed) == ([322, 322], 322)


def test_a_queue_of_mixed_lengths_preempts_nobody_for_a_slot():
    scheduler = make_scheduler(pages=1000, max_running=4, token_budget=32)
    for name in range(40):
        scheduler.add(make_request(name, 1 + name * 37 % 90, output=1 + name % 7))
    while scheduler.running or scheduler.waiting:
        step(scheduler)
    assert scheduler.preemptions == 0


def test_a_lower_limit_empties_the_pages_beyond_it_once_their_requests_end():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=1000, retained=100)
    scheduler.add(long := make_request(1, 160, output=20))
    step(scheduler)
    scheduler.cache.pool.limit = 4
    assert not scheduler.cache.pool.shrink()
    while scheduler.running:
        step(scheduler)
    assert (len(long.tokens), scheduler.cache.pool.shrink(), scheduler.cache.pool.touched) == (180, True, 4)
    scheduler.add(make_request(1, 160, output=1))
    assert len(step(scheduler).tokens) == 160 - 4 * 16


def test_a_step_that_is_not_committed_is_planned_again():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=64, retained=100)
    scheduler.add(make_request(1, 100))
    first = scheduler.schedule()
    assert (scheduler.schedule(), scheduler.cache.pool.used) == (first, 4)
    scheduler.remove(first[0].request)
    scheduler.add(make_request(1, 100))
    # Nothing of it has entered the prefix cache.
    assert step(scheduler).chunks[0].start == 0


def test_committing_a_part_of_a_step_rolls_the_rest_back():
    scheduler = make_scheduler(pages=100, max_running=8, token_budget=64, retained=100, windows=(0, 16))
    scheduler.add(make_request(1, 100))
    [chunk] = scheduler.schedule()
    scheduler.commit(chunk.request, 20)
    assert (chunk.stop, scheduler.cache.pool.used) == (64, 4)
    assert step(scheduler).chunks[0][1:3] == (20, 84)


def run_alone(scheduler, tokens, output=1, **fields):
    """Gives the tokens that came from the prefix cache."""
    scheduler.add(request := Request(0, list(tokens), len(tokens) + output, **fields))
    while scheduler.running or scheduler.waiting:
        step(scheduler)
    return request.cached_tokens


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


@pytest.mark.parametrize("windows", [(0,), (0, 32)])
def test_a_recurrent_prompt_that_is_given_up_and_sent_again_goes_on_where_it_stopped(windows):
    scheduler = make_scheduler(pages=400, max_running=2, token_budget=100, retained=400, windows=windows, slots=4)
    scheduler.add(first := make_request(1, 2000))
    computed = sum(len(step(scheduler).tokens) for _ in range(10))
    scheduler.remove(first)
    scheduler.add(again := make_request(1, 2000))
    step(scheduler)
    assert again.cached_tokens == computed > 900
