"""A GPU routine is used only after it has solved a known problem on that device."""

import functools
import warnings

import pytest

import fused_xent
from support import run_python

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from test_gpu_torch import problem, record_launches, with_gradients
from torch.testing import assert_close

from fused_xent.torch import cross_entropy, divergence
from fused_xent.torch._kernels import self_check
from fused_xent.torch._kernels.self_check import CROSS_ENTROPY, DIVERGENCE
from fused_xent.torch._linear import products

on_triton = pytest.mark.parametrize("accelerator", ["triton"], indirect=True)


@pytest.fixture
def unchecked(accelerator, monkeypatch):
    """A device on which no check has run yet."""
    monkeypatch.setattr(self_check, "_GPU", accelerator)
    for check in CROSS_ENTROPY, DIVERGENCE, products.HALF_PRODUCTS:
        fresh = self_check.Check(check._subject, check._solve)
        monkeypatch.setattr(check, "failure", fresh.failure)
        monkeypatch.setattr(check, "passes", fresh.passes)
    return accelerator


def spoil(monkeypatch, argument, change):
    """From now on each kernel gets a wrong value for one of its arguments."""
    from fused_xent._backends.triton.launch import Launch

    launch = Launch.__call__

    def wrong(self, **given):
        if argument in self._places:
            given[argument] = change(given.get(argument, self._values[self._places[argument]]))
        launch(self, **given)

    monkeypatch.setattr(Launch, "__call__", wrong)


def kl(x, teacher):
    return F.kl_div(x.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


@on_triton
@pytest.mark.parametrize(
    ("argument", "change"),
    [
        ("rate", lambda rate: rate * 1.001),
        ("gradient_scale", lambda scale: scale * 1.0001),
        ("pieces", lambda pieces: max(pieces - 1, 1)),
        ("classes", lambda classes: classes - 1),
        ("count", lambda count: count - 1),
    ],
)
@pytest.mark.parametrize("is_divergence", [False, True])
def test_a_wrong_kernel_gives_one_warning_and_right_results(
    unchecked, monkeypatch, is_divergence, argument, change
):
    spoil(monkeypatch, argument, change)
    x, y = problem(unchecked)
    adapter, theirs, array_call = cross_entropy, F.cross_entropy, fused_xent.fused_softmax_xent
    if is_divergence:
        y, adapter, theirs = x.detach().flip(0), divergence, kl
        array_call = fused_xent.fused_softmax_divergence
    want = theirs(x, y)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "fused-xent")
        for _ in range(2):
            assert_close(with_gradients(adapter(x, y), x), with_gradients(want, x))
            assert_close(
                tuple(array_call(x.detach(), y)),
                (want, *torch.autograd.grad(want, x, retain_graph=True)),
            )
    (message,) = (str(warning.message) for warning in caught)
    name = torch.cuda.get_device_name() if unchecked == "cuda" else "cpu"
    for part in name, torch.__version__, pytest.importorskip("triton").__version__, "is wrong":
        assert part in message
    with pytest.raises(ValueError, match=r"needs Triton, but .* is wrong"):
        array_call(x.detach(), y, backend="triton")


@on_triton
def test_what_has_no_torch_operations_is_refused(unchecked, monkeypatch):
    spoil(monkeypatch, "rate", lambda rate: rate * 1.001)
    x, y = (t.detach() for t in problem(unchecked))
    with_extras = functools.partial(fused_xent.fused_softmax_xent, targets=y, extras=["entropy"])
    for call in with_extras, fused_xent.softmax, fused_xent.logsumexp, fused_xent.entropy:
        with pytest.raises(ValueError, match="needs Triton"):
            call(x)


@on_triton
def test_right_kernels_pass_and_are_checked_once(unchecked, monkeypatch):
    (x, y), launches = problem(unchecked), record_launches(monkeypatch)
    for loss, other in (cross_entropy, y), (divergence, x.detach()):
        loss(x, other, reduction="none")
        assert len(launches) > 1
        launches.clear()
        loss(x, other, reduction="none")
        assert len(launches) == 1
        launches.clear()


@on_triton
@pytest.mark.parametrize("fault", [None, "rounds", "keeps the first"])
def test_the_float32_sum_of_half_products(unchecked, monkeypatch, fault):
    def add(total, grad, x, first):
        product = grad.T @ x if fault == "rounds" else grad.T.float() @ x.float()
        (total.copy_ if first and fault != "keeps the first" else total.add_)(product)

    if fault or unchecked == "cpu":
        monkeypatch.setattr(products, "_add_half_product", add)
    monkeypatch.setattr(products, "_can_sum_halves", lambda _: True)
    x = torch.ones(3, 2, dtype=torch.bfloat16, device=unchecked)
    total = torch.full((2, 2), torch.nan, device=unchecked)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "fused-xent")
        for first in True, False:
            products.add_weight_gradient(total, x, x, first)
    assert (total == 6).all()
    assert ["cuBLAS" in str(warning.message) for warning in caught] == [True] * bool(fault)


