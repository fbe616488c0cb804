"""The torch adapter off the CPU, with Triton and without; and what needs a real GPU."""

import functools

import numpy as np
import pytest

import fused_xent
from random_problems import check_linear_problem, hard_problem, seeded
from support import assert_rows_close, assert_values_close, check

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import test_accuracy
import test_divergence
import test_random_torch
import test_torch_divergence
from fused_xent._backends.protocol import Shard
from fused_xent._inputs.tensors import to_library_of, view_of_torch
from fused_xent.torch import (
    cross_entropy,
    divergence,
    linear_cross_entropy,
    linear_divergence,
    linear_token_log_probs,
    token_log_probs,
)
from fused_xent.torch._kernels import self_check, triton
from fused_xent.torch._linear.products import Products
from torch_models import eager, transformed


def problem(device, rows=6, classes=300):
    torch.manual_seed(0)
    x = torch.randn(rows, classes, device=device, requires_grad=True)
    return x, torch.randint(classes, (rows,), device=device)


def with_gradients(loss, *inputs):
    upstream = torch.arange(2.0, 2 + loss.numel()).to(loss).view_as(loss)
    return loss, torch.autograd.grad(loss, inputs, upstream, retain_graph=True)


def on(device, way):
    def run(model, *inputs, upstream):
        model.options = {
            name: value.to(device) if torch.is_tensor(value) else value
            for name, value in model.options.items()
        }
        inputs = (t if t is None else t.to(device) for t in inputs)
        return [t.cpu() for t in way(model.to(device), *inputs, upstream=upstream)]

    return run


def record_launches(monkeypatch):
    """Returns a list that gets what each launch starts from."""
    from fused_xent._backends.triton.launch import Launch

    launches, launch = [], Launch.__call__

    def record(self, **given):
        launches.append(self._values[self._places["SOURCE"]] if "SOURCE" in self._places else None)
        launch(self, **given)

    monkeypatch.setattr(Launch, "__call__", record)
    return launches


def seeds(device):
    return range(40 if self_check.CROSS_ENTROPY.passes(torch.device(device)) else 600)


@pytest.mark.parametrize("way", [eager, transformed])
def test_random_problems(accelerator, way, share):
    for seed in seeds(accelerator)[share]:
        with seeded(seed) as rng:
            logits, targets, options = hard_problem(rng)
            options.pop("extras", None)
            options["grad_scale"] = test_random_torch.random_upstream(rng)
            call = functools.partial(test_random_torch.xent, on(accelerator, way), False)
            check(call, logits, targets, **options)


def test_random_linear_problems(accelerator, share):
    for seed in seeds(accelerator)[::2][share]:
        with seeded(seed) as rng:
            call = functools.partial(test_random_torch.linear_xent, on(accelerator, eager), False)
            check_linear_problem(call, rng, grad_scale=test_random_torch.random_upstream(rng))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7}, {"label_smoothing": 1e-9}], ids=str)
def test_confident_rows_are_relatively_exact(accelerator, dtype, one_hot, options):
    logits, labels = test_accuracy.hard_rows(70, np.dtype(dtype), options.get("temperature", 1))
    targets = np.eye(70)[labels] if one_hot else labels
    call = functools.partial(test_random_torch.xent, on(accelerator, eager), False, grad_scale=1)
    got = call(logits, targets, reduction="none", **options)
    want = fused_xent.fused_softmax_xent(logits.astype(float), labels, reduction="none", **options)
    relative, flushed = test_accuracy.bounds(logits.dtype)
    assert_values_close(got.loss, want.loss, relative, 70 * flushed)
    assert_rows_close(got.grad, want.grad, relative, 70 * flushed)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("compiled", [False, True])
