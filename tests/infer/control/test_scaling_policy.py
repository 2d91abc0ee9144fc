"""The autoscaler's policy, on simulated traffic."""

import itertools
import math

import numpy as np
import pytest

from quantmesh_infer.control.scaling_policy import Bounds, History, decide

DAY = 86_400


def simulate(bounds, demands, tick=1.0, replicas=1):
    """Gives the count after each tick."""
    history, counts = History(0), []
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
    chance, bounds, times = np.random.default_rng(0), Bounds(0, 64, 16, 600), np.arange(0, 2 * DAY, tick)
    total, short, asked = np.zeros(len(times), int), 0, 0
    for rank in range(1, 1001):
        daily = 1 - np.cos(2 * math.pi * times / DAY + chance.normal(0, 0.5))
        share = 1 if rank <= 30 else tick / 240  # a rare model gets as many requests in a day, whatever the tick
        demands = chance.poisson(300 * rank**-1.6 * daily * share)
        counts = np.array(simulate(bounds, demands.tolist(), tick, replicas=0))
        assert counts[demands > 0].min(initial=1) >= 1
        steps = changes(counts)
        assert all((b - a) * tick >= bounds.idle_seconds for (a, _), (b, step) in itertools.pairwise(steps) if step < 0)
        total += counts
        short += np.maximum(0, demands - counts * bounds.capacity).sum()
        asked += demands.sum()
    assert total.max() <= 100 * 4
    assert total.min() < total.max() / 3
    assert short < 0.01 * asked
