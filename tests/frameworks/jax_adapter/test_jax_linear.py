import functools

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
from jax import export

from fused_xent.jax import linear_softmax_cross_entropy_with_integer_labels as linear
from fused_xent.jax import softmax_cross_entropy_with_integer_labels as with_labels


def layer(batch_shape=(3, 7), features=4, classes=50, dtype="float32"):
    rng = np.random.default_rng(0)
    shapes = (*batch_shape, features), (features, classes), (classes,)
    labels = rng.integers(classes, size=batch_shape)
    return *(jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes), labels


def whole(hidden, kernel, labels, *, bias, chunk_size=None, **options):
    return with_labels(hidden @ kernel + bias, labels, **options)


def close(got, want):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5, strict=True), got, want
    )


def gradients(f):
    def total(x, w, b, y):
        losses = f(x, w, y, bias=b)
        return (losses * jnp.cos(jnp.arange(losses.size)).reshape(losses.shape)).sum(), losses

    return jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))


@pytest.mark.parametrize(
    ("batch_shape", "chunk_size"),
    [((), None), ((0,), 3), ((5,), 1), ((3, 7), None), ((3, 7), 4), ((3, 7), 7), ((2, 1, 11), 9)],
)
def test_any_batch_in_any_chunks(batch_shape, chunk_size):
    operands = layer(batch_shape)
    close(
        *(
            gradients(functools.partial(f, chunk_size=chunk_size))(*operands)
            for f in (linear, whole)
        )
    )


@pytest.mark.parametrize("extra", [{"label_smoothing": 0.1}, {"focal_gamma": 2.0}])
def test_options_and_their_gradients(extra):
    x, w, b, y = layer()
    options = {
        "weight": jnp.linspace(0.5, 2, 50),
        "temperature": 0.7,
        "softcap": 5.0,
        "z_loss": 0.01,
    }

    def run(f):
        def total(w, options):
            return f(x, w, y, bias=b, chunk_size=4, ignore_index=int(y[0, 0]), **options).sum()

        return total(w, options | extra), jax.jit(jax.grad(total, (0, 1)))(w, options | extra)

    close(run(linear), run(whole))


TRANSFORMS = {
    "vmap of grad": lambda f: jax.vmap(jax.grad(f, (0, 1)), (0, None, 0)),
    "grad of vmap": lambda f: jax.grad(lambda *a: jax.vmap(f, (0, None, 0))(*a).sum(), (0, 1)),
    "ensemble": lambda f: (
        lambda x, w, y: jax.vmap(jax.grad(f, 1), (None, 0, None))(x, jnp.stack([w, -w]), y)
    ),
    "remat": lambda f: jax.grad(jax.checkpoint(f), (0, 1)),
    "frozen kernel": jax.grad,
    "jvp": lambda f: lambda x, w, y: jax.jvp(lambda x, w: f(x, w, y), (x, w), (-x, jnp.cos(w))),
    "hessian product": lambda f: (
        lambda x, w, y: jax.jvp(lambda w: jax.grad(f, (0, 1))(x, w, y), [w], [jnp.cos(w)])
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform):
    x, w, b, y = layer()

    def run(f):
        return TRANSFORMS[transform](lambda x, w, y: f(x, w, y, bias=b, chunk_size=3).mean())(
            x, w, y
        )

    close(run(linear), run(whole))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_types_have_float32_sums(dtype):
    """Equal chunks would stall a sum in the half type."""
    x, w, b, y = layer((1,), dtype=dtype)
    x, y = jnp.repeat(x, 6000, 0), np.repeat(y, 6000)

    def run(f, *arrays):
        total = lambda x, w, b: f(x, w, y, bias=b, chunk_size=2).sum()  # noqa: E731
        return jax.value_and_grad(total, (0, 1, 2))(*arrays)

    loss, grads = run(linear, x, w, b)
    want, wide = run(whole, *(a.astype("float32") for a in (x, w, b)))
    close(loss, want)
    for grad, exact in zip(grads, wide, strict=True):
        assert grad.dtype == dtype
        error = np.linalg.norm(grad.astype("float32") - exact)
        assert error < 2 * jnp.finfo(dtype).eps * np.linalg.norm(exact)


def test_an_ignored_row_may_hold_nan():
    x, w, b, y = layer()
    y[1] = -100
    step = gradients(functools.partial(linear, chunk_size=4))
    close(step(x.at[1].set(np.nan), w, b, y), gradients(whole)(x, w, b, y))


def test_memory_does_not_grow_with_the_rows():
    def temporary_bytes(f, rows):
        shapes = ((rows, 512), "f4"), ((512, 50257), "f4"), ((50257,), "f4"), ((rows,), "i4")
        program = gradients(f).lower(*(jax.ShapeDtypeStruct(*x) for x in shapes)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(linear, 4096) < temporary_bytes(whole, 4096) / 4

    def in_a_loop(x, w, y, bias):
        blocks = x.reshape(-1, 512, 512), y.reshape(-1, 512)
        return jax.lax.map(lambda block: linear(block[0], w, block[1], bias=bias), blocks)

    assert temporary_bytes(in_a_loop, 65536) < 1.5 * temporary_bytes(linear, 4096)
    assert temporary_bytes(linear, 100003) < 1.1 * temporary_bytes(linear, 4096)


@pytest.mark.parametrize("chunk_size", [None, 8])
def test_an_export_takes_any_number_of_rows(chunk_size):
    x, w, b, y = layer()
    shapes = export.symbolic_args_specs((x, w, b, y), ("rows, n, _", "...", "...", "rows, n"))
    step = jax.jit(
        jax.grad(lambda x, w, b, y: linear(x, w, y, bias=b, chunk_size=chunk_size).sum(), 1)
    )
    exported = export.export(step, platforms=["cpu", "cuda", "tpu"])(*shapes)
    for rows in 1, 3:
        close(exported.call(x[:rows], w, b, y[:rows]), step(x[:rows], w, b, y[:rows]))


def test_bad_arguments():
    x, w, b, y = layer()
    close(linear(x, w, y[..., None].astype("u1")), linear(x, w, y))
    with pytest.raises(ValueError, match=r"\(features, classes\), got \(3, 7, 4\) and \(50, 4\)"):
        linear(x, w.T, y)
    with pytest.raises(ValueError, match=r"bias must have shape \(50,\)"):
        linear(x, w, y, bias=b[1:])
    with pytest.raises(ValueError, match=r"labels must have shape \(3, 7\)"):
        linear(x, w, y.T)
    with pytest.raises(ValueError, match="chunk_size must be at least 1"):
        linear(x, w, y, chunk_size=0)
    with pytest.raises(TypeError, match="real floating type, got int32"):
        linear(x.astype(int), w.astype(int), y)
