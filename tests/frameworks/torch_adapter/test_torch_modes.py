"""Each loss, under each way of differentiating, at the edges, against the float64 formulas."""

import functools
import math
import warnings

import pytest

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fused_xent.torch as ours

# Row 1 does not count, row 2 is confident, and the bias masks the last class of all rows.
X = torch.tensor([[0, 1, -1, 5], [2, 0, 1, 5], [12, 0, -2, 5], [-1, 0.5, 3, 5]])
HEAD, BIAS = torch.eye(4), torch.tensor([0, 0, 0, -math.inf])
TEACHER = torch.tensor([[1, 0, 2, 5], [0, 1, 1, 5], [9, 1, 0, 5], [0, 2, 1, 5.0]])
LABELS, IGNORED = torch.tensor([0, 2, 0, 1]), torch.tensor([0, -100, 0, 1])
TOKENS = torch.tensor([[0, 2], [-100, -100], [0, 1], [1, 2]])
MASK, COUNTED = torch.tensor([1.0, 0, 1, 1]), [0, 2, 3]


def cross_entropy(log_p):
    return -log_p.gather(1, LABELS[:, None])[:, 0]


def jensen_shannon(log_p):
    p, t = log_p.exp(), TEACHER[:, :3].double().softmax(1)
    return sum((a * (2 * a / (p + t)).log()).sum(1) for a in (p, t)) / 2


def entropy(log_p):
    return -(log_p.exp() * log_p).sum(1)


def two_tokens(log_p):
    return log_p.gather(1, TOKENS.clamp(0)).sum(1)


def call(name, is_linear, x, *arguments, **options):
    if is_linear:
        return getattr(ours, f"linear_{name}")(x, HEAD, *arguments, linear_bias=BIAS, **options)
    return getattr(ours, name)(x + BIAS, *arguments, **options)


def divergence(is_linear, x, **options):
    teacher = (TEACHER, HEAD) if is_linear else (TEACHER + BIAS,)
    options |= {"teacher_bias": BIAS} if is_linear else {}
    return call("divergence", is_linear, x, *teacher, beta=0.5, sample_weight=MASK, **options)


REDUCIBLE = {
    "ignored": (lambda *x, **o: call("cross_entropy", *x, IGNORED, **o), cross_entropy),
    "no weight": (
        lambda *x, **o: call("cross_entropy", *x, LABELS, sample_weight=MASK, **o),
        cross_entropy,
    ),
    "divergence": (divergence, jensen_shannon),
}
LOSSES = {
    name: (lambda *x, loss=loss: loss(*x, reduction="none"), formula)
    for name, (loss, formula) in REDUCIBLE.items()
} | {
    "token": (lambda *x: -call("token_log_probs", *x, IGNORED), cross_entropy),
    "two tokens": (lambda *x: call("token_log_probs", *x, TOKENS).sum(1), two_tokens),
    "entropy": (lambda *x: call("token_log_probs", *x, IGNORED, return_entropy=True)[1], entropy),
}


def backward(f, upstream, times=1, **options):
    x = X.clone().requires_grad_()
    value = f(x)
    return [torch.autograd.grad(value, x, upstream, True, **options)[0] for _ in range(times)][-1]


def by_jacobian(jacobian, upstream):
    assert not jacobian[1].any()
    return torch.einsum("r,rij->ij", upstream[COUNTED], jacobian[COUNTED])


def compiled(f, upstream):
    torch.compiler.reset()
    return backward(torch.compile(f, backend="aot_eager", fullgraph=True), upstream)


def traced(f, upstream):
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        return backward(torch.jit.trace(lambda x: f(x), X), upstream)


def transformed(f, upstream):
    return torch.func.grad(lambda x: (f(x) * upstream).sum())


def checkpointed(f, upstream, **options):
    x = X.clone().requires_grad_()
    checkpoint(f, x, **options).backward(upstream)
    return x.grad


def under(context):
    def run(f, upstream):
        with context():
            return backward(f, upstream)

    return run


def through_make_fx(f, upstream):
    return make_fx(lambda upstream: backward(f, upstream))(torch.ones_like(upstream))(upstream)


keeping_products = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
)
MODES = {
    "backward": backward,
    "twice": lambda f, upstream: backward(f, upstream, times=2),
    "create_graph": lambda f, upstream: backward(f, upstream, create_graph=True),
    "func.grad": lambda f, upstream: transformed(f, upstream)(X),
    "vmap": lambda f, upstream: torch.func.vmap(transformed(f, upstream))(X.expand(2, 4, 4))[1],
    "func.vjp": lambda f, upstream: torch.func.vjp(f, X)[1](upstream)[0],
    "grad of vmap": lambda f, upstream: transformed(
        lambda x: torch.func.vmap(f)(x[None])[0], upstream
    )(X),
    "compiled": compiled,
    "traced": traced,
    "checkpoint": functools.partial(checkpointed, use_reentrant=False),
    "reentrant checkpoint": functools.partial(checkpointed, use_reentrant=True),
    "selective checkpoint": functools.partial(
        checkpointed, use_reentrant=False, context_fn=keeping_products
    ),
    "saved-tensor hooks": under(
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
    ),
    "another default device": under(lambda: torch.device("meta")),
    "make_fx": through_make_fx,
}
JACOBIANS = {
    "forward mode": lambda f: torch.func.jacfwd(f)(X),
    "jacrev": lambda f: torch.func.jacrev(f)(X),
    "vectorized": lambda f: torch.autograd.functional.jacobian(f, X, vectorize=True),
}


