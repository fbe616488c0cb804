"""The kernel as JAX operations with derivatives. The class axis is negative, so vmap leaves it be.

The loss's tangent is a primitive of its own, whose transpose runs the fused kernel with the
upstream gradient as row weights. So reverse mode scales a gradient before rounding it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fused_xent._api.batch import Batch
from fused_xent._runtime.memory import prefer_huge_pages
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.reduction import PER_ROW, SUM
from fused_xent.jax import _formulas

_LOSS = CrossEntropy()


def _write_loss(axis: int, context: Any, out: Any, logits: Any, targets: Any) -> None:
    batch = Batch(np.asarray(logits), np.asarray(targets), None, None, _LOSS, axis)
    np.asarray(out)[...] = batch.evaluate(PER_ROW)


def _write_gradient(axis: int, context: Any, out: Any, *operands: Any) -> None:
    logits, targets, upstream = map(np.asarray, operands)
    grad = np.asarray(out)
    prefer_huge_pages(grad.ctypes.data, grad.nbytes)
    Batch(logits, targets, None, upstream, _LOSS, axis).evaluate(SUM, grad)


def _run(write: Any, formula: Any, axis: int, *operands: Array) -> Array:
    formula = functools.partial(formula, axis=axis)
    result = jax.eval_shape(formula, *operands)
    if operands[0].size == 0:
        return formula(*operands)  # type: ignore[no-any-return]
    callback = buffer_callback(functools.partial(write, axis), result, vmap_method="broadcast_all")

    def on_cpu(*operands: Array) -> Array:
        return vary_alike(callback(*operands), *operands)[0]

    return jax.lax.platform_dependent(*operands, cpu=on_cpu, default=formula)  # type: ignore[no-any-return]


def vary_alike(*arrays: Array) -> list[Array]:
    """Under `shard_map`, mark each array as varying over every mesh axis that any of them does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    return [
        jax.lax.pcast(x, axes, to="varying") if axes else x
        for x, axes in zip(arrays, missing, strict=True)
    ]


def _check_labels(targets: Array, classes: int) -> tuple[Array, Array | bool]:
    """The targets with 0 for each label that is no class, and which labels are valid."""
    if not _formulas.holds_labels(targets):
        return targets, True
    valid = (targets >= 0) & (targets <= min(classes - 1, jnp.iinfo(targets.dtype).max))
    return jnp.where(valid, targets, 0), valid


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def loss(logits: Array, targets: Array, axis: int) -> Array:
    targets, valid = _check_labels(targets, logits.shape[axis])
    return jnp.where(valid, _run(_write_loss, _formulas.loss, axis, logits, targets), jnp.nan)


@functools.partial(loss.defjvp, symbolic_zeros=True)
def _loss_jvp(axis: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (logits, targets), (d_logits, d_targets) = primals, tangents
    value = loss(logits, targets, axis)
    parts = []
    if not isinstance(d_logits, SymbolicZero):
        parts.append(_tangent_p.bind(logits, targets, d_logits, axis=axis))
    if not (isinstance(d_targets, SymbolicZero) or _formulas.holds_labels(targets)):
        log_p = _formulas.log_softmax(logits, axis)
        log_p = jnp.where((targets == 0) & jnp.isinf(log_p), 0, log_p)
        parts.append(-(d_targets.astype(value.dtype) * log_p).sum(axis))
    return value, functools.reduce(jnp.add, parts) if parts else jnp.zeros_like(value)


def _nan_for_bad_labels(
    logits: Array, targets: Array, upstream: Array, axis: int
) -> tuple[Array, Array]:
    """A bad label makes its row's gradient NaN, unless the row is discarded, as padding is."""
    targets, valid = _check_labels(targets, logits.shape[axis])
    return targets, upstream * jnp.where(valid | (upstream == 0), 1, jnp.nan)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _gradient(logits: Array, targets: Array, upstream: Array, axis: int) -> Any:
    return _run(
        _write_gradient,
        _formulas.gradient,
        axis,
        logits,
        *_nan_for_bad_labels(logits, targets, upstream, axis),
    )


@_gradient.defjvp
def _gradient_jvp(axis: int, primals: Any, tangents: Any) -> Any:
    def formula(logits: Array, targets: Array, upstream: Array) -> Array:
        return _formulas.gradient(
            logits, *_nan_for_bad_labels(logits, targets, upstream, axis), axis
        )

    return jax.jvp(formula, primals, tangents)


def _tangent(logits: Array, targets: Array, d_logits: Array, *, axis: int) -> Any:
    dtype = _formulas.loss_type(logits)
    grad = _gradient(logits.astype(dtype), targets, jnp.ones_like(logits.sum(axis), dtype), axis)
    return (grad * d_logits.astype(dtype)).sum(axis)


def _tangent_shape(logits: Any, targets: Any, d_logits: Any, *, axis: int) -> Any:
    return jax.make_jaxpr(functools.partial(_formulas.loss, axis=axis))(logits, targets).out_avals[
        0
    ]


def _tangent_transpose(
    upstream: Any, logits: Array, targets: Array, d_logits: Any, *, axis: int
) -> Any:
    if isinstance(upstream, ad.Zero):
        return None, None, ad.Zero(d_logits.aval)
    return None, None, _gradient(logits, targets, upstream, axis)


def _tangent_jvp(primals: Any, tangents: Any, *, axis: int) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_tangent, axis=axis), tuple(primals), tangents)


def _tangent_batch(operands: Any, dims: Any, *, axis: int) -> tuple[Array, int]:
    pairs = list(zip(operands, dims, strict=True))
    size = next(x.shape[dim] for x, dim in pairs if dim is not None)
    return _tangent_p.bind(
        *(batching.bdim_at_front(x, dim, size) for x, dim in pairs), axis=axis
    ), 0


_tangent_p = Primitive("fused_xent_tangent")
_tangent_p.def_impl(_tangent)
_tangent_p.def_abstract_eval(_tangent_shape)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_tangent, multiple_results=False))
ad.primitive_transposes[_tangent_p] = _tangent_transpose
ad.primitive_jvps[_tangent_p] = _tangent_jvp
batching.primitive_batchers[_tangent_p] = _tangent_batch
