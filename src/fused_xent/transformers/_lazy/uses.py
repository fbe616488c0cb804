"""The operations that reduce each row of lazy logits. Each returns None where it cannot."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_xent._inputs.axes import Axes
from fused_xent.torch import _arguments
from fused_xent.torch._tensors import is_concrete
from fused_xent.transformers._lazy import evaluation, steps
from fused_xent.transformers._lazy.evaluation import Options
from fused_xent.transformers._lazy.expression import Expression, Rows, Step, tensors_of
from fused_xent.transformers._lazy.tensor import Pending

_INDEX_TYPES: Final = torch.int32, torch.int64
_REDUCTIONS: Final = {"sum", "mean", "logsumexp", "amax", "max", "argmax"}


def _is_local(value: object) -> bool:
    """Whether these are lazy logits whose classes are not spread over several processes."""
    if type(value) is not Pending or value.is_computed():
        return False
    return not any(isinstance(t, DTensor) for t in tensors_of(value.expression))


def _under_log_softmax(expression: object) -> tuple[Expression, int] | None:
    """Return z and the sign, if this is log_softmax(z) or its negative."""
    if not isinstance(expression, Step):
        return None
    inner: Any = expression.arguments[0]
    if expression.function is torch.log_softmax:
        return inner, 1
    name, below = expression.function.__name__.strip("_"), _under_log_softmax(inner)
    if below is None or name not in ("neg", "to"):
        return None
    return below[0], -below[1] if name == "neg" else below[1]


def _under_p_log_p(expression: Expression) -> Expression | None:
    """Return z, if this is softmax(z) * log_softmax(z)."""
    if not isinstance(expression, Step) or expression.function.__name__.strip("_") != "mul":
        return None
    for p, log_p in itertools.permutations(expression.arguments, 2):
        if isinstance(p, Step) and isinstance(log_p, Step) and log_p.function is torch.log_softmax:
            logits: Any = log_p.arguments[0]
            source = {torch.exp: log_p, torch.softmax: logits}.get(p.function)
            if p.arguments[0] is source:
                return logits  # type: ignore[no-any-return]
    return None


def reduce(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    source = args[0] if args else None
    if not isinstance(source, Pending) or not _is_local(source):
        return None
    if function is F.nll_loss:
        return _nll_loss(*args, **kwargs)
    if (
        name not in (*_REDUCTIONS, "gather")
        or (rest := steps.after_class_axis(args, kwargs)) is None
    ):
        return None
    if name == "gather":
        return _gather(source, *rest[0], **rest[1])

    def of_rows(logits: Tensor) -> Any:
        return function(logits, -1, *rest[0], **rest[1])

    sample, source = steps.sampled(source, of_rows)
    shape = source.shape
    if name == "sum" and (sums := _sum_by_kernel(source)) is not None:
        return sums.reshape((*shape[:-1], *sample.shape[1:])).to(sample)
    results = source.run(
        lambda: evaluation.in_chunks(Step(of_rows, (source.expression,), {}), shape)
    )
    return results[0] if isinstance(sample, Tensor) else type(sample)(results)


def _sum_by_kernel(source: Pending) -> Tensor | None:
    """The sum of log p is a cross-entropy with a uniform target, and that of p log p an entropy."""
    shape = source.shape
    labels = torch.zeros(shape[:-1], dtype=torch.int64, device=source.device)
    if log_p := _under_log_softmax(source.expression):
        options = {"label_smoothing": 1.0, "reduction": "none", "ignore_index": -100}
        means = source.run(lambda: evaluation.cross_entropy(log_p[0], shape, labels, options))
        return means * (-log_p[1] * shape[-1])
    if (logits := _under_p_log_p(source.expression)) is None:
        return None
    options = {"return_entropy": True}
    return -source.run(lambda: evaluation.token_log_probs(logits, shape, labels, options))[1]  # type: ignore[no-any-return]


def _gather(source: Pending, index: Tensor, **others: Any) -> Tensor | None:
    if (
        others
        or not is_concrete(index)
        or index.dtype not in _INDEX_TYPES
        or index.ndim != source.ndim
    ):
        return None
    if not index.numel() or any(map(operator.gt, index.shape[:-1], source.shape)):
        return None
    rows: Any = source[tuple(map(slice, index.shape[:-1]))] if source.ndim > 1 else source
    if (log_p := _under_log_softmax(rows.expression)) is None:
        values = rows.run(lambda: evaluation.gather(rows.expression, rows.shape, index))
    else:
        tokens, options = index[..., 0] if index.shape[-1] == 1 else index, {"ignore_index": None}
        values = rows.run(lambda: evaluation.token_log_probs(log_p[0], rows.shape, tokens, options))
        values = values.reshape(index.shape) * log_p[1]
    return values.to(source.device, source.dtype)  # type: ignore[no-any-return]


def _nll_loss(
    input: Pending,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    **options: Any,
) -> Tensor | None:
    log_p, weight = _under_log_softmax(input.expression), options.get("weight")
    is_plain = input.ndim <= 2 and target.shape == input.shape[:-1]
    if log_p is None or not is_plain or (weight is not None and weight.requires_grad):
        return None
    options["reduction"] = _arguments.legacy_reduction(size_average, reduce, options["reduction"])
    loss = input.run(lambda: evaluation.cross_entropy(log_p[0], input.shape, target, options))
    sample = F.nll_loss(
        torch.zeros(1, 1, dtype=input.dtype, device=input.device), target.new_zeros(1)
    )
    return (loss * log_p[1]).to(sample)  # Autocast may widen it.


def token_log_probs(logits: Tensor, index: Tensor, options: Options) -> Any:
    if not isinstance(logits, Pending) or not _is_local(logits):
        return None
    shape = logits.shape
    index = _arguments.read_index(index, Axes("logits", shape, -1)).target
    return logits.run(lambda: evaluation.token_log_probs(logits.expression, shape, index, options))


def _as_operand(logits: Tensor) -> Expression | Rows:
    if not isinstance(logits, Pending):
        return Rows(_arguments.read_teacher(logits))
    return Rows(logits.compute(None)) if logits.is_computed() else logits.expression


def divergence(logits: Tensor, teacher: Tensor, options: Options) -> Tensor | None:
    """Either side may be real logits."""
    lazy = [t for t in (logits, teacher) if isinstance(t, Pending) and not t.is_computed()]
    is_plain = options["axis"] in (-1, logits.ndim - 1) and logits.shape == teacher.shape
    if not (is_plain and lazy and all(map(_is_local, lazy))):
        return None
    keywords = {name: value for name, value in options.items() if name != "axis"}

    def loss() -> Tensor:
        return evaluation.divergence(
            _as_operand(logits), logits.shape, _as_operand(teacher), keywords
        )

    return lazy[0].run(lambda: lazy[1].run(loss) if lazy[1:] else loss())
