"""Divergences and log-probabilities, forward plus backward."""

import functools

import numpy as np
import pytest

import fused_xent
from common import bare_products, label
from fused_xent.benchmark._workload import Workload

torch = pytest.importorskip("torch")
ours = pytest.importorskip("fused_xent.torch")

FORMS = {"KL(teacher, student)": 0.0, "KL(student, teacher)": 1.0, "Jensen-Shannon": 0.5}


def by_the_book(xp, log_softmax, x, teacher, beta):
    """Each row's loss as torch's and JAX's users write it."""
    log_p, log_t = log_softmax(x, -1), log_softmax(teacher, -1)
    if beta in (0, 1):
        a, b = (log_p, log_t) if beta else (log_t, log_p)
        return (xp.exp(a) * (a - b)).sum(-1)
    log_m = xp.logaddexp(log_t + float(np.log(beta)), log_p + float(np.log(1 - beta)))
    parts = (share * xp.exp(a) * (a - log_m) for share, a in [(beta, log_t), (1 - beta, log_p)])
    return sum(parts).sum(-1)


def step(name, x, teacher, beta):
    """Returns a call that gives the rows' losses and the gradient of their sum."""
    if name == "JAX":
        jax = pytest.importorskip("jax")

        def total(x, teacher):
            losses = by_the_book(jax.numpy, jax.nn.log_softmax, x, teacher, beta)
            return losses.sum(), losses

        operands = (jax.numpy.array(x), jax.numpy.array(teacher))
        run = jax.jit(jax.grad(total, has_aux=True))
        return lambda: jax.block_until_ready(run(*operands))[::-1]
    x, teacher = torch.from_numpy(x).requires_grad_(), torch.from_numpy(teacher)
    function = functools.partial(by_the_book, torch, torch.log_softmax, beta=beta)
    if name == "fused-xent":
        function = functools.partial(ours.divergence, beta=beta, reduction="none")
    elif name == "torch.compile":
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)

    def call():
        losses = function(x, teacher)
        return losses.detach(), torch.autograd.grad(losses.sum(), x)[0]

    return call


def exact(x, teacher, beta):
    options = {"beta": beta, "reduction": "none", "backend": "numpy"}
    return fused_xent.fused_softmax_divergence(x.astype(float), teacher, **options)


def errors(got, want):
    loss, grad = (np.asarray(a[: len(want.loss)]) for a in got)
    norms = functools.partial(np.linalg.norm, axis=1)
    return float(abs(loss / want.loss - 1).max()), float(
        (norms(grad - want.grad) / norms(want.grad)).max()
    )


# This comes first, because after the next one torch's threads are slow to wake.
@pytest.mark.parametrize("name", ["fused-xent", "torch"])
def test_a_small_divergence(measure, name):
    x, teacher = torch.from_numpy(Workload((64, 10)).arrays()[0]).chunk(2)
    want, x = exact(x.numpy(), teacher.numpy(), 0).grad / 32, x.clone().requires_grad_()

    def call():
        if name == "fused-xent":
            return torch.autograd.grad(ours.divergence(x, teacher), x)[0]
        sides = x.log_softmax(-1), teacher.log_softmax(-1)
        loss = torch.nn.functional.kl_div(*sides, reduction="batchmean", log_target=True)
        return torch.autograd.grad(loss, x)[0]

    check = functools.partial(np.testing.assert_allclose, desired=want, atol=1e-7)
    measure("divergence", f"KL, {label((32, 10))}", name, call, check)


@pytest.mark.parametrize("name", ["fused-xent", "torch", "torch.compile", "JAX"])
@pytest.mark.parametrize("form", FORMS)
def test_divergence(measure, form, name):
    teacher = Workload((512, 50257)).arrays()[0]
    x = teacher + np.random.default_rng(1).standard_normal(teacher.shape, np.float32)
    want = exact(x[:8], teacher[:8], FORMS[form])
    call = step(name, x, teacher, FORMS[form])
    measure(
        "divergence",
        form,
        name,
        call,
        lambda got: np.testing.assert_array_less(errors(got, want), 1e-3),
        large=True,
    )


@pytest.mark.parametrize("name", ["fused-xent", "torch"])
@pytest.mark.parametrize("form", FORMS)
def test_near_the_teacher(measure, form, name):
    teacher = Workload((64, 50257)).arrays()[0]
    x = teacher + np.random.default_rng(1).uniform(-1e-3, 1e-3, teacher.shape).astype(np.float32)
    call = step(name, x, teacher, FORMS[form])
    loss_error, gradient_error = errors(call(), exact(x, teacher, FORMS[form]))
    measure(
        "near",
        f"{form}, {name}",
        "time",
        call,
        lambda got: np.testing.assert_allclose(got[0], 0, atol=1e-4),
        loss_error=loss_error,
        gradient_error=gradient_error,
    )


@pytest.mark.parametrize(
    ("tokens", "name"),
    [(2048, "fused-xent"), (2048, "products"), (2048, "TRL"), (1024, "fused-xent")],
)
@pytest.mark.parametrize("work", ["Jensen-Shannon", "log-probabilities and entropy"])
def test_heads(measure, work, tokens, name):
    torch.manual_seed(0)
    x, tx = torch.randn(2, tokens, 768)
    w, tw = 0.1 * torch.randn(2, 50257, 768)
    y, is_divergence = torch.randint(50257, (tokens,)), work == "Jensen-Shannon"
    x, w, row = x.clone().requires_grad_(), w.clone().requires_grad_(), f"{work}, {tokens} tokens"
    if name == "products":
        # The fourth is the teacher's, or the student's again on the way back.
        return measure("heads", row, name, *bare_products(x, w, (tx, tw)), rounds=2)

    def loss():
        if name == "fused-xent" and is_divergence:
            return ours.linear_divergence(x, w, tx, tw, beta=0.5, reduction="sum")
        if name == "fused-xent":
            return sum(ours.linear_token_log_probs(x, w, y, return_entropy=True)).sum()
        kernels = pytest.importorskip(
            "trl.kernels.chunked_divergence" if is_divergence else "trl.kernels"
        )
        if is_divergence:
            return kernels.ChunkedDivergenceFunction.apply(x, w, None, tx, tw, None, 0.5, 1.0)[
                0
            ].sum()
        return sum(kernels.ChunkedLogProbFunction.apply(x, w, None, y, 1.0, 32768)[:2]).sum()

    logits = x[:8] @ w.T
    p = torch.distributions.Categorical(logits=logits)
    rows = (
        by_the_book(torch, torch.log_softmax, logits, tx[:8] @ tw.T, 0.5)
        if is_divergence
        else p.log_prob(y[:8]) + p.entropy()
    )
    want = torch.autograd.grad(rows.sum(), x)[0][:8]
    return measure(
        "heads",
        row,
        name,
        lambda: torch.autograd.grad(loss(), (x, w)),
        lambda got: np.testing.assert_array_less((got[0][:8] - want).norm(), 1e-3 * want.norm()),
        rounds=2,
        large=True,
    )
