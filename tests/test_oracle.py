"""The comparisons in support.py must refuse what is wrong, whatever stands beside it."""

import numpy as np
import pytest

import fused_xent
from random_problems import check_seed
from support import assert_matches_reference, assert_rows_close, assert_values_close, batch

each_comparison = pytest.mark.parametrize("compare", [assert_values_close, assert_rows_close])


@each_comparison
@pytest.mark.parametrize("size", [np.nan, np.inf])
def test_a_bound_must_be_finite(compare, size):
    ones = np.ones((2, 2))
    for relative, allowance in (size, 0), (0, size), (0, np.array([0, size])):
        with pytest.raises(AssertionError, match="not finite"):
            compare(ones, ones, relative, allowance)


@each_comparison
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_specials_are_compared_by_position_and_hide_nothing(compare, special):
    want = np.array([[special, 1], [2, 3]])
    compare(want.copy(), want, 1e-5)
    other = 0 if np.isnan(special) else -special
    for at, value in ((0, 0), other), ((0, 1), special), ((0, 1), 1.01), ((1, 1), 3.01):
        got = want.copy()
        got[at] = value
        with pytest.raises(AssertionError):
            compare(got, want, 1e-5)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"z_loss": 0.1}], ids=str)
@pytest.mark.parametrize("field", ["loss", "grad"])
def test_a_wrong_row_beside_a_nan_row_fails(field, options):
    (logits, labels), options = batch(3, 5, spread=1), options | {"reduction": "none"}
    logits[0, 0] = np.nan
    result = fused_xent.fused_softmax_xent(logits, labels, **options)
    assert_matches_reference(result, logits, labels, **options)
    getattr(result, field)[2] *= 1.001
    with pytest.raises(AssertionError):
        assert_matches_reference(result, logits, labels, **options)


def test_a_wrong_gradient_fails_in_every_random_problem():
    spoiled = []

    def wrong(*arguments, **options):
        result = fused_xent.fused_softmax_xent(*arguments, **options)
        finite = np.argwhere(np.isfinite(result.grad))
        spoiled.append(len(finite) > 0)
        if spoiled[-1]:
            result.grad[tuple(finite[-1])] += 1 + abs(result.grad[tuple(finite[-1])])
        return result

    for seed in range(300):
        try:
            check_seed(wrong, seed)
        except AssertionError:
            assert spoiled[-1]
        else:
            assert not spoiled[-1], f"seed {seed}"
    assert sum(spoiled) > 200
