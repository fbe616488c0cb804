"""The focal loss, against worked values and mpmath."""

import numpy as np
import pytest

from exact import exact_row
from fused_xent import cross_entropy, fused_linear_xent
from support import (
    FLOAT_TYPES,
    WIDTHS,
    assert_rows_close,
    assert_same_bits,
    assert_values_close,
    batch,
    bounds,
    check,
)


@pytest.mark.parametrize(
    ("logits", "gamma", "loss", "grad"),
    [
        ([20, 0], 0.5, 9.3576229e-14, [-1.4036434e-13, 1.4036434e-13]),
        ([0, 40], 2, 40, [-1, 1]),
        ([0, 0], 2, np.log(2) / 4, np.array([-1, 1]) * (1 + 2 * np.log(2)) / 8),
        ([900, 0], 0.1, 0, [0, 0]),
        ([0, -np.inf], 0.1, 0, [0, 0]),
        ([-np.inf, 0], 0.5, np.inf, [-1, 1]),
        ([3], 0.5, 0, [0]),
        ([np.nan, 0], 2, np.nan, [np.nan, np.nan]),
    ],
)
def test_worked_values(xent, logits, gamma, loss, grad):
    got = xent(np.float32(logits), 0, focal_gamma=gamma)
    assert_values_close(got.loss, loss, 1e-6)
    assert_values_close(got.grad, grad, 1e-6)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("gamma", [1e-3, 0.3, 1, 2, 3, 5, 40])
def test_every_row_is_relatively_exact_up_to_the_limit_of_the_type(xent, dtype, gamma):
    limit = (700 if dtype == np.float64 else 85) / (1 + gamma)
    leads = np.concatenate([np.linspace(-30, 0, 8), np.linspace(0, limit, 40)])
    logits = np.random.default_rng(0).uniform(-1, 0, (len(leads), 3))
    logits[:, 0] += leads
    logits = logits.astype(dtype)
    got = xent(logits, np.zeros(len(leads), int), focal_gamma=gamma, reduction="none")
    want = [exact_row(row, [1, 0, 0], focal_gamma=gamma) for row in logits]
    relative, flushed = bounds(dtype)
    assert_values_close(got.loss, [row["loss"] for row in want], relative, 3 * flushed)
    assert_rows_close(got.grad, np.array([row["grad"] for row in want]), relative, 3 * flushed)


@pytest.mark.parametrize("width", WIDTHS)
def test_the_class_weights_are_alpha_and_leave_the_denominator_as_it_was(xent, backend, width):
    (logits, labels), alpha = batch(9, width, "float64"), np.linspace(0.2, 3, width)
    plain = cross_entropy(logits, labels, reduction="none", backend=backend)
    want = (alpha[labels] * np.expm1(-plain) ** 2 * plain).sum() / alpha[labels].sum()
    assert_values_close(check(xent, logits, labels, weight=alpha, focal_gamma=2).loss, want, 1e-13)


@pytest.mark.parametrize("gamma", [0.5, 2])
def test_the_gradient_matches_finite_differences(xent, gamma):
    logits, labels = batch(3, 4, "float64", spread=1.5)
    options = {"focal_gamma": gamma, "z_loss": 0.1, "softcap": 3, "temperature": 0.7}
    grad = xent(logits, labels, **options).grad
    for step in 1e-5 * np.eye(12).reshape(12, 3, 4):
        up, down = (xent(logits + d, labels, **options).loss for d in (step, -step))
        assert grad[step != 0] == pytest.approx((up - down) / 2e-5, abs=1e-8)


def test_a_gamma_of_zero_is_the_plain_loss_and_a_tiny_one_is_near_it(xent):
    logits, labels = batch(5, 7)
    plain = xent(logits, labels)
    assert_same_bits(xent(logits, labels, focal_gamma=0).grad, plain.grad)
    assert_rows_close(xent(logits, labels, focal_gamma=5e-324).grad, plain.grad, 1e-6)


def test_what_does_not_go_with_it_is_refused(xent):
    logits, labels = batch(5, 7)
    for changes, cause in [
        ({"label_smoothing": 0.1}, "label_smoothing"),
        ({"targets": np.eye(7)[labels]}, "labels, got probabilities"),
        ({"extras": ["hessian"]}, "hessian"),
        *(({"focal_gamma": bad}, ">= 0") for bad in (-1, np.inf, np.nan)),
    ]:
        with pytest.raises(ValueError, match=f"(?=.*focal_gamma).*{cause}"):
            xent(**{"logits": logits, "targets": labels, "focal_gamma": 2} | changes, out=logits)
    assert_same_bits(logits, batch(5, 7)[0])
    with pytest.raises(ValueError, match="focal_gamma needs targets that are labels"):
        fused_linear_xent(logits, np.eye(7), np.eye(7)[labels], focal_gamma=2)


def test_a_label_just_out_of_reach_keeps_its_odds(xent):
    logits = np.array([0, 37.01])
    want = exact_row(logits, [1, 0], focal_gamma=100)["grad"]
    assert_rows_close(xent(logits, 0, focal_gamma=100).grad, np.array(want), 1e-13)
