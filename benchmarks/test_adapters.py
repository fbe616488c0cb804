"""Forward plus backward through each framework's own differentiation."""

import pytest

from contenders import jax_step, torch_step
from workloads import checker, label, workload


@pytest.mark.parametrize("name", ["fused-xent", "torch", "torch.compile"])
@pytest.mark.parametrize("shape", [(32, 10), (8192, 1000), (1024, 50257)], ids=str)
def test_torch(measure, shape, name):
    problem = workload(shape)
    function = (
        pytest.importorskip("fused_xent.torch").cross_entropy if name == "fused-xent" else None
    )
    call = torch_step(*problem, compiled=name == "torch.compile", loss_function=function)
    measure("torch", label(shape), name, call, checker(*problem), large=shape[1] > 1000)


@pytest.mark.parametrize("name", ["fused-xent", "optax"])
@pytest.mark.parametrize(
    "shape", [(32, 10), (16384, 100), (256, 1000), (8192, 1000), (1024, 50257)], ids=str
)
def test_jax(measure, shape, name):
    problem = workload(shape)
    call = jax_step(*problem, module="optax" if name == "optax" else "fused_xent.jax")
    measure("jax", label(shape), name, call, checker(*problem), large=shape[1] > 1000)
