"""Forward plus backward through each framework's own differentiation."""

import functools

import pytest

from contenders import jax_step, ours, torch_step
from workloads import checker, label, workload


@pytest.mark.parametrize("name", ["fused-xent", "torch", "torch.compile", "array call"])
@pytest.mark.parametrize(
    "shape", [(16, 10), (100, 100), (256, 1000), (1000, 1000), (8192, 1000), (1024, 50257)], ids=str
)
def test_torch(measure, shape, name):
    problem = workload(shape)
    function = (
        pytest.importorskip("fused_xent.torch").cross_entropy if name == "fused-xent" else None
    )
    call = torch_step(*problem, compiled=name == "torch.compile", loss_function=function)
    call = ours(*problem) if name == "array call" else call
    measure("torch", label(shape), name, call, checker(*problem), large=shape[1] > 1000)


@pytest.mark.parametrize("name", ["fused-xent", "torch"])
@pytest.mark.parametrize("case", ["func.grad", "vmap of grad", "soft targets", "row weights"])
@pytest.mark.parametrize("shape", [(32, 10), (256, 1000), (256, 50257)], ids=str)
def test_beyond_the_logits(measure, shape, case, name):
    """Under transforms, and with targets or weights that require grad."""
    torch, adapter = (pytest.importorskip(module) for module in ("torch", "fused_xent.torch"))
    problem = workload(shape, soft=case == "soft targets")
    x, y, s = *map(torch.from_numpy, problem), torch.ones(shape[0], requires_grad=True)
    function = (adapter if name == "fused-xent" else torch.nn.functional).cross_entropy

    def transformed():
        differentiated = torch.func.grad_and_value(function)
        if case == "func.grad":
            return differentiated(x, y)[::-1]
        grads, losses = torch.func.vmap(differentiated)(x, y)
        return losses.mean(), grads.div_(len(x))

    def learning():
        inputs = x.requires_grad_(), y.requires_grad_() if case == "soft targets" else s
        if case == "soft targets":
            loss = function(x, y)
        elif name == "torch":
            loss = (s * function(x, y, reduction="none")).sum() / s.sum()
        else:
            loss = function(x, y, sample_weight=s)
        return loss.detach(), torch.autograd.grad(loss, inputs)[0]

    call = transformed if "grad" in case else learning
    measure(
        "beyond", f"{label(shape)}, {case}", name, call, checker(*problem), large=shape[1] > 1000
    )


@pytest.mark.parametrize("name", ["whole", "one rank"])
@pytest.mark.parametrize("shape", [(8192, 1000), (1024, 50257)], ids=str)
def test_shards(measure, shape, name):
    function, dist = (pytest.importorskip(m) for m in ("fused_xent.torch", "torch.distributed"))
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group = dist.group.WORLD if name == "one rank" else None
    problem, loss = workload(shape), functools.partial(function.cross_entropy, process_group=group)
    call = torch_step(*problem, loss_function=loss)
    measure("shards", label(shape), name, call, checker(*problem), large=True)


@pytest.mark.parametrize("name", ["fused-xent", "optax"])
@pytest.mark.parametrize(
    "shape",
    [(16, 10), (100, 100), (300000, 4), (16384, 100), (256, 1000), (8192, 1000), (1024, 50257)],
    ids=str,
)
def test_jax(measure, shape, name):
    problem = workload(shape)
    call = jax_step(*problem, module="optax" if name == "optax" else "fused_xent.jax")
    measure("jax", label(shape), name, call, checker(*problem), large=shape[1] > 1000)
