import functools

import numpy as np
import pytest

import fused_xent
from support import (
    FLOAT_TYPES,
    assert_rows_close,
    assert_same_bits,
    batch,
    bounds,
    numpy_reference,
    soft_targets,
)

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")

import jax.numpy as jnp
from jax.test_util import check_grads

import fused_xent.jax as ours
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.jax import _formulas
from fused_xent.jax._problem import Loss, Problem

pytestmark = pytest.mark.usefixtures("jax_core_at_any_size")
NAMES = ["softmax_cross_entropy", "softmax_cross_entropy_with_integer_labels"]
with_labels = ours.softmax_cross_entropy_with_integer_labels
OPTIONS = {
    "weight": np.array([1, 0.5, 3, 2, 0.25]),
    "label_smoothing": 0.1,
    "temperature": 0.7,
    "softcap": 2.0,
    "z_loss": 0.01,
}
FOCAL = {name: x for name, x in OPTIONS.items() if name != "label_smoothing"} | {"focal_gamma": 1.5}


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
    "transposed pull-back": lambda f: (
        lambda x, y: jax.linear_transpose(jax.vjp(lambda x: f(x, y), x)[1], f(x, y))((jnp.cos(x),))
    ),
    "one row for all targets": lambda f: jax.grad(lambda x, y: f(x[:1], y).sum()),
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


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_early_gradient_is_rescaled_for_each_pull_back(axis):
    x, y = problem(NAMES[1], (70, 50, 30), axis)
    x[0, 0, 0], y[1] = np.nan, -100
    pull_back = jax.vjp(lambda x: with_labels(x, y, axis), x)[1]
    uneven = np.cos(np.arange(y.size, dtype="f4")).reshape(y.shape)
    uneven[0, 0], uneven[1] = 0, np.inf
    for upstream in uneven, np.full(y.shape, 1 / y.size, "f4"), uneven:
        want = fused_xent.fused_softmax_xent(
            x, y, axis=axis, reduction="sum", sample_weight=upstream
        )
        np.testing.assert_allclose(pull_back(upstream)[0], want.grad, 1e-6)


@pytest.mark.parametrize("rows", [4, 4096])
def test_a_tiny_gradient_in_a_batch_of_any_size(rows):
    x, y = jnp.tile(jnp.float32([80, 0]), (rows, 1)), jnp.zeros(rows, int)
    want = np.tile([-1.8048513e-35, 1.8048513e-35], (rows, 1))
    np.testing.assert_allclose(jax.grad(lambda x: with_labels(x, y).sum())(x), want, 1e-5)
    along = jnp.tile(jnp.float32([0, 1]), (rows, 1))
    np.testing.assert_allclose(
        jax.jvp(lambda x: with_labels(x, y), [x], [along])[1], want[:, 1], 1e-5
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("classes", "axis"), [(3, 0), (3, 1), (131, 1), (9001, 1)])
def test_rows_of_every_confidence_under_any_upstream_gradient(name, dtype, classes, axis):
    rows = 300
    x, y = batch(rows, classes, dtype, spread=0.1)
    x[np.arange(rows), y] = np.linspace(1, -np.log(np.finfo(dtype).tiny) - 2, rows)
    if name == NAMES[0]:
        y = np.moveaxis(np.arange(classes) == y[:, None], 1, axis).astype(dtype)
    x = np.moveaxis(x, 1, axis)
    relative, tiny = bounds(x.dtype)
    with jax.enable_x64():
        pull_back = jax.vjp(lambda x: getattr(ours, name)(x, y, axis), x)[1]
        for pattern in [1], [1 / rows], [2**20, 1 / rows]:
            upstream = np.resize(pattern, rows).astype(dtype)
            want = numpy_reference(x, y, axis=axis, reduction="none", sample_weight=upstream).grad
            assert_rows_close(pull_back(upstream)[0], want, relative, classes * tiny, axis)


def test_the_core_rescales_an_early_gradient_of_the_formulas(monkeypatch):
    """Only the batched backward pass is large enough for the core."""
    monkeypatch.setattr("fused_xent.jax._custom_call._LEAST_LOGITS", 1000)
    x, y = jnp.tile(jnp.float32([85, 0]), (64, 1)), jnp.zeros(64, int)
    pull_back = jax.vjp(lambda x: with_labels(x, y), x)[1]
    (got,) = jax.vmap(pull_back)(jnp.eye(64))
    np.testing.assert_allclose(got[..., 1], np.exp(-85) * np.eye(64), 1e-5)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_a_scaled_half_gradient_is_rounded_once(dtype):
    x, y = batch(64, 3000, dtype, spread=5)
    loss, grad = jax.jit(jax.value_and_grad(lambda x: 1000 * with_labels(x, y).sum()))(x)
    assert loss.dtype == np.float32
    assert_same_bits(
        grad, fused_xent.fused_softmax_xent(x, y, reduction="sum", grad_scale=1000).grad
    )


