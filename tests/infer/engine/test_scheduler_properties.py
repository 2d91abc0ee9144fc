"""Random traffic through the scheduler and the cache manager, against a record of what every page and slot holds."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from quantmesh_infer.engine.cache.blocks import STATE
from quantmesh_infer.engine.cache.layout import pages_needed
from quantmesh_infer.engine.cache.page_pool import PagePool
from quantmesh_infer.engine.cache.state_slots import StateSlots
from quantmesh_infer.engine.request import Request
from tests.support.scheduling import make_scheduler, step

MAX_RUNNING = 3
TRAFFIC = {
    # Each arrival has a prompt's length, an output's length, and the steps until the next arrival.
    "arrivals": st.lists(st.tuples(st.integers(1, 90), st.integers(1, 38), st.integers(0, 3)), min_size=1, max_size=12),
    "budget": st.integers(1, 50),
    "retained": st.sampled_from([0, 1, 4, 30]),
    "windows": st.sampled_from([(0,), (0,), (20,), (0, 1), (0, 16, 16), (0, 17, 40)]),
    "spare_pages": st.integers(0, 6),
    "slots": st.sampled_from([0, 0, 1, 2, 3, 8]),
    "random": st.randoms(use_true_random=False),
}


class SimulatedMemory:
    """Stands in for a back end. In place of keys, values and states, it stores the tokens that they were made from."""

    def __init__(self, windows):
        self.windows = windows
        self.by_page_and_offset = {}
        # The slot -1 is the state of an empty sequence.
        self.by_slot = {-1: []}

    def trim(self, first_page, first_slot):
        self.by_slot = {slot: tokens for slot, tokens in self.by_slot.items() if slot < first_slot}
        places = self.by_page_and_offset
        self.by_page_and_offset = {place: tokens for place, tokens in places.items() if place[0] < first_page}

    def run_states(self, batch):
        sources = batch.arrays["state_sources"].tolist()
        targets = batch.arrays["state_slots"].tolist()
        assert len(set(targets)) == len(targets)
        for (request, start, stop, *_), source, target in zip(batch.chunks, sources, targets, strict=True):
            assert self.by_slot[source] == request.tokens[:start], "a request has read a wrong state"
            assert source == target or source not in targets
            self.by_slot[target] = request.tokens[:stop]

    def run_attention(self, batch):
        for group, window in enumerate(self.windows):
            pages = batch.arrays[f"pages.{group}"].tolist()
            tables = zip(batch.arrays[f"page_counts.{group}"], batch.arrays[f"skipped_pages.{group}"], strict=True)
            for (request, start, stop, *_), (count, skipped) in zip(batch.chunks, tables, strict=True):
                table = dict(enumerate(pages[:count], skipped))
                pages = pages[count:]
                first_visible = max(0, start + 1 - window) if window else 0
                for position in range(first_visible, stop):
                    place = (table[position // 16], position % 16)
                    content = (group, *request.tokens[: position + 1])
                    if position >= start:
                        self.by_page_and_offset[place] = content
                    assert self.by_page_and_offset[place] == content, "a request has read a wrong page"


def check_traffic(arrivals, budget, retained, windows, spare_pages, slots, random):
    total_pages = pages_needed(windows, 128) + spare_pages
    scheduler = make_scheduler(total_pages, MAX_RUNNING, budget, retained, windows, slots)
    memory = SimulatedMemory(windows)

    def checked_step():
        scheduler.cache.limit(random.choice([total_pages] * 3 + [total_pages // 2, 1]))
        if unused := scheduler.cache.shrink():
            memory.trim(*unused)
        batch = step(scheduler)
        assert 1 <= len(batch.tokens) <= budget
        assert len(batch.chunks) <= MAX_RUNNING
        if slots:
            memory.run_states(batch)
        memory.run_attention(batch)

    requests = []
    for index, (prompt_length, output_length, pause) in enumerate(arrivals):
        shared_length = random.randint(0, prompt_length)
        prompt = [1] * shared_length + [index % 3] * (prompt_length - shared_length)
        request = Request(index % 2, prompt, prompt_length + output_length, group=random.randrange(3))
        request.quarantined = budget > 3 and random.random() < 0.2
        requests.append(request)
        scheduler.add(request)
        for _ in range(pause):
            if scheduler.running or scheduler.waiting:
                checked_step()
    while scheduler.running or scheduler.waiting:
        checked_step()
    assert all(len(request.tokens) == request.max_length for request in requests)
    assert scheduler.cache.pool.used == 0
    assert not slots or scheduler.cache.states.pool.used == 0


def check_random_traffic(examples):
    @settings(
        deadline=None, derandomize=True, max_examples=examples, phases=[Phase.generate], report_multiple_bugs=False
    )
    @given(st.fixed_dictionaries(TRAFFIC))
    def check(traffic):
        check_traffic(**traffic)

    check()


@pytest.mark.parametrize("examples", [80, pytest.param(400, marks=pytest.mark.slow)])
def test_every_request_ends_and_reads_only_its_own_prefix(examples):
    check_random_traffic(examples)


def test_the_check_notices_a_prefix_cache_that_confuses_its_blocks(monkeypatch):
    share = PagePool.share
    monkeypatch.setattr(PagePool, "share", lambda pool, keys: share(pool, keys)[::-1])
    with pytest.raises(AssertionError, match="has read a wrong page"):
        check_random_traffic(80)


def test_the_check_notices_a_snapshot_that_its_sequence_overwrites(monkeypatch):
    def snapshot_without_moving_on(slots, state, block_hash, rolling):
        if not rolling and state.source not in slots.pool._key_by_page:
            slots.pool.register(state.source, (STATE, block_hash))

    monkeypatch.setattr(StateSlots, "snapshot", snapshot_without_moving_on)
    with pytest.raises(AssertionError, match="has read a wrong state"):
        check_random_traffic(80)