def test_autograd_twice(accelerator, reduction, compiled):
    x, y = problem(accelerator)
    y[0], before, function = -100, x.detach().clone(), cross_entropy
    if compiled:
        torch.compiler.reset()
        function = torch.compile(cross_entropy, fullgraph=True, backend="aot_eager")
    weight = torch.rand(300, device=accelerator)
    options = {"weight": weight, "reduction": reduction, "label_smoothing": 0.1}
    got, want = (f(x, y, **options) for f in (function, F.cross_entropy))
    for _ in range(1 if compiled else 2):
        assert_close(with_gradients(got, x), with_gradients(want, x))
    assert_close(x, before, rtol=0, atol=0)


def test_numbers_on_the_device_and_token_log_probs(accelerator):
    x, y = problem(accelerator)
    count, temperature = (torch.tensor(number, device=accelerator) for number in (7, 2.0))
    for options in {}, {"temperature": temperature}:
        want = F.cross_entropy(x / options.get("temperature", 1), y, reduction="sum") / 7
        got = cross_entropy(x, y, normalizer=count, **options)
        assert_close(with_gradients(got, x), with_gradients(want, x))
    want = torch.distributions.Categorical(logits=x)
    assert_close(token_log_probs(x, y, return_entropy=True), (want.log_prob(y), want.entropy()))


def test_a_bad_label_gives_nan(accelerator):
    (x, _), y = problem(accelerator, 2, 5), torch.tensor([5, 1], device=accelerator)
    loss, (grad,) = with_gradients(cross_entropy(x, y), x)
    assert loss.isnan()
    assert grad[0].isnan().all()
    assert grad[1].isfinite().all()
    assert linear_cross_entropy(x, x, y).isnan()


@pytest.mark.parametrize("accelerator", ["triton"], indirect=True)
def test_the_backward_pass_only_writes(accelerator, monkeypatch):
    launches = record_launches(monkeypatch)
    x, y = problem(accelerator)
    for function in cross_entropy, torch.compile(cross_entropy, backend="aot_eager"):
        loss = function(x, y)
        launches.clear()
        loss.backward()
        assert launches == ["coefficients"]


@pytest.mark.parametrize("accelerator", ["triton"], indirect=True)
def test_shards_of_one_rank_and_of_three(accelerator, monkeypatch):
    """Each rank's call is made twice: first to learn what it sends, then with what all sent."""
    x, y = problem(accelerator)
    x.data[0, :7], y[0], y[1] = -torch.inf, 9, -100
    weight, q = torch.rand(300, device=accelerator), x.detach().softmax(-1)
    for targets, smoothing in (y, 0), (y[1:], 0.1), (q, 0):
        logits = x[-len(targets) :]
        want = cross_entropy(logits, targets, weight, label_smoothing=smoothing, z_loss=0.1)
        sent, shards = [], [slice(0, 7), slice(7, 8), slice(8, 300)]

        def gather(own, _, sent=sent):
            sent.append(own)
            return torch.stack(sent[:3])

        monkeypatch.setattr(triton, "all_gather", gather)
        for turn, own in enumerate(2 * shards):
            monkeypatch.setattr(
                "fused_xent.torch._entries.with_shard",
                lambda *a, own=own: a[-1]._replace(group=a[0], shard=Shard(own.start, 300)),
            )
            local = targets[:, own] if targets.ndim == 2 else targets
            got = cross_entropy(
                logits[:, own],
                local,
                weight,
                label_smoothing=smoothing,
                z_loss=0.1,
                process_group=1,
            )
            if turn >= 3:
                assert_close(got, want)
                assert_close(*(with_gradients(t, x)[1][0][:, own] for t in (got, want)))


