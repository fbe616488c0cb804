"""Rows that do not count, masked classes, non-finite values and empty means, on every path."""

import numpy as np
import pytest

from support import EXTRAS, FLOAT_TYPES, WIDTHS, assert_same_bits, batch, check, soft_targets

pytestmark = [pytest.mark.parametrize("width", WIDTHS)]
each_type = pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
each_softcap = pytest.mark.parametrize("softcap", [None, 5.0])


@each_type
@pytest.mark.parametrize("how", ["ignore_index", "a class as ignore_index", "weight 0"])
def test_uncounted_rows_give_zeros_whatever_they_hold(xent, width, dtype, how):
    logits, labels = batch(6, width, dtype)
    logits[1], logits[2], logits[3, -1] = np.nan, -np.inf, np.inf
    labels[:], dropped = 1, [1, 2, 3]
    weights = np.ones(6)
    options = {"ignore_index": 2 if "class" in how else -100, "sample_weight": weights}
    if how == "weight 0":
        weights[dropped] = 0
    else:
        labels[dropped], weights[1] = options["ignore_index"], np.nan
    got = xent(
        logits, labels, reduction="none", extras=EXTRAS, z_loss=0.1, label_smoothing=0.1, **options
    )
    for values in got.loss, got.grad, got.hessian, got.logsumexp, got.entropy:
        assert (values[dropped] == 0).all()
    assert (got.prediction[dropped] == -1).all()
    kept = [0, 4, 5]
    assert xent(logits, labels, **options).loss == pytest.approx(
        xent(logits[kept], labels[kept]).loss, rel=1e-6
    )


@each_type
@each_softcap
def test_masked_classes_act_as_absent(xent, width, dtype, softcap):
    logits, _ = batch(4, width, dtype)
    logits[:, :-2] = -np.inf
    q = np.zeros((4, width))
    q[:, -2:] = 0.25, 0.75
    for targets, short in (np.full(4, width - 1), np.ones(4, int)), (q, q[:, -2:]):
        got = check(xent, logits, targets, softcap=softcap, extras=["entropy"])
        want = xent(logits[:, -2:], short, softcap=softcap, extras=["entropy"])
        assert (got.grad[:, :-2] == 0).all()
        assert got.loss == pytest.approx(want.loss, rel=1e-6)
        np.testing.assert_allclose(got.entropy, want.entropy, rtol=1e-5)


@each_softcap
@pytest.mark.parametrize("how", ["label", "smoothing", "tiny smoothing", "probability"])
def test_mass_on_a_masked_class_is_an_infinite_loss(xent, width, softcap, how):
    logits, _ = batch(2, width)
    logits[:, :-1] = -np.inf
    targets = {"label": [0, 0], "probability": soft_targets((2, width))}.get(how, [width - 1] * 2)
    smoothing = {"smoothing": 0.1, "tiny smoothing": 1e-60}.get(how, 0)
    loss, grad = check(xent, logits, targets, softcap=softcap, label_smoothing=smoothing)
    assert loss == np.inf
    assert np.isfinite(grad).all()


def test_a_masked_class_of_weight_0_carries_no_mass(xent, width):
    logits, _ = batch(2, width)
    logits[:, 0] = -np.inf
    weight = np.arange(width, dtype=float)
    assert np.isfinite(check(xent, logits, [0, 1], weight=weight, label_smoothing=0.1).loss)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_masking_with_the_lowest_finite_value(xent, width, dtype):
    logits, _ = batch(3, width, dtype)
    logits[:, :-1] = logits[2] = np.finfo(dtype).min
    logits[2, :-2] = -np.inf
    logits[:2, -1] = 0
    got = check(xent, logits[:2], [width - 1] * 2, label_smoothing=0.1, reduction="none")
    assert np.isfinite(got.loss).all()
    assert xent(logits[2], width - 1).loss == pytest.approx(np.log(2))


