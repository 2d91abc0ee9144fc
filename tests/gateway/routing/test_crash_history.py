"""When an output is quarantined after its worker has crashed, and when it is given up."""

from quantmesh_gateway.routing.crash_history import CrashHistory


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
    history = CrashHistory()
    assert not attempt_that_crashes(history, runs=True)
    assert attempt_that_crashes(history, runs=True, has_step_to_itself=True, gets_token=True)
    assert not attempt_that_crashes(history)


def test_an_output_that_is_never_reported_is_quarantined_after_three_crashes():
    history = CrashHistory()
    assert [attempt_that_crashes(history) for _ in range(5)] == [False, False, False, True, True]
    assert history.may_retry


def test_only_two_crashes_in_its_own_steps_with_no_token_between_end_an_output():
    history = CrashHistory()
    attempt_that_crashes(history, runs=True, has_step_to_itself=True)
    attempt_that_crashes(history, gets_token=True)
    attempt_that_crashes(history, runs=True, has_step_to_itself=True)
    attempt_that_crashes(history)
    attempt_that_crashes(history, runs=True)
    assert history.may_retry
    attempt_that_crashes(history, runs=True, has_step_to_itself=True)
    assert not history.may_retry
