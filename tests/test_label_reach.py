"""The C++ kernels measure a row from its label, or from its maximum if that is out of reach."""

import numpy as np
import pytest

import fused_xent
from support import BFLOAT16, ENGINES, assert_same_bits, batch, check

pytestmark = pytest.mark.parametrize("backend", ENGINES[1:], indirect=True)

# The reach is 37. From 36 on, the total no longer proves it, and exp overflows a float from 89.
DEPTHS = [-60, -20, 0, 20, 35, 36.5, 36.99, 37, 37.01, 40, 90, 200, 800, 1e4, 1e30, np.inf]
# Lanes, a band, one row, and blocks.
WIDTHS = [2, 10, 37, 300, 33_001]
OPTIONS = {
    "plain": {},
    "cold": {"temperature": 0.125},
    "softcap": {"softcap": 30.0},
    "smoothing": {"label_smoothing": 0.1},
    "most smoothing": {"label_smoothing": 0.79},
    "only smoothing": {"label_smoothing": 1.0},
    "z-loss": {"z_loss": 0.05},
    "focal": {"focal_gamma": 2.0},
    "tiny scale": {"grad_scale": 1e-9, "sample_weight": np.full(len(DEPTHS), 1e-22)},
}


def sunk(classes, dtype="float32", temperature=1, depths=DEPTHS):
    """Each row's label lies at one of the depths below the largest other logit."""
    logits, labels = batch(len(depths), classes, "float64")
    rows = np.arange(len(depths))
    logits[rows, labels] = -np.inf
    logits -= logits.max(1, keepdims=True)
    logits[rows, labels] = -np.array(depths)
    return (logits * temperature).astype(dtype), labels


@pytest.mark.parametrize("classes", WIDTHS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_labels_at_every_depth(xent, classes, dtype, options):
    check(xent, *sunk(classes, dtype, options.get("temperature", 1)), reduction="none", **options)


@pytest.mark.parametrize("classes", [10, 300])
@pytest.mark.parametrize("option", [{"z_loss": 1e-4}, {"label_smoothing": 0.1}], ids=str)
def test_a_label_without_weight_does_not_blur_the_other_terms(xent, classes, option):
    """The logsumexp is near 0, and 30 above the label. The weight is that of all labels."""
    logits, labels = batch(64, classes, spread=0.01)
    logits[:, 1:] -= 30
    weight = np.where(np.arange(classes), 0.0, 1)
    options = {"weight": weight, "reduction": "none", **option}
    got = xent(logits, np.maximum(labels, 1), **options)
    want = xent(logits.astype(float), np.maximum(labels, 1), **options)
    np.testing.assert_allclose(got.loss, want.loss, 1e-5)


@pytest.mark.parametrize("classes", WIDTHS)
def test_every_other_class_just_within_reach(xent, classes):
    logits, labels = np.full((3, classes), 36.9, "float32"), np.arange(3) % classes
    logits[np.arange(3), labels] = 0
    check(xent, logits, labels, sample_weight=np.array([1, 1e-9, 1e-25]), reduction="none")


@pytest.mark.parametrize("classes", WIDTHS)
@pytest.mark.parametrize("dtype", [BFLOAT16, "float32", "float64"], ids=str)
@pytest.mark.parametrize("name", ["plain", "softcap", "smoothing"])
def test_a_row_chooses_its_reference_alone(xent, classes, dtype, name):
    """Neighbours decide whether the maxima are found first, and so does working in place."""
    logits, labels = sunk(classes, dtype)
    options = {"reduction": "none", **OPTIONS[name]}
    order = np.random.default_rng(0).integers(len(DEPTHS), size=min(1100, 10**6 // classes))
    together = xent(logits[order], labels[order], **options)
    in_place = logits.copy()
    xent(in_place, labels, out=in_place, **options)
    for row in range(len(DEPTHS)):
        alone = xent(logits[row], labels[row], **options)
        assert_same_bits(in_place[row], alone.grad)
        for place in np.flatnonzero(order == row)[[0, -1]] if row in order else []:
            assert_same_bits(together.loss[place], alone.loss)
            assert_same_bits(together.grad[place], alone.grad)


@pytest.mark.parametrize("shape", [(70_001, 3), (9001, 37), (41, 20_011), (3, 262_147)], ids=str)
def test_same_bits_on_any_number_of_threads(xent, shape):
    """In a long row, some blocks are within the label's reach and some are not."""
    logits, labels = batch(*shape, spread=9)
    fused_xent.set_num_threads(1)
    want = check(xent, logits, labels)
    for threads in 2, 7:
        fused_xent.set_num_threads(threads)
        got = xent(logits, labels)
        assert_same_bits(got.loss, want.loss)
        assert_same_bits(got.grad, want.grad)


@pytest.mark.parametrize("classes", [1, *WIDTHS])
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38, -3e38, -np.inf])
@pytest.mark.parametrize("at_label", [False, True])
def test_an_extreme_logit_among_ordinary_rows(xent, classes, value, at_label):
    logits, labels = batch(5, classes)
    logits[2, labels[2] - (not at_label)] = value
    check(xent, logits, labels, reduction="none")


@pytest.mark.parametrize("classes", [3, 21, 150, 300])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", ["plain", "softcap", "smoothing"])
def test_images_with_ignored_and_distant_labels(xent, classes, in_place, name):
    logits = batch(2 * classes, 700, spread=9)[0].reshape(2, classes, 700)
    labels = np.random.default_rng(1).integers(-1, classes, size=(2, 700))
    labels[0, 128:256], logits[0, :, 128:256] = -1, np.nan
    options = {"ignore_index": -1, "axis": 1, "out": logits if in_place else None}
    check(xent, logits, labels, **options, **OPTIONS[name])