@pytest.mark.parametrize("accelerator", ["triton"], indirect=True)
def test_the_array_calls_take_this_way_by_default(accelerator):
    x, y = problem(accelerator)
    x, count = x.detach(), torch.tensor(4, device=accelerator)
    want = fused_xent.fused_softmax_xent(*(view_of_torch(t.cpu()) for t in (x, y)), reduction="sum")
    got = fused_xent.fused_softmax_xent(x, y, normalizer=count, grad_scale=count)
    np.testing.assert_allclose(4 * got.loss.item(), want.loss, 1e-5)
    assert_rows_close(view_of_torch(got.grad.cpu()), want.grad, 1e-5)
    assert fused_xent.cross_entropy(x, y, normalizer=4) == got.loss
    assert_close(fused_xent.entropy(x.exp()), torch.distributions.Categorical(logits=x).entropy())

    with pytest.raises(ValueError, match="detach"):
        fused_xent.cross_entropy(x.clone().requires_grad_(), y)
    with pytest.raises(ValueError, match="out overlaps logits"):
        fused_xent.fused_softmax_xent(x[1:], y[1:], out=x[:-1])
    with pytest.raises(TypeError, match="out must have the gradient's type"):
        fused_xent.fused_softmax_xent(x, y, out=x.half())
    with pytest.raises(ValueError, match="backend must be None or 'triton'"):
        fused_xent.cross_entropy(x, y, backend="cpp")
    with pytest.raises(TypeError, match="targets must be on the CPU"):
        fused_xent.cross_entropy(np.zeros((6, 300)), y)


def test_the_linear_array_call(accelerator):
    def call(*operands, **options):
        def send(a):
            is_array = isinstance(a, np.ndarray)
            return to_library_of(torch.empty(0), a.copy()).to(accelerator) if is_array else a

        found = fused_xent.fused_linear_xent(
            *map(send, operands), **{name: send(value) for name, value in options.items()}
        )
        return [t if t is None else view_of_torch(t.cpu()) for t in found]

    for seed in range(12):
        with seeded(seed) as rng:
            check_linear_problem(call, rng)


def test_divergences_from_equal_to_far_apart(accelerator, share):
    call = functools.partial(test_torch_divergence.on_arrays, accelerator)
    for seed in seeds(accelerator)[:150][share]:
        test_divergence.check_random_problem(call, seed)


