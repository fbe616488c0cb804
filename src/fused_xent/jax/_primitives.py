"""The loss and its derivatives as JAX primitives.

The loss's tangent is a primitive of its own, whose transpose is the gradient. On the CPU, the
forward pass already writes the gradient of a mean, which the backward pass rescales if it must. A
half type has to be scaled before it is rounded, so there the backward pass runs the kernel again.

That early gradient comes with a mask of the rows that are too small for the mean's factor, and go
without it. The two are only ever extra operands, which formulas and derivatives pass over.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fused_xent.jax import _custom_call, _formulas
from fused_xent.jax._custom_call import Step
from fused_xent.jax._problem import Loss, Problem, for_logits, loss_type


class _Form(NamedTuple):
    """A primitive's operands are the leaves of a Problem, and then any others."""

    tree: Any
    likely_upstream: float | None  # None without an early gradient

    def read(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        count = self.tree.num_leaves
        return self.tree.unflatten(operands[:count]), *operands[count:]


def _bind(
    primitive: Primitive, problem: Problem, *others: Array, likely_upstream: float | None = None
) -> list[Array]:
    leaves, tree = jax.tree.flatten(problem)
    return primitive.bind(*leaves, *others, form=_Form(tree, likely_upstream))  # type: ignore[no-any-return]


def row_losses(logits: Array, targets: Array, axis: int, loss: Loss) -> Array:
    loss, is_valid = for_logits(loss, loss_type(logits), logits.shape[axis])
    problem = Problem(shard_like_both(logits, targets, axis), targets, loss, axis)
    leaves, tree = jax.tree.flatten(problem)
    (value,) = _bind(_loss_p, jax.tree.unflatten(tree, _vary_alike(*leaves)))
    return value if is_valid is None else value * jnp.where(is_valid, 1, jnp.nan)


def shard_like_both(logits: Array, targets: Array, axis: int) -> Array:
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
    compiled = jax.jit(function, static_argnames="form")

    def run(*operands: Any, form: _Form) -> Any:
        with jax.disable_jit(False):
            return compiled(*operands, form=form)

    return run


def _batch(
    primitive: Primitive, operands: Any, dims: Any, form: _Form
) -> tuple[list[Array], list[int]]:
    """Options and weights that are not mapped stay as they are, so that the core can take them."""
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    moved = [batching.bdim_at_front(x, dim, size) for x, dim in zip(operands, dims, strict=True)]
    (problem, *others), given, mapped = form.read(moved), form.read(operands)[0], form.read(dims)[0]

    def lined_up(x: Array, unmoved: Array, dim: int | None, ndim: int) -> Array:
        return unmoved if dim is None else jnp.expand_dims(x, range(1, 1 + ndim - x.ndim))

    ndim, losses = problem.logits.ndim, (problem.loss, given.loss, mapped.loss)
    traced = jax.tree.map(functools.partial(lined_up, ndim=ndim - 1), *(x.traced for x in losses))
    weight = jax.tree.map(functools.partial(lined_up, ndim=ndim), *(x.weight for x in losses))
    problem = dataclasses.replace(problem, loss=Loss(problem.loss.known, traced, weight))
    results = _bind(primitive, problem, *others, likely_upstream=form.likely_upstream)
    return results, [0] * len(results)


def _define(name: str, lowering: Callable[..., Any], result_types: Callable[..., Any]) -> Primitive:
    primitive = Primitive(f"fused_xent_{name}")
    primitive.multiple_results = True
    primitive.def_impl(_always_compiled(lambda *given, form: primitive.bind(*given, form=form)))
    primitive.def_abstract_eval(result_types)
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    # A cached lowering would not see where its operands come from.
    mlir.register_lowering(primitive, lowering, cacheable=False)
    return primitive


def _per_row_type(*types: Any, form: _Form) -> Any:
    axis = form.read(types)[0].axis
    return jax.make_jaxpr(lambda x: x.sum(axis, loss_type(x)))(types[0]).out_avals


def _gradient_type(logits: Any, *_: Any, form: _Form) -> Any:
    return [logits.update(weak_type=False)]


def _loss_types(*types: Any, form: _Form) -> Any:
    (value,) = _per_row_type(*types, form=form)
    if not form.likely_upstream:
        return [value]
    return [value, value.update(dtype=jnp.dtype(bool)), *_gradient_type(*types, form=form)]


def _loss(*operands: Array, form: _Form) -> list[Array]:
    (problem,) = form.read(operands)
    value = _formulas.loss(problem)
    if not form.likely_upstream:
        return [value]
    return [value, jnp.ones_like(value, bool), _formulas.gradient(problem, jnp.ones_like(value))]


def _gradient(*operands: Array, form: _Form) -> list[Array]:
    return [_formulas.gradient(*form.read(operands)[:2])]


def _smooth_gradient(*operands: Array, form: _Form) -> list[Array]:
    return [_formulas.smooth_gradient(*form.read(operands))]


def _tangent(*operands: Array, form: _Form) -> list[Array]:
    problem, d_logits, *early = form.read(operands)
    z = problem.logits.astype(loss_type(problem.logits))
    wide, ones = dataclasses.replace(problem, logits=z), jnp.ones_like(z.sum(problem.axis))
    (grad,) = _bind(_gradient_p, wide, ones, *early, likely_upstream=form.likely_upstream)
    return [(grad * d_logits.astype(z.dtype)).sum(problem.axis)]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, form: _Form) -> Any:
    """For the loss and the gradient."""
    (problem, *others), count = form.read(ctx.avals_in), form.tree.num_leaves
    if not _custom_call.serves(ctx, problem):
        return mlir.lower_fun(_gradient if others else _loss)(ctx, *operands, form=form)
    step, used = Step.LOSS, [*range(count)]
    if others and form.likely_upstream:
        step, used = Step.RESCALE, [count + 2, count + 1, count]
    elif others:
        step, used = Step.GRADIENT, [0, 1, count, *range(2, count)]
    narrowed = ctx.replace(avals_in=[ctx.avals_in[i] for i in used])
    chosen = [operands[i] for i in used]
    return _custom_call.lower(narrowed, step, chosen, problem, form.likely_upstream or 1)


