"""Lowers a primitive to the C++ core, through XLA's interface for custom calls."""

import enum
from collections.abc import Sequence
from typing import Any, Final

import jax
import numpy as np
from jax.interpreters import mlir

from fused_xent import _backends
from fused_xent._backends import xla
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.jax._formulas import is_sharded

# XLA quotes this name if a stored executable is loaded without the handler. The number must rise
# whenever the operands or attributes change their meaning.
_TARGET: Final = "fused_xent_2_needs_import_fused_xent.jax"
# On fewer logits, XLA spends longer on making a custom call than the formulas take.
_LEAST_LOGITS: Final = 4096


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


def _serves(ctx: mlir.LoweringRuleContext, axis: int) -> bool:
    logits: Any = ctx.avals_in[0]
    module = ctx.module_context
    # An exported program must run where this package is not installed.
    if _handler is None or module.lowering_parameters.for_export or logits.size < _LEAST_LOGITS:
        return False
    # XLA splits a custom call only along its leading axes.
    is_split = getattr(module.axis_context, "num_devices", 1) > 1
    return not is_sharded(logits, axis) and (axis == -1 or not is_split)


def lower(
    ctx: mlir.LoweringRuleContext,
    step: Step,
    operands: Sequence[Any],
    axis: int,
    spec: CrossEntropy,
    likely_upstream: float,
) -> Any:
    """Return the results, or None if the core cannot serve here."""
    if not _serves(ctx, axis):
        return None
    class_axis = ctx.avals_in[0].ndim + axis  # type: ignore[attr-defined]
    attributes = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(class_axis)})
    }
    if jax.config.jax_use_shardy_partitioner:  # type: ignore[attr-defined]
        attributes["sdy.sharding_rule"] = _sharding_rule(ctx, axis)
    aliases = {0: 0} if step is Step.RESCALE else None
    options = [step, class_axis, spec.label_smoothing, spec.z_loss, likely_upstream]
    rule = jax.ffi.ffi_lowering(
        _TARGET, extra_attributes=attributes, operand_output_aliases=aliases
    )
    return rule(ctx, *operands, options=np.array(options, np.float64))
