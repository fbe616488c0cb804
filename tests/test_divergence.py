"""Divergences, against worked values and mpmath."""

import functools

import numpy as np
import pytest

import fused_xent
from exact import exact_divergence
from random_problems import scatter, seeded
from support import (
    FLOAT_TYPES,
    WIDTHS,
    assert_rows_close,
    assert_same_bits,
    assert_values_close,
    batch,
    bounds,
    loss_type,
)

LOWEST = float(np.finfo(np.float32).min)
each_form = pytest.mark.parametrize("beta", [0, 1, 0.3])


@pytest.fixture
def diverge(backend):
    return functools.partial(fused_xent.fused_softmax_divergence, backend=backend)


@pytest.mark.parametrize(
    ("student", "teacher", "options", "loss", "grad"),
    [
        ([0, 1, 2], [2, 0, 0], {}, 1.4225123, [-0.69695547, 0.13822149, 0.55873398]),
        ([0, 1, 2], [2, 0, 0], {"beta": 1}, 1.227088, [-0.30566723, -0.096704268, 0.4023715]),
        ([0, 1, 2], [2, 0, 0], {"beta": 0.1}, 0.1175611, [-0.048153326, 0.008185774, 0.039967552]),
        (
            [0, 1, 2],
            [2, 0, 0],
            {"temperature": 2},
            0.38702951,
            [-0.19489658, 0.047627164, 0.14726942],
        ),
        ([0, 2**-10], [0, 0], {}, 1.1920928e-7, [-0.00024414061, 0.00024414061]),
        ([0, 0.1, 0.2], [-1e9] * 3, {}, 0.003330560, [-0.03272373, -0.00110834, 0.03383207]),
        (
            [1, 0, -1e9],
            [0, 1, LOWEST],
            {"beta": 1, "temperature": 0.7},
            0.87622466,
            [0.63652334, -0.63652334, 0],
        ),
        ([0, LOWEST], [0, 0], {"temperature": 0.7}, -LOWEST / 1.4, [1 / 1.4, -1 / 1.4]),
        ([0, -np.inf], [0, -900], {}, np.inf, [0, 0]),
        ([0, -900], [0, -np.inf], {"beta": 1}, np.inf, [np.nan, np.nan]),
        ([0, -np.inf], [-np.inf, 0], {"beta": 0.5}, np.log(2), [0, 0]),
    ],
)
def test_worked_values(diverge, student, teacher, options, loss, grad):
    got = diverge(np.float32(student), np.float32(teacher), **options)
    assert_values_close(got.loss, loss, 1e-6)
    assert_rows_close(got.grad, np.array(grad), 1e-6, 1e-36)


def random_pair(rng, rows, classes):
    """A teacher, and a student from equal to far from it."""
    dtype, shape = FLOAT_TYPES[rng.choice([0, 1, 2, 2, 2, 3, 3])], (rows, classes)
    teacher = rng.normal(rng.choice([0, -50]), rng.choice([0.1, 3, 15]), shape)
    teacher[:, 0] += rng.choice([0, 0, 30], rows)
    gap = 10.0 ** rng.integers(-12 if dtype == np.float64 else -5, 2, (rows, 1))
    moved = rng.random(shape) < rng.choice([0, 0.2, 1, 1], (rows, 1))
    student = teacher + rng.choice([0, 0, 7]) + gap * rng.standard_normal(shape) * moved
    for sides in [student, teacher], [student], [teacher]:
        masked = rng.random(shape) < rng.choice([0, 0, 0, 0.2])
        for side in sides:
            side[masked] = -np.inf
    if rng.random() < 0.1:
        (student, teacher)[rng.integers(2)][0, -1] = rng.choice([np.nan, np.inf])
    other = dtype if rng.random() < 0.7 else FLOAT_TYPES[rng.integers(4)]
    return scatter(rng, student.astype(dtype)), scatter(rng, teacher.astype(other))


@functools.cache
def random_problem(seed):
    rng = np.random.default_rng(seed)
    student, teacher = random_pair(rng, 3, int(rng.integers(1, rng.choice([4, 12, 12, 130]))))
    options = {
        "beta": rng.choice([0, 0, 1, 1, 0.5, 0.1, 0.999, 1e-12]),
        "temperature": rng.choice([1, 1, 0.7, 4]),
    }
    want = [exact_divergence(*rows, **options) for rows in zip(student, teacher, strict=True)]
    return student, teacher, options, *map(np.array, zip(*want, strict=True))


def check_random_problem(diverge, seed):
    with seeded(seed):
        student, teacher, options, loss, grad, sizes = random_problem(seed)
        got = diverge(student, teacher, reduction="none", **options)
        relative, flushed = bounds(student.dtype)
        flushed *= 1000 * student.shape[1]  # A term is a probability times a log ratio.
        assert (got.loss.dtype, got.grad.dtype) == (loss_type(student.dtype), student.dtype)
        assert not (got.loss < 0).any()
        assert_values_close(got.loss, loss, relative, flushed)
        assert_rows_close(got.grad, grad, relative, flushed + relative * sizes)


def test_random_problems_from_equal_to_far_apart(diverge):
    for seed in range(200):
        check_random_problem(diverge, seed)