def test_distillation_and_an_entropy_bonus(accelerator):
    (x, y), (w, _) = problem(accelerator, 6, 8), problem(accelerator, 70, 8)
    mask, teacher = torch.arange(6, device=accelerator) > 1, (x.detach().flip(0), w.detach())
    p, t = (torch.distributions.Categorical(logits=F.linear(*layer)) for layer in ((x, w), teacher))
    want = torch.distributions.kl_divergence(t, p)[2:].mean() + (p.log_prob(y) + p.entropy()).sum()
    got = linear_divergence(x, w, *teacher, sample_weight=mask, chunk_size=4)
    got = got + sum(linear_token_log_probs(x, w, y, return_entropy=True, chunk_size=4)).sum()
    assert_close(with_gradients(got, x, w), with_gradients(want, x, w), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_divergence_twice_and_to_the_second_order(accelerator, reduction, dtype):
    x = problem(accelerator)[0].detach().to(dtype).T.requires_grad_()
    teacher, mask = x.detach().flip(1), torch.arange(6, device=accelerator) > 1
    p, t = (torch.distributions.Categorical(logits=side.T) for side in (x, teacher))
    want = torch.distributions.kl_divergence(t, p) * mask
    want = want if reduction == "none" else want.sum() / 4
    got = divergence(x, teacher, axis=0, sample_weight=mask, reduction=reduction)
    for _ in range(2):
        assert_close(with_gradients(got, x), with_gradients(want, x))
    first = (torch.autograd.grad(loss.sum(), x, create_graph=True)[0] for loss in (got, want))
    assert_close(*(torch.autograd.grad(grad.square().sum(), x) for grad in first))


def test_a_divergences_mask_may_come_from_inference_mode_or_be_reused(accelerator):
    x, _ = problem(accelerator)
    with torch.inference_mode():
        teacher, mask = x.flip(0), torch.arange(6, device=accelerator) > 1
    reused = mask.clone()
    losses = [divergence(x, teacher, sample_weight=given) for given in (mask, reused)]
    reused.zero_()
    want = with_gradients(divergence(x[2:], teacher[2:]), x)
    for loss in losses:
        assert_close(with_gradients(loss, x), want)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_an_odd_vocabulary_has_aligned_logits(accelerator, monkeypatch, compiled, chunk_size):
    (x, y), (w, _) = problem(accelerator, 6, 8), problem(accelerator, 301, 8)
    strides, write = set(), Products.write_logits
    monkeypatch.setattr(
        Products, "write_logits", lambda *a: (strides.add(a[-1].stride(0)), write(*a))
    )
    torch.compiler.reset()
    backend = "inductor" if accelerator == "cuda" else "aot_eager"
    function = torch.compile(linear_cross_entropy, backend=backend, disable=not compiled)
    got, want = function(x, w, y, chunk_size=chunk_size), F.cross_entropy(F.linear(x, w), y)
    assert_close(with_gradients(got, x, w), with_gradients(want, x, w), rtol=1e-4, atol=1e-4)
    assert strides == {304}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("classes", [257, 1006])
def test_an_odd_vocabulary_in_a_half_type(accelerator, dtype, classes):
    """The last classes have products of their own, and here they are the labels."""
    x, w, bias = (
        problem(accelerator, *shape)[0] for shape in [(40, 16), (classes, 16), (1, classes)]
    )
    y = torch.arange(classes - 40, classes, device=accelerator)
    exact = [t.detach().to(dtype).double().div(4).requires_grad_() for t in (x, w, bias[0])]
    want = torch.autograd.grad(F.cross_entropy(F.linear(*exact), y), exact)
    for is_mixed, chunk_size in (False, 16), (False, None), (True, 16):
        own = [t.detach().to(torch.float32 if is_mixed else dtype).requires_grad_() for t in exact]
        with torch.autocast(accelerator, dtype, enabled=is_mixed):
            loss = linear_cross_entropy(*own[:2], y, linear_bias=own[2], chunk_size=chunk_size)
        for got, right in zip(torch.autograd.grad(loss, own), want, strict=True):
            assert (got - right).norm() < torch.finfo(dtype).eps * right.norm()


class Foreign:
    """A GPU array of some other library, which offers DLPack and nothing else."""

    def __init__(self, tensor):
        self.tensor, self.device = tensor, tensor.device

    def __dlpack__(self, stream=None, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __array__(self, *_, **__):
        raise AssertionError("it was copied to the host")


def from_dlpack(tensor):
    return Foreign(tensor)


@pytest.mark.parametrize("accelerator", ["triton"], indirect=True)
def test_other_libraries_come_through_dlpack(accelerator, monkeypatch):
    monkeypatch.setattr("fused_xent._inputs.tensors._HOST_MEMORY", ())
    x, y = problem(accelerator)
    want, logits = fused_xent.fused_softmax_xent(x.detach(), y), Foreign(x.detach().clone())
    assert_close(fused_xent.fused_softmax_xent(logits, Foreign(y)).grad.tensor, want.grad)
    loss, grad = fused_xent.fused_softmax_xent(logits, Foreign(y), out=logits)
    assert grad is logits
    assert_close((loss.tensor, logits.tensor), tuple(want))


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7}, {"normalizer": 3}], ids=str)
@pytest.mark.parametrize("linear", [False, True])
def test_cuda_graphs_are_kept_from_freezing_a_number(linear, options):
    x, y = problem("cpu")

    def step(x):
        loss = (
            linear_cross_entropy(x, x, y % 6, **options)
            if linear
            else cross_entropy(x, y, **options)
        )
        return torch.autograd.grad(loss, x)

    targets = [node.target for node in make_fx(step)(x).graph.nodes]
    ours = [t for t in targets if getattr(t, "namespace", None) == "fused_xent"]
    assert {torch.Tag.cudagraph_unsafe in t.tags for t in ours} == {bool(options)}


