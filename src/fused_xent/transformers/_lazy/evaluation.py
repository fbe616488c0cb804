"""Results of a few numbers a row, from logits that are a formula and are never held."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import fused_xent.torch as losses
from fused_xent._inputs.axes import Axes
from fused_xent.torch._arguments import read_call, read_targets, read_teacher
from fused_xent.torch._autograd.derived import gradients_of
from fused_xent.torch._labels import scan
from fused_xent.torch._reduction import reduce_rows
from fused_xent.torch._tensors import loss_type
from fused_xent.transformers._lazy.expression import (
    Expression,
    Folded,
    Rows,
    Step,
    evaluate,
    fold,
    rebuild,
    tensors_of,
    with_tensors,
)

Options = dict[str, Any]

# A chunk's temporaries are new each time. Above 32 MiB glibc maps each one and gives it back, where
# smaller ones would leave holes in its heap. A device needs more rows to keep busy.
_CHUNK_BYTES: Final = 33 << 20
_DEVICE_FACTOR: Final = 10


def in_chunks(step: Step, shape: Sequence[int]) -> list[Tensor]:
    """The results of a step that reduces each row of logits of this shape."""
    rows = math.prod(shape[:-1])
    flat = rebuild(step, lambda t: t.reshape(rows, t.shape[-1]))
    tensors = [read_teacher(t) if t.is_inference() else t for t in tensors_of(flat)]
    size = _CHUNK_BYTES * (1 if tensors[0].is_cpu else _DEVICE_FACTOR)
    itemsize = min(t.itemsize for t in tensors if t.is_floating_point())
    count = max(1, min(rows, rows * shape[-1] * itemsize // size))
    edges = [rows * number // count for number in range(count + 1)]
    # The tensors are kept only where autograd's hooks, such as a checkpoint's, can see them.
    formula = with_tensors(flat, [torch.empty(0)] * len(tensors))
    results = _InChunks.apply(
        formula, list(itertools.starmap(slice, itertools.pairwise(edges))), *tensors
    )  # type: ignore[no-untyped-call]
    return [t.reshape((*shape[:-1], *t.shape[1:])) for t in results]


def _select(formula: Expression, rows: slice, tensors: Sequence[Tensor]) -> list[Tensor]:
    return tensors_of(rebuild(with_tensors(formula, tensors), lambda t: t[rows]))


def _results(formula: Expression, *tensors: Tensor) -> Sequence[Tensor]:
    results = evaluate(with_tensors(formula, tensors))
    return [results] if isinstance(results, Tensor) else results


class _InChunks(torch.autograd.Function):
    """The backward pass computes each chunk again, which costs one more product.

    Nothing that a chunk allocates outlives it, or it would pin the holes around it in the heap.
    """

    @staticmethod
    def forward(ctx: Any, formula: Expression, chunks: list[slice], *tensors: Tensor) -> Any:
        ctx.formula, ctx.chunks, outputs = formula, chunks, list[Tensor]()
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        for rows in chunks:
            results = _results(formula, *_select(formula, rows, tensors))
            outputs = outputs or [t.new_empty(chunks[-1].stop, *t.shape[1:]) for t in results]
            for output, result in zip(outputs, results, strict=True):
                output[rows] = result
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        formula, tensors, needs = ctx.formula, ctx.saved_tensors, ctx.needs_input_grad[2:]
        totals = [
            torch.zeros_like(t, dtype=loss_type(t)) if need else t
            for t, need in zip(tensors, needs, strict=True)
        ]
        for rows in ctx.chunks:
            with torch.enable_grad():
                inputs = _select(formula, rows, tensors)
            given = [t if t is None else t[rows] for t in upstreams]
            grads = gradients_of(functools.partial(_results, formula), inputs, needs, given)
            for total, grad in zip(_select(formula, rows, totals), grads, strict=True):
                if grad is not None:
                    total += grad
            del inputs, grads, grad
        return None, None, *(t if need else None for t, need in zip(totals, needs, strict=True))


def on_device(options: Options, device: torch.device) -> Options:
    return {k: v.to(device) if isinstance(v, Tensor) and v.ndim else v for k, v in options.items()}


def _fold_under(expression: Expression, softcap: object) -> Folded | None:
    """The caller's softcap leaves a linear form no room for another, or for a scale before it."""
    folded = fold(expression)
    return (
        None if folded and softcap is not None and (folded.outer or folded.inner != 1) else folded
    )


