"""Chooses which cases of a parametrized test run by default."""

import pytest


def slow_except(cases, *defaults):
    """Gives the cases as parameters, of which all but `defaults` run only with `-m slow`."""
    cases = list(cases)
    assert all(default in cases for default in defaults), "a default is not among the cases"
    parameters = []
    for case in cases:
        values = case if isinstance(case, tuple) else (case,)
        parameters.append(pytest.param(*values, marks=() if case in defaults else pytest.mark.slow))
    return parameters
