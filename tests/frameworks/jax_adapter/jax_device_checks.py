"""Run by test_jax_programs.py, because the number of devices is fixed when JAX starts."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding

import fused_xent.jax as ours
from fused_xent.jax._custom_call import _TARGET

jax.config.update("jax_num_cpu_devices", 4)
LOGITS = np.cos(np.arange(8 * 4 * 256, dtype="float32")).reshape(8, 4, 256)
TARGETS = {
    "softmax_cross_entropy": np.exp(-LOGITS) / 300,
    "softmax_cross_entropy_with_integer_labels": np.arange(32, dtype="int32").reshape(8, 4),
}


def close(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-6), got, want)


def step(function):
    return jax.value_and_grad(lambda x, y: function(x, y).mean())


for (name, targets), kind in itertools.product(TARGETS.items(), [AxisType.Auto, AxisType.Explicit]):
    mesh, function = jax.make_mesh((2, 2), ("a", "b"), (kind, kind)), getattr(ours, name)
    want = step(getattr(optax, name))(LOGITS, targets)
    for spec in ("a", "b", None), (("a", "b"), None, None), ("a", None, "b"):
        x, y = (
            jax.device_put(array, NamedSharding(mesh, jax.P(*spec[: array.ndim])))
            for array in (LOGITS, targets)
        )
        with jax.set_mesh(mesh):
            compiled = jax.jit(step(function)).lower(x, y).compile()
            for got in compiled(x, y), step(function)(x, y):
                close(got, want)
                assert got[1].sharding.is_equivalent_to(x.sharding, 3)
            if spec[2] is None or kind == AxisType.Explicit:
                # Only the numbers of whole rows may travel, and those only between a row's shards.
                gathered = re.findall(r"(\d+)\]\S* all-gather\(", compiled.as_text())
                assert set(gathered) <= ({"2"} if spec[2] else set()), (name, kind, spec)
                assert (_TARGET in compiled.as_text()) == (spec[2] is None)
            if spec[1] is not None:
                close(step(jax.vmap(function))(x, y), want)
                close(
                    jax.grad(lambda x, y=y, f=function: (step(f)(x, y)[1] ** 2).sum())(x).sum(), 0
                )

with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)):
    q = TARGETS["softmax_cross_entropy"]
    for specs, axis in [
        (((), ("a",)), -1),
        (((None, None, "b"),) * 2, (1, 2)),
        ((("a", "b"), ("a",)), None),
    ]:
        x, y = (jax.device_put(a, jax.P(*spec)) for a, spec in zip((LOGITS, q), specs, strict=True))
        got, want = (functools.partial(m.softmax_cross_entropy, axis=axis) for m in (ours, optax))
        assert jax.typeof(got(x, y)) == jax.typeof(want(x, y))
        close(jax.jit(step(got))(x, y)[0], want(x, y).mean())
        jax.jit(lambda x, y, f=got: jax.jvp(lambda x: step(f)(x, y), [x], [x]))(x, y)

function = ours.softmax_cross_entropy_with_integer_labels
operands = jnp.asarray(LOGITS[:4]), TARGETS[function.__name__][:4]
close(jax.pmap(step(function))(*operands), jax.vmap(step(function))(*operands))

for kind in AxisType.Auto, AxisType.Explicit:
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    # The options and the class weights have no rows, and are on every device.
    x, y = (jax.device_put(a, NamedSharding(mesh, jax.P("a"))) for a in operands)
    weighted = jax.jit(
        lambda x, y, w, t: step(functools.partial(function, weight=w, temperature=t))(x, y)
    )
    with jax.set_mesh(mesh):
        got = weighted(x, y, 1 + LOGITS[0, 0], 0.5)
    close(got, weighted(*operands, 1 + LOGITS[0, 0], 0.5))

    hidden = np.cos(np.arange(4 * 22 * 8, dtype="float32")).reshape(4, 22, 8)
    layer = hidden, LOGITS[:, 0], np.arange(4 * 22, dtype="int32").reshape(4, 22)
    linear = functools.partial(ours.linear_softmax_cross_entropy_with_integer_labels, chunk_size=32)
    linear_step = jax.jit(jax.value_and_grad(lambda *a, f=linear: f(*a).mean(), (0, 1)))
    plain = jax.value_and_grad(lambda x, w, y: function(x @ w, y).mean(), (0, 1))
    for rows, of_kernel in [
        ((("a", "b"),), ()),
        (("a", "b"), ()),
        ((None, "b"), ()),
        (("a",), (None, "b")),
        (("a",), ("a",)),
    ]:
        specs = (NamedSharding(mesh, jax.P(*spec)) for spec in (rows, of_kernel, rows))
        placed = [jax.device_put(*pair) for pair in zip(layer, specs, strict=True)]
        with jax.set_mesh(mesh):
            compiled = linear_step.lower(*placed).compile()
            got = compiled(*placed)
        close(got, plain(*layer))
        assert got[1][0].sharding.is_equivalent_to(placed[0].sharding, 3)
        if not of_kernel:
            moves = re.findall(r"(all-gather|all-to-all|collective-permute)\(", compiled.as_text())
            assert not moves, (kind, rows, moves)

    with jax.set_mesh(mesh):
        got = linear_step(*jax.device_put(layer, (jax.P(), jax.P(), jax.P("a"))))
    close(got, plain(*layer))

    specs = jax.P("a"), jax.P(), jax.P("a")
    mapped = jax.shard_map(linear, mesh=mesh, in_specs=specs, out_specs=jax.P("a"))
    placed = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(layer, specs, strict=True)]
    with jax.set_mesh(mesh):
        got = jax.jit(jax.value_and_grad(lambda *a, f=mapped: f(*a).mean(), (0, 1)))(*placed)
    close(got, plain(*layer))

# Devices that hold nothing of the batch do not enlarge a chunk, and `jit` may shard it unseen.
shapes = ((4,) * 6 + (8,), "f4"), ((8, 4096), "f4"), ((4,) * 6, "i4")
shapes = [jax.ShapeDtypeStruct(*pair) for pair in shapes]
assert linear_step.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 4 << 20
mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))
specs = [NamedSharding(mesh, spec) for spec in (jax.P("a"), jax.P(), jax.P("a"))]
assert (
    "all-gather(" not in jax.jit(linear_step, in_shardings=specs).lower(*layer).compile().as_text()
)