@functools.cache
def rows_with_a_moved_tail(beta, dtype):
    """Two top classes, and a tail of any mass that the other side moves by any distance."""
    rng, rows = np.random.default_rng(0), []
    for depth in 0, 8, 40, 95:
        for move in -1000, -25, -6, -0.69, 0.01, 0.71, 6, 30, 60, 100:
            base = np.r_[0, -0.3, rng.normal(-depth, 0.3, 99)].astype("float32")
            rows.append((base + np.r_[1e-3, 0, [move] * 99].astype("float32"), base))
    other, base = np.array(rows, dtype).transpose(1, 0, 2)
    student, teacher = (base, other) if beta else (other, base)
    want = [exact_divergence(*pair, beta=beta) for pair in zip(student, teacher, strict=True)]
    return student, teacher, *map(np.array, zip(*want, strict=True))


@pytest.mark.parametrize(
    ("beta", "dtype"), [(0, "float32"), (1, "float32"), (0.5, "float32"), (0.9, "float64")]
)
def test_wide_rows_on_both_sides_of_the_short_way(diverge, beta, dtype):
    student, teacher, loss, grad, sizes = rows_with_a_moved_tail(beta, dtype)
    got = diverge(student, teacher, beta=beta, reduction="none")
    relative, flushed = bounds(student.dtype)
    assert_values_close(got.loss, loss, relative, 1e5 * flushed)
    assert_rows_close(got.grad, grad, relative, 1e5 * flushed + relative * sizes)


@each_form
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_equal_logits_give_exact_zeros(diverge, width, dtype, beta):
    logits = batch(5, width, dtype)[0]
    logits[0, 1:], logits[1, 0] = -np.inf, 70
    loss, grad = diverge(logits, logits, beta=beta, temperature=0.7, softcap=9, teacher_softcap=9)
    assert loss == 0
    assert not grad.any()


@each_form
@pytest.mark.parametrize("width", [*WIDTHS, 70_001])
@pytest.mark.parametrize("gap", [1e-3, 3])
def test_any_width_and_layout_in_place(diverge, width, gap, beta):
    teacher = batch(3, width)[0]
    student = teacher + 16 + batch(3, width, spread=gap, seed=1)[0]
    options = {"beta": beta, "sample_weight": [2, 0, 0.5], "grad_scale": 3}
    want = fused_xent.fused_softmax_divergence(
        student.astype(float), teacher, **options, backend="numpy"
    )
    student[1] = np.nan
    for logits, other, axis in (student.copy(), teacher, -1), (student.T.copy(), teacher.T, 0):
        loss, grad = diverge(logits, other, axis=axis, out=logits, **options)
        assert grad is logits
        assert_values_close(loss, want.loss, 1e-5)
        assert_rows_close(np.moveaxis(grad, axis, -1), want.grad, 1e-5)


@each_form
@pytest.mark.parametrize("caps", [(4, None), (None, 2), (4, 2)], ids=str)
def test_each_side_has_its_own_softcap(diverge, beta, caps):
    student, teacher = (batch(1, 9, "float64", seed=seed)[0][0] for seed in (0, 1))
    student[0] = teacher[0] = -np.inf
    options = {"beta": beta, "temperature": 0.7, "softcap": caps[0], "teacher_softcap": caps[1]}
    got = diverge(student, teacher, **options)
    loss, grad, _ = exact_divergence(student, teacher, **options)
    assert_values_close(got.loss, loss, 1e-13)
    assert_rows_close(got.grad, grad, 1e-13)


def test_reductions_and_masks(diverge):
    student, teacher, mask = np.float32([[0, 1]] * 4), np.float32([[1, 0]] * 4), np.arange(4) < 1
    loss, grad = diverge(student, teacher, sample_weight=mask)
    assert loss == pytest.approx(0.46211716)
    assert not grad[1:].any()
    assert diverge(student, teacher, reduction="sum").loss == pytest.approx(4 * loss)
    assert diverge(student, teacher, normalizer=8).loss == pytest.approx(loss / 2)
    for nothing in {"sample_weight": 0 * mask}, {"normalizer": 0}:
        loss, grad = diverge(student, teacher, **nothing)
        assert np.isnan(loss)
        assert not grad.any()
    assert np.isnan(diverge(student[:0], teacher[:0]).loss)


def test_bad_arguments(diverge):
    x = np.zeros((2, 3))
    for changes, message in [
        ({"teacher_logits": x[:1]}, "student's shape"),
        ({"beta": 1.5}, "beta must be from 0 to 1"),
        ({"teacher_softcap": 0}, "teacher_softcap must be"),
        ({"sample_weight": [1, 1, 1]}, "sample_weight must have shape"),
        ({"out": x[:1]}, "out must have the logits' shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            diverge(**{"logits": x, "teacher_logits": x + 1} | changes)


@pytest.mark.parametrize("shape", [(40_000, 5), (300, 1000), (5, 70_001)], ids=str)
def test_bits_depend_neither_on_the_threads_nor_on_the_gradient(backend, shape):
    student, teacher = (batch(*shape, seed=seed)[0] for seed in (0, 1))
    results = []
    for threads in 1, 3:
        fused_xent.set_num_threads(threads)
        results.append(
            fused_xent.fused_softmax_divergence(student, teacher, beta=0.5, backend=backend)
        )
    assert_same_bits(results[0].grad, results[1].grad)
    assert (
        results[0].loss
        == results[1].loss
        == fused_xent.divergence(student, teacher, beta=0.5, backend=backend)
    )
