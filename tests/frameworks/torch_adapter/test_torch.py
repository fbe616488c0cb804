import functools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fused_xent
from random_problems import check_random_problem
from support import assert_same_bits, batch

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from fused_xent._inputs.tensors import to_library_of, view_of_torch
from fused_xent.torch import CrossEntropyLoss, _formulas, _routing, cross_entropy, token_log_probs
from fused_xent.torch._arguments import read_call

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def problem(rows=6, classes=5, dtype=torch.float64, soft=False):
    x, y = map(torch.tensor, batch(rows, classes, "float64"))
    y[0] = -100
    return x.to(dtype).requires_grad_(), x.detach().flip(0).softmax(1).to(dtype) if soft else y


def test_pytorchs_own_samples():
    # Importing them freezes flags of torch.backends for the whole process.
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("torch_samples.py")],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize("on_kernel", [True, False])
def test_random_problems_keep_the_contract(on_kernel, monkeypatch):
    monkeypatch.setattr(_formulas, "_BLOCK", 60)
    if not on_kernel:
        monkeypatch.setattr(_routing, "choose_route", lambda *_: _routing.FORMULAS)

    def xent(logits, targets, out, extras, grad_scale=1.0, **options):
        def tensor(value):
            return (
                to_library_of(torch.empty(0), value.copy("K"))
                if isinstance(value, np.ndarray)
                else value
            )

        x = tensor(logits).requires_grad_()
        loss = cross_entropy(x, tensor(targets), **{k: tensor(v) for k, v in options.items()})
        loss.backward(torch.full_like(loss, grad_scale))
        return fused_xent.Result((view_of_torch(loss), view_of_torch(x.grad)))

    for seed in range(400):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.integers(5, size=rng.integers(3)))
        check_random_problem(
            functools.partial(xent, out=None),
            rng,
            shape,
            int(rng.integers(1, 40)),
            extras=(),
            grad_scale=2.0,
        )


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("all_inputs", [False, True])
def test_gradcheck_and_gradgradcheck(soft, reduction, all_inputs):
    x, y = problem(3, 4, soft=soft)
    weight, rows = torch.arange(1.0, 5).double(), torch.arange(0.0, 3).double()
    inputs = (
        x,
        y.requires_grad_(soft and all_inputs),
        weight.requires_grad_(all_inputs),
        rows.requires_grad_(all_inputs),
    )

    def f(x, y, weight, rows):
        return cross_entropy(
            x,
            y,
            weight,
            reduction=reduction,
            sample_weight=rows,
            label_smoothing=0.1,
            temperature=0.7,
            softcap=4.0,
            z_loss=0.01,
        )

    assert torch.autograd.gradcheck(
        f, inputs, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
    )
    assert torch.autograd.gradgradcheck(f, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_opcheck(reduction, dtype):
    x = torch.randn(4, 7, 3).to(dtype).transpose(1, 2)[:, :, :-1]
    targets, per_row = (torch.randint(3, (4, 6)), torch.rand(3), None), reduction == "none"
    options = {"reduction": reduction, "ignore_index": -100, "label_smoothing": 0.1}
    call = read_call("cross_entropy", options | {"axis": 1}).pack()
    upstreams, ops = [torch.rand((4, 6) if per_row else ())], torch.ops.fused_xent
    torch.library.opcheck(ops.gradient.with_numbers, (x, *targets, None, upstreams, False, *call))
    torch.library.opcheck(ops.loss.with_numbers, (x.requires_grad_(), *targets, *call))
    layer = [torch.randn(shape).to(dtype) for shape in [(4, 6, 5), (3, 5), (3,)]]
    call, rest = (
        read_call("cross_entropy", options).pack(),
        (None, None, None, *targets, dtype, dtype, 7),
    )
    backward = *layer, *rest, "111000", False, upstreams, None, *call
    torch.library.opcheck(ops.linear_gradients.with_numbers, backward)
    plan = "000000" if per_row else "111000", per_row
    layer = [t.requires_grad_() for t in layer]
    torch.library.opcheck(ops.linear.with_numbers, (*layer, *rest, *plan, *call))


def _scaled_in_place(f, x, y):
    loss = f(x, y)
    loss *= 3
    return torch.autograd.grad(loss, x)


def _twice(f, x, y):
    loss = f(x, y)
    return torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(2 * loss, x)


def _shared_logits(f, x, y):
    logits, seen = x.exp(), []
    logits.register_hook(seen.append)
    return torch.autograd.grad(f(logits, y) + logits.sum(), x, create_graph=True), logits, seen


def _dual(f, x, y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(
            f(forward_ad.make_dual(x.detach(), x.detach().cos()), y)
        ).tangent


USES = {
    "in place": _scaled_in_place,
    "retain_graph": _twice,
    "shared logits": _shared_logits,
    "forward mode": _dual,
    "func.grad": lambda f, x, y: torch.func.grad(f)(x, y),
    "func.jvp": lambda f, x, y: torch.func.jvp(lambda x: f(x, y), (x,), (x.cos(),)),
    "func.hessian": lambda f, x, y: torch.func.hessian(f)(x, y),
    "vmap": lambda f, x, y: torch.vmap(f)(x[1:], y[1:]),
    "vmap grad": lambda f, x, y: torch.vmap(torch.func.grad(f))(x.view(2, 3, 5), y.view(2, 3)),
    "jvp": lambda f, x, y: functional.jvp(lambda x: f(x, y, reduction="none"), x, x.cos()),
    "hessian": lambda f, x, y: functional.hessian(lambda x: f(x, y), x),
    "jacobian": lambda f, x, y: functional.jacobian(
        lambda x: f(x, y, reduction="none"), x, vectorize=True
    ),
    "checkpoint": lambda f, x, y: torch.autograd.grad(
        torch.utils.checkpoint.checkpoint(f, x, y, use_reentrant=False), x
    ),
}


@pytest.mark.parametrize("use", USES)
def test_every_use_of_autograd_matches_torch(use):
    assert_close(USES[use](cross_entropy, *problem()), USES[use](F.cross_entropy, *problem()))


def test_logits_changed_before_backward_are_noticed():
    x, y = problem()
    logits = x + 0
    loss = cross_entropy(logits, y)
    logits.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_no_gradient_work_under_no_grad():
    x, y = problem()
    with torch.no_grad():
        assert not cross_entropy(x, y).requires_grad
        graph = make_fx(lambda x, y: cross_entropy(x, y))(x, y)
    assert re.findall(r"fused_xent\.(\w+)", graph.code) == ["loss"]
    assert_close(graph(2 * x, y), F.cross_entropy(2 * x, y))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_with_dynamic_shapes(backend):
    def step(x, y, count):
        logits = 2 * x[:, :-1]
        loss = CrossEntropyLoss(label_smoothing=0.1, axis=-1)(logits, y, normalizer=count)
        return loss + token_log_probs(logits, y.clamp(0), temperature=0.5).square().mean()

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for shape in (3, 5, 11), (4, 7, 130):
        x, y = torch.randn(shape, requires_grad=True), torch.randint(11, (shape[0], shape[1] - 1))
        got, want = compiled(x, y, shape[0]), step(x, y, shape[0])
        assert_close((got, torch.autograd.grad(got, x)), (want, torch.autograd.grad(want, x)))
        torch.compiler.set_stance("fail_on_recompile")
    torch.compiler.set_stance("default")
    torch.compiler.reset()


def test_compile_keeps_its_graph_when_a_float_normalizer_changes():
    x, y = problem()
    compiled = torch.compile(
        lambda n: cross_entropy(x, y, normalizer=n) + cross_entropy(x, y, None, False),
        fullgraph=True,
        backend="aot_eager",
    )
    for step in range(12):  # more than it would compile again
        assert_close(
            compiled(step + 0.5), F.cross_entropy(x, y, reduction="sum") * (1 + 1 / (step + 0.5))
        )


def test_an_upstream_gradient_without_memory():
    x, y = problem()
    cross_entropy(x, y, reduction="none").sgn().sum().backward()
    assert not x.grad.any()


def test_float16_under_autocast_and_a_scaler_keeps_tiny_gradients():
    layer = torch.nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[20.0], [0.0]])
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(layer.parameters())
    with torch.autocast("cpu", torch.float16):
        loss = cross_entropy(layer(torch.ones(1, 1)), torch.tensor([0]))
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    assert_close(loss, torch.tensor(2.0611536e-9), rtol=1e-5, atol=0)
    assert_close(layer.weight.grad[:, 0], torch.tensor([-2.061e-9, 2.061e-9]), rtol=1e-3, atol=0)


