import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from quantmesh_infer.control.node_memory import divide, settle_room
from quantmesh_infer.engine.cache.sizing import Claim


def test_replicas_share_half_of_the_room():
    assert divide(6000, [Claim(10, least=1, context=20, most=1000)] * 3) == [100] * 3


def test_a_whole_context_comes_before_another_caches_extra():
    assert divide(2000, [Claim(10, 1, context=80, most=500), Claim(10, 1, context=5, most=500)]) == [80, 20]


def test_a_fixed_size_is_taken_from_the_room_first():
    assert divide(2000, [Claim(10, 120, 120, 120, fixed=True), Claim(10, 1, 500, 500)]) == [120, 40]


def assert_stays_within_half_of_the_room(divide, room, claim_sizes):
    claims = [Claim(page_bytes, *sorted(page_counts[:3])) for page_bytes, page_counts in claim_sizes]
    shares = list(zip(claims, divide(room, claims), strict=True))
    assert all(claim.least <= pages <= claim.most for claim, pages in shares)
    total_bytes = sum(claim.page_bytes * pages for claim, pages in shares)
    assert total_bytes <= max(room // 2, sum(claim.page_bytes * claim.least for claim in claims))


ROOMS = st.integers(0, 10**6)
CLAIM_SIZES = st.lists(st.tuples(st.integers(1, 500), st.lists(st.integers(1, 999), min_size=3)))


@given(ROOMS, CLAIM_SIZES)
def test_caches_exceed_their_half_only_by_what_the_user_asked_for(room, claim_sizes):
    assert_stays_within_half_of_the_room(divide, room, claim_sizes)


def test_that_property_catches_a_division_that_hands_out_the_whole_room():
    @settings(max_examples=1000, derandomize=True, database=None, phases=[Phase.generate])
    @given(ROOMS, CLAIM_SIZES)
    def check(room, claim_sizes):
        assert_stays_within_half_of_the_room(lambda room, claims: divide(2 * room, claims), room, claim_sizes)

    with pytest.raises(AssertionError):
        check()


def test_room_shrinks_only_at_a_start_and_ignores_noise():
    measurements = [(500, False), (500, True), (950, True), (1050, False), (2000, False)]
    rooms = [settle_room(1000, measured, is_starting) for measured, is_starting in measurements]
    assert rooms == [1000, 500, 1000, 1000, 2000]
