"""Divergences and log-probabilities in torch, of logits and of linear layers."""

import functools
import math
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch.testing import assert_close

import test_divergence
from fused_xent.torch import divergence, linear_divergence, linear_token_log_probs, token_log_probs
from test_random_torch import to_numpy, to_torch
from test_torch_memory import peak_bytes
from torch_models import compile_whole

each_form = pytest.mark.parametrize("beta", [0, 1, 0.3])


def randn(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(results, inputs, **options):
    results = results if isinstance(results, tuple) else (results,)
    used = [t for t in results if t.is_floating_point()]
    upstreams = [
        torch.arange(t.numel()).view(t.shape).to(t).cos() + n for n, t in enumerate(used, 1)
    ]
    return results, torch.autograd.grad(used, inputs, upstreams, retain_graph=True, **options)


def on_arrays(device, student, teacher, **options):
    x = to_torch(student).to(device).requires_grad_()
    loss = divergence(
        x, to_torch(teacher).to(device), **{k: to_torch(v) for k, v in options.items()}
    )
    grad = torch.autograd.grad(loss.sum(), x)[0]
    return SimpleNamespace(loss=to_numpy(loss.detach().cpu()), grad=to_numpy(grad.cpu()))


def test_random_problems():
    for seed in range(100):
        test_divergence.check_random_problem(functools.partial(on_arrays, "cpu"), seed)


@each_form
def test_both_sides_the_weights_and_the_normalizer_have_two_derivatives(beta):
    def loss(x, teacher, s, count):
        options = {"beta": beta, "temperature": 0.7, "softcap": 3, "teacher_softcap": 2, "axis": 0}
        return divergence(x, teacher, sample_weight=s, normalizer=count.exp(), **options)

    inputs = randn((4, 3), (4, 3), (3,), ())
    assert torch.autograd.gradcheck(loss, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, inputs, check_fwd_over_rev=True)


class Distil(torch.nn.Module):
    def forward(self, x, teacher, mask, temperature=2.0):
        return divergence(x, teacher, beta=0.3, temperature=temperature, sample_weight=mask)


@pytest.mark.parametrize("way", ["compile", "export", "fx", "vmap"])
def test_tracers_and_transforms(way):
    inputs, mask = randn((4, 5), (4, 5)), torch.arange(4) > 0
    inputs[0].data[0] = torch.nan
    function = {
        "compile": lambda: compile_whole(Distil()),
        "export": lambda: torch.export.export(Distil(), (*inputs, mask), strict=True).module(),
        "fx": lambda: torch.fx.symbolic_trace(Distil()),
        "vmap": lambda: (
            lambda x, t, m: torch.func.vmap(Distil(), (0, None, None))(x[None], t, m)[0]
        ),
    }[way]()
    for more in [(1 + step / 8,) for step in range(12)] if way == "compile" else [()]:
        assert_close(
            *(with_gradients(f(*inputs, mask, *more), inputs) for f in (function, Distil()))
        )
    assert_close(
        torch.func.grad(Distil())(*inputs, mask),
        torch.autograd.grad(Distil()(*inputs, mask), inputs[0])[0],
    )


def test_a_mean_is_over_tokens_and_not_over_chunks():
    x, mask = torch.tensor([[0.0, 1]] * 4, requires_grad=True), torch.arange(4) < 1
    loss = linear_divergence(
        x, torch.eye(2), x.detach().flip(1), torch.eye(2), sample_weight=mask, chunk_size=2
    )
    assert loss.item() == pytest.approx(0.46211716)
    assert not torch.autograd.grad(loss, x)[0][1:].any()


@each_form
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("rows", [2, 20], ids=["late gradients", "early gradients"])
@pytest.mark.parametrize(
    "learning", [slice(0, 3), slice(0, 6), slice(4, 5)], ids=["student", "both", "teacher"]
)
def test_the_linear_form(beta, reduction, rows, learning):
    tensors = randn((2, rows, 3), (11, 3), (11,), (2, rows, 5), (11, 5), (11,))
    inputs = tensors[learning]
    x, w, b, tx, tw, tb = (t.requires_grad_(any(t is i for i in inputs)) for t in tensors)
    mask = torch.arange(2 * rows).view(2, rows) % 3
    options = {
        "beta": beta,
        "temperature": 2,
        "teacher_softcap": 3,
        "sample_weight": mask,
        "reduction": reduction,
    }
    want = divergence(F.linear(x, w, b), F.linear(tx, tw, tb), **options)
    got = linear_divergence(x, w, tx, tw, linear_bias=b, teacher_bias=tb, chunk_size=3, **options)
    for create_graph in False, False, True:
        assert_close(*(with_gradients(t, inputs, create_graph=create_graph) for t in (got, want)))


@pytest.mark.parametrize("way", ["autocast", "compile", "func"])
def test_the_linear_forms_in_other_settings(way):
    x, w, tx, tw = inputs = randn((30, 3), (11, 3), (30, 5), (11, 5), dtype=torch.float32)

    def loss(x):
        log_p, entropy = linear_token_log_probs(x, w, torch.arange(30) % 11, return_entropy=True)
        return linear_divergence(x, w, tx, tw, beta=0.5) + (log_p - entropy).mean()

    want = with_gradients(loss(x), inputs)
    if way == "func":
        assert_close(2 * torch.func.grad(loss)(x), want[1][0])
        return
    with torch.autocast("cpu", enabled=way == "autocast"):
        got = (compile_whole(loss, "inductor") if way == "compile" else loss)(x)
    for ours, theirs in zip(with_gradients(got, inputs)[1], want[1], strict=True):
        assert (ours - theirs).norm() <= (3e-2 if way == "autocast" else 1e-6) * theirs.norm()


def test_the_entropy_bonus_has_its_gradient():
    x = torch.tensor([0, math.log(3)], requires_grad=True)
    log_p, entropy = token_log_probs(x, torch.tensor(0), return_entropy=True)
    assert torch.autograd.grad(-log_p - entropy, x)[0].tolist() == pytest.approx(
        [-0.95599, 0.95599], 1e-5
    )


def by_the_book(logits, index):
    log_p = (3 * torch.tanh(logits / 3) / 0.7).log_softmax(-1)
    tokens = index if index.ndim == logits.ndim else index[..., None]
    counted = (tokens >= 0).any(-1)
    picked = log_p.gather(-1, tokens.clamp(0)).where(tokens >= 0, 0).view(index.shape)
    return picked, -(log_p.exp() * log_p).sum(-1) * counted, logits.argmax(-1).where(counted, -1)


OPTIONS = {"temperature": 0.7, "softcap": 3, "return_entropy": True, "return_prediction": True}


def some_tokens(several):
    index = torch.randint(11, (2, 4, 3))
    index[0, 0], index[0, 1, 0], index[1, 0] = -100, -100, 5
    return index if several else index[..., 0]


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("way", ["eager", "compile", "vmap", "create_graph"])
def test_log_probabilities(several, way):
    (x,), index = randn((2, 4, 11)), some_tokens(several)
    want = with_gradients(by_the_book(x, index), x)
    call = functools.partial(token_log_probs, **OPTIONS)
    x.data[0, 0] = torch.nan
    call = {"compile": compile_whole, "vmap": torch.func.vmap}.get(way, lambda f: f)(call)
    assert_close(with_gradients(call(x, index), x, create_graph=way == "create_graph"), want)


def test_log_probabilities_have_second_derivatives():
    (x,), index = randn((2, 4, 11)), some_tokens(True)
    assert torch.autograd.gradgradcheck(
        lambda x: token_log_probs(x, index, **OPTIONS)[:2], x, fast_mode=True
    )


def test_several_tokens_are_relatively_exact_beside_masks():
    x = torch.tensor([[0, 20, -torch.inf, -torch.inf]] * 2)
    index = torch.tensor([[0, 1, 2], [2, -100, 3]])
    want = torch.tensor([[-20, -2.0611536e-9, -torch.inf], [-torch.inf, 0, -torch.inf]])
    assert_close(token_log_probs(x, index), want, rtol=1e-6, atol=0)
    for function in (
        functools.partial(token_log_probs, x),
        functools.partial(linear_token_log_probs, x, torch.eye(4)),
    ):
        with pytest.raises(IndexError, match=r"\[1, 2\] is 4"):
            function(index.where(index != 3, 4))
        with pytest.raises(ValueError, match="index must have shape"):
            function(index.T)


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("chunk_size", [3, None])
@pytest.mark.parametrize(
    "used", [slice(0, 1), slice(1, 2), slice(0, 3)], ids=["log p", "entropy", "all"]
)
def test_log_probabilities_from_hidden_states(several, chunk_size, used):
    (x, w, b), index = randn((2, 4, 3), (11, 3), (11,)), some_tokens(several)
    want = with_gradients(by_the_book(F.linear(x, w, b), index)[used], (x, w, b))
    x.data[0, 0] = torch.nan
    got = linear_token_log_probs(x, w, index, linear_bias=b, chunk_size=chunk_size, **OPTIONS)
    for create_graph in False, False, True:
        assert_close(with_gradients(got[used], (x, w, b), create_graph=create_graph), want)


@pytest.mark.parametrize("several", [False, True])
def test_a_chunk_whose_backward_pass_runs_in_parts(monkeypatch, several):
    monkeypatch.setattr("fused_xent.torch._losses.log_probs._BLOCK", 3 * 11)
    (x, w), index = randn((2, 4, 3), (11, 3)), some_tokens(several)
    want = with_gradients(by_the_book(F.linear(x, w), index), (x, w))
    assert_close(with_gradients(linear_token_log_probs(x, w, index, **OPTIONS), (x, w)), want)


def test_the_linear_forms_never_hold_the_logits():
    x, w = randn((400, 4), (3000, 4), dtype=torch.float32)
    index, teacher = torch.zeros(400, 2).long(), (x.detach(), -w.detach())
    for loss in (
        lambda: linear_divergence(x, w, *teacher, chunk_size=8),
        lambda: linear_divergence(x, w, *teacher, chunk_size=8, normalizer=x.sum().exp()),
        lambda: sum(
            t.sum() for t in linear_token_log_probs(x, w, index, return_entropy=True, chunk_size=8)
        ),
    ):
        assert peak_bytes(lambda loss=loss: loss().backward()) < 400 * 3000 * 4 / 5


def test_a_teacher_from_inference_mode():
    x, w = randn((30, 3), (5, 3))
    with torch.inference_mode():
        teacher = x + 1
        logits = teacher @ w.T
    want = with_gradients(divergence(x @ w.T, logits.clone()), x)
    for got in divergence(x @ w.T, logits), linear_divergence(x, w, teacher, w.detach()):
        assert_close(with_gradients(got, x), want)


def test_a_tensor_for_a_temperature_compiles_whole():
    inputs, mask = randn((4, 5), (4, 5)), torch.ones(4)
    got = compile_whole(Distil())(*inputs, mask, torch.tensor(2.0))
    assert_close(*(with_gradients(t, inputs) for t in (got, Distil()(*inputs, mask))))


def test_a_half_gradient_of_several_tokens_is_rounded_once():
    x = torch.tensor([[0.5, 1.25, 3, -1]], dtype=torch.bfloat16, requires_grad=True)
    t = (x.detach() + torch.tensor([0.01, -0.01, 0.005, 0])).softmax(-1)
    (-t * token_log_probs(x, torch.arange(4)[None])).sum().backward()
    assert_close(x.grad.float(), x.detach().float().softmax(-1) - t, rtol=2**-8, atol=2e-7)


def test_a_row_that_is_discarded_afterwards_gets_no_gradient():
    x, teacher = inputs = randn((3, 4), (3, 4))
    want = with_gradients(divergence(x[1:], teacher[1:], reduction="none"), inputs)
    x.data[0] = torch.nan
    got = divergence(x, teacher, reduction="none")[1:]
    for _ in range(2):
        assert_close(with_gradients(got, inputs), want)
