"""Optax's arguments, brought to one class axis."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from fused_xent._backends.protocol import LOSS_TYPES
from fused_xent._inputs.axes import Axes
from fused_xent._spec import checks
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.jax import _primitives
from fused_xent.jax._formulas import IGNORED, is_sharded, loss_type

Axis = int | tuple[int, ...] | None


@checks.cached
def _spec(ignore_index: int | None, label_smoothing: float, z_loss: float) -> CrossEntropy:
    return CrossEntropy(ignore_index, label_smoothing=label_smoothing, z_loss=z_loss)


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
) -> Array:
    """Return each row's cross-entropy with the distribution `labels`.

    Classes for which `where` is false are left out, and a row without any has loss 0.
    `label_smoothing` and `z_loss` are those of `fused_softmax_xent`.
    """
    operands = jnp.asarray(logits), jnp.asarray(labels), _mask(where)
    return _with_probabilities(*operands, _hashable(axis), *_read_options(label_smoothing, z_loss))  # type: ignore[no-any-return]


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
) -> Array:
    """Return each row's cross-entropy with a label.

    The label `ignore_index` gives 0, and any other that is no class gives NaN. The other options
    are those of `softmax_cross_entropy`.
    """
    ignore_index = _spec(ignore_index, 0.0, 0.0).ignore_index
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "iu":
        # JAX would drop the high bits.
        labels, ignore_index = _standard_labels(np, labels, ignore_index), IGNORED
    operands = jnp.asarray(logits), jnp.asarray(labels), _mask(where)
    options = _read_options(label_smoothing, z_loss)
    return _with_labels(*operands, _hashable(axis), *options, ignore_index)  # type: ignore[no-any-return]


def _hashable(axis: Axis) -> Axis:
    return tuple(axis) if isinstance(axis, list) else axis


def _read_options(label_smoothing: Any, z_loss: Any) -> tuple[CrossEntropy, dict[str, Any]]:
    """The options that are known now, and those that are traced."""
    options = {"label_smoothing": label_smoothing, "z_loss": z_loss}
    traced = {name: x for name, x in options.items() if isinstance(x, jax.core.Tracer)}
    for name, x in traced.items():
        if x.ndim:
            raise ValueError(f"{name} must be a scalar, got shape {x.shape}")
    return _spec(None, *(0.0 if name in traced else x for name, x in options.items())), traced


def _standard_labels(xp: Any, labels: Any, ignore_index: int | None) -> Any:
    """As int32, with IGNORED for the ignored ones and -1 for others that are negative or huge."""
    limits = np.iinfo(labels.dtype)
    is_class = (labels >= 0) & (labels <= np.array(min(limits.max, 2**31 - 1), labels.dtype))
    standard = xp.where(is_class, labels.astype(np.int32), -1)
    if ignore_index is None or not limits.min <= ignore_index <= limits.max:
        return standard
    return xp.where(labels == np.array(ignore_index, labels.dtype), IGNORED, standard)


def _loss(
    logits: Array, targets: Array, axis: int, spec: CrossEntropy, traced: dict[str, Array]
) -> Array:
    """The kernel takes constant options. The loss is linear in each, so traced ones go outside."""
    dtype = loss_type(logits)
    logits = logits.astype(dtype) if traced else logits
    value = _primitives.loss(logits, targets, axis, spec)
    if (share := traced.get("label_smoothing")) is not None:
        uniform = _primitives.loss(
            logits, targets, axis, dataclasses.replace(spec, label_smoothing=1.0)
        )
        value = _part(1 - share.astype(dtype), value) + _part(share.astype(dtype), uniform)
    if (z_loss := traced.get("z_loss")) is not None:
        counts = targets.ndim == logits.ndim or targets != IGNORED
        z = jnp.where(jnp.expand_dims(jnp.broadcast_to(counts, value.shape), axis), logits, 0)
        value += z_loss.astype(dtype) * jnp.where(counts, jax.nn.logsumexp(z, axis), 0) ** 2
    return value


def _part(share: Array, losses: Array) -> Array:
    return share * jnp.where((share == 0) & jnp.isinf(losses), 0, losses)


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


def _smooths(spec: CrossEntropy, traced: dict[str, Array]) -> bool:
    return spec.label_smoothing > 0 or "label_smoothing" in traced


def _masked_loss(
    logits: Array, q: Array, where: Array, axis: int, spec: CrossEntropy, traced: dict[str, Array]
) -> Array:
    """Smoothing spreads its mass over the classes that `where` keeps."""
    if not _smooths(spec, traced):
        return _loss(logits, q, axis, spec, traced)
    dtype, others = loss_type(logits), {k: v for k, v in traced.items() if k != "label_smoothing"}
    share = jnp.asarray(traced.get("label_smoothing", spec.label_smoothing), dtype)
    uniform = where.astype(dtype) / jnp.maximum(1, where.sum(axis, dtype, keepdims=True))
    smoothed = (1 - share) * q.astype(dtype) + share * uniform
    return _loss(logits, smoothed, axis, dataclasses.replace(spec, label_smoothing=0.0), others)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _with_probabilities(
    logits: Array,
    q: Array,
    where: Array | None,
    axis: Axis,
    spec: CrossEntropy,
    traced: dict[str, Array],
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
        return _loss(logits, q, merged, spec, traced)
    losses = _masked_loss(logits, q, _merge_axes(where, axes)[0], merged, spec, traced)
    return jnp.where(kept, losses, 0)


@functools.partial(jax.jit, static_argnums=(3, 4, 6))
def _with_labels(
    logits: Array,
    labels: Array,
    where: Array | None,
    axis: Axis,
    spec: CrossEntropy,
    traced: dict[str, Array],
    ignore_index: int | None,
) -> Array:
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, got {labels.dtype}")
    if ignore_index != IGNORED or labels.dtype != jnp.int32:
        labels = _standard_labels(jnp, labels, ignore_index)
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
        return _loss(logits, labels, merged, spec, traced)
    if not _smooths(spec, traced):
        return _loss(logits, jnp.where(kept, labels, IGNORED), merged, spec, traced)
    q = jax.nn.one_hot(labels, axes.classes, dtype=loss_type(logits), axis=merged)
    counts = kept & (labels != IGNORED)
    q = jnp.where(q.any(merged, keepdims=True) | ~jnp.expand_dims(counts, merged), q, jnp.nan)
    losses = _masked_loss(logits, q, _merge_axes(where, class_axes)[0], merged, spec, traced)
    return jnp.where(counts, losses, 0)
