"""The accuracy table, against mpmath and closed forms."""

import math

import mpmath
import numpy as np
import pytest

import fused_xent
from exact import exact_row
from support import (
    BFLOAT16,
    FLOAT_TYPES,
    WIDTHS,
    assert_rows_close,
    assert_same_bits,
    assert_values_close,
    batch,
    bounds,
    check,
    soft_targets,
)


def hard_rows(classes, dtype, temperature):
    """Easy, spread out, far from 0, and ever more confident, up to the type's limit."""
    rng = np.random.default_rng(classes)
    limit = 700 if dtype == np.float64 else 80
    rows = [
        rng.normal(offset, spread, classes)
        for offset, spread in [(0, 1), (0, 12), (-120, 4), (40, 1e-3)]
    ]
    labels = list(rng.integers(classes, size=4))
    for lead in 0.1, 0.2, 0.5, 0.9, 1:
        labels.append(rng.integers(classes))
        rows.append(rng.uniform(-limit * lead, 0.7 - limit * lead, classes))
        rows[-1][labels[-1]] = rng.uniform(0, 0.3)
    return (np.array(rows) * temperature).astype(dtype), np.array(labels)


@pytest.fixture(scope="module", params=[2, 70], ids="{}classes".format)
def classes(request):
    return request.param


_exact = {}


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7},
        {"temperature": 13.0},
        {"label_smoothing": 1e-9},
        {"label_smoothing": 0.1},
        {"weight": True},
    ],
    ids=str,
)
def test_every_row_is_relatively_exact(xent, classes, dtype, one_hot, options):
    key = classes, dtype, str(options)
    logits, labels = hard_rows(classes, dtype, options.get("temperature", 1))
    if "weight" in options:
        options = {"weight": np.linspace(0.1, 7, classes)}
    q = np.eye(classes)[labels]
    if key not in _exact:
        _exact[key] = [exact_row(*row, **options) for row in zip(logits, q, strict=True)]
    want = {name: np.array([row[name] for row in _exact[key]]) for name in _exact[key][0]}
    got = xent(
        logits, q if one_hot else labels, reduction="none", extras=("entropy", "hessian"), **options
    )
    relative, flushed = bounds(dtype)
    assert_values_close(got.loss, want["loss"], relative, classes * flushed)
    assert_values_close(got.entropy, want["entropy"], relative, classes * flushed)
    assert_rows_close(got.grad, want["grad"], relative, classes * flushed)
    assert_rows_close(got.hessian, want["hessian"], relative, classes * flushed)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("softcap", [None, 4.0])