def test_without_triton_there_is_one_warning_and_the_cpu_never_imports_it():
    done = run_python("""
        import sys, warnings, torch
        from fused_xent.torch import cross_entropy
        from fused_xent.torch._kernels import self_check
        cross_entropy(torch.zeros(1, 2, requires_grad=True), torch.tensor([0])).backward()
        assert "triton" not in sys.modules
        sys.modules["triton"], self_check._GPU = None, "cpu"
        warnings.simplefilter("always")
        assert not any(self_check.CROSS_ENTROPY.passes(torch.device("cpu")) for _ in range(2))
    """)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("computes with torch operations") == 1
    assert "Triton absent" in done.stderr


def in_context(make):
    def run(function, x):
        with make():
            return function(x)

    return run


FIRST_CALLERS = {
    "grad": lambda f, x: torch.func.grad_and_value(f)(x)[1],
    "vmap": lambda f, x: torch.func.vmap(f)(x[None])[0],
    "compile": lambda f, x: torch.compile(f, backend="aot_eager", fullgraph=True)(x),
    "make_fx": lambda f, x: torch.fx.experimental.proxy_tensor.make_fx(f)(x)(x),
    "inference": in_context(torch.inference_mode),
}


@on_triton
@pytest.mark.parametrize("caller", FIRST_CALLERS)
def test_the_first_call_may_be_traced_or_transformed(unchecked, caller):
    x, y = (t.detach() for t in problem(unchecked))
    teacher = x.flip(0)
    torch.compiler.reset()
    got = FIRST_CALLERS[caller](lambda x: cross_entropy(x, y) + divergence(x, teacher), x)
    assert_close(got, F.cross_entropy(x, y) + kl(x, teacher))
    assert [check.failure.cache_info().misses for check in (CROSS_ENTROPY, DIVERGENCE)] == [1, 1]


def test_an_array_call_in_a_compiled_function(device):
    x, y = (t.detach() for t in problem(device))
    call = functools.partial(fused_xent.cross_entropy, backend="triton")
    CROSS_ENTROPY.failure.cache_clear()
    assert_close(torch.compile(call)(x, y), F.cross_entropy(x, y))


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_the_jit_tracer_does_not_see_a_check(device):
    CROSS_ENTROPY.failure.cache_clear()
    x = torch.ones(1, device=device)
    traced = torch.jit.trace(lambda x: x * float(CROSS_ENTROPY.failure(x.device) is None), x)
    assert traced(x) == 1
    assert len(list(traced.graph.nodes())) <= 2


@pytest.mark.hardware
@pytest.mark.parametrize("way", ["capture", "reduce-overhead", "sync debug"])
def test_the_first_call_of_a_process_may_not_synchronise(way):
    done = run_python(f"""
        import torch, warnings
        from fused_xent.torch import divergence, linear_cross_entropy
        from fused_xent.torch._kernels import self_check
        from fused_xent.torch._linear import products
        warnings.filterwarnings("error", "fused-xent")
        x, w = (torch.randn(n, 8, device="cuda").bfloat16().requires_grad_() for n in (96, 301))
        y, teacher = torch.arange(96, device="cuda"), torch.randn_like(x)
        (x @ w.T).sum().backward()  # cuBLAS cannot start during a capture.

        def loss():
            return linear_cross_entropy(x, w, y, chunk_size=32) + divergence(x, teacher)

        def step(loss=loss):
            return torch.autograd.grad(loss(), (x, w))

        if "{way}" == "capture":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                got = step()
            x.data.mul_(2)
            graph.replay()
        elif "{way}" == "reduce-overhead":
            compiled = torch.compile(loss, mode="reduce-overhead")
            for _ in range(4):
                got = [grad.clone() for grad in step(compiled)]
        else:
            torch.cuda.set_sync_debug_mode("error")
            got = step()
            assert torch.cuda.get_sync_debug_mode() == 2
            torch.cuda.set_sync_debug_mode("default")
        checks = self_check.CROSS_ENTROPY, self_check.DIVERGENCE, products.HALF_PRODUCTS
        assert [check.failure.cache_info().misses for check in checks] == [1, 1, 1]
        torch.testing.assert_close(list(got), list(step()), rtol=2e-2, atol=1e-3)
    """)
    assert done.returncode == 0, done.stderr[-3000:]