def test_options_on_the_device_are_exact_in_any_type_and_are_checked_together(accelerator):
    x, y = problem(accelerator)
    number = torch.tensor(0.1, dtype=torch.bfloat16, device=accelerator)
    want = F.cross_entropy(x.double(), y, label_smoothing=number.item())
    assert_close(cross_entropy(x.double(), y, label_smoothing=number), want, rtol=1e-13, atol=0)
    for target, smoothing in (x.detach(), 0), (y, 0.1):
        with pytest.raises(ValueError, match="focal_gamma needs"):
            cross_entropy(x, target, focal_gamma=number, label_smoothing=smoothing)


@pytest.mark.parametrize("weight", [None, torch.ones(3)], ids=["plain", "weighted"])
def test_the_lowest_finite_logit_under_a_temperature(accelerator, weight):
    x = torch.tensor([[0, 1, torch.finfo().min]], device=accelerator)
    y = torch.tensor([0], device=accelerator)
    loss = cross_entropy(
        x, y, weight if weight is None else weight.to(x), label_smoothing=0.1, temperature=0.7
    )
    assert loss.item() == pytest.approx(torch.finfo().max * 0.1 / 3 / 0.7, rel=1e-5)


def test_vectors_of_wider_targets_stay_within_their_aligned_bytes(device):
    from fused_xent._backends.triton.geometry import Limits, describe, signature_of

    logits, memory = torch.zeros(1, 68, device=device).bfloat16(), torch.zeros(80, device=device)
    for offset, width in (0, 4), (4, 1), (8, 4):
        matrices = {
            "logits": signature_of(logits),
            "other": signature_of(memory[None, offset:][:, :68]),
        }
        assert describe(matrices, "measure", Limits(16, 128)).tiling.other_vector == width


@pytest.mark.hardware
def test_a_number_may_change_under_cuda_graphs(device):
    x, y = problem(device)
    compiled = torch.compile(cross_entropy, mode="reduce-overhead", fullgraph=True)
    for count in 1.5, 2.5, 3.5, 4.5, 5.5:
        want = F.cross_entropy(x, y, reduction="sum") / count
        assert_close(compiled(x.detach(), y, normalizer=count), want)


@pytest.mark.hardware
def test_a_captured_graph_on_a_side_stream(device):
    x, y = problem(device, 64, 50257)
    x, graph = x.detach(), torch.cuda.CUDAGraph()
    call = functools.partial(fused_xent.fused_softmax_xent, x, y, normalizer=64, temperature=0.7)
    call()
    with torch.cuda.graph(graph):
        captured = call()
    x.mul_(2)
    graph.replay()
    assert_close(tuple(captured), tuple(call()), rtol=0, atol=0)


@pytest.mark.hardware
def test_no_synchronisation(accelerator):
    x, y = problem(accelerator)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = cross_entropy(x, y, normalizer=(y >= 0).sum()) + cross_entropy(x, y, normalizer=3)
        (loss + linear_cross_entropy(x, x, y % 6, normalizer=3)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


@pytest.mark.hardware
def test_more_than_2_to_the_31_elements(device):
    x, y = problem(device, 2, 2**16)
    logits = x.detach().half().repeat(2**14 + 1, 1)
    want = fused_xent.fused_softmax_xent(logits[:2], y, reduction="none").grad
    fused_xent.fused_softmax_xent(logits, y.repeat(2**14 + 1), reduction="none", out=logits)
    assert_close(logits[-2:], want, rtol=0, atol=0)


@pytest.mark.hardware
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_cupy_and_jax(device, library):
    xp, x = pytest.importorskip(library), np.random.default_rng(0).random((5, 40), np.float32)
    got = fused_xent.fused_softmax_xent(xp.asarray(x)[:, ::-1], xp.arange(5))
    assert type(got.grad) is type(xp.asarray(x))
    want = fused_xent.fused_softmax_xent(x[:, ::-1], range(5)).grad
    assert_rows_close(torch.from_dlpack(got.grad).cpu().numpy(), want, 1e-5)
