"""The CPU backends' tests of the contract on Triton, and each way of cutting rows into tiles."""

import numpy as np
import pytest

import fused_xent
import test_accuracy
import test_divergence
import test_edges
import test_focal
from fused_xent._inputs.tensors import to_library_of, view_of_torch
from random_problems import check_random_problem, hard_problem, seeded
from support import (
    EXTRAS,
    FLOAT_TYPES,
    assert_matches_reference,
    assert_rows_close,
    assert_same_bits,
    assert_values_close,
    batch,
    bounds,
    check,
    soft_targets,
)
from test_cases import CASES, numbers

torch = pytest.importorskip("torch")

classes = test_accuracy.classes
test_every_row_is_relatively_exact = test_accuracy.test_every_row_is_relatively_exact
test_all_options_together = test_accuracy.test_all_options_together
test_grad_scale = test_accuracy.test_grad_scale_comes_before_the_rounding
test_softcap = test_accuracy.test_softcap_is_within_4_ulp_and_its_slope_survives_saturation
test_extreme_options = test_accuracy.test_options_beyond_the_range_of_float32
test_uneven_weights = test_accuracy.test_smoothing_with_one_class_weight_far_above_the_rest
test_weight_size = test_accuracy.test_the_size_of_the_class_weights_cancels_in_a_mean
test_reading_halves = test_accuracy.test_every_half_value_is_read_exactly
test_rounding_halves = test_accuracy.test_half_gradients_round_once_to_nearest_even
test_huge_softcap = test_accuracy.test_a_huge_softcap_changes_nothing
test_focal_values = test_focal.test_worked_values
test_focal_accuracy = test_focal.test_every_row_is_relatively_exact_up_to_the_limit_of_the_type
test_focal_refusals = test_focal.test_what_does_not_go_with_it_is_refused
test_divergence_values = test_divergence.test_worked_values
test_divergence_softcaps = test_divergence.test_each_side_has_its_own_softcap
test_divergence_reductions = test_divergence.test_reductions_and_masks
test_divergence_arguments = test_divergence.test_bad_arguments


@pytest.mark.parametrize(("width", "beta"), [(3, 1), (131, 0.3), (2051, 0)])
def test_divergence_layouts(diverge, width, beta):
    test_divergence.test_any_width_and_layout_in_place(diverge, width, 1e-3, beta)
    test_divergence.test_equal_logits_give_exact_zeros(diverge, width, "float32", beta)


class TestEdges:
    pytestmark = test_edges.pytestmark


for name in dir(test_edges):
    if name.startswith("test_"):
        setattr(TestEdges, name, staticmethod(getattr(test_edges, name)))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(xent, case):
    logits = numbers(case["logits"], case["dtype"])
    loss, grad = xent(logits, numbers(case["targets"], case["target_dtype"]), **case["options"])
    assert_values_close(loss, numbers(case["loss"]), bounds(logits.dtype)[0])
    assert_rows_close(grad, numbers(case["grad"]), bounds(logits.dtype)[0])


def test_random_problems(xent, device, share):
    for seed in range(250 if device == "cpu" else 60)[share]:
        with seeded(seed) as rng:
            shape = tuple(rng.integers(1, 5, size=rng.integers(4)))
            classes = int(rng.integers(1, rng.choice([9, 140, 5000], p=[0.45, 0.45, 0.1])))
            check_random_problem(xent, rng, shape[: 1 if classes > 140 else 3], classes)


def test_hard_problems(xent, device, share):
    for seed in range(150 if device == "cpu" else 30)[share]:
        with seeded(seed) as rng:
            logits, targets, options = hard_problem(rng)
            check(xent, logits, targets, **options)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[1:], ids=str)
@pytest.mark.parametrize("width", [63, 1000, 4090, 8192, 12283])
def test_one_piece_and_several(xent, dtype, width):
    wider, _ = batch(3, width + 3, dtype)
    labels = np.array([0, width - 1, -100])
    first = check(xent, wider[:, 3:], labels)
    assert_same_bits(xent(wider[:, 3:], labels).grad, first.grad)
    logits = wider[:2, 1:-2]
    check(xent, logits, soft_targets(logits.shape), out=logits, extras=EXTRAS)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_every_skew_of_input_and_output_leaves_the_neighbours_alone(device, dtype):
    logits, labels = batch(8, 67, dtype)
    x = to_library_of(torch.empty(0), logits).to(device)
    for skew in range(8):
        memory = torch.full((8, 83), 7, dtype=x.dtype, device=device)
        loss, grad = fused_xent.fused_softmax_xent(
            x, labels, out=memory[:, skew : skew + 67], backend="triton"
        )
        found = fused_xent.Result((view_of_torch(loss.cpu()), view_of_torch(grad.cpu())))
        check(lambda *given, found=found: found, logits, labels)
        grad.fill_(7)
        assert (memory == 7).all()


@pytest.mark.parametrize("order", ["C", "F"])
def test_many_rows(xent, order):
    logits, labels = batch(5000, 5)
    check(
        xent,
        np.asarray(logits, order=order),
        labels,
        weight=np.arange(5.0),
        sample_weight=soft_targets(5000),
    )


