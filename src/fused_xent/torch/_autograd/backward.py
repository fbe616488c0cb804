"""The backward pass of all routes. Its operands are the logits, the targets and what was kept."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch import Tensor

from fused_xent.torch import _formulas, _kernels, _operators, _private, _routing
from fused_xent.torch._autograd import transformed
from fused_xent.torch._autograd.derived import gradients_of
from fused_xent.torch._call import Call, Kept, Outputs, Targets, Upstreams
from fused_xent.torch._losses import LOSSES
from fused_xent.torch._tensors import with_huge_pages

OPERANDS: Final = "Tensor logits, Tensor target, Tensor? weight, Tensor? sample_weight"


def gradients(
    route: _routing.Route,
    call: Call,
    operands: Sequence[Any],
    upstreams: Upstreams,
    needs: Sequence[bool],
) -> Sequence[Tensor | None]:
    """Those of the logits and of the target."""
    logits, targets, kept = operands[0], Targets(*operands[1:4]), operands[4:]
    # Labels may be floats that require grad.
    needs = needs[0], needs[1] and targets.target.shape == logits.shape
    if not any(needs) or all(upstream is None for upstream in upstreams):
        return None, None
    if route is _routing.FORMULAS:
        return _by_formulas(LOSSES[call.form].formula, call, logits, targets, upstreams, needs)

    def gradient(of_target: bool) -> Tensor:
        if route is _routing.DIRECT:
            return _write(of_target, call, logits, targets, upstreams, kept)[0]
        if route is _routing.TRANSFORMED:
            return transformed.apply(_STEPS[of_target], call, logits, *targets, *upstreams)[0]
        given = logits, *targets, kept[0] if len(kept) == 1 else None, list(upstreams), of_target
        return _operators.run(torch.ops.fused_xent.gradient, call, *given)[0]

    # This comes first, so that its temporaries are gone before the other gradient is made.
    of_target = gradient(True) if needs[1] else None
    return gradient(False) if needs[0] else None, of_target


def _write(
    of_target: bool,
    call: Call,
    logits: Tensor,
    targets: Targets,
    upstreams: Upstreams,
    kept: Kept = (),
) -> Outputs:
    loss = LOSSES[call.form]
    grad = with_huge_pages(torch.empty_like(targets.target if of_target else logits))
    if of_target:
        assert upstreams[0] is not None
        with _private.without_autocast():
            loss.write_target(logits, targets, call, grad, upstreams[0])
    else:
        loss.write(logits, targets, call, kept, grad, upstreams)
    return (grad,)


def _by_formulas(
    formula: Callable[[Tensor, Targets, Call], Outputs],
    call: Call,
    logits: Tensor,
    targets: Targets,
    upstreams: Upstreams,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    used = [upstream for upstream in upstreams if upstream is not None]
    is_batched = any(map(_private.is_batched_gradient, used))

    def outputs(*matrices: Tensor) -> Outputs:
        x, target = matrices
        if call.reduction.per_row and call.group is None and not is_batched:
            # As in a kernel, a row without an upstream gradient gets none, whatever it holds.
            by_row = [t.any(-1) if t.ndim == x.ndim else t != 0 for t in used]
            is_needed = functools.reduce(torch.logical_or, by_row)
            x = _without_undefined(x, is_needed, call.axis)
            if target.shape == x.shape and target.is_floating_point():
                target = _without_undefined(target, is_needed, call.axis)
        return formula(x, targets._replace(target=target), call)

    return gradients_of(outputs, (logits, targets.target), needs, upstreams)


def _without_undefined(matrix: Tensor, is_needed: Tensor, axis: int) -> Tensor:
    return _formulas.without_undefined(matrix.movedim(axis, -1), is_needed).movedim(-1, axis)


def _differentiate(
    of_target: bool,
    call: Call,
    operands: Sequence[Any],
    upstreams: Upstreams,
    needs: Sequence[bool],
) -> Sequence[Tensor | None]:
    """A second derivative comes from the formulas."""

    def gradient(logits: Tensor, *others: Any) -> list[Tensor | None]:
        formula, wanted = LOSSES[call.form].formula_for_curvature, (not of_target, of_target)
        return [
            _by_formulas(formula, call, logits, Targets(*others[:3]), others[3:], wanted)[of_target]
        ]

    return gradients_of(gradient, operands, needs, upstreams)


_STEPS: Final = [
    transformed.Step(*(functools.partial(f, of_target) for f in (_write, _differentiate)))  # type: ignore[arg-type]
    for of_target in (False, True)
]


def _operator(call: Call, logits: Tensor, *others: Any) -> list[Tensor]:
    *targets, room, upstreams, of_target = others
    kept = [room] if room is not None and _kernels.is_on_triton(logits, call) else []
    return list(_write(of_target, call, logits, Targets(*targets), upstreams, kept))


_operators.define(
    "gradient",
    f"{OPERANDS}, Tensor? kept, Tensor?[] upstreams, bool of_target",
    _operator,
    lambda _, logits, target, *others: [torch.empty_like(target if others[-1] else logits)],
)