@pytest.mark.parametrize("label", [-1, -101, 5])
def test_a_bad_label_gives_nan_unless_its_row_is_discarded(label):
    x, y = jnp.ones((2, 5)), jnp.array([label, 1])
    assert np.isnan(with_labels(x, y)).tolist() == [True, False]
    assert np.isnan(jax.grad(lambda x: with_labels(x, y).sum())(x)).all(1).tolist() == [True, False]
    assert not jax.grad(lambda x: jnp.where(y == 1, with_labels(x, y), 0).sum())(x)[0].any()


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(("dtype", "ignored"), [("i4", -100), ("i1", -1), ("u1", 255), ("u4", 0)])
def test_an_ignored_row_is_exactly_zero(to_array, dtype, ignored):
    x, y = jnp.array([[np.nan, 0], [0, 0]]), to_array(np.array([ignored, 1], dtype))
    options = {} if ignored == -100 else {"ignore_index": ignored}

    def total(x):
        return with_labels(x, y, **options).sum()

    with jax.numpy_dtype_promotion("strict"):
        close(
            jax.value_and_grad(total)(x), (np.log(np.float32(2)), np.float32([[0, 0], [0.5, -0.5]]))
        )
    assert np.isfinite(jax.hessian(total)(x)).all()


def test_ignore_index_is_compared_by_value_and_can_be_off():
    x = jnp.zeros((1, 3))
    assert np.isnan(with_labels(x, jnp.array([-100]), ignore_index=None))
    assert np.isnan(with_labels(x, jnp.array([-100]), ignore_index=2))
    assert np.isnan(with_labels(x, jnp.uint32([2**32 - 100])))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_options(name, masked, traced):
    (x, y), options = problem(name, (4, 5)), dict(OPTIONS)
    if name == NAMES[1]:
        y[0] = -100
    want = fused_xent.fused_softmax_xent(x, y, reduction="sum", **options)
    where = None
    if masked:  # A class that is left out changes nothing.
        x, where = np.c_[x, x[:, 0]], np.arange(6)[None] < 5
        y = y if y.ndim == 1 else np.c_[y, y[:, 0]]
        options["weight"] = np.r_[options["weight"], 7]

    def total(x, options):
        return getattr(ours, name)(x, y, where=where, **options).sum()

    loss, grad = (jax.jit if traced else lambda f: f)(jax.value_and_grad(total))(x, options)
    close((loss, grad[:, :5]), tuple(want))
    assert not grad[:, 5:].any()


@pytest.mark.parametrize(
    ("name", "options"), [(NAMES[0], OPTIONS), (NAMES[1], OPTIONS), (NAMES[1], FOCAL)]
)
def test_options_have_two_derivatives(name, options):
    with jax.enable_x64():
        x, y = problem(name, (2, 5), dtype="float64")
        if name == NAMES[1]:
            x[0, y[0] - 1] = -np.inf if options is FOCAL else 1

        @jax.jit
        def function(shift, options):
            return getattr(ours, name)(x + shift, y - shift if y.ndim == 2 else y, **options)

        check_grads(function, (np.zeros_like(x), options), order=2, eps=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_a_learned_temperature(name):
    x, y = problem(name, axis=1)
    x = (4 * x).round() / 4

    def scaled(x, temperature):
        return getattr(optax, name)(x / temperature, y, 1).sum()

    def fused(x, temperature):
        return getattr(ours, name)(x + 2.0**16, y, 1, temperature=temperature).sum()

    for derive in jax.grad, jax.hessian:
        close(*(derive(f, (0, 1))(x, 0.7) for f in (fused, scaled)))


@pytest.mark.parametrize("options", [OPTIONS, {"temperature": 0.7}])
def test_a_row_that_does_not_count_adds_nothing_to_the_gradients_of_options(options):
    x, y = problem(NAMES[1], (4, 5))
    x[0], y[:2] = np.nan, (-100, -1)

    def gradients(x, y):
        return jax.grad(lambda options: jnp.where(y >= 0, with_labels(x, y, **options), 0).sum())(
            options
        )

    close(gradients(x, y), gradients(x[2:], y[2:]))
    masked = jax.grad(
        lambda options: with_labels(x[::2], y[::2], where=np.ones(2), **options).sum()
    )
    close(masked(options), gradients(x[2:3], y[2:3]))


@pytest.mark.parametrize("mapped", ["temperature", "weight"])
@pytest.mark.parametrize("axis", [0, 2])
def test_options_under_nested_vmap(mapped, axis):
    x, y = problem(NAMES[1], (5, 3, 5), axis)
    values = jnp.stack([OPTIONS[mapped], 2 * OPTIONS[mapped]])

    def step(x, value):
        options = OPTIONS | {mapped: value}
        return jax.value_and_grad(lambda x: with_labels(x, y, axis, **options).sum())(x)

    xs, over_values = jnp.stack([x, -x, x * x]), jax.vmap(step, (None, 0))
    want = jax.lax.map(lambda x: jax.lax.map(functools.partial(step, x), values), xs)
    with jax.numpy_rank_promotion("raise"):
        close(jax.vmap(over_values, (0, None))(xs, values), want)
        close(jax.vmap(jax.vmap(step, (0, None)), (None, 0), 1)(xs, values), want)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.0},
        {"softcap": np.inf},
        {"z_loss": np.nan},
        {"label_smoothing": 1.5},
        {"label_smoothing": 0.1, "focal_gamma": 2.0},
    ],
    ids=str,
)
def test_a_traced_option_out_of_range_gives_nan(options):
    x, y = problem(NAMES[1])
    for where in [None] if len(options) > 1 else [None, np.ones(x.shape, bool)]:
        step = jax.value_and_grad(
            lambda x, options, w=where: with_labels(x, y, -1, w, **options).sum()
        )
        assert all(np.isnan(result).all() for result in jax.jit(step)(x, options))