@pytest.mark.parametrize("upstream", [np.inf, np.nan])
def test_a_non_finite_upstream_gradient_reaches_the_counted_rows(upstream):
    x, y = problem(dtype=torch.float16)
    cross_entropy(x, y).backward(torch.tensor(upstream))
    assert not x.grad[0].any()
    assert not x.grad[1:].isfinite().any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transformed", [False, True])
def test_token_log_probs_on_a_slice(dtype, transformed):
    x = (4 * torch.randn(2, 6, 200, generator=torch.manual_seed(0))).to(dtype).requires_grad_()
    index, upstream = torch.randint(200, (2, 5)), torch.randn(2, 5)
    call = functools.partial(token_log_probs, temperature=0.8, return_entropy=True)
    got, entropy = (torch.vmap(call) if transformed else call)(x[:, :-1], index)
    want = torch.distributions.Categorical(logits=x[:, :-1].double() / 0.8)
    assert entropy.requires_grad
    assert_close(
        (got, entropy),
        (want.log_prob(index), want.entropy()),
        check_dtype=False,
        rtol=1e-5,
        atol=1e-9,
    )
    assert_close(
        *(torch.autograd.grad((upstream * p).sum(), x) for p in (got, want.log_prob(index)))
    )


def test_bad_arguments():
    x, y = problem()
    for bad in 5, -1:
        with pytest.raises(IndexError, match=rf"targets\[0\] is {bad}"):
            cross_entropy(x, torch.full_like(y, bad))
        with pytest.raises(IndexError):
            torch.func.grad(cross_entropy)(x, torch.full_like(y, bad))
    with pytest.raises(TypeError, match="input must be a float16"):
        cross_entropy(x.long(), y)
    with pytest.raises(TypeError, match="temperature must be a constant"):
        cross_entropy(x, y, temperature=torch.ones((), requires_grad=True))
    with pytest.raises(ValueError, match="normalizer must be finite"):
        cross_entropy(x, y, normalizer=torch.tensor(-1))
    with pytest.raises(ValueError, match="index must have shape"):
        token_log_probs(x, y[1:])


