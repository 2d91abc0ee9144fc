"""When an output is quarantined after its worker has crashed, and when it is given up."""

import pytest

from quantmesh_gateway.routing import crash_history
from quantmesh_gateway.routing.crash_history import CrashHistory, RecentLosses


def attempt_that_crashes(history, *, runs=False, has_step_to_itself=False, gets_token=False):
    """Plays one attempt, and tells whether it was submitted in quarantine."""
    is_quarantined = history.begin_attempt()
    if runs:
        history.note_running(has_step_to_itself)
    if gets_token:
        history.note_token()
    history.note_crash()
    return is_quarantined


def test_an_output_that_was_running_is_quarantined_until_its_next_token():
    history = CrashHistory(RecentLosses())
    assert not attempt_that_crashes(history, runs=True)
    assert attempt_that_crashes(history, runs=True, has_step_to_itself=True, gets_token=True)
    assert not attempt_that_crashes(history)


def test_an_output_that_is_never_reported_is_quarantined_after_three_crashes():
    history = CrashHistory(RecentLosses())
    assert [attempt_that_crashes(history) for _ in range(5)] == [False, False, False, True, True]
    assert history.may_retry


def test_only_two_crashes_in_its_own_steps_with_no_token_between_end_an_output():
    history = CrashHistory(RecentLosses())
    attempt_that_crashes(history, runs=True, has_step_to_itself=True)
    attempt_that_crashes(history, gets_token=True)
    attempt_that_crashes(history, runs=True, has_step_to_itself=True)
    attempt_that_crashes(history)
    attempt_that_crashes(history, runs=True)
    assert history.may_retry
    attempt_that_crashes(history, runs=True, has_step_to_itself=True)
    assert not history.may_retry


@pytest.mark.parametrize(("earlier_losses", "tries"), [(0, 2), (3, 5), (100, 8)])
def test_losses_that_an_output_had_no_part_in_give_it_more_tries(earlier_losses, tries):
    losses = RecentLosses()
    for _ in range(earlier_losses):
        losses.note()
    history = CrashHistory(losses)
    for _ in range(tries):
        assert history.may_retry
        attempt_that_crashes(history, runs=True, has_step_to_itself=True)
        losses.note()
    assert not history.may_retry


def test_old_losses_are_forgotten(monkeypatch):
    losses = RecentLosses()
    losses.note()
    assert losses.count() == 1
    monkeypatch.setattr(crash_history, "_RECENT_SECONDS", -1)
    assert losses.count() == 0
