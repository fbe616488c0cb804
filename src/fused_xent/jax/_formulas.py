"""The loss in JAX operations: for other platforms, exports and higher derivatives."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fused_xent._formulas import cross_entropy as stages
from fused_xent._formulas.cross_entropy import Options
from fused_xent.jax._problem import IGNORED, Problem, gather_last, is_sharded, loss_type


class _Rows(NamedTuple):
    """The first three have their classes last."""

    gaps: Array
    is_pivot: Array
    masses: Array | None
    rest: Array
    finished: stages.Finished


def _options(problem: Problem, has_class_axis: bool) -> Options:
    """The options in a shape that broadcasts against the rows, or the logits with classes last."""

    def shaped(x: Any) -> Any:
        x = jax.lax.broadcast_to_rank(x, problem.logits.ndim - 1)
        return x[..., None] if has_class_axis else x

    return {name: shaped(x) if jnp.ndim(x) else x for name, x in problem.loss.options().items()}


def _capped(x: Array, options: Options) -> Array:
    z, cap = x.astype(loss_type(x)), options.get("softcap")
    return z if cap is None else stages.softcap(jnp, z, cap, jax.lax.stop_gradient)


def _cooled(gaps: Array, options: Options) -> Array:
    """The gap of a masked class must not reach the temperature's derivative."""
    if (temperature := options.get("temperature")) is None:
        return gaps
    return jnp.where(jnp.isinf(gaps), gaps, jnp.where(jnp.isinf(gaps), 0, gaps) / temperature)


def _pick(x: Array, pivot: Array, is_pivot: Array) -> Array:
    if is_sharded(jax.typeof(x), -1):
        return jnp.where(is_pivot, x, 0).sum(-1, x.dtype)
    return jnp.take_along_axis(x, pivot, -1, mode="clip")[..., 0]


def _is_bad(problem: Problem) -> Array:
    labels, classes = problem.targets, problem.logits.shape[problem.axis]
    return (labels != IGNORED) & ((labels < 0) | (labels >= classes))


def _evaluate(problem: Problem) -> _Rows:
    x, has_labels = jnp.moveaxis(problem.logits, problem.axis, -1), problem.has_labels()
    per_row, per_class, classes = _options(problem, False), _options(problem, True), x.shape[-1]
    z = _capped(x, per_class)
    pivot = jnp.expand_dims(problem.targets if has_labels else x.argmax(-1), -1)
    is_pivot = pivot == jax.lax.broadcast_to_rank(jnp.arange(classes, dtype=pivot.dtype), x.ndim)
    at_pivot = _capped(_pick(x, pivot, is_pivot), per_row)
    top = jax.lax.stop_gradient(_capped(x.max(-1), per_row) if has_labels else at_pivot)

    smoothing = per_class.get("label_smoothing")
    masses = None if smoothing is None else jnp.zeros_like(z) + smoothing / classes
    label_weight = jnp.where(_is_bad(problem), jnp.nan, jnp.ones_like(top)) if has_labels else None
    if not has_labels:
        q = jnp.moveaxis(problem.targets, problem.axis, -1).astype(z.dtype)
        masses = q if masses is None else (1 - per_class["label_smoothing"]) * q + masses
    if (weight := problem.loss.weight) is not None:
        by_class = jax.lax.broadcast_to_rank(weight, x.ndim)
        masses = None if masses is None else masses * by_class
        if label_weight is not None and weight.ndim == 1:
            sharding = jax.typeof(problem.targets).sharding
            label_weight *= gather_last(weight, problem.targets, sharding)
        elif label_weight is not None:
            label_weight *= _pick(jnp.zeros_like(z) + by_class, pivot, is_pivot)

    gaps, pivot_gap = _cooled(top[..., None] - z, per_class), _cooled(top - at_pivot, per_row)
    statistics = stages.measure(jnp, top, gaps, is_pivot, pivot_gap, masses)
    finished = stages.finish(jnp, statistics, label_weight, per_row)
    return _Rows(gaps, is_pivot, masses, statistics.rest, finished)


def _blanked(problem: Problem, is_dropped: Array) -> Problem:
    """With harmless rows in place of the dropped ones, whose derivatives could be NaN."""
    logits = jnp.where(jnp.expand_dims(is_dropped, problem.axis), 0, problem.logits)
    targets = jnp.where(is_dropped, 0, problem.targets) if problem.has_labels() else problem.targets
    return dataclasses.replace(problem, logits=logits, targets=targets)


