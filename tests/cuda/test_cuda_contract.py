"""The CPU backends' tests of the contract on CUDA, and each way of sharing a row among threads."""

import numpy as np
import pytest

import fused_xent
import test_accuracy
import test_edges
from fused_xent._inputs.tensors import to_library_of, view_of_torch
from random_problems import check_random_problem
from support import (
    EXTRAS,
    FLOAT_TYPES,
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


def test_random_problems(xent):
    for seed in range(400):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.integers(6, size=rng.integers(3)))
        check_random_problem(
            xent, rng, shape, int(rng.integers(1, rng.choice([9, 140, 3000]))), focal=False
        )


@pytest.mark.parametrize("device", ["gpu", "emulated", "emulated old card"], indirect=True)
@pytest.mark.parametrize("dtype", FLOAT_TYPES[1:], ids=str)
@pytest.mark.parametrize("width", [1000, 2301, 32000, 50257, 128256, 500_001])
def test_warps_blocks_clusters_and_rows_that_do_not_fit(xent, dtype, width):
    wider, _ = batch(3, width + 3, dtype)
    labels = np.array([0, width - 1, -100])
    first = check(xent, wider[:, 3:], labels)
    assert_same_bits(xent(wider[:, 3:], labels).grad, first.grad)
    logits = wider[:2, 1:-2]
    check(xent, logits, soft_targets(logits.shape), out=logits, extras=EXTRAS)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_every_skew_of_input_and_output_leaves_the_neighbours_alone(device, dtype):
    logits, labels = batch(8, 61, dtype)
    x = to_library_of(torch.empty(0), logits).to(device)
    for skew in range(8):
        memory = torch.full((8, 80), 7, dtype=x.dtype, device=device)
        loss, grad = fused_xent.fused_softmax_xent(x, labels, out=memory[:, skew : skew + 61])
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
