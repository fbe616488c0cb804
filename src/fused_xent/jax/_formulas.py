"""The loss in JAX operations: for other platforms, exports and higher derivatives.

The class axis is negative. Targets without it are labels, which may be `IGNORED` or no class.
"""

from typing import Any, Final, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fused_xent._backends.protocol import LOSS_TYPES, DType
from fused_xent._formulas import cross_entropy as stages
from fused_xent._spec.cross_entropy import CrossEntropy

IGNORED: Final = -100


def loss_type(logits: Array) -> DType:
    return LOSS_TYPES[logits.dtype]


def is_sharded(x: Any, axis: int) -> bool:
    """Whether the type of `x` says so, as it does on a mesh with explicit axes."""
    return x.sharding.spec[x.ndim + axis] is not None


class _Rows(NamedTuple):
    """The first three have their classes last."""

    gaps: Array
    is_pivot: Array
    masses: Array | None
    statistics: stages.Statistics


def _measure(logits: Array, targets: Array, axis: int, smoothing: float) -> _Rows:
    x = jnp.moveaxis(logits, axis, -1)
    z, has_labels, classes = x.astype(loss_type(x)), targets.ndim < x.ndim, x.shape[-1]
    pivot = jnp.expand_dims(targets if has_labels else z.argmax(-1), -1)
    is_pivot = pivot == jnp.expand_dims(jnp.arange(classes, dtype=pivot.dtype), range(x.ndim - 1))
    if is_sharded(jax.typeof(x), -1):
        at_pivot = jnp.where(is_pivot, x, 0).sum(-1, z.dtype)
    else:
        at_pivot = jnp.take_along_axis(x, pivot, -1, mode="clip")[..., 0].astype(z.dtype)
    top = jax.lax.stop_gradient(z.max(-1) if has_labels else at_pivot)
    masses = jnp.full_like(z, smoothing / classes) if smoothing else None
    if not has_labels:
        shares = (1 - smoothing) * jnp.moveaxis(targets, axis, -1).astype(z.dtype)
        masses = shares if masses is None else shares + masses
    gaps = top[..., None] - z
    statistics = stages.measure(jnp, top, gaps, is_pivot, top - at_pivot, masses)
    return _Rows(gaps, is_pivot, masses, statistics)


def _is_bad(labels: Array, classes: int) -> Array:
    return (labels != IGNORED) & ((labels < 0) | (labels >= classes))


def _finish(rows: _Rows, targets: Array, spec: CrossEntropy) -> stages.Finished:
    label_weight = None
    if targets.ndim < rows.gaps.ndim:
        is_bad = _is_bad(targets, rows.gaps.shape[-1])
        label_weight = jnp.where(is_bad, jnp.nan, jnp.ones_like(rows.statistics.rest))
    options = {
        name: value for name in ("label_smoothing", "z_loss") if (value := getattr(spec, name))
    }
    return stages.finish(jnp, rows.statistics, label_weight, options)


def loss(logits: Array, targets: Array, axis: int, spec: CrossEntropy) -> Array:
    value: Array = _finish(
        _measure(logits, targets, axis, spec.label_smoothing), targets, spec
    ).loss
    return jnp.where(targets == IGNORED, 0, value) if targets.ndim < logits.ndim else value


def _unit_gradient(logits: Array, targets: Array, axis: int, spec: CrossEntropy) -> Array:
    rows = _measure(logits, targets, axis, spec.label_smoothing)
    _, mass, at_pivot = _finish(rows, targets, spec)
    factor = (mass / (1 + rows.statistics.rest))[..., None]
    # This `where` changes no value. It keeps a second derivative from holding (a * b).sum(-1) * c
    # with b and c broadcast, which jaxlib 0.10.2 gets wrong on the CPU for some shapes.
    grad = jnp.where(rows.is_pivot, 0, jnp.exp(-rows.gaps)) * jnp.where(rows.is_pivot, 0, factor)
    grad = grad if rows.masses is None else grad - rows.masses
    return jnp.moveaxis(jnp.where(rows.is_pivot, at_pivot[..., None], grad), -1, axis)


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
    return jnp.moveaxis(-rows.gaps - jnp.log1p(rows.statistics.rest)[..., None], -1, axis)
