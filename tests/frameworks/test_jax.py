import numpy as np
import pytest

import fused_xent
from support import FLOAT_TYPES, assert_same_bits, batch, soft_targets

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")

import jax.numpy as jnp
from jax.test_util import check_grads

import fused_xent.jax as ours
from fused_xent.jax import _formulas

NAMES = ["softmax_cross_entropy", "softmax_cross_entropy_with_integer_labels"]
with_labels = ours.softmax_cross_entropy_with_integer_labels


def problem(name, shape=(4, 3, 5), axis=-1, dtype="float32"):
    x = np.random.default_rng(0).normal(size=shape).astype(dtype)
    if name == NAMES[0]:
        return x, soft_targets(shape, axis=axis).astype(dtype)
    rows = x.sum(axis).shape
    return x, np.random.default_rng(1).integers(x.size // np.prod(rows, dtype=int), size=rows)


def close(got, want):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-6, strict=True), got, want
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("axis", [-1, 0, 1, (0, 2), (2, 1), (0, 1, 2)])
def test_values_and_gradients_match_optax(name, axis):
    x, y = problem(name, axis=axis)

    def run(module):
        value, pull_back = jax.vjp(lambda x: getattr(module, name)(x, y, axis), x)
        return value, pull_back(jnp.arange(value.size, dtype="f4").reshape(value.shape) - 1)

    close(run(ours), run(optax))


TRANSFORMS = {
    "jit grad": lambda f: jax.jit(jax.value_and_grad(lambda x, y: f(x, y).mean())),
    "jvp": lambda f: lambda x, y: jax.jvp(lambda x: f(x, y), [x], [jnp.cos(x)]),
    "vmap": jax.vmap,
    "vmap grad": lambda f: jax.vmap(jax.grad(lambda x, y: (f(x, y) ** 2).sum())),
    "grad vmap": lambda f: jax.grad(lambda x, y: jax.vmap(f, (1, 1))(x, y).sum()),
    "shared labels": lambda f: lambda x, y: jax.vmap(jax.grad(lambda x: f(x, y[0]).sum()))(x),
    "shared logits": lambda f: lambda x, y: jax.vmap(lambda y: f(x[0], y))(y),
    "jacfwd": jax.jacfwd,
    "jacrev": jax.jacrev,
    "hessian": lambda f: jax.hessian(lambda x, y: (f(x, y) ** 2).sum()),
    "reverse twice": lambda f: jax.jacrev(jax.grad(lambda x, y: (f(x, y) ** 2).sum())),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(lambda x, y: f(x, y).sum())),
    "remat": lambda f: jax.grad(jax.checkpoint(lambda x, y: f(x, y).sum())),
    "scan": lambda f: jax.grad(
        lambda x, y: jax.lax.scan(lambda s, row: (s + f(*row).sum(), None), 0.0, (x, y))[0]
    ),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_match_optax(name, transform):
    x, y = problem(name)
    close(*(TRANSFORMS[transform](getattr(module, name))(x, y) for module in (ours, optax)))


def test_second_order_in_logits_and_probabilities_in_float64():
    with jax.enable_x64():
        check_grads(ours.softmax_cross_entropy, problem(NAMES[0], (2, 3), dtype="float64"), order=2)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("by_row", [False, True])
def test_where(name, by_row):
    x, y = problem(name)
    where = np.random.default_rng(2).random(x.shape) < 0.6
    if name == NAMES[1]:
        np.put_along_axis(where, y[..., None], True, -1)
    where[0, 0] = False
    where = where[..., 0] if by_row else where
    got, want = (
        jax.value_and_grad(lambda x, m=module: getattr(m, name)(x, y, where=where).sum())(x)
        for module in (ours, optax)
    )
    close(got, (want[0], np.nan_to_num(want[1])))


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:3], ids=str)
def test_a_scaled_gradient_is_rounded_once(dtype):
    x, y = batch(64, 3000, dtype, spread=5)
    loss, grad = jax.jit(jax.value_and_grad(lambda x: 1000 * with_labels(x, y).sum()))(x)
    assert loss.dtype == np.float32
    assert_same_bits(
        grad, fused_xent.fused_softmax_xent(x, y, reduction="sum", grad_scale=1000).grad
    )