@pytest.mark.parametrize("temperature", [0.25, 3.0])
def test_a_tiny_early_gradient_keeps_its_weight_and_temperature(temperature):
    x, y = np.float32([[80, 0], [1, 0]] * 2) * temperature, np.zeros(4, int)
    options = {"weight": np.array([5.0, 1]), "temperature": temperature}
    want = fused_xent.fused_softmax_xent(x, y, normalizer=4, **options).grad
    np.testing.assert_allclose(
        jax.grad(lambda x: with_labels(x, y, **options).mean())(x), want, 1e-5
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_under_the_debugging_modes(name, dtype):
    x, y = map(jnp.asarray, problem(name, dtype=dtype))
    step = jax.value_and_grad(lambda x: getattr(ours, name)(x, y, label_smoothing=0.1).mean())
    with jax.disable_jit(), jax.debug_nans(True), jax.numpy_dtype_promotion("strict"):
        got = step(x)
    close(got[0], step(x)[0])
    assert_same_bits(got[1], step(x)[1])


def test_a_bad_label_under_a_mask_and_smoothing():
    x, y, where = jnp.zeros((2, 3)), jnp.array([7, 7]), np.array([[False, True, True]])
    grad = jax.grad(lambda x: with_labels(x, y, where=where, label_smoothing=0.1)[0])(x)
    assert np.isnan(grad[0, 1:]).all()
    assert not grad[1].any()


def test_a_huge_upstream_gradient():
    grad = jax.grad(lambda x: 2.0**125 * with_labels(x, jnp.zeros(64, int)).sum())(
        jnp.zeros((64, 4))
    )
    assert grad[0, 1] == 2.0**123


@pytest.mark.parametrize("name", NAMES)
def test_the_formulas_promote_no_ranks(name):
    x, y = problem(name, axis=1)
    with jax.numpy_rank_promotion("raise"):
        got, want = (
            jax.hessian(lambda x, m=m: getattr(m, name)(x, y, 1).sum())(x) for m in (ours, optax)
        )
    close(got, want)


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
    with pytest.raises(ValueError, match="label_smoothing must be from 0 to 1"):
        with_labels(jnp.zeros(3), 0, label_smoothing=2)
    with pytest.raises(ValueError, match=r"weight must be real and have shape \(3,\)"):
        with_labels(jnp.zeros(3), 0, weight=[1, 2])
    with pytest.raises(ValueError, match="labels must have shape"):
        with_labels(jnp.zeros((2, 3)), jnp.zeros((2, 3), int))


def test_the_formulas_for_other_platforms_keep_the_edges():
    x = np.float32([[20, 0, -np.inf], [3e8] * 3, [0, np.inf, 0], [1, 2, -np.inf], [np.nan] * 3])
    y, upstream = np.array([0, 1, 0, 2, 0]), np.float32([1, 2, 1, 1, 0])
    given = Problem(jnp.asarray(x), y, Loss(CrossEntropy()), -1)
    np.testing.assert_allclose(
        _formulas.loss(given), fused_xent.cross_entropy(x, y, reduction="none"), rtol=1e-5
    )
    want = fused_xent.fused_softmax_xent(x, y, reduction="none", sample_weight=upstream).grad
    np.testing.assert_allclose(_formulas.gradient(given, upstream), want, rtol=1e-5)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:3], ids=str)
def test_jax_arrays_as_data(dtype):
    x, y = batch(4, 5, dtype)
    got = fused_xent.fused_softmax_xent(jnp.array(x), jnp.array(y), extras=["entropy"])
    assert all(
        isinstance(a, jax.Array) for a in (*got, got.entropy, fused_xent.softmax(jnp.array(x)))
    )
    assert_same_bits(got.grad, fused_xent.fused_softmax_xent(x, y, extras=["entropy"]).grad)
    with pytest.raises(TypeError, match="out must be a writable"):
        fused_xent.fused_softmax_xent(x, y, out=jnp.array(x))
    with pytest.raises(TypeError, match=r"fused_xent\.jax"):
        jax.jit(fused_xent.cross_entropy)(x, y)