def test_all_options_together(xent, classes, dtype, softcap):
    logits, _ = batch(3, classes, dtype)
    q = 1.5 * soft_targets(logits.shape)
    options = {
        "weight": np.linspace(0.5, 2, classes),
        "label_smoothing": 0.2,
        "temperature": 1.7,
        "softcap": softcap,
        "z_loss": 0.01,
    }
    got = xent(logits, q, reduction="none", extras=() if softcap else ("hessian",), **options)
    for row in range(3):
        want = exact_row(logits[row], q[row], **options)
        assert_values_close(got.loss[row], want["loss"], bounds(dtype)[0])
        assert_rows_close(got.grad[row], want["grad"], bounds(dtype)[0])
        if not softcap:
            assert_rows_close(got.hessian[row], want["hessian"], bounds(dtype)[0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_softcap_is_within_4_ulp_and_its_slope_survives_saturation(xent, dtype):
    cap = 30.0
    x = np.concatenate([np.geomspace(1e-20, 1200, 150), np.linspace(0.1, 90, 150)]).astype(dtype)
    x[::2] *= -1
    # With one class, the logsumexp is z, and the gradient of z_loss * z^2 is 2 z_loss z slope.
    got = xent(
        x[:, None],
        np.zeros(len(x), int),
        softcap=cap,
        z_loss=0.5,
        reduction="none",
        extras=["logsumexp"],
    )
    z = np.array([cap * mpmath.tanh(mpmath.mpf(float(v)) / cap) for v in x])
    slope = np.array([mpmath.sech(mpmath.mpf(float(v)) / cap) ** 2 for v in x])
    assert (abs(got.logsumexp.astype(float) - z) <= 4 * np.spacing(abs(got.logsumexp))).all()
    assert_values_close(got.grad[:, 0], z * slope, bounds(x.dtype)[0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("rows", "classes", "order"), [(1, 2**24, "C"), (256, 2**15, "F")])
def test_long_sums_of_equal_terms_do_not_drift(xent, dtype, rows, classes, order):
    logits = np.full((rows, classes), -0.3, dtype, order)
    logits[:, 5] = 0
    loss, grad = xent(logits, np.full(rows, 5), reduction="none")
    rest = (classes - 1) * math.exp(logits[0, 0])
    relative, _ = bounds(logits.dtype)
    assert_values_close(loss, np.full(rows, math.log1p(rest)), relative)
    assert_values_close(grad[:, 0], np.full(rows, rest / (classes - 1) / (1 + rest)), relative)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_mean_of_many_equal_rows_does_not_drift(xent, dtype):
    rows = 2_000_003
    logits = np.broadcast_to(np.array([0.1, 0.0], dtype), (rows, 2))
    loss, grad = xent(logits, np.zeros(rows, int), sample_weight=np.full(rows, 0.1))
    relative, _ = bounds(logits.dtype)
    assert_values_close(loss, math.log1p(math.exp(-logits[0, 0])), relative)
    assert_values_close(grad[-1, 1], 1 / (1 + math.exp(logits[0, 0])) / rows, relative)


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)
def test_every_half_value_is_read_exactly(xent, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    got = xent(values[:, None], np.zeros(2**16, int), extras=["logsumexp"]).logsumexp
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float32)
        want = np.where(np.isfinite(wide), wide, np.nan)
    assert_values_close(got, want, 0, np.finfo(np.float32).tiny)


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)
def test_half_gradients_round_once_to_nearest_even(xent, dtype):
    """Every half value, each midpoint between two and its neighbours, subnormals and overflow."""
    values = np.arange(128, 0x7F80 if dtype == BFLOAT16 else 0x7C00, dtype=np.uint16).view(dtype)
    values = np.append(
        values[values.astype(float) < 1e38].astype(np.float32), np.float32([0, 65536, 2**-24])
    )
    values.sort()
    middle = ((values[1:].astype(float) + values[:-1]) / 2).astype(np.float32)[2:]
    wanted = np.concatenate(
        [
            values[values > 1e-37],
            np.float32([2**-25, 3 * 2**-25, 1e5]),
            middle,
            np.nextafter(middle, 0),
            np.nextafter(middle, np.inf),
        ]
    )
    logits = np.zeros((len(wanted), 2), dtype)
    _, grad = xent(
        logits, np.zeros(len(wanted), int), sample_weight=2 * wanted.astype(float), reduction="none"
    )
    with np.errstate(over="ignore"):
        assert_same_bits(grad, np.stack([-wanted, wanted], 1).astype(dtype))


@pytest.mark.parametrize("width", WIDTHS)
def test_grad_scale_comes_before_the_rounding(xent, width):
    logits = np.full((2, width), -22, np.float16)
    logits[:, 1] = 0
    scaled = check(xent, logits, [1, 1], grad_scale=65536.0)
    assert (scaled.grad != 0).all()
    assert scaled.loss == xent(logits, [1, 1]).loss


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-30},
        {"temperature": 1e30},
        {"softcap": 1e-20},
        {"weight": 1e-50},
        {"weight": 1e50},
        {"sample_weight": 1e-60},
        {"sample_weight": 1e60},
        {"normalizer": 1e45, "grad_scale": 1e45, "weight": 1e30},
    ],
    ids=str,
)
def test_options_beyond_the_range_of_float32(xent, width, dtype, options):
    logits, labels = batch(5, width, dtype)
    sizes = {"weight": width, "sample_weight": 5}
    check(
        xent,
        logits,
        labels,
        **{k: np.full(sizes[k], v) if k in sizes else v for k, v in options.items()},
    )


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_smoothing_with_one_class_weight_far_above_the_rest(xent, width, dtype):
    logits, weight = np.zeros((1, width), dtype), np.full(width, 1e-8)
    logits[0, 1], weight[1] = 20, 1
    others, rest = (width - 1) * 1e-8 * 0.1 / width, (width - 1) * math.exp(-20)
    want = (others - (0.9 + 0.1 / width) * rest) / (1 + rest)
    got = xent(logits, [1], weight=weight, label_smoothing=0.1).grad[0, 1]
    assert_values_close(got, want, bounds(logits.dtype)[0])