def assert_gradient(got, formula, upstream):
    x = X.double().requires_grad_()
    losses = formula(x[:, :3].log_softmax(1))
    (want,) = torch.autograd.grad(losses[COUNTED], x, upstream[COUNTED].double())
    assert not got[1].any()
    assert not got[:, 3].any()
    assert ((got - want).norm(dim=1) <= 1e-5 * want.norm(dim=1)).all(), (got, want)


@pytest.mark.parametrize("is_linear", [False, True], ids=["plain", "linear"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("mode", [*MODES, *JACOBIANS])
def test_each_row_gets_its_own_upstream_gradient(name, is_linear, mode):
    loss, formula = LOSSES[name]

    def f(x):
        return loss(is_linear, x)

    for uncounted in [math.inf] if mode == "compiled" else [1, math.inf, math.nan]:
        upstream = torch.tensor([0.7, uncounted, -2, 1.3])
        if mode in MODES:
            assert_gradient(MODES[mode](f, upstream), formula, upstream)
        else:
            assert_gradient(by_jacobian(JACOBIANS[mode](f), upstream), formula, upstream)


@pytest.mark.parametrize("is_linear", [False, True], ids=["plain", "linear"])
@pytest.mark.parametrize("name", REDUCIBLE)
@pytest.mark.parametrize("mode", MODES)
def test_an_infinite_loss_scale_leaves_an_uncounted_row_at_0(name, is_linear, mode):
    loss, formula = REDUCIBLE[name]

    def f(x):
        return loss(is_linear, x)

    assert_gradient(MODES[mode](f, torch.tensor(6.0)), formula, torch.full((4,), 2))
    overflowed = MODES[mode](f, torch.tensor(math.inf))
    assert not overflowed[1].any()
    assert not overflowed[COUNTED].isfinite().all(1).any()


HESSIANS = {
    "forward over reverse": torch.func.hessian,
    "reverse twice": lambda f: torch.func.jacrev(torch.func.jacrev(f)),
    "create_graph": lambda f: functools.partial(torch.autograd.functional.hessian, f),
}


@pytest.mark.parametrize("is_linear", [False, True], ids=["plain", "linear"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("mode", HESSIANS)
def test_second_derivatives(name, is_linear, mode):
    loss, formula = LOSSES[name]
    got = HESSIANS[mode](lambda x: loss(is_linear, x).sum())(X)
    want = torch.func.hessian(lambda x: formula(x[:, :3].log_softmax(1))[COUNTED].sum())(X.double())
    torch.testing.assert_close(got, want.float(), rtol=1e-4, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize("is_linear", [False, True], ids=["plain", "linear"])
@pytest.mark.parametrize("name", LOSSES)
def test_other_settings_of_torch(name, is_linear):
    f, upstream = functools.partial(LOSSES[name][0], is_linear), torch.ones(4)
    value, grad = f(X), backward(f, upstream)
    with torch.autograd.detect_anomaly():
        assert torch.equal(backward(f, upstream), grad)
    with torch.inference_mode():
        assert torch.equal(f(X.clone()), value)
    try:
        torch.set_default_dtype(torch.float64)
        torch.testing.assert_close((f(X), backward(f, upstream)), (value, grad), rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        x = mode.from_tensor(X).requires_grad_()
        fakes = f(x), torch.autograd.grad(f(x).sum(), x)[0]
    assert [(t.shape, t.dtype) for t in fakes] == [(t.shape, t.dtype) for t in (value, grad)]


@pytest.mark.parametrize("name", ["cross_entropy", "divergence", "token_log_probs"])
def test_an_input_that_is_a_view_of_the_head(name):
    head = X.clone().requires_grad_()
    is_divergence = name == "divergence"
    got = getattr(ours, f"linear_{name}")(
        head[1:], head, *((TEACHER[1:], HEAD) if is_divergence else [LABELS[1:]])
    )
    want = getattr(ours, name)(head[1:] @ head.T, (TEACHER if is_divergence else LABELS)[1:])
    torch.testing.assert_close(*(torch.autograd.grad(t.sum(), head) for t in (got, want)))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
@pytest.mark.parametrize("is_linear", [False, True], ids=["plain", "linear"])
def test_several_unsigned_tokens(dtype, is_linear):
    got, want = (call("token_log_probs", is_linear, X, TOKENS.clamp(0).to(t)) for t in (dtype, int))
    assert torch.equal(got, want)


@pytest.mark.parametrize("chunk_size", [None, 5])
def test_the_products_are_counted(chunk_size):
    x, head = torch.ones(12, 8, requires_grad=True), torch.ones(30, 8, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        ours.linear_cross_entropy(x, head, torch.arange(12), chunk_size=chunk_size).backward()
    assert counter.get_total_flops() in (3 * 2 * 12 * 8 * 30, 4 * 2 * 12 * 8 * 30)


@pytest.mark.parametrize("is_linear", [False, True], ids=["plain", "linear"])
@pytest.mark.parametrize("index", [LABELS + 2, TOKENS + 2], ids=["one", "several"])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_bad_index_is_named(is_linear, index, is_compiled):
    torch.compiler.reset()
    f = torch.compile(call, backend="aot_eager", fullgraph=True) if is_compiled else call
    with pytest.raises(ValueError, match=r"^index\["):
        f("token_log_probs", is_linear, X, index)


def test_a_teachers_head_is_named():
    with pytest.raises(ValueError, match=r"^teacher_input and teacher_weight must"):
        ours.linear_divergence(X, HEAD, TEACHER, HEAD[:, :3])
    with pytest.raises(ValueError, match=r"^teacher_bias must"):
        ours.linear_divergence(X, HEAD, TEACHER, HEAD, teacher_bias=BIAS[:3])
