"""Lowers a primitive to the C++ core, through XLA's interface for custom calls."""

import enum
from collections.abc import Sequence
from typing import Any, Final

import jax
import numpy as np
from jax.interpreters import mlir

from fused_xent import _backends
from fused_xent._backends import xla
from fused_xent._spec.cross_entropy import RANGES
from fused_xent.jax._problem import Problem, is_sharded

# XLA quotes this name if a stored executable is loaded without the handler. The number must rise
# whenever the operands or attributes change their meaning.
_TARGET: Final = "fused_xent_3_needs_import_fused_xent.jax"
# On fewer logits, XLA compiles the formulas, and a loop around them, into a single kernel.
_LEAST_LOGITS: Final = 128


class Step(enum.IntEnum):
    """xla_call.h describes them."""

    LOSS = 0
    GRADIENT = 1
    RESCALE = 2


_handler = None if xla.why_no_handler() else _backends.xla_handler(xla.ffi_version()[1])
if _handler is not None:
    jax.ffi.register_ffi_target(_TARGET, _handler)
    jax.ffi.register_ffi_target_as_batch_partitionable(_TARGET)


def _sharding_rule(ctx: mlir.LoweringRuleContext, axis: int) -> Any:
    """Tells the partitioner that rows are independent, and that a row's classes stay together."""
    shape = ctx.avals_in[0].shape  # type: ignore[attr-defined]
    names = [chr(ord("i") + i) if i < 18 else f"z_{i - 17}" for i in range(len(shape))]
    rows = [name for name in names if name != names[axis]]

    def factors(values: Any) -> str:
        return ", ".join(f"[{', '.join(names if v.ndim == len(names) else rows)}]" for v in values)

    sizes = ", ".join(f"{name}={size}" for name, size in zip(names, shape, strict=True))
    return mlir.ir.Attribute.parse(
        f"#sdy.op_sharding_rule<({factors(ctx.avals_in)})->({factors(ctx.avals_out)}) {{{sizes}}} "
        f"need_replication={{{names[axis]}}}, custom>"
    )


def is_likely() -> bool:
    """Whether what is traced now will probably run on the core. Only speed may depend on it."""
    return _handler is not None and jax.default_backend() == "cpu"


def _is_split(ctx: mlir.LoweringRuleContext) -> bool:
    return getattr(ctx.module_context.axis_context, "num_devices", 1) > 1


def serves(ctx: mlir.LoweringRuleContext, problem: Problem) -> bool:
    """`problem` holds the types of its arrays."""
    logits, loss, module = problem.logits, problem.loss, ctx.module_context
    if _handler is None or tuple(ctx.platforms or module.platforms) != ("cpu",):
        return False
    # An exported program must run where this package is not installed.
    if module.lowering_parameters.for_export:
        return False
    if logits.size < _LEAST_LOGITS or is_sharded(logits, problem.axis):
        return False
    # XLA splits a custom call only along leading axes, which all its operands must have.
    if _is_split(ctx) and (problem.axis != -1 or loss.traced or loss.weight is not None):
        return False
    is_mapped = loss.weight is not None and loss.weight.ndim > 1
    return not is_mapped and not any(x.ndim for x in loss.traced.values())


def _scalar_behind(value: Any) -> Any:
    """The number that this array repeats, as the upstream gradient of a sum does, or None."""
    if getattr(value.owner, "name", None) != "stablehlo.broadcast_in_dim":
        return None
    (source,) = value.owner.operands
    return None if mlir.ir.RankedTensorType(source.type).rank else source


def lower(
    ctx: mlir.LoweringRuleContext,
    step: Step,
    operands: Sequence[Any],
    problem: Problem,
    likely_upstream: float,
) -> Any:
    class_axis, loss, attributes = problem.logits.ndim + problem.axis, problem.loss, {}
    if _is_split(ctx):
        leading = {"num_batch_dims": str(class_axis)}
        attributes["mhlo.frontend_attributes"] = mlir.ir_attribute(leading)
        if jax.config.jax_use_shardy_partitioner:  # type: ignore[attr-defined]
            attributes["sdy.sharding_rule"] = _sharding_rule(ctx, problem.axis)
    elif step is Step.RESCALE and (scalar := _scalar_behind(operands[2])) is not None:
        # On few classes, filling and reading that array would take a quarter of the step.
        *types, upstream = ctx.avals_in
        ctx = ctx.replace(avals_in=[*types, jax.core.ShapedArray((), upstream.dtype)])  # type: ignore[attr-defined]
        operands = [*operands[:2], scalar]
    aliases = {0: 0} if step is Step.RESCALE else None
    options = [step, class_axis, likely_upstream, loss.weight is not None]
    options += [np.nan if x in loss.traced else getattr(loss.known, x) or 0 for x in sorted(RANGES)]
    rule = jax.ffi.ffi_lowering(
        _TARGET, extra_attributes=attributes, operand_output_aliases=aliases
    )
    return rule(ctx, *operands, options=np.array(options, np.float64))
