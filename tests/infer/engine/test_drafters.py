"""Where guesses come from, and how many of them a step takes."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from quantmesh_infer.engine.draft import ROOT, Draft
from quantmesh_infer.engine.request import Chunk, Request
from quantmesh_infer.engine.speculation import table, tree
from quantmesh_infer.engine.speculation.drafter import Calibration, Guess
from quantmesh_infer.engine.speculation.ngram import NgramDrafter
from quantmesh_infer.engine.speculation.planning import StepCost, choose_sizes

GREEDY = SimpleNamespace(is_greedy=True)
NO_DRAFT = Draft()


def test_copying_resumes_after_an_edit():
    source = [*range(100, 130), 1, 2, *range(200, 230), 2, 9, 9, 9]
    request = Request(0, [*source, 100], 1000)
    drafter = NgramDrafter()
    # One token is replaced, and the next also occurs later in the source.
    for token in [*range(101, 130), 77, 2]:
        drafter.guess(request, None, ())
        request.append(token)
    guesses = [drafter.guess(request, None, path)[0] for path in [(), (200,), (200, 201)]]
    assert [guess.token for guess in guesses] == [200, 201, 202]
    assert guesses[0].chance > 0.5
    assert drafter.guess(request, None, (7,)) == []


def teach(drafter, request, favourites, draft=NO_DRAFT):
    """Shows the table a step whose rows have these favourites, and samples the first."""
    rows = np.zeros((len(favourites), 1000), np.float32)
    rows[range(len(favourites)), favourites] = 10
    stop = len(request.tokens)
    request.append(favourites[0])
    drafter.learn(Chunk(request, stop - 1, stop, [stop - 1]).with_draft(draft), list(rows))


def best_guess(drafter, request):
    return next((guess.token for guess in drafter.guess(request, GREEDY, ())), None)


def test_the_table_learns_from_wrong_guesses_and_prefers_the_longest_context():
    drafter = table.TableDrafter(is_shared=True)
    teach(drafter, Request(0, [1, 2, 3], 99), [50, 60], Draft([40], [ROOT]))
    teach(drafter, Request(1, [8, 9, 3], 99), [70])
    contexts = ([5, 5, 40], [1, 2, 3], [8, 9, 3])
    assert [best_guess(drafter, Request(2, tokens, 99)) for tokens in contexts] == [60, 50, 70]


def test_a_token_that_the_table_lacks_is_followed_as_the_guess_in_its_place_was():
    drafter = table.TableDrafter(is_shared=True)
    request = Request(0, [1, 2, 3], 99)
    teach(drafter, request, [50, 60], Draft([40], [ROOT]))
    assert 60 in [guess.token for guess in drafter.guess(request, GREEDY, ())[:2]]


@pytest.mark.parametrize(("is_shared", "salt", "expected"), [(True, b"a", 50), (True, b"b", None), (False, b"a", None)])
def test_the_table_tells_nothing_across_salts_or_without_prefix_caching(is_shared, salt, expected):
    drafter = table.TableDrafter(is_shared)
    teach(drafter, Request(0, [1, 2, 3], 99, salt=b"a"), [50])
    assert best_guess(drafter, Request(0, [1, 2, 3], 99, salt=salt)) == expected


def test_the_table_forgets_its_oldest_contexts(monkeypatch):
    monkeypatch.setattr(table, "_GENERATION_SIZE", 20)
    drafter = table.TableDrafter(is_shared=True)
    for salt in range(100):
        teach(drafter, Request(0, [1, 2, 3], 99, salt=bytes([salt])), [50])
    known = [best_guess(drafter, Request(0, [1, 2, 3], 99, salt=bytes([salt]))) == 50 for salt in range(100)]
    assert known[-5:] == [True] * 5
    assert sum(known) <= 10


def test_a_calibration_learns_how_often_a_score_is_right():
    calibration = Calibration()
    for turn in range(1000):
        calibration.guess(0, 0.14).rate.record(turn % 2 == 0)
    assert calibration.guess(0, 0.14).chance == pytest.approx(0.5, abs=0.03)
    assert calibration.guess(0, 0.45).chance == pytest.approx(0.45)


def test_a_sure_drafter_leaves_the_others_little():
    chances = tree.combine([[Guess(1, 0.5), Guess(2, 0.25)], [], [Guess(1, 0.9)]])
    assert chances == pytest.approx({1: 0.9, 2: 0.05})


@pytest.mark.parametrize(
    ("may_branch", "expected"),
    [(True, Draft([1, 1, 1, 2, 1], [ROOT, 0, 1, ROOT, 3])), (False, Draft([1] * 4, [ROOT, 0, 1, 2]))],
)
def test_a_tree_has_the_likeliest_paths_with_the_best_as_its_trunk(may_branch, expected):
    def expand(node):
        return {1: 0.6, 2: 0.1 if node.path else 0.3}

    assert tree.as_draft(tree.grow(expand, [0.1] * 5, may_branch)) == expected


def learned(seconds):
    cost = StepCost()
    for step, tokens in enumerate(itertools.islice(itertools.cycle([1, 2, 1, 4, 8, 2, 16, 4]), 2000)):
        # The machine grows slower meanwhile.
        cost.record(1, tokens, seconds(tokens) * (1 + step / 1000))
    return cost


def test_a_few_steps_are_enough_to_learn_that_a_second_row_is_dear():
    cost = StepCost()
    for tokens in [1, 2] * 5:
        cost.record(1, tokens, 1 + 0.6 * (tokens - 1))
    assert cost.seconds(2) / cost.seconds(1) == pytest.approx(1.6, rel=0.07)


def test_a_drafts_size_follows_the_measured_cost_and_the_load():
    offer = [0.8**place for place in range(1, 16)]
    by_memory = learned(lambda tokens: max(4, tokens))
    by_arithmetic = learned(lambda tokens: tokens)
    assert by_memory.seconds(8) / by_memory.seconds(1) == pytest.approx(2, rel=0.1)
    assert choose_sizes([offer], 1, by_memory) == [3]
    assert choose_sizes([offer], 1, by_arithmetic) == [0]
    assert choose_sizes([offer] * 16, 16, by_memory) == [0] * 16
    assert choose_sizes([offer], 1, by_memory, stall=3 * by_memory.seconds(1)) == [0]