@pytest.mark.parametrize("label", [-1, 5, 2**40, 0.5, np.nan])
def test_a_bad_label_gives_a_nan_row(xent, label):
    logits, _ = batch(2, 5)
    loss, grad = xent(logits, np.array([label, 1]), weight=np.ones(5))
    assert np.isnan(loss)
    assert np.isnan(grad[0]).all()
    assert np.isfinite(grad[1]).all()


def test_a_row_of_more_pieces_than_one_merge_takes(xent, monkeypatch):
    monkeypatch.setattr("fused_xent._backends.triton.plan._MERGED", 2)
    monkeypatch.setattr("fused_xent._backends.triton.plan._LONGEST_SPAN", 1)
    logits, labels = batch(2, 5 * 4096 + 3)
    check(xent, logits, soft_targets(logits.shape), extras=EXTRAS)
    check(xent, logits, labels, label_smoothing=0.1)


@pytest.mark.parametrize("shape", [(2, 21, 9, 15), (2, 150, 7), (1, 1100, 5)], ids=str)
def test_class_major_images(xent, shape):
    logits = batch(1, np.prod(shape))[0].reshape(shape)
    labels = np.random.default_rng(0).integers(shape[1], size=np.delete(shape, 1))
    check(xent, logits, labels, axis=1, label_smoothing=0.1, weight=np.arange(shape[1], dtype="f"))


@pytest.mark.parametrize("axis", [-1, 0, (0, 2), None], ids=str)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_softmax_and_its_relatives(device, dtype, axis):
    x = batch(6, 70, dtype)[0].reshape(2, 3, 70)
    if axis == -1:
        x[0, 0], x[0, 1, 0], x[0, 2, :2], x[1, 0, 5] = -np.inf, np.inf, (np.inf, np.nan), -np.inf
    tensor, exact = to_library_of(torch.empty(0), x).to(device), x.astype(float)
    for function in fused_xent.softmax, fused_xent.log_softmax:
        got = view_of_torch(function(tensor, axis, backend="triton").cpu())
        assert_rows_close(got, function(exact, axis, backend="numpy"), bounds(dtype)[0])
    for keepdims in False, True:
        got = fused_xent.logsumexp(tensor, axis, keepdims=keepdims, backend="triton").cpu()
        want = fused_xent.logsumexp(exact, axis, keepdims=keepdims, backend="numpy")
        assert_values_close(got.numpy(), want, bounds(dtype)[0], bounds(dtype)[0])


@pytest.mark.hardware
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("rows", "classes", "order"), [(1, 2**24, "C"), (256, 2**15, "F"), (128, 2**19, "C")]
)
def test_long_sums(xent, dtype, rows, classes, order):
    test_accuracy.test_long_sums_of_equal_terms_do_not_drift(xent, dtype, rows, classes, order)


@pytest.mark.hardware
@pytest.mark.parametrize("dtype", FLOAT_TYPES[1:], ids=str)
@pytest.mark.parametrize("width", [5000, 50257, 131072])
def test_a_full_device_in_place(xent, diverge, dtype, width):
    """Only here do programs run at once, and take long rows through all stages."""
    logits, labels = batch(2**23 // width + 130, width, dtype)
    logits[1] = np.linspace(-80, 0, width)  # Each thread's maximum rises with every piece.
    labels[:3] = -100, width - 1, logits[2].argmax()
    weight, some = soft_targets(width).astype("f4"), slice(None, 12)
    for options in {}, {"label_smoothing": 0.1, "weight": weight, "softcap": 30}:
        copy, options = logits.copy(), options | {"reduction": "none"}
        apart, in_place = xent(logits, labels, **options), xent(copy, labels, out=copy, **options)
        assert_same_bits(in_place.grad, apart.grad)
        part = fused_xent.Result((apart.loss[some], apart.grad[some]))
        assert_matches_reference(part, logits[some], labels[some], **options)
    copy, teacher = logits.copy(), logits[::-1].copy()
    apart, in_place = (
        diverge(logits, teacher, reduction="sum"),
        diverge(copy, teacher, reduction="sum", out=copy),
    )
    assert_same_bits(in_place.grad, apart.grad)
    want = fused_xent.fused_softmax_divergence(
        logits[some].astype(float), teacher[some], reduction="sum"
    )
    assert_rows_close(apart.grad[some], want.grad, bounds(dtype)[0])


@pytest.mark.hardware
@pytest.mark.parametrize("cap", [30.0, 1.0, 0.7, 50.0, 15.9])
def test_the_softcap_on_the_approximate_instructions(xent, cap):
    x = cap * np.random.default_rng(0).normal(0, 1.5, (2**21, 1)).astype("f4")
    got = xent(x, np.zeros(len(x), int), softcap=cap, extras=["logsumexp"]).logsumexp
    errors = abs(got - cap * np.tanh(x[:, 0].astype(float) / cap)) / np.spacing(abs(got))
    assert errors.max() <= 4
