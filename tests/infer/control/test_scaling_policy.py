"""The autoscaler's policy, on simulated traffic, and what a `scale` leaves as it is."""

import itertools
import math

import numpy as np
import pytest

from quantmesh_infer.control.scaling_policy import Bounds, History, complete_changes, decide

DAY = 86_400


def simulate(bounds, demands, tick=1.0, replicas=1):
    """Gives the count after each tick."""
    history = History(0)
    counts = []
    for index, demand in enumerate(demands):
        replicas, history = decide(bounds, history, replicas, demand, index * tick)
        counts.append(replicas)
    return counts


def changes(counts):
    return [(at, after - before) for at, (before, after) in enumerate(itertools.pairwise(counts), 1) if after != before]


def test_a_model_sleeps_after_its_timeout_and_wakes_at_once():
    counts = simulate(Bounds(0, 4, 8, 10), [1] * 3 + [0] * 15 + [1])
    assert changes(counts) == [(12, -1), (18, 1)]


def test_only_a_lasting_queue_adds_replicas_and_as_many_as_it_needs():
    assert changes(simulate(Bounds(1, 4, 8, 60), [8, 100, 100, 8, 20, 100, 20, 20])) == [(6, 2)]
    assert simulate(Bounds(1, 4, 8, 60), [1000] * 5)[-1] == 4


@pytest.mark.parametrize("level", range(1, 41, 3))
def test_demand_that_hovers_about_any_level_does_not_flap(level):
    demands = np.random.default_rng(level).poisson(level, 4000).tolist()
    assert len(changes(simulate(Bounds(1, 8, 8, 300), demands)[500:])) <= 4


def test_an_idle_model_goes_straight_to_its_least():
    assert changes(simulate(Bounds(0, 8, 8, 10), [64] * 3 + [0] * 20, replicas=8)) == [(12, -8)]


@pytest.mark.parametrize("tick", [240, pytest.param(10, marks=pytest.mark.slow)])
def test_two_days_of_a_thousand_models_fit_a_hundred_nodes(tick):
    """Each node has room for four replicas. Popularity falls off as Zipf's law says, and follows the day."""
    rng = np.random.default_rng(0)
    bounds = Bounds(min_replicas=0, max_replicas=64, capacity=16, idle_seconds=600)
    times = np.arange(0, 2 * DAY, tick)
    total_replicas = np.zeros(len(times), int)
    total_demand = 0
    unmet_demand = 0
    for rank in range(1, 1001):
        daily = 1 - np.cos(2 * math.pi * times / DAY + rng.normal(0, 0.5))
        # A rare model gets as many requests in a day, whatever the tick.
        share = 1 if rank <= 30 else tick / 240
        demands = rng.poisson(300 * rank**-1.6 * daily * share)
        counts = np.array(simulate(bounds, demands.tolist(), tick, replicas=0))
        assert counts[demands > 0].min(initial=1) >= 1
        for (previous_at, _), (at, step) in itertools.pairwise(changes(counts.tolist())):
            assert step > 0 or (at - previous_at) * tick >= bounds.idle_seconds
        total_replicas += counts
        total_demand += demands.sum()
        unmet_demand += np.maximum(0, demands - counts * bounds.capacity).sum()
    assert total_replicas.max() <= 100 * 4
    assert total_replicas.min() < total_replicas.max() / 3
    assert unmet_demand < 0.01 * total_demand


@pytest.mark.parametrize(
    ("present", "given", "expected"),
    [
        ((1, None, 4), {"min_replicas": 0}, (1, 0, 4)),
        ((3, None, None), {"min_replicas": 0}, (3, 0, None)),
        ((3, None, None), {"max_replicas": 2}, (2, None, 2)),
        ((3, None, None), {"min_replicas": 5}, (5, 5, None)),
        ((0, None, None), {"min_replicas": 0}, (1, 0, None)),
        ((0, None, None), {"idle_timeout": 5}, (0, None, None)),
        ((1, 0, 4), {"idle_timeout": 5}, (1, 0, 4)),
        ((1, 0, 4), {"replicas": 2}, (2, None, None)),
    ],
)
def test_a_scale_keeps_what_it_is_not_given_unless_it_fixes_the_count(present, given, expected):
    names = ("replicas", "min_replicas", "max_replicas")
    completed = complete_changes(dict(zip(names, present, strict=True)), given)
    assert completed == given | dict(zip(names, expected, strict=True))
