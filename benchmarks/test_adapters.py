"""Forward plus backward through each framework's own differentiation."""

import functools
import os

import numpy as np
import pytest

from common import checker, label, named
from fused_xent.benchmark._contenders import autograd_step
from fused_xent.benchmark._workload import Workload

SHAPES = [(16, 10), (100, 100), (256, 1000), (300000, 4), (1000, 1000), (8192, 1000), (1024, 50257)]


@pytest.mark.parametrize(
    ("under", "shape", "name"),
    [
        (under, shape, name)
        for under in ("torch", "jax")
        for shape in SHAPES
        for name in [*named(under), "array call"]
        if name != "copy"
    ],
    ids=str,
)
def test_adapter(measure_contender, under, shape, name):
    contender = named()["fused-xent"] if name == "array call" else named(under)[name]
    measure_contender(under, label(shape), name, contender, Workload(shape))


@pytest.mark.parametrize("name", ["fused-xent", "torch"])
@pytest.mark.parametrize("case", ["func.grad", "vmap of grad", "soft targets", "row weights"])
@pytest.mark.parametrize("shape", [(32, 10), (256, 1000), (256, 50257)], ids=str)
def test_beyond_the_logits(measure, shape, case, name):
    """Under transforms, and with targets or weights that require grad."""
    torch, adapter = (pytest.importorskip(module) for module in ("torch", "fused_xent.torch"))
    work = Workload(shape, has_probabilities=case == "soft targets")
    x, y, s = *map(torch.from_numpy, work.arrays()), torch.ones(shape[0], requires_grad=True)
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
        "beyond",
        f"{label(shape)}, {case}",
        name,
        call,
        checker(work, contender=name),
        large=shape[1] > 1000,
    )


@pytest.mark.parametrize("name", ["whole", "one rank"])
@pytest.mark.parametrize("shape", [(8192, 1000), (1024, 50257)], ids=str)
def test_shards(measure_step, shape, name):
    function, dist = (pytest.importorskip(m) for m in ("fused_xent.torch", "torch.distributed"))
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group = dist.group.WORLD if name == "one rank" else None
    work, loss = Workload(shape), functools.partial(function.cross_entropy, process_group=group)
    measure_step("shards", label(shape), name, autograd_step(work, "cpu", loss), work)


@pytest.mark.parametrize("name", ["fused-xent", "optax"])
@pytest.mark.parametrize(("rows", "dtype"), [(4096, "float32"), (4096, "bfloat16")])
def test_jax_linear(measure, rows, dtype, name):
    """The memory is that of XLA's own analysis, without the inputs and the results."""
    jax, optax, ours = (pytest.importorskip(m) for m in ("jax", "optax", "fused_xent.jax"))
    rng = np.random.default_rng(0)
    x = jax.numpy.asarray(rng.standard_normal((rows, 512)), dtype)
    w = jax.numpy.asarray(0.1 * rng.standard_normal((512, 50257)), dtype)
    y = jax.numpy.asarray(rng.integers(50257, size=rows))

    def whole(x, w, y):
        return optax.softmax_cross_entropy_with_integer_labels((x @ w).astype("float32"), y)

    losses = whole if name == "optax" else ours.linear_softmax_cross_entropy_with_integer_labels
    step = (
        jax.jit(jax.value_and_grad(lambda *a: losses(*a).mean(), (0, 1))).lower(x, w, y).compile()
    )
    want = jax.grad(lambda x: whole(x, w.astype("f4"), y[:8]).sum() / rows)(x[:8].astype("f4"))

    def check(result):
        error = np.linalg.norm(result[1][0][:8] - want) / np.linalg.norm(want)
        assert error < (1e-4 if dtype == "float32" else 2e-2)

    row, peak = f"{label((rows, 512, 50257))}, {dtype}", step.memory_analysis().temp_size_in_bytes
    measure(
        "jax linear",
        row,
        name,
        lambda: jax.block_until_ready(step(x, w, y)),
        check,
        peak_mib=peak / 2**20,
    )


@pytest.mark.parametrize("name", ["fused-xent", "peer"])
@pytest.mark.parametrize("shape", [(32, 10), (1024, 30000)], ids=str)
def test_keras(measure, shape, name):
    """A step of a dense layer on 32 features. KERAS_BACKEND chooses the backend."""
    os.environ.setdefault("KERAS_BACKEND", "jax")
    keras, ours = (pytest.importorskip(module) for module in ("keras", "fused_xent.keras"))
    x, y = Workload((shape[0], 32)).arrays()
    y %= shape[1]
    model = keras.Sequential([keras.layers.Dense(shape[1], kernel_initializer="zeros")])
    model.compile(
        "sgd", (keras.losses if name == "peer" else ours).SparseCategoricalCrossentropy(True)
    )
    check = functools.partial(np.testing.assert_allclose, desired=np.log(shape[1]), rtol=1e-5)
    row = f"{label(shape)}, {keras.backend.backend()}"
    measure("keras", row, name, lambda: model.train_on_batch(x, y), check)
