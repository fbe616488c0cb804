"""The torch adapter on CUDA tensors; and streams, graphs and CuPy, which need a real GPU."""

import numpy as np
import pytest

import fused_xent

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch.testing import assert_close

from fused_xent.torch import _route, cross_entropy, linear_cross_entropy, token_log_probs

only_on_a_gpu = pytest.mark.parametrize("device", ["gpu"], indirect=True)


def problem(device, rows=6, classes=300):
    torch.manual_seed(0)
    x = torch.randn(rows, classes, device=device, requires_grad=True)
    return x, torch.randint(classes, (rows,), device=device)


def with_gradients(loss, *inputs):
    return loss, torch.autograd.grad(
        loss, inputs, torch.arange(2.0, 2 + loss.numel()).to(loss).view_as(loss)
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_autograd(device, reduction):
    x, y = problem(device)
    y[0], before = -100, x.detach().clone()
    options = {
        "weight": torch.rand(300, device=device),
        "reduction": reduction,
        "label_smoothing": 0.1,
    }
    assert_close(*(with_gradients(f(x, y, **options), x) for f in (cross_entropy, F.cross_entropy)))
    assert_close(x, before, rtol=0, atol=0)


def test_a_normalizer_on_the_device_and_token_log_probs(device):
    x, y = problem(device)
    count = torch.tensor(7, device=device)
    assert_close(
        with_gradients(cross_entropy(x, y, normalizer=count), x),
        with_gradients(F.cross_entropy(x, y, reduction="sum") / 7, x),
    )
    want = torch.distributions.Categorical(logits=x)
    assert_close(token_log_probs(x, y, return_entropy=True), (want.log_prob(y), want.entropy()))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_linear_form(device, reduction):
    (x, _), (w, _) = problem(device, 9, 16), problem(device, 50, 16)
    y = torch.tensor([-100, *range(8)], device=device)
    got = linear_cross_entropy(x, w, y, reduction=reduction, chunk_size=4)
    want = F.cross_entropy(x @ w.T, y, reduction=reduction)
    assert_close(with_gradients(got, x, w), with_gradients(want, x, w), rtol=1e-4, atol=1e-4)
    assert linear_cross_entropy(x, w, y + 43).isnan()


def test_without_the_module_torch_operations_serve_and_warn_once(device, monkeypatch):
    monkeypatch.setattr(_route, "_HAS_CUDA", False)
    _route._warn_once.cache_clear()
    x, y = problem(device)
    with pytest.warns(RuntimeWarning, match="FUSED_XENT_CUDA=ON"):
        cross_entropy(x, y)
    assert_close(with_gradients(cross_entropy(x, y), x), with_gradients(F.cross_entropy(x, y), x))


def test_bad_arguments(device):
    x, y = problem(device)
    with pytest.raises(ValueError, match="detach"):
        fused_xent.cross_entropy(x, y)
    x = x.detach()
    with pytest.raises(ValueError, match="out overlaps logits"):
        fused_xent.fused_softmax_xent(x[1:], y[1:], out=x[:-1])
    with pytest.raises(TypeError, match="out must have the gradient's type"):
        fused_xent.fused_softmax_xent(x, y, out=x.half())
    with pytest.raises(ValueError, match="backend must be None or 'cuda'"):
        fused_xent.cross_entropy(x, y, backend="cpp")


@only_on_a_gpu
def test_a_captured_graph_on_a_side_stream(device):
    x, y = problem(device, 64, 50257)
    x, graph, count = x.detach(), torch.cuda.CUDAGraph(), torch.tensor(64, device=device)
    fused_xent.fused_softmax_xent(x, y)
    with torch.cuda.graph(graph):
        captured = fused_xent.fused_softmax_xent(x, y, normalizer=count)
    x.mul_(2)
    graph.replay()
    assert_close(tuple(captured), tuple(fused_xent.fused_softmax_xent(x, y)), rtol=0, atol=0)


@only_on_a_gpu
def test_no_synchronisation(device):
    x, y = problem(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = cross_entropy(x, y, normalizer=(y >= 0).sum()) + linear_cross_entropy(x, x, y % 6)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


@only_on_a_gpu
def test_more_than_2_to_the_31_elements(device):
    x, y = problem(device, 2, 2**16)
    logits = x.detach().half().repeat(2**14 + 1, 1)
    want = fused_xent.fused_softmax_xent(logits[:2], y, reduction="none").grad
    fused_xent.fused_softmax_xent(logits, y.repeat(2**14 + 1), reduction="none", out=logits)
    assert_close(logits[-2:], want, rtol=0, atol=0)


@only_on_a_gpu
def test_cupy(device):
    cupy = pytest.importorskip("cupy")
    x = np.random.default_rng(0).normal(size=(5, 40))
    got = fused_xent.fused_softmax_xent(cupy.asarray(x)[:, ::-1], cupy.arange(5))
    assert isinstance(got.grad, cupy.ndarray)
    np.testing.assert_allclose(
        got.grad.get(), fused_xent.fused_softmax_xent(x[:, ::-1], range(5)).grad
    )
