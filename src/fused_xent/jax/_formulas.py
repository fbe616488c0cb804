"""The loss in JAX operations: for other platforms, exports and higher derivatives.

The class axis is negative. Targets without it are labels, which may be `IGNORED` or no class.
"""

from typing import Any, Final, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fused_xent._backends.protocol import LOSS_TYPES, DType
from fused_xent._spec.cross_entropy import CrossEntropy

IGNORED: Final = -100


def loss_type(logits: Array) -> DType:
    return LOSS_TYPES[logits.dtype]


def is_sharded(x: Any, axis: int) -> bool:
    """Whether the type of `x` says so, as it does on a mesh with explicit axes."""
    return x.sharding.spec[x.ndim + axis] is not None


class _Rows(NamedTuple):
    """A row's pivot is its label, or else its top class.

    The pivot stays out of the sums, in which the other classes of a confident row would vanish.
    """

    is_pivot: Array
    shifted: Array  # the logits less their maximum
    pivot_shifted: Array
    exps: Array  # 0 at the pivot
    others: Array  # their sum
    log_total: Array
    logsumexp: Array
    masses: Array | float  # the target mass of each class but the pivot
    pivot_mass: Array | float
    other_mass: Array | float


def _measure(logits: Array, targets: Array, axis: int, smoothing: float) -> _Rows:
    z = logits.astype(loss_type(logits))
    has_labels, classes = targets.ndim < z.ndim, z.shape[axis]
    pivot = jnp.expand_dims(targets if has_labels else z.argmax(axis), axis)
    is_pivot = pivot == jnp.expand_dims(
        jnp.arange(classes, dtype=pivot.dtype), [i for i in range(-z.ndim, 0) if i != axis]
    )

    def at_pivot(x: Array) -> Array:
        if is_sharded(jax.typeof(x), axis):
            return jnp.where(is_pivot, x, 0).sum(axis, z.dtype)
        return jnp.take_along_axis(x, pivot, axis, mode="clip").squeeze(axis).astype(z.dtype)

    at = at_pivot(logits)
    top = jax.lax.stop_gradient(z.max(axis) if has_labels else at)
    shifted, pivot_shifted = z - jnp.expand_dims(top, axis), at - top
    exps = jnp.where(is_pivot, 0, jnp.exp(shifted))
    others = exps.sum(axis)
    log_total = jnp.log1p(others + jnp.expm1(pivot_shifted))
    share = smoothing / classes if smoothing else 0.0
    masses: Any
    if has_labels:
        masses = share, 1 - smoothing + share, share * (classes - 1)
    else:
        each = (1 - smoothing) * targets.astype(z.dtype) + share
        rest = jnp.where(is_pivot, 0, each).sum(axis)
        masses = each, (1 - smoothing) * at_pivot(targets) + share, rest
    return _Rows(
        is_pivot, shifted, pivot_shifted, exps, others, log_total, top + log_total, *masses
    )


def _is_bad(labels: Array, classes: int) -> Array:
    return (labels != IGNORED) & ((labels < 0) | (labels >= classes))


def loss(logits: Array, targets: Array, axis: int, spec: CrossEntropy) -> Array:
    smoothing, has_labels = spec.label_smoothing, targets.ndim < logits.ndim
    rows = _measure(logits, targets, axis, smoothing)
    value = (rows.pivot_mass + rows.other_mass) * rows.log_total
    if has_labels and smoothing < 1:
        value -= (1 - smoothing) * rows.pivot_shifted
    if smoothing or not has_labels:
        terms = rows.masses * jnp.where(rows.masses == 0, 0, rows.shifted)
        value -= terms.sum(axis)
    if spec.z_loss:
        value += spec.z_loss * rows.logsumexp**2
    if not has_labels:
        return value
    value = jnp.where(_is_bad(targets, logits.shape[axis]), jnp.nan, value)
    return jnp.where(targets == IGNORED, 0, value)


def _unit_gradient(logits: Array, targets: Array, axis: int, spec: CrossEntropy) -> Array:
    rows = _measure(logits, targets, axis, spec.label_smoothing)
    # The z-loss acts as a mass that lies on no class.
    other_mass = rows.other_mass + (2 * spec.z_loss * rows.logsumexp if spec.z_loss else 0)
    pivot_exp = jnp.exp(rows.pivot_shifted)
    total = rows.others + pivot_exp
    if targets.ndim < logits.ndim:
        total *= jnp.where(_is_bad(targets, logits.shape[axis]), jnp.nan, 1)
    at_pivot = (other_mass * pivot_exp - rows.pivot_mass * rows.others) / total
    factor = jnp.expand_dims((other_mass + rows.pivot_mass) / total, axis)
    # This `where` changes no value. It keeps a second derivative from holding (a * b).sum(-1) * c
    # with b and c broadcast, which jaxlib 0.10.2 gets wrong on the CPU for some shapes.
    elsewhere = rows.exps * jnp.where(rows.is_pivot, 0, factor)
    return jnp.where(rows.is_pivot, jnp.expand_dims(at_pivot, axis), elsewhere - rows.masses)


def gradient(
    logits: Array, targets: Array, upstream: Array, axis: int, spec: CrossEntropy
) -> Array:
    # As in the kernel, a row that nothing depends on gets 0, whatever it holds.
    is_dropped = (upstream == 0) | (targets.ndim < logits.ndim and targets == IGNORED)
    grad = _unit_gradient(logits, targets, axis, spec) * jnp.expand_dims(upstream, axis)
    return jnp.where(jnp.expand_dims(is_dropped, axis), 0, grad).astype(logits.dtype)


def smooth_gradient(
    logits: Array, targets: Array, upstream: Array, axis: int, spec: CrossEntropy
) -> Array:
    """`gradient`, with a derivative where `upstream` is 0, and no NaN from a dropped row."""
    is_dropped = (upstream == 0) & ~jnp.isfinite(logits.max(axis))
    if targets.ndim < logits.ndim:
        is_dropped |= (targets == IGNORED) | (upstream == 0) & _is_bad(targets, logits.shape[axis])
        targets = jnp.where(is_dropped, 0, targets)
    safe = jnp.where(jnp.expand_dims(is_dropped, axis), 0, logits)
    scale = jnp.expand_dims(jnp.where(is_dropped, 0, upstream), axis)
    return (_unit_gradient(safe, targets, axis, spec) * scale).astype(logits.dtype)


def log_softmax(logits: Array, axis: int) -> Array:
    rows = _measure(logits, logits, axis, 0)
    return rows.shifted - jnp.expand_dims(rows.log_total, axis)
