"""Rounding with error feedback, against GPTQ's own recurrence in NumPy."""

import numpy as np
import pytest

from quantmesh_kernels.cpu import instruction_sets
from quantmesh_kernels.rounding import Given, Search, round_with_feedback

ROWS = 70
COLUMNS = 200
ENDS = [*range(32, COLUMNS, 32), COLUMNS]
TABLE = np.float32([-16, -10, -6, -2, 1, 4, 8, 13])


@pytest.fixture(scope="module")
def problem():
    """A matrix, the products of its inputs, and their factors."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1000, 40)) @ rng.normal(size=(40, COLUMNS)) + rng.normal(size=(1000, COLUMNS))
    upper = np.linalg.cholesky((inputs.T @ inputs)[::-1, ::-1])[::-1, ::-1]
    roots = upper.diagonal()
    shares = (upper / roots).astype(np.float16)
    factor = shares.astype(np.float64) * roots
    values = rng.normal(size=(ROWS, COLUMNS)).astype(np.float32)
    return values, factor @ factor.T, np.float32(roots**2), shares.T[np.tril_indices(COLUMNS, -1)]


@pytest.mark.parametrize("isa", instruction_sets())
def test_given_scales_give_the_codes_of_gptq(isa, problem):
    values, products, importance, feedback = problem
    left = values.astype(np.float64)
    expected = np.empty(values.shape)
    factor = np.linalg.cholesky(np.linalg.inv(products)).T
    for column in range(COLUMNS):
        expected[:, column] = np.clip(np.rint(left[:, column] / 0.4), -7, 8)
        left[:, column:] -= np.outer(
            (left[:, column] - 0.4 * expected[:, column]) / factor[column, column], factor[column, column:]
        )
    given = Given(np.full_like(values, 0.4), np.full_like(values, 7))
    found = round_with_feedback(values, importance, feedback, ENDS, 4, given, isa)
    assert (found.codes == expected + 7).all(axis=1).mean() > 0.95  # A near tie sends the rest of a row another way.


@pytest.mark.parametrize("in_units", [False, True])
def test_a_search_reports_its_true_loss_and_is_the_same_on_every_processor(problem, in_units):
    values, products, importance, feedback = problem
    units = np.full((ROWS, len(ENDS)), 2**-7, np.float32) if in_units else None
    search = Search(np.float32([-0.05, -0.0625, 0.07, 0.08]), TABLE, units, 31)
    fusing = [name for name in instruction_sets() if name != "portable"] or ["portable"]
    found, *others = (round_with_feedback(values, importance, feedback, ENDS, 3, search, isa) for isa in fusing)
    errors = values - TABLE[found.codes] * np.repeat(found.scales * (2**-7 if in_units else 1), 32, axis=1)[:, :COLUMNS]
    np.testing.assert_allclose(found.losses, np.einsum("ri,ij,rj->r", errors, products, errors), rtol=1e-4)
    assert (
        found.losses.sum()
        < round_with_feedback(
            values, importance, feedback, ENDS, 3, search._replace(ratios=search.ratios[1:2])
        ).losses.sum()
    )
    for other in others:
        np.testing.assert_array_equal(other.codes, found.codes)


@pytest.mark.parametrize("ends", [[], [100], [129, 200], [50, 50, 150, 200]])
def test_pieces_that_do_not_fit_are_refused(problem, ends):
    values, _, importance, feedback = problem
    with pytest.raises(ValueError, match="piece"):
        round_with_feedback(values, importance, feedback, ends, 4, Search(np.float32([0.1])))