@each_type
@each_softcap
@pytest.mark.parametrize("soft", [False, True])
def test_undefined_rows_are_nan_and_stay_in_their_row(xent, width, dtype, softcap, soft):
    clean, labels = batch(9, width, dtype)
    targets = soft_targets(clean.shape) if soft else labels
    logits = clean.copy()
    logits[1, 0], logits[2, -1], logits[3, width // 2], logits[4] = np.nan, -np.nan, np.inf, -np.inf
    logits[5], logits[6] = -np.inf, np.nan
    logits[5, 0] = np.nan
    for extras in (), EXTRAS[:3]:
        options = {"reduction": "none", "softcap": softcap, "extras": extras}
        got, want = check(xent, logits, targets, **options), xent(clean, targets, **options)
        assert np.isnan(got.loss[1:7]).all()
        assert np.isnan(got.grad[1:7].astype(float)).all()
        assert_same_bits(got.grad[[0, 7, 8]], want.grad[[0, 7, 8]])
    assert np.isnan(check(xent, logits, targets, softcap=softcap).loss)


@pytest.mark.parametrize(
    "how", ["ignored", "row weights", "class weights", "cancelling", "normalizer"]
)
def test_a_zero_denominator_gives_nan_and_a_zero_gradient(xent, width, how):
    logits, _ = batch(2, width)
    logits[0, 0] = np.nan
    options = {
        "ignored": {"ignore_index": 1},
        "row weights": {"sample_weight": [0, 0]},
        "class weights": {"weight": np.arange(width) != 1, "label_smoothing": 0.1},
        "cancelling": {"sample_weight": [1, -1]},
        "normalizer": {"normalizer": 0},
    }[how]
    got = xent(logits, [1, 1], extras=["hessian"], out=np.ones_like(logits), **options)
    assert np.isnan(got.loss)
    assert (got.grad == 0).all()
    assert (got.hessian == 0).all()


@pytest.mark.parametrize("shape", [(0,), (0, 4), (3, 0)])
def test_no_rows(xent, width, shape):
    logits, labels = np.zeros((*shape, width), np.float32), np.zeros(shape, int)
    loss, grad = xent(logits, labels)
    assert np.isnan(loss)
    assert grad.shape == logits.shape
    assert xent(logits, labels, reduction="sum").loss == 0
    assert xent(logits, logits, normalizer=3).loss == 0
    assert xent(logits, labels, reduction="none", extras=EXTRAS).entropy.shape == shape


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("temperature", [1.0, 0.3])
def test_a_large_common_offset_cancels_exactly(xent, width, dtype, temperature):
    logits = np.array([[3e8], [-3e30], [np.finfo(dtype).max]], dtype).repeat(width, 1)
    got = xent(logits, [0, 1, 2], reduction="none", temperature=temperature, label_smoothing=0.1)
    np.testing.assert_allclose(got.loss, np.log(width), rtol=1e-6)


@pytest.mark.parametrize("one_hot", [False, True])
def test_confident_rows_and_ties_at_any_position(xent, width, one_hot):
    labels = np.linspace(0, width - 1, 8).astype(int)
    logits = np.zeros((8, width), np.float32)
    logits[np.arange(8), labels] = 40
    logits[-1, 0] = 40
    targets = (labels[:, None] == np.arange(width)) if one_hot else labels
    got = xent(logits, targets, reduction="none", extras=["prediction"])
    rest = (width - 1) * np.exp(-40)
    np.testing.assert_allclose(got.loss, [rest] * 7 + [np.log(2)], rtol=1e-5)
    np.testing.assert_allclose(got.grad[np.arange(8), labels], [-rest] * 7 + [-0.5], rtol=1e-5)
    assert list(got.prediction) == [*labels[:7], 0]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["weight", "sample_weight", "targets"])
def test_non_finite_weights_and_probabilities_propagate(xent, width, value, where):
    logits, _ = batch(2, width)
    given = {
        "weight": np.ones(width),
        "sample_weight": np.ones(2),
        "targets": soft_targets((2, width)),
    }
    given[where].flat[0] = value
    got = xent(logits, reduction="none", **given)
    assert not np.isfinite(got.loss[0])
    assert not np.isfinite(got.grad[0]).all()
    assert np.isfinite(got.grad[1]).all() == (where != "weight")


def test_prediction_tells_apart_logits_that_the_softcap_merges(xent, width):
    logits = np.full((1, width), 500, np.float32)
    logits[0, -2] = 501
    assert xent(logits, [0], softcap=2.0, extras=["prediction"]).prediction[0] == width - 2


def test_a_row_whose_label_has_the_weight_0_still_counts(xent, width):
    logits = batch(3, width)[0]
    logits[1, 0], logits[2, 1] = -np.inf, np.nan
    got = xent(logits, [0, 0, 0], weight=np.arange(width), reduction="none")
    np.testing.assert_array_equal(got.loss, [0, 0, np.nan])
    np.testing.assert_array_equal(got.grad, np.repeat([[0], [0], [np.nan]], width, 1))


@pytest.mark.parametrize("order", "CF")
def test_a_row_weight_near_the_largest_float32(xent, width, order):
    logits, labels = batch(3, width)
    logits[1, labels[1]] = 25
    options = {"sample_weight": [1, 1e38, 0], "reduction": "none"}
    check(xent, logits.copy(order), labels, **options)
