"""The loss and its derivatives as JAX primitives. The class axis is negative, so vmap leaves it be.

The loss's tangent is a primitive of its own, whose transpose is the gradient. On the CPU, the
forward pass already writes the gradient of a mean, which the backward pass rescales if it must. A
half type has to be scaled before it is rounded, so there the backward pass runs the kernel again.

That early gradient comes with a mask of the rows that are too small for the mean's factor, and go
without it. The two are only ever extra operands, which formulas and derivatives pass over.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.jax import _custom_call, _formulas
from fused_xent.jax._custom_call import Step


class _Options(NamedTuple):
    axis: int
    spec: CrossEntropy
    likely_upstream: float | None = None  # None without an early gradient

    def late(self) -> "_Options":
        return self._replace(likely_upstream=None)


def loss(logits: Array, targets: Array, axis: int, spec: CrossEntropy) -> Array:
    logits = _shard_like_both(logits, targets, axis)
    return _loss_p.bind(*_vary_alike(logits, targets), options=_Options(axis, spec))[0]  # type: ignore[no-any-return]


def _shard_like_both(logits: Array, targets: Array, axis: int) -> Array:
    """On explicit mesh axes, results take the logits' sharding, which must cover the targets'."""
    wide = targets if targets.ndim == logits.ndim else jnp.expand_dims(targets, axis)
    of_logits, of_targets = jax.typeof(logits).sharding, jax.typeof(wide).sharding
    taken = set(jax.tree.leaves(tuple(of_logits.spec)))
    spec = [
        a or (b if taken.isdisjoint(jax.tree.leaves(b)) else None)
        for a, b in zip(of_logits.spec, of_targets.spec, strict=True)
    ]
    return (
        logits
        if spec == list(of_logits.spec)
        else jax.sharding.reshard(logits, of_targets.update(spec=jax.P(*spec)))
    )


def _vary_alike(*arrays: Array) -> list[Array]:
    """Under `shard_map`, mark each array as varying over every mesh axis that any of them does."""
    # The second name of each pair is that of JAX 0.8.
    types = [jax.typeof(x) for x in arrays]
    varying = [
        t.manual_axis_type.varying if hasattr(t, "manual_axis_type") else t.vma for t in types
    ]
    vary = (
        functools.partial(jax.lax.pcast, to="varying")
        if hasattr(jax.lax, "pcast")
        else jax.lax.pvary  # type: ignore[attr-defined]
    )
    missing = [tuple(frozenset().union(*varying) - present) for present in varying]
    return [vary(x, axes) if axes else x for x, axes in zip(arrays, missing, strict=True)]


def _always_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `disable_jit`, a primitive is still one step, whose inner NaNs concern nobody."""
    compiled = jax.jit(function, static_argnames="options")

    def run(*operands: Any, **options: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(*operands, **options)

    return run


def _define(
    name: str, formula: Callable[..., list[Array]], result_types: Callable[..., Any]
) -> Primitive:
    primitive = Primitive(f"fused_xent_{name}")
    primitive.multiple_results = True

    def batch(operands: Any, dims: Any, options: _Options) -> tuple[list[Array], list[int]]:
        pairs = list(zip(operands, dims, strict=True))
        size = next(x.shape[dim] for x, dim in pairs if dim is not None)
        results = primitive.bind(
            *(batching.bdim_at_front(x, dim, size) for x, dim in pairs), options=options
        )
        return results, [0] * len(results)

    primitive.def_impl(
        _always_compiled(lambda *operands, options: primitive.bind(*operands, options=options))
    )
    primitive.def_abstract_eval(result_types)
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(formula))
    return primitive


def _per_row_type(logits: Any, *_: Any, options: _Options) -> Any:
    return jax.make_jaxpr(lambda x: x.sum(options.axis, _formulas.loss_type(x)))(logits).out_avals


def _gradient_type(logits: Any, *_: Any, options: _Options) -> Any:
    return [logits.update(weak_type=False)]


def _loss_types(logits: Any, _: Any, options: _Options) -> Any:
    (value,) = _per_row_type(logits, options=options)
    if not options.likely_upstream:
        return [value]
    return [value, value.update(dtype=jnp.dtype(bool)), *_gradient_type(logits, options=options)]


def _loss(logits: Array, targets: Array, options: _Options) -> list[Array]:
    value = _formulas.loss(logits, targets, options.axis, options.spec)
    if not options.likely_upstream:
        return [value]
    is_unscaled = jnp.ones_like(value, bool)
    return [value, is_unscaled, *_gradient(logits, targets, jnp.ones_like(value), options=options)]


def _gradient(
    logits: Array, targets: Array, upstream: Array, *_: Array, options: _Options
) -> list[Array]:
    return [_formulas.gradient(logits, targets, upstream, options.axis, options.spec)]