@pytest.mark.parametrize("width", WIDTHS)
def test_the_size_of_the_class_weights_cancels_in_a_mean(xent, width):
    logits = np.full((2, width), np.finfo(np.float32).min)
    logits[:, :2] = 0, -80
    for size, smoothing, labels in (30, 0.1, [0, 0]), (2, 0, [2, 0]), (1e-4, 0, [0, 0]):
        got = xent(logits, labels, weight=np.full(width, size), label_smoothing=smoothing)
        want = xent(logits, labels, label_smoothing=smoothing)
        assert_values_close(got.loss, want.loss, 1e-5)
        assert_rows_close(got.grad, want.grad, 1e-5)


def test_the_temperature_leaves_the_bound_to_the_subtraction(backend):
    """Rounding x - max may use half of the bound, so with an exact one little may be used."""
    for temperature in np.linspace(0.35, 2.95, 27):
        logits = np.float32([0, -80 * temperature])
        got = fused_xent.cross_entropy(logits, 0, temperature=temperature, backend=backend)
        assert_values_close(got, math.exp(float(logits[1]) / temperature), 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_huge_softcap_changes_nothing(xent, dtype):
    logits, labels = batch(5, 40, dtype)
    capped, plain = xent(logits, labels, softcap=1e300), xent(logits, labels)
    assert_rows_close(capped.grad, plain.grad, bounds(logits.dtype)[0])


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_derivatives_match_finite_differences(backend, soft, softcap, reduction):
    logits, labels = batch(3, 5, "float64", spread=1.5)
    labels[1] = -100
    targets = 1.3 * soft_targets(logits.shape) if soft else labels
    options = {
        "weight": [1, -0.5, 2, 0.3, 1.5],
        "sample_weight": [0.5, 1, 2],
        "label_smoothing": 0.1,
        "temperature": 0.8,
        "softcap": softcap,
        "z_loss": 0.05,
        "reduction": reduction,
        "backend": backend,
    }
    got = fused_xent.fused_softmax_xent(
        logits, targets, extras=() if softcap else ["hessian"], **options
    )
    for index in np.ndindex(logits.shape):
        step = np.zeros_like(logits)
        step[index] = 1e-5
        up, down = (
            fused_xent.fused_softmax_xent(logits + d, targets, **options) for d in (step, -step)
        )
        assert got.grad[index] == pytest.approx(np.sum(up.loss - down.loss) / 2e-5, abs=1e-8)
        if not softcap:
            assert got.hessian[index] == pytest.approx(
                (up.grad - down.grad)[index] / 2e-5, abs=1e-8
            )


@pytest.mark.parametrize("width", [3, 131])
def test_a_finite_gradient_on_the_cpu_stays_finite_under_a_huge_scale(xent, width):
    logits = np.r_[30, np.zeros(width - 1)].astype("float32")
    grad = xent(logits, 0, grad_scale=1e39).grad
    assert grad[1] == pytest.approx(1e39 * np.exp(-30), rel=1e-5)