@contextlib.contextmanager
def _linear_form(folded: Folded, options: Options) -> Iterator[tuple[Tensor, Tensor, Options]]:
    """The input, the weight and the keywords of a linear form, in the right autocast state."""
    (x,), weight, bias, dtype, _ = folded.linear
    options = on_device(options, x.device)
    if folded.outer is not None:
        options["softcap"] = 1 / folded.inner
    options["temperature"] = options.get("temperature", 1) / folded.scale()
    if isinstance(weight, DTensor):
        options["process_group"] = weight.device_mesh.get_group()
        weight, bias = weight.to_local(), bias.to_local() if isinstance(bias, DTensor) else None
    # Under autocast a linear form rounds the weight a block at a time, and keeps no copy of it.
    is_mixed = weight.dtype != dtype
    options["linear_bias"] = bias if bias is None or is_mixed else bias.to(dtype)
    with torch.autocast(x.device.type, dtype if is_mixed else None, enabled=is_mixed):
        yield x.to(dtype), weight, options


def _reduced(
    form: Any, step: Step, shape: Sequence[int], target: Tensor, options: Options
) -> Tensor:
    """The loss, of a step that gives each row's."""
    reducing: Options = {
        name: options[name]
        for name in ("reduction", "normalizer", "ignore_index")
        if name in options
    }
    call, axes = read_call(form, reducing), Axes("input", tuple(shape), -1)
    (rows,) = in_chunks(step, shape)
    moved = on_device(options, rows.device)
    targets = read_targets(target.to(rows.device), moved.get("weight"), moved.get("sample_weight"))
    return reduce_rows(rows, scan(axes, targets, call), targets, call).to(rows.dtype)


def _per_row(options: Options) -> Options:
    return options | {"reduction": "none", "normalizer": None, "sample_weight": None, "axis": -1}


def cross_entropy(
    logits: Expression, shape: Sequence[int], target: Tensor, options: Options
) -> Tensor:
    """Here and below, `options` are the keywords of the loss, but for the axis."""
    folded = _fold_under(logits, options.get("softcap"))
    if folded is not None and not target.requires_grad and options["ignore_index"] is not None:
        with _linear_form(folded, options) as (x, weight, keywords):
            return losses.linear_cross_entropy(x, weight, target.to(x.device), **keywords)

    def row_losses(z: Tensor, y: Tensor) -> Tensor:
        return losses.cross_entropy(z, y.to(z.device), **on_device(_per_row(options), z.device))

    column = target if target.shape == shape else target.reshape(*shape[:-1], 1)
    step = Step(row_losses, (logits, Rows(column)), {})
    return _reduced("cross_entropy", step, shape, target, options)


def token_log_probs(
    logits: Expression, shape: Sequence[int], index: Tensor, options: Options
) -> Any:
    if (folded := _fold_under(logits, options.get("softcap"))) is not None:
        with _linear_form(folded, options) as (x, weight, keywords):
            return losses.linear_token_log_probs(x, weight, index.to(x.device), **keywords)
    has_several = index.ndim == len(shape)

    def results(z: Tensor, tokens: Tensor) -> Any:
        return losses.token_log_probs(z, tokens if has_several else tokens[:, 0], **options)

    column = Rows(index if has_several else index[..., None])
    outputs = in_chunks(Step(results, (logits, column), {}), shape)
    return tuple(outputs) if outputs[1:] else outputs[0]


def divergence(
    logits: Expression | Rows, shape: Sequence[int], teacher: Expression | Rows, options: Options
) -> Tensor:
    """Either side may be real logits."""
    student_side = None if isinstance(logits, Rows) else _fold_under(logits, options["softcap"])
    teacher_side = (
        None if isinstance(teacher, Rows) else _fold_under(teacher, options["teacher_softcap"])
    )
    if student_side and teacher_side and student_side.suits(teacher_side):
        (teacher_x,), teacher_weight, teacher_bias, _, _ = teacher_side.linear
        if teacher_side.outer is not None:
            options = options | {"teacher_softcap": 1 / teacher_side.inner}
        with _linear_form(student_side, options) as (x, weight, keywords):
            return losses.linear_divergence(
                x, weight, teacher_x, teacher_weight, teacher_bias=teacher_bias, **keywords
            )
    step = Step(losses.divergence, (logits, teacher), _per_row(options))
    return _reduced("divergence", step, shape, torch.zeros(shape[:-1], dtype=torch.int64), options)


def gather(logits: Expression, shape: Sequence[int], index: Tensor) -> Tensor:
    """A few logits of each row need no matrix product."""
    folded = fold(logits)
    if folded is None or index.shape[-1] * folded.linear.weight.shape[1] > shape[-1]:
        return in_chunks(Step(torch.gather, (logits, -1, Rows(index)), {}), shape)[0]
    (x,), weight, bias, dtype, _ = folded.linear
    tokens, wide = index.to(x.device), loss_type(x)
    rows = torch.nn.functional.embedding(tokens, weight).to(dtype).to(wide)
    z = (rows * x.to(dtype).to(wide).unsqueeze(-2)).sum(-1)
    z = (z if bias is None else z + bias[tokens].to(dtype)).to(dtype).to(wide) * folded.inner
    return z if folded.outer is None else folded.outer * z.tanh()
