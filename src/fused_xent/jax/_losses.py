"""Optax's arguments, brought to one class axis."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from fused_xent._backends.protocol import LOSS_TYPES
from fused_xent._inputs.axes import Axes
from fused_xent.jax import _kernel

Axis = int | tuple[int, ...] | None


def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """Return each row's cross-entropy with the distribution `labels`.

    Classes for which `where` is false are left out, and a row without any has loss 0.
    """
    return _with_probabilities(jnp.asarray(logits), jnp.asarray(labels), _mask(where), axis)  # type: ignore[no-any-return]


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike, labels: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """Return each row's cross-entropy with a label. A label that is no class gives NaN.

    Classes for which `where` is false are left out, and a row without any has loss 0.
    """
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "iu":
        labels = np.clip(labels.astype(np.int64), -1, 2**31 - 1)  # JAX would drop the high bits
    return _with_labels(jnp.asarray(logits), jnp.asarray(labels), _mask(where), axis)  # type: ignore[no-any-return]


def _loss(logits: Array, targets: Array, axis: int) -> Array:
    logits, targets = _kernel.vary_alike(logits, targets)
    return _kernel.loss(logits, targets, axis)


def _mask(where: ArrayLike | None) -> Array | None:
    return None if where is None else jnp.asarray(where, bool)


def _class_axes(logits: Array, axis: Axis) -> tuple[int, ...]:
    if logits.dtype not in LOSS_TYPES:
        raise TypeError(f"logits must be float16, bfloat16, float32 or float64, got {logits.dtype}")
    return normalize_axis_tuple(range(logits.ndim) if axis is None else axis, logits.ndim, "axis")


def _merge_axes(x: Array, axes: tuple[int, ...]) -> tuple[Array, int]:
    """`x` with a single class axis, and that axis as a negative number."""
    if len(axes) == 1:
        return x, axes[0] - x.ndim
    batch = [i for i in range(x.ndim) if i not in axes]
    shape = *(x.shape[i] for i in batch), math.prod(x.shape[i] for i in axes)
    return x.transpose([*batch, *axes]).reshape(shape), -1


def _apply_mask(logits: Array, where: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The masked logits, the mask in their shape, and the rows that keep any class."""
    if where.ndim != logits.ndim:
        where = jnp.expand_dims(where, axes)
    where = jnp.broadcast_to(where, logits.shape)
    kept = where.any(axes, keepdims=True)
    blank = jnp.where(kept, -jnp.inf, 0).astype(logits.dtype)
    return jnp.where(where, logits, blank), where, kept.squeeze(axes)


@functools.partial(jax.jit, static_argnums=3)
def _with_probabilities(logits: Array, q: Array, where: Array | None, axis: Axis) -> Array:
    if jnp.iscomplexobj(q):
        raise TypeError(f"labels must be real, got {q.dtype}")
    shape = jnp.broadcast_shapes(logits.shape, q.shape)
    axes = tuple(i + len(shape) - logits.ndim for i in _class_axes(logits, axis))
    logits = jnp.broadcast_to(logits, shape)
    q = jnp.broadcast_to(q if q.dtype in LOSS_TYPES else q.astype(jnp.float32), shape)
    if where is not None:
        logits, where, _ = _apply_mask(logits, where, axes)
        q = jnp.where(where, q, 0)
    (logits, merged), (q, _) = _merge_axes(logits, axes), _merge_axes(q, axes)
    Axes("logits", logits.shape, merged)
    return _loss(logits, q, merged)


@functools.partial(jax.jit, static_argnums=3)
def _with_labels(logits: Array, labels: Array, where: Array | None, axis: Axis) -> Array:
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, got {labels.dtype}")
    class_axes, kept = _class_axes(logits, axis), None
    if where is not None:
        logits, _, kept = _apply_mask(logits, where, class_axes)
    logits, merged = _merge_axes(logits, class_axes)
    axes = Axes("logits", logits.shape, merged)
    if labels.ndim != len(axes.batch_shape) and not axes.is_per_row(labels.shape):
        raise ValueError(f"labels must have shape {axes.batch_shape}, got {labels.shape}")
    labels = labels.squeeze(merged) if labels.ndim == logits.ndim else labels
    labels = jnp.broadcast_to(labels, axes.batch_shape)
    losses = _loss(logits, labels, merged)
    return losses if kept is None else jnp.where(kept, losses, 0)