def _smooth_gradient(
    logits: Array, targets: Array, upstream: Array, options: _Options
) -> list[Array]:
    return [_formulas.smooth_gradient(logits, targets, upstream, options.axis, options.spec)]


def _tangent(
    logits: Array, targets: Array, d_logits: Array, *early: Array, options: _Options
) -> list[Array]:
    z = logits.astype(_formulas.loss_type(logits))
    (grad,) = _gradient_p.bind(
        z, targets, jnp.ones_like(z.sum(options.axis)), *early, options=options
    )
    return [(grad * d_logits.astype(z.dtype)).sum(options.axis)]


def _lower_loss(ctx: mlir.LoweringRuleContext, *operands: Any, options: _Options) -> Any:
    axis, spec, likely_upstream = options
    lowered = _custom_call.lower(ctx, Step.LOSS, operands, axis, spec, likely_upstream or 1)
    return lowered or mlir.lower_fun(_loss)(ctx, *operands, options=options)


def _lower_gradient(ctx: mlir.LoweringRuleContext, *operands: Any, options: _Options) -> Any:
    axis, spec, likely_upstream = options
    step, used = (Step.RESCALE, (4, 3, 2)) if likely_upstream else (Step.GRADIENT, (0, 1, 2))
    narrowed = ctx.replace(avals_in=[ctx.avals_in[i] for i in used])
    lowered = _custom_call.lower(
        narrowed, step, [operands[i] for i in used], axis, spec, likely_upstream or 1
    )
    return lowered or mlir.lower_fun(_gradient)(ctx, *operands, options=options)


def _with_early_gradient(logits: Array, options: _Options) -> _Options:
    rows = logits.size // logits.shape[options.axis]  # It is symbolic in some exports.
    if logits.dtype.itemsize == 2 or not isinstance(rows, int) or not _custom_call.is_likely():
        return options
    return options._replace(likely_upstream=options.likely_upstream or 1 / max(rows, 1))


def _loss_jvp(primals: Any, tangents: Any, options: _Options) -> tuple[list[Array], list[Any]]:
    (logits, targets), (d_logits, d_targets), (axis, spec, _) = primals, tangents, options
    has_tangent = not isinstance(d_logits, ad.Zero)
    inner = _with_early_gradient(logits, options) if has_tangent else options
    value, *early = _loss_p.bind(*primals, options=inner)
    parts = _tangent_p.bind(*primals, d_logits, *early, options=inner) if has_tangent else []
    if not isinstance(d_targets, ad.Zero) and targets.ndim == logits.ndim:
        log_p = _formulas.log_softmax(logits, axis)
        log_p = jnp.where((targets == 0) & jnp.isinf(log_p), 0, log_p)
        of_targets = (spec.label_smoothing - 1) * (d_targets.astype(value.dtype) * log_p).sum(axis)
        parts = [*parts, of_targets]
    d_value = functools.reduce(jnp.add, parts) if parts else jnp.zeros_like(value)
    early = early if options.likely_upstream else []
    return [value, *early], [d_value, *(ad.Zero(jax.typeof(x).to_tangent_aval()) for x in early)]


def _jvp_by(formula: Callable[..., list[Array]]) -> Callable[..., Any]:
    def rule(primals: Any, tangents: Any, options: _Options) -> Any:
        tangents = tuple(map(ad.instantiate_zeros, tangents[:3]))
        return jax.jvp(
            functools.partial(compiled, options=options.late()), tuple(primals[:3]), tangents
        )

    compiled = _always_compiled(formula)
    return rule


def _transpose_to(other: Primitive) -> Callable[..., Any]:
    """The tangent and the gradient are each other's transposes in their third operands."""

    def rule(
        cotangents: Any, logits: Array, targets: Array, _: Any, *early: Array, options: _Options
    ) -> Any:
        transposed = None
        if not isinstance(cotangents[0], ad.Zero):
            (transposed,) = other.bind(logits, targets, cotangents[0], *early, options=options)
        return None, None, transposed, *[None] * len(early)

    return rule


_loss_p = _define("loss", _loss, _loss_types)
_gradient_p = _define("gradient", _gradient, _gradient_type)
_tangent_p = _define("tangent", _tangent, _per_row_type)
mlir.register_lowering(_loss_p, _lower_loss, "cpu")
mlir.register_lowering(_gradient_p, _lower_gradient, "cpu")
ad.primitive_jvps[_loss_p] = _loss_jvp
ad.primitive_jvps[_gradient_p] = _jvp_by(_smooth_gradient)
ad.primitive_jvps[_tangent_p] = _jvp_by(_tangent)
ad.primitive_transposes[_tangent_p] = _transpose_to(_gradient_p)
ad.primitive_transposes[_gradient_p] = _transpose_to(_tangent_p)