def loss(problem: Problem) -> Array:
    value: Array = _evaluate(problem).finished.loss
    return jnp.where(problem.targets == IGNORED, 0, value) if problem.has_labels() else value


def smooth_loss(problem: Problem) -> Array:
    """`loss` for derivatives that sum over the rows, to which one without a class adds nothing."""
    if not problem.has_labels():
        return loss(problem)
    is_dropped = (problem.targets == IGNORED) | _is_bad(problem)
    return jnp.where(is_dropped, 0, loss(_blanked(problem, is_dropped)))


def tangent_of_probabilities(problem: Problem, d_targets: Array) -> Array:
    """A plain log-softmax is exact enough here: it cancels only where it is least in its row."""
    x, options = jnp.moveaxis(problem.logits, problem.axis, -1), _options(problem, True)
    z = _capped(x, options)
    gaps = _cooled(jax.lax.stop_gradient(z).max(-1, keepdims=True) - z, options)
    surprises = gaps + jnp.log(jnp.exp(-gaps).sum(-1, keepdims=True))
    q, d_q = (jnp.moveaxis(a, problem.axis, -1) for a in (problem.targets, d_targets))
    slopes = jnp.where((q == 0) & jnp.isinf(surprises), 0, surprises)
    if problem.loss.weight is not None:
        slopes *= jax.lax.broadcast_to_rank(problem.loss.weight, x.ndim)
    return (slopes * (1 - options.get("label_smoothing", 0)) * d_q.astype(z.dtype)).sum(-1)  # type: ignore[no-any-return]


def logits_tangent(problem: Problem, d_temperature: Array) -> Array | None:
    """The change of the logits that acts as this one of the temperature, if there is a simple one.

    A half type has none, because its gradient is rounded.
    """
    x, options = problem.logits, problem.loss.options()
    if d_temperature.ndim or x.dtype.itemsize == 2 or options.keys() & {"softcap", "z_loss"}:
        return None
    gaps = jax.lax.stop_gradient(x).max(problem.axis, keepdims=True) - x
    return jnp.where(jnp.isfinite(gaps), gaps, 0) * (d_temperature / options["temperature"])  # type: ignore[no-any-return]


def _unit_gradient(problem: Problem) -> Array:
    rows, options = _evaluate(problem), _options(problem, True)
    factor = (rows.finished.mass / (1 + rows.rest))[..., None]
    # This `where` changes no value. It keeps a second derivative from holding (a * b).sum(-1) * c
    # with b and c broadcast, which jaxlib 0.10.2 gets wrong on the CPU for some shapes.
    grad = jnp.where(rows.is_pivot, 0, jnp.exp(-rows.gaps)) * jnp.where(rows.is_pivot, 0, factor)
    grad = grad if rows.masses is None else grad - rows.masses
    grad = jnp.where(rows.is_pivot, rows.finished.at_pivot[..., None], grad)
    if "temperature" in options:
        grad /= options["temperature"]
    if "softcap" in options:
        x = jnp.moveaxis(problem.logits, problem.axis, -1).astype(grad.dtype)
        grad *= jax.jvp(lambda x: _capped(x, options), [x], [jnp.ones_like(x)])[1]
    return jnp.moveaxis(grad, -1, problem.axis)


def gradient(problem: Problem, upstream: Array) -> Array:
    # As in the kernel, a row that nothing depends on gets 0, whatever it holds.
    is_dropped = (upstream == 0) | (problem.has_labels() and problem.targets == IGNORED)
    grad = _unit_gradient(problem) * jnp.expand_dims(upstream, problem.axis)
    grad = jnp.where(jnp.expand_dims(is_dropped, problem.axis), 0, grad)
    return grad.astype(problem.logits.dtype)


def smooth_gradient(problem: Problem, upstream: Array) -> Array:
    """`gradient`, with a derivative where `upstream` is 0, and no NaN from a dropped row."""
    is_dropped = (upstream == 0) & ~jnp.isfinite(problem.logits.max(problem.axis))
    if problem.has_labels():
        is_dropped |= (problem.targets == IGNORED) | (upstream == 0) & _is_bad(problem)
    scale = jnp.expand_dims(jnp.where(is_dropped, 0, upstream), problem.axis)
    return (_unit_gradient(_blanked(problem, is_dropped)) * scale).astype(problem.logits.dtype)