def _likely_upstream(problem: Problem) -> float | None:
    """That of a mean, or None if an early gradient would not pay."""
    logits = problem.logits
    rows = logits.size // logits.shape[problem.axis]  # It is symbolic in some exports.
    if logits.dtype.itemsize == 2 or not isinstance(rows, int) or not _custom_call.is_likely():
        return None
    return 1 / max(rows, 1)


def _partial_jvp(function: Callable[..., Any], primals: Any, tangents: dict[int, Array]) -> Any:
    """The tangent of `function`, with only the operands at these positions as variables."""

    def of_variables(variables: dict[int, Array]) -> Any:
        return function(*(variables.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_variables, [{i: primals[i] for i in tangents}], [tangents])


def _present(tangents: Any) -> dict[int, Array]:
    return {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}


def _smooth_loss(*operands: Array, form: _Form) -> Array:
    return _formulas.smooth_loss(*form.read(operands))


def _loss_jvp(primals: Any, tangents: Any, form: _Form) -> tuple[list[Array], list[Any]]:
    (problem,), tangents, likely = form.read(primals), _present(tangents), form.likely_upstream
    d_logits, positions = tangents.pop(0, None), form.read(range(len(primals)))[0]
    # A learned temperature is common, and its formula is several times as slow as the kernel.
    if (position := positions.loss.traced.get("temperature")) in tangents and (
        change := _formulas.logits_tangent(problem, tangents[position])
    ) is not None:
        d_logits = change if d_logits is None else d_logits + change
        del tangents[position]
    if d_logits is not None:
        likely = likely or _likely_upstream(problem)
    (value, *early), parts = _bind(_loss_p, problem, likely_upstream=likely), []
    if d_logits is not None:
        parts += _bind(_tangent_p, problem, d_logits, *early, likely_upstream=likely)
    if (d_targets := tangents.pop(1, None)) is not None and not problem.has_labels():
        parts.append(_formulas.tangent_of_probabilities(problem, d_targets))
    if tangents:
        formula = functools.partial(_compiled_smooth_loss, form=form)
        parts.append(_partial_jvp(formula, primals, tangents)[1])
    d_value = functools.reduce(jnp.add, parts) if parts else jnp.zeros_like(value)
    early = early if form.likely_upstream else []
    return [value, *early], [d_value, *(ad.Zero(jax.typeof(x).to_tangent_aval()) for x in early)]


def _jvp_by(formula: Callable[..., list[Array]]) -> Callable[..., Any]:
    def rule(primals: Any, tangents: Any, form: _Form) -> Any:
        late, used = form._replace(likely_upstream=None), form.tree.num_leaves + 1
        function = functools.partial(compiled, form=late)
        return _partial_jvp(function, primals[:used], _present(tangents[:used]))

    compiled = _always_compiled(formula)
    return rule


def _transpose_to(other: Primitive) -> Callable[..., Any]:
    """The tangent and the gradient are each other's transposes in the operand after the Problem."""

    def rule(cotangents: Any, *operands: Any, form: _Form) -> Any:
        (problem, _, *early), transposed = form.read(operands), None
        if not isinstance(cotangent := cotangents[0], ad.Zero):
            likely = form.likely_upstream
            (transposed,) = _bind(other, problem, cotangent, *early, likely_upstream=likely)
        return *[None] * form.tree.num_leaves, transposed, *[None] * len(early)

    return rule


_compiled_smooth_loss = _always_compiled(_smooth_loss)
_loss_p = _define("loss", _lower, _loss_types)
_gradient_p = _define("gradient", _lower, _gradient_type)
_tangent_p = _define("tangent", mlir.lower_fun(_tangent), _per_row_type)
ad.primitive_jvps[_loss_p] = _loss_jvp
ad.primitive_jvps[_gradient_p] = _jvp_by(_smooth_gradient)
ad.primitive_jvps[_tangent_p] = _jvp_by(_tangent)
ad.primitive_transposes[_tangent_p] = _transpose_to(_gradient_p)
ad.primitive_transposes[_gradient_p] = _transpose_to(_tangent_p)
