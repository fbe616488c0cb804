"""The loss in JAX operations: for other platforms and for higher derivatives.

Integer `targets` are labels, which must be classes. The class axis is negative.
"""

import jax
import jax.numpy as jnp
from jax import Array


def holds_labels(targets: Array) -> bool:
    return bool(jnp.issubdtype(targets.dtype, jnp.integer))


def loss_type(logits: Array) -> jnp.dtype:
    return jnp.promote_types(logits.dtype, jnp.float32)


def _one_hot(index: Array, classes: int, axis: int) -> Array:
    return jax.nn.one_hot(index, classes, dtype=bool, axis=axis)


def log_softmax(logits: Array, axis: int) -> Array:
    """The top class stays out of the sum, so that confident rows keep their derivatives."""
    z = logits.astype(loss_type(logits))
    is_top = _one_hot(z.argmax(axis), z.shape[axis], axis)
    top = jnp.where(is_top, z, 0).sum(axis, keepdims=True)
    shifted = jnp.where(is_top, 0, z - top)
    rest = jnp.where(is_top, 0, jnp.exp(shifted)).sum(axis, keepdims=True)
    return shifted - jnp.log1p(jnp.where(jnp.isfinite(top), 0, jnp.nan) + rest)


def loss(logits: Array, targets: Array, axis: int) -> Array:
    log_p = log_softmax(logits, axis)
    q = _one_hot(targets, logits.shape[axis], axis) if holds_labels(targets) else targets
    q = q.astype(log_p.dtype)
    return -(q * jnp.where((q == 0) & jnp.isinf(log_p), 0, log_p)).sum(axis)


def gradient(logits: Array, targets: Array, upstream: Array, axis: int) -> Array:
    # As in the kernel, a row that nothing depends on gets 0, whatever it holds.
    dropped = jnp.expand_dims(upstream == 0, axis) & ~jnp.isfinite(logits.max(axis, keepdims=True))
    _, pull_back = jax.vjp(lambda x: loss(x, targets, axis), jnp.where(dropped, 0, logits))
    return pull_back(upstream)[0]  # type: ignore[no-any-return]
