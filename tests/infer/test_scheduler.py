from hypothesis import given, settings
from hypothesis import strategies as st

from quantmesh_infer.scheduler import Request, Scheduler


def request(name, prompt, output=100):
    return Request(name, [name] * prompt, prompt + output)


def step(scheduler):
    batch, ready = scheduler.schedule()
    scheduler.name_pages()
    for each, _ in ready:
        each.tokens.append(each.id)
        if len(each.tokens) == each.limit:
            scheduler.remove(each)
    return batch


def test_a_long_prompt_is_chunked_while_others_keep_decoding():
    scheduler = Scheduler(pages=100, max_running=8, token_budget=10)
    scheduler.add(request(1, 3))
    step(scheduler)
    scheduler.add(request(2, 20))
    batches = [step(scheduler) for _ in range(4)]
    assert [batch.tokens for batch in batches] == [[1] + [2] * 9, [1] + [2] * 9, [1, 2, 2], [1, 2]]
    assert [batch.selected for batch in batches] == [[0], [0], [0, 2], [0, 1]]


def test_streams_wait_for_only_a_share_of_new_prompts():
    scheduler = Scheduler(pages=100, max_running=8, token_budget=100)
    scheduler.prompt_share = 8
    scheduler.add(request(1, 50, output=3))
    assert len(step(scheduler).tokens) == 50
    scheduler.add(request(2, 10))
    scheduler.add(request(3, 60))
    assert [step(scheduler).tokens for _ in range(3)] == [[1] + [2] * 8, [1, 2, 2] + [3] * 6, [2] + [3] * 8]


def test_a_full_cache_preempts_the_youngest_which_returns_first():
    scheduler = Scheduler(pages=2, max_running=8, token_budget=100)
    for name in (1, 2, 3):
        scheduler.add(request(name, 16, output=2))
    assert [step(scheduler).tokens for _ in range(3)] == [[1] * 16 + [2] * 16, [1], [2] * 17]
    assert scheduler.preemptions == 1


def test_a_known_prefix_is_not_computed_again():
    scheduler = Scheduler(pages=100, max_running=8, token_budget=100, retained=3)
    lengths = []
    for name, prompt in [(1, 40), (1, 40), (1, 32), (2, 40), (1, 40)]:  # the fourth pushes out a page of the first
        scheduler.add(request(name, prompt, output=1))
        lengths.append(len(step(scheduler).tokens))
    assert lengths == [40, 8, 16, 40, 24]


def test_a_scored_prompt_gives_every_position_once_and_bypasses_the_prefix_cache():
    scheduler = Scheduler(pages=100, max_running=8, token_budget=512, retained=50)
    scheduler.add(request(1, 300, output=1))
    step(scheduler)
    scheduler.add(Request(1, [1] * 300, 301, unscored=range(299)))
    steps = [[position for _, position in scheduler.schedule()[1]] for _ in range(3)]
    assert steps == [list(range(128)), list(range(128, 256)), list(range(256, 300))]


def test_a_suspect_has_its_steps_to_itself():
    scheduler = Scheduler(pages=100, max_running=8, token_budget=10)
    scheduler.add(request(1, 3))
    step(scheduler)
    scheduler.add(Request(2, [2] * 15, 16, alone=True))
    assert [step(scheduler).tokens for _ in range(3)] == [[2] * 10, [2] * 5, [1]]


@settings(deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 24), st.integers(0, 3)), min_size=1, max_size=12),
    st.integers(1, 50),
    st.integers(0, 4),
)
def test_every_request_ends_and_reads_only_its_own_prefix(arrivals, budget, retained):
    scheduler = Scheduler(pages=4, max_running=3, token_budget=budget, retained=retained)
    cache = {}

    def checked_step():
        batch = step(scheduler)
        assert 1 <= len(batch.tokens) <= budget
        assert len(batch.segments) <= 3
        row = 0
        for position, count, pages in batch.segments:
            slots = [(pages[at // 16], at % 16) for at in range(position + count)]
            cache.update({slots[at]: (batch.tokens[row], at) for at in range(position, position + count)})
            assert [cache[slot] for slot in slots] == [(batch.tokens[row], at) for at in range(position + count)]
            row += count

    requests = [request(name % 2, prompt, output) for name, (prompt, output, _) in enumerate(arrivals)]
    for each, (_, _, pause) in zip(requests, arrivals, strict=True):
        scheduler.add(each)
        for _ in range(pause):
            if scheduler.running or scheduler.waiting:
                checked_step()
    while scheduler.running or scheduler.waiting:
        checked_step()
    assert all(len(each.tokens) == each.limit for each in requests)
    assert scheduler.used_pages == 0
