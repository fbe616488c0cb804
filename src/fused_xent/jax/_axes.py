"""Optax's axes, masks and broadcasting, brought to one class axis."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from numpy.lib.array_utils import normalize_axis_tuple

from fused_xent._backends.protocol import LOSS_TYPES
from fused_xent._inputs.axes import Axes, Axis
from fused_xent.jax._primitives import row_losses
from fused_xent.jax._problem import (
    IGNORED,
    Loss,
    for_logits,
    is_sharded,
    loss_type,
    standard_labels,
)


def _class_axes(logits: Array, axis: Axis) -> tuple[int, ...]:
    if logits.dtype not in LOSS_TYPES:
        raise TypeError(f"logits must be float16, bfloat16, float32 or float64, got {logits.dtype}")
    return normalize_axis_tuple(range(logits.ndim) if axis is None else axis, logits.ndim, "axis")


def _merge_axes(x: Array, axes: tuple[int, ...]) -> tuple[Array, int]:
    """`x` with a single class axis, and that axis as a negative number."""
    if len(axes) == 1:
        return x, axes[0] - x.ndim
    batch, sharding = [i for i in range(x.ndim) if i not in axes], jax.typeof(x).sharding
    if any(is_sharded(jax.typeof(x), i - x.ndim) for i in axes):  # JAX cannot merge such axes.
        spec = jax.P(*(sharding.spec[i] if i in batch else None for i in range(x.ndim)))
        x = jax.sharding.reshard(x, sharding.update(spec=spec))
    shape = *(x.shape[i] for i in batch), math.prod(x.shape[i] for i in axes)
    return x.transpose([*batch, *axes]).reshape(shape), -1


def _apply_mask(logits: Array, where: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The masked logits, the mask in their shape, and the rows that keep any class."""
    if where.ndim not in (logits.ndim, logits.ndim - len(axes)):
        raise ValueError(
            f"where must have the axes of the logits or of their rows, got shape {where.shape}"
        )
    if where.ndim != logits.ndim:
        where = jnp.expand_dims(where, axes)
    where = jnp.broadcast_to(where, logits.shape)
    kept = where.any(axes, keepdims=True)
    blank = jnp.where(kept, -jnp.inf, 0).astype(logits.dtype)
    return jnp.where(where, logits, blank), where, kept.squeeze(axes)


def _masked_losses(logits: Array, q: Array, where: Array, axis: int, loss: Loss) -> Array:
    """Smoothing spreads its mass over the classes that `where` keeps."""
    if "label_smoothing" not in loss.options():
        return row_losses(logits, q, axis, loss)
    if "focal_gamma" in loss.options():
        raise ValueError("with `where`, focal_gamma or label_smoothing must be the constant 0")
    loss, is_valid = for_logits(loss, dtype := loss_type(logits), logits.shape[axis])
    share = jnp.asarray(loss.options()["label_smoothing"], dtype)
    share = share if is_valid is None else jnp.where(is_valid, share, jnp.nan)
    uniform = where.astype(dtype) / jnp.maximum(1, where.sum(axis, dtype, keepdims=True))
    smoothed = (1 - share) * q.astype(dtype) + share * uniform
    return row_losses(logits, smoothed, axis, loss.without_smoothing())


@functools.partial(jax.jit, static_argnames="axis", inline=True)
def with_probabilities(
    logits: Array, q: Array, where: Array | None, loss: Loss, axis: Axis
) -> Array:
    if jnp.iscomplexobj(q):
        raise TypeError(f"labels must be real, got {q.dtype}")
    shape = jnp.broadcast_shapes(logits.shape, q.shape)
    axes = tuple(i + len(shape) - logits.ndim for i in _class_axes(logits, axis))
    logits = jnp.broadcast_to(logits, shape)
    q = jnp.broadcast_to(q if q.dtype in LOSS_TYPES else q.astype(jnp.float32), shape)
    if where is not None:
        logits, where, kept = _apply_mask(logits, where, axes)
        q = jnp.where(where, q, 0)
    (logits, merged), (q, _) = _merge_axes(logits, axes), _merge_axes(q, axes)
    Axes("logits", logits.shape, merged)
    if where is None:
        return row_losses(logits, q, merged, loss)
    losses = _masked_losses(logits, q, _merge_axes(where, axes)[0], merged, loss)
    return jnp.where(kept, losses, 0)


@functools.partial(jax.jit, static_argnames=("axis", "ignore_index"), inline=True)
def with_labels(
    logits: Array,
    labels: Array,
    where: Array | None,
    loss: Loss,
    axis: Axis,
    ignore_index: int | None,
) -> Array:
    labels = standard_labels(jnp, labels, ignore_index)
    class_axes = _class_axes(logits, axis)
    if where is not None:
        logits, where, kept = _apply_mask(logits, where, class_axes)
    logits, merged = _merge_axes(logits, class_axes)
    axes = Axes("logits", logits.shape, merged)
    if labels.ndim != len(axes.batch_shape) and not axes.is_per_row(labels.shape):
        raise ValueError(f"labels must have shape {axes.batch_shape}, got {labels.shape}")
    labels = labels.squeeze(merged) if labels.ndim == logits.ndim else labels
    shape = jnp.broadcast_shapes(logits.shape, jnp.expand_dims(labels, merged).shape)
    logits = jnp.broadcast_to(logits, shape)
    labels = jnp.broadcast_to(labels, Axes("logits", shape, merged).batch_shape)
    if where is None:
        return row_losses(logits, labels, merged, loss)
    if "label_smoothing" not in loss.options():
        return row_losses(logits, jnp.where(kept, labels, IGNORED), merged, loss)
    q = jax.nn.one_hot(labels, axes.classes, dtype=loss_type(logits), axis=merged)
    counts = kept & (labels != IGNORED)
    q = jnp.where(q.any(merged, keepdims=True) | ~jnp.expand_dims(counts, merged), q, jnp.nan)
    logits = jnp.where(jnp.expand_dims(counts, merged), logits, 0)
    losses = _masked_losses(logits, q, _merge_axes(where, class_axes)[0], merged, loss)
    return jnp.where(counts, losses, 0)