def test_a_device_without_a_kernel():
    x, y = problem(dtype=torch.bfloat16)
    loss = cross_entropy(x.to("meta"), y.to("meta"), reduction="none")
    assert (loss.shape, loss.dtype, loss.device.type) == ((6,), torch.float32, "meta")


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_as_data(dtype):
    x, y = problem(dtype=dtype)
    with pytest.raises(ValueError, match=r"detach\(\).*fused_xent.torch.cross_entropy"):
        fused_xent.fused_softmax_xent(x, y)
    data = x.detach().clone()
    want = fused_xent.fused_softmax_xent(view_of_torch(x), y.numpy())
    got = fused_xent.fused_softmax_xent(data, y, extras=["prediction"])
    assert all(type(t) is torch.Tensor for t in (*got, got.prediction, fused_xent.logsumexp(data)))
    assert_same_bits(view_of_torch(got.grad), want.grad)

    with pytest.raises(ValueError, match="negative bit"):
        fused_xent.fused_softmax_xent(data, y, out=torch._neg_view(data.clone()))
    with pytest.raises(TypeError, match="logits must be a dense array"):
        fused_xent.fused_softmax_xent(data.to_sparse(), y)

    product = (x * data).sum()
    assert fused_xent.fused_softmax_xent(data, y, out=data).grad is data
    assert_same_bits(view_of_torch(data), want.grad)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.backward()
    with pytest.raises(ValueError, match="overlap itself"):
        fused_xent.fused_softmax_xent(data, y, out=data[0].clone().expand(6, 5))