@pytest.mark.parametrize("label", [-1, -100, 5])
def test_a_bad_label_gives_nan_unless_its_row_is_discarded(label):
    x, y = jnp.ones((2, 5)), jnp.array([label, 1])
    assert np.isnan(with_labels(x, y)).tolist() == [True, False]
    assert np.isnan(jax.grad(lambda x: with_labels(x, y).sum())(x)).all(1).tolist() == [True, False]
    assert not jax.grad(lambda x: jnp.where(y == 1, with_labels(x, y), 0).sum())(x)[0].any()


def test_a_bad_label_is_nan_at_second_order_and_never_wraps():
    x = jnp.ones((1, 3))
    assert np.isnan(jax.hessian(lambda x: with_labels(x, jnp.array([7])).sum())(x)).any()
    assert np.isnan(with_labels(x, np.array([2**32 + 1])))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("split_logits", [False, True])
def test_under_shard_map_and_strict_promotion(name, split_logits):
    x, y = problem(name)
    mesh, split = jax.sharding.Mesh(jax.devices()[:1], "data"), jax.P("data")
    specs = split if split_logits else jax.P(), split

    def run(module):
        sharded = jax.shard_map(getattr(module, name), mesh=mesh, in_specs=specs, out_specs=split)
        return jax.jit(jax.value_and_grad(lambda x: sharded(x, y).sum()))(x)

    with jax.numpy_dtype_promotion("strict"):
        got = run(ours)
    close(got, run(optax))


def test_odd_and_bad_arguments():
    assert with_labels(jnp.zeros((1, 300)), jnp.uint8([255])) == pytest.approx(np.log(300))
    assert with_labels(jnp.zeros((0, 3)), jnp.zeros(0, int)).shape == (0,)
    assert ours.softmax_cross_entropy(jnp.zeros((2, 2)), [1, 0]).tolist() == pytest.approx(
        [np.log(2)] * 2
    )
    with pytest.raises(TypeError, match="labels must be integers"):
        with_labels(jnp.zeros((2, 3)), jnp.zeros(2))
    with pytest.raises(ValueError, match="labels must have shape"):
        with_labels(jnp.zeros((2, 3)), jnp.zeros((2, 3), int))


def test_the_formulas_for_other_platforms_keep_the_edges():
    x = np.float32([[20, 0, -np.inf], [3e8] * 3, [0, np.inf, 0], [1, 2, -np.inf], [np.nan] * 3])
    y, upstream = np.array([0, 1, 0, 2, 0]), np.float32([1, 2, 1, 1, 0])
    np.testing.assert_allclose(
        _formulas.loss(x, y, -1), fused_xent.cross_entropy(x, y, reduction="none"), rtol=1e-5
    )
    want = fused_xent.fused_softmax_xent(x, y, reduction="none", sample_weight=upstream).grad
    np.testing.assert_allclose(_formulas.gradient(x, y, upstream, -1), want, rtol=1e-5)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:3], ids=str)
def test_jax_arrays_as_data(dtype):
    x, y = batch(4, 5, dtype)
    got = fused_xent.fused_softmax_xent(jnp.array(x), jnp.array(y), extras=["entropy"])
    assert all(
        isinstance(a, jax.Array) for a in (*got, got.entropy, fused_xent.softmax(jnp.array(x)))
    )
    assert_same_bits(got.grad, fused_xent.fused_softmax_xent(x, y).grad)
    with pytest.raises(TypeError, match="out must be a writable"):
        fused_xent.fused_softmax_xent(x, y, out=jnp.array(x))
    with pytest.raises(TypeError, match=r"fused_xent\.jax"):
        jax.jit(fused_xent.cross_entropy)(x, y)
