"""Forward plus backward through each framework's own differentiation."""

import functools

import pytest

from contenders import jax_step, torch_step
from workloads import checker, label, workload


@pytest.mark.parametrize("name", ["fused-xent", "torch", "torch.compile"])
@pytest.mark.parametrize(
    "shape", [(16, 10), (100, 100), (256, 1000), (8192, 1000), (1024, 50257)], ids=str
)
def test_torch(measure, shape, name):
    problem = workload(shape)
    function = (
        pytest.importorskip("fused_xent.torch").cross_entropy if name == "fused-xent" else None
    )
    call = torch_step(*problem, compiled=name == "torch.compile", loss_function=function)
    measure("torch", label(shape), name, call, checker(*problem), large=shape[1] > 1000)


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
    "shape", [(32, 10), (16384, 100), (256, 1000), (8192, 1000), (1024, 50257)], ids=str
)
def test_jax(measure, shape, name):
    problem = workload(shape)
    call = jax_step(*problem, module="optax" if name == "optax" else "fused_xent.jax")
    measure("jax", label(shape), name, call, checker(*problem), large=shape[1] > 1000)
