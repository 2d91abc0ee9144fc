from hypothesis import given
from hypothesis import strategies as st

from quantmesh_infer.control.node_memory import divide, settle_room
from quantmesh_infer.engine.cache.sizing import Claim


def test_replicas_share_half_of_the_room():
    assert divide(6000, [Claim(10, least=1, context=20, most=1000)] * 3) == [100] * 3


def test_a_whole_context_comes_before_another_caches_extra():
    assert divide(2000, [Claim(10, 1, context=80, most=500), Claim(10, 1, context=5, most=500)]) == [80, 20]


def test_a_fixed_size_is_taken_from_the_room_first():
    assert divide(2000, [Claim(10, 120, 120, 120, fixed=True), Claim(10, 1, 500, 500)]) == [120, 40]


@given(st.integers(0, 10**6), st.lists(st.tuples(st.integers(1, 500), st.lists(st.integers(1, 999), min_size=3))))
def test_caches_exceed_their_half_only_by_what_the_user_asked_for(room, asked):
    claims = [Claim(page_bytes, *sorted(sizes[:3])) for page_bytes, sizes in asked]
    pages = divide(room, claims)
    assert all(claim.least <= own <= claim.most for claim, own in zip(claims, pages, strict=True))
    total = sum(claim.page_bytes * own for claim, own in zip(claims, pages, strict=True))
    assert total <= max(room // 2, sum(claim.page_bytes * claim.least for claim in claims))


def test_room_shrinks_only_at_a_start_and_ignores_noise():
    moves = [(500, False), (500, True), (950, True), (1050, False), (2000, False)]
    assert [settle_room(1000, *move) for move in moves] == [1000, 500, 1000, 1000, 2000]
