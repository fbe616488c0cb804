import functools
import tracemalloc

import numpy as np
import pytest

from fused_xent import LabelError, fused_linear_xent
from random_problems import check_linear_problem, seeded
from support import FLOAT_TYPES, soft_targets


def layer(dtype="float64", shape=(3, 11), features=6, classes=13):
    rng = np.random.default_rng(0)
    x, w, b = (
        rng.normal(size=s).astype(dtype) for s in [(*shape, features), (classes, features), classes]
    )
    return x, w, b, rng.integers(classes, size=shape)


@pytest.mark.parametrize("chunk_size", [None, 1, 7])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("soft", [False, True])
def test_matches_the_chain_rule(xent, backend, chunk_size, reduction, soft):
    x, w, b, labels = layer()
    labels[0, :4] = -100
    targets = soft_targets((3, 11, 13)) if soft else labels
    options = {
        "weight": np.arange(1, 14),
        "sample_weight": np.arange(33).reshape(3, 11) % 5,
        "label_smoothing": 0.1,
        "temperature": 2,
        "softcap": 9,
        "z_loss": 0.01,
        "grad_scale": 3,
        "reduction": reduction,
    }
    got = fused_linear_xent(
        x, w, targets, linear_bias=b, chunk_size=chunk_size, backend=backend, **options
    )
    loss, grad = xent(x @ w.T + b, targets, **options)
    for ours, want in zip(
        got, [loss, grad @ w, np.einsum("btc,btf->cf", grad, x), grad.sum((0, 1))], strict=True
    ):
        np.testing.assert_allclose(ours, want, rtol=1e-11, atol=1e-12, strict=True)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_types_and_a_single_row(dtype):
    x, w, _, label = layer(dtype, shape=())
    got = fused_linear_xent(x, w, label)
    want = fused_linear_xent(x.astype(float), w.astype(float), label)
    assert got.grad_bias is None
    assert got.grad_x.dtype == got.grad_weight.dtype == dtype
    np.testing.assert_allclose(got.loss, want.loss, rtol=1e-5)
    np.testing.assert_allclose(
        got.grad_weight.astype(float), want.grad_weight, rtol=1e-2, atol=1e-6
    )


def test_ignored_rows_never_reach_the_products():
    x, w, b, labels = layer(shape=(5,))
    x[0], labels[0] = np.nan, -100
    got, want = (fused_linear_xent(x[i:], w, labels[i:], linear_bias=b) for i in (0, 1))
    np.testing.assert_array_equal(got.grad_weight, want.grad_weight)
    assert not got.grad_x[0].any()
    for rows in 0, 5:
        loss, *grads = fused_linear_xent(x[:rows], w, np.full(rows, -100), linear_bias=b)
        assert np.isnan(loss)
        assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("size", [1e-50, 1e39])
def test_the_size_of_the_row_weights_cancels_in_a_mean(size):
    x, w, _, labels = layer("float32")
    got = fused_linear_xent(x, w, labels, sample_weight=np.full(labels.shape, size), chunk_size=4)
    assert got.loss == pytest.approx(fused_linear_xent(x, w, labels).loss, rel=1e-6)


@pytest.mark.parametrize("chunk_size", [None, 1, 7])
@pytest.mark.parametrize("negative", ["sample_weight", "weight"])
def test_weights_with_a_negative_total(xent, backend, chunk_size, negative):
    x, w, b, labels = layer()
    weights = {"sample_weight": np.arange(33).reshape(3, 11) % 5 - 3, "weight": 2 - np.arange(13)}
    options = {negative: weights[negative]}
    got = fused_linear_xent(
        x, w, labels, linear_bias=b, chunk_size=chunk_size, backend=backend, **options
    )
    loss, grad = xent(x @ w.T + b, labels, **options)
    for ours, want in zip(
        got, [loss, grad @ w, np.einsum("btc,btf->cf", grad, x), grad.sum((0, 1))], strict=True
    ):
        np.testing.assert_allclose(ours, want, rtol=1e-12, atol=1e-14, strict=True)


def test_random_problems(backend):
    for seed in range(250):
        with seeded(seed) as rng:
            check_linear_problem(functools.partial(fused_linear_xent, backend=backend), rng)


def test_bad_arguments_are_named():
    x, w, b, labels = layer()
    with pytest.raises(ValueError, match=r"linear_weight.*\(6, 13\)"):
        fused_linear_xent(x, w.T, labels)
    with pytest.raises(ValueError, match="linear_bias"):
        fused_linear_xent(x, w, labels, linear_bias=b[1:])
    with pytest.raises(ValueError, match="chunk_size"):
        fused_linear_xent(x, w, labels, chunk_size=0)
    labels[2, 5] = 13
    with pytest.raises(LabelError, match=r"targets\[2, 5\] is 13"):
        fused_linear_xent(x, w, labels, chunk_size=4)


def test_the_logits_are_never_whole():
    x, w, _, labels = layer("float32", shape=(20_000,), classes=1000)
    tracemalloc.start()
    fused_linear_xent(x, w, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 1000 * 4 / 8
