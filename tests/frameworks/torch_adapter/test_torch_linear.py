import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from fused_xent.torch import (
    LinearCrossEntropyLoss,
    _kernels,
    cross_entropy,
    linear_cross_entropy,
)
from fused_xent.torch._linear import chunks, products


def layer(dtype=torch.float64, shape=(3, 11), features=6, classes=13):
    torch.manual_seed(0)
    x, w, b = (
        torch.randn(s).to(dtype).requires_grad_()
        for s in [(*shape, features), (classes, features), classes]
    )
    return x, w, b, torch.randint(classes, shape)


def fused(x, w, b, y, **options):
    return linear_cross_entropy(x, w, y, linear_bias=b, **options)


def unfused(x, w, b, y, chunk_size=None, **options):
    return cross_entropy(F.linear(x.double(), w.double(), b.double()), y, axis=-1, **options)


def with_gradients(function, x, w, b, y, upstream, **options):
    loss = function(x, w, b, y, **options)
    return loss, *torch.autograd.grad((loss * upstream).sum(), (x, w, b))


@pytest.fixture(params=["as float32", "native"])
def _half_products(request, monkeypatch):
    """Both ways to multiply half types, whichever this CPU would get; and several blocks."""
    monkeypatch.setattr(products, "_BLOCK", 24)
    emulated = () if request.param == "native" else (torch.bfloat16, torch.float16)
    monkeypatch.setattr(products, "_EMULATED_TYPES", emulated)


@pytest.mark.parametrize("chunk_size", [None, 1, 7])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("soft", [False, True])
def test_matches_the_unfused_loss(chunk_size, reduction, soft):
    x, w, b, y = layer()
    y[0, :4] = -100
    y = torch.rand(3, 11, 13) if soft else y
    upstream = torch.randn(3, 11) if reduction == "none" else 1.5
    options = {
        "weight": torch.arange(1.0, 14),
        "sample_weight": torch.arange(33).view(3, 11) % 5,
        "label_smoothing": 0.1,
        "temperature": 2,
        "softcap": 9,
        "z_loss": 0.01,
        "reduction": reduction,
        "chunk_size": chunk_size,
    }
    assert_close(*(with_gradients(f, x, w, b, y, upstream, **options) for f in (fused, unfused)))


@pytest.mark.usefixtures("_half_products")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_types(dtype, autocast):
    x, w, b, y = layer(torch.float32 if autocast else dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        got = with_gradients(fused, x, w, b, y, 3.0, normalizer=20, chunk_size=8)
    want = with_gradients(unfused, x, w, b, y, 3.0, normalizer=20)
    assert [t.dtype for t in got] == [torch.float32, x.dtype, x.dtype, x.dtype]
    for ours, exact in zip(got, want, strict=True):
        assert (ours.double() - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.usefixtures("_half_products")
def test_chunks_are_summed_in_float32():
    x = torch.ones(600, 1, dtype=torch.bfloat16)
    w, b = (torch.zeros(s, dtype=torch.bfloat16, requires_grad=True) for s in [(2, 1), 2])
    fused(x, w, b, torch.zeros(600, dtype=torch.long), reduction="sum", chunk_size=1).backward()
    assert w.grad[:, 0].tolist() == b.grad.tolist() == [-300, 300]


@pytest.mark.usefixtures("_half_products")
def test_float16_is_scaled_before_it_is_rounded():
    x, w = (
        torch.tensor(v, dtype=torch.float16, requires_grad=True) for v in ([[1.0]], [[20.0], [0.0]])
    )
    (fused(x, w, None, torch.tensor([0])) * 65536).backward()
    assert w.grad[1].item() == pytest.approx(65536 * 2.0611536e-9, rel=1e-3)
    assert x.grad.item() == pytest.approx(-20 * 65536 * 2.0611536e-9, rel=2e-3)


def test_only_the_needed_products_are_computed():
    x, w, b, y = layer(shape=(20,))

    def products(backward=True):
        with (
            torch.profiler.profile(record_shapes=True, acc_events=True) as profile,
            torch.set_grad_enabled(backward),
        ):
            loss = fused(x, w, b, y)
            if backward:
                loss.backward()
        first = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
        shapes = (e.input_shapes[first[e.name] :] for e in profile.events() if e.name in first)
        return sum(a[0] * a[1] * b[1] for a, b, *_ in shapes) / (20 * w.numel())

    assert (products(), products(backward=False)) == (3, 1)
    y[::2] = -100
    assert products() == 1.5
    w.requires_grad_(False)
    assert products() == 1


def test_ignored_rows():
    x, w, b, y = layer(shape=(5,))
    x.data[0], y[0] = torch.nan, -100
    assert_close(
        with_gradients(fused, x, w, b, y, 1),
        with_gradients(lambda x, w, b, y: fused(x[1:], w, b, y[1:]), x, w, b, y, 1),
    )
    loss, *grads = with_gradients(fused, x, w, b, torch.full_like(y, -100), 1)
    assert loss.isnan()
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_higher_derivatives_transforms_and_repeated_backward(reduction):
    x, w, b, y = layer(shape=(3,), features=2, classes=4)

    def f(x, w, b):
        loss = fused(x, w, b, y, reduction=reduction, softcap=3.0, chunk_size=2)
        loss *= 2
        return loss

    assert torch.autograd.gradcheck(f, (x, w, b), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(f, (x, w, b))
    assert_close(
        torch.func.grad(lambda w: f(x, w, b).sum())(w), torch.autograd.grad(f(x, w, b).sum(), w)[0]
    )
    q = torch.rand(3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda q: fused(x, w, b, q), q)


def test_chunks_that_no_kernel_serves(monkeypatch):
    x, w, b, y = layer()
    x.data[0, 0], y[0, 0] = torch.nan, -100
    want = with_gradients(fused, x, w, b, y, 2.0, z_loss=0.1)
    monkeypatch.setattr(chunks, "on_host", lambda tensor: False)
    monkeypatch.setattr(_kernels, "choose_kernel", lambda *_: _kernels.operations)
    assert_close(with_gradients(fused, x, w, b, y, 2.0, z_loss=0.1, chunk_size=4), want)


@pytest.mark.parametrize(("backend", "reduction"), [("inductor", "mean"), ("aot_eager", "none")])
def test_compile_with_dynamic_shapes(backend, reduction):
    module = LinearCrossEntropyLoss(6, 13, bias=True, z_loss=0.1, reduction=reduction)
    compiled = torch.compile(module, backend=backend, fullgraph=True, dynamic=True)
    for shape in (3, 11), (5, 4):
        x, _, _, y = layer(torch.float32, shape)
        losses = module(x, y), compiled(x, y)
        assert_close(
            *(
                (loss, torch.autograd.grad(loss.square().sum(), [x, *module.parameters()]))
                for loss in losses
            )
        )


def test_tracers_do_not_keep_the_traced_value():
    x, w, b, y = (t.detach() for t in layer())

    class Head(torch.nn.Module):
        def forward(self, x):
            return fused(x, w, b, y)

    for traced in make_fx(Head())(x), torch.export.export(Head(), (x,)).module():
        assert_close(traced(2 * x), fused(2 * x, w, b, y))


def test_a_normalizer_that_changes_before_backward_does_not_count():
    x, w, b, y = layer(torch.float16)
    count = torch.tensor(5.0)
    loss = fused(x, w, b, y, normalizer=count)
    count *= 100
    assert_close(
        torch.autograd.grad(loss, w), torch.autograd.grad(fused(x, w, b, y, normalizer=5), w)
    )


def test_bad_arguments():
    x, w, b, y = layer()
    with pytest.raises(TypeError, match="linear_weight must have the input's type"):
        fused(x, w.float(), b, y)
    with pytest.raises(ValueError, match="linear_weight must have shapes"):
        fused(x, w.T, b, y)
    y[2, 5] = 13
    with pytest.raises(IndexError, match=r"targets\[2, 5\] is 13"):
        fused(x, w, b, y, chunk_size=4)
