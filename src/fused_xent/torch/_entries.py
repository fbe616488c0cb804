"""From each public call's arguments to a route.

Each takes the loss's keywords as one dictionary, so that a tracer can record it as a whole.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed import ProcessGroup
from torch.fx import Proxy

from fused_xent._inputs.axes import Axes
from fused_xent._inputs.linear import check_chunk_size
from fused_xent._inputs.targets import check_teacher_shape
from fused_xent.torch import _arguments, _autograd, _linear, _private
from fused_xent.torch._arguments import check_floats, read_call, read_targets
from fused_xent.torch._call import Call, Outputs, Targets
from fused_xent.torch._distributed import dtensor
from fused_xent.torch._distributed.shards import tell_other_ranks, with_shard
from fused_xent.torch._linear.layer import Layer, Operands, Plan
from fused_xent.torch._tensors import as_plain

Entry = TypeVar("Entry", bound=Callable[..., object])
Options: TypeAlias = dict[str, Any]
Given: TypeAlias = tuple[Any, Any, Any]  # the tensors of a Layer or of Targets, not yet checked


def entry_for(entry: Entry, input: object, group: ProcessGroup | None = None) -> Entry:
    """Make the whole call one node of torch.fx, or if sharded a graph break of torch.compile.

    The first traces without shapes or types, and the second cannot read what other ranks send.
    """
    if isinstance(input, Proxy):
        return cast(Entry, functools.partial(_record, entry.__name__))
    if group is not None and is_compiling():
        return torch.compiler.disable(entry)  # type: ignore[no-any-return]
    return entry


def _record(name: str, input: Any, *arguments: Any) -> object:
    """This is the node's function, so that a graph can be traced again, as it is when loaded."""
    if isinstance(input, Proxy):
        return input.tracer.create_proxy("call_function", _record, (name, input, *arguments), {})
    return globals()[name](input, *arguments)


def _is_lazy(logits: object) -> bool:
    """Whether these are the logits of a patched model, which may not have been computed."""
    return hasattr(logits, "__fused_loss__")


def _of_lazy(name: str, logits: Any, target: Any, keywords: Options) -> Any:
    return (logits if _is_lazy(logits) else target).__fused_loss__(name, logits, target, keywords)


def cross_entropy(
    input: Tensor, given: Given, options: Options, group: ProcessGroup | None
) -> Tensor:
    if type(input) is not Tensor and _is_lazy(input):
        keywords = options | {"weight": given[1], "sample_weight": given[2], "process_group": group}
        return _of_lazy("cross_entropy", input, given[0], keywords)  # type: ignore[no-any-return]
    try:
        check_floats("input", input)
        if options["axis"] is None:
            options = options | {"axis": 1 if input.ndim > 1 else 0}
        targets, call = read_targets(*given), read_call("cross_entropy", options)
    except Exception as error:
        tell_other_ranks(error, group, input)
        raise
    if group is not None:
        call = with_shard(group, input, functools.partial(call.axes, input), targets, call)
    if type(input) is not Tensor:
        is_distributed = group is None and not is_compiling() and dtensor.is_dtensor(input)
        if is_distributed and (local := dtensor.local_call(input, targets, call)) is not None:
            return dtensor.replicated(_autograd.evaluate(*local)[0], input)
        input = as_plain(input)
    return _autograd.evaluate(input, targets, call)[0]


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    given: Given,
    options: Options,
    chunk_size: int | None,
    group: ProcessGroup | None,
) -> Tensor:
    layer = Layer(input, weight, bias)
    try:
        plan = _plan(layer, chunk_size)
        targets, call = read_targets(*given), read_call("cross_entropy", options)
    except Exception as error:
        tell_other_ranks(error, group, input)
        raise
    if group is not None:
        call = with_shard(group, input, layer.axes, targets, call)
    elif weight.ndim > 2 and input.ndim == 2:
        # This is torch's form for several predictions a row, which it does not chunk either.
        logits = F.linear(input, weight.flatten(0, -2), None if bias is None else bias.flatten())
        logits = logits.unflatten(1, weight.shape[:-1])
        return _autograd.evaluate(logits, targets, call._replace(axis=1))[0]
    return _linear.evaluate(Operands(layer, None, targets), call, plan)[0]


def _plan(layer: Layer, chunk_size: int | None) -> Plan:
    dtype = layer.product_type()
    return Plan((dtype, dtype), check_chunk_size(chunk_size))


def divergence(
    input: Tensor, teacher: Tensor, sample_weight: Tensor | None, options: Options
) -> Tensor:
    check_floats("input", input)
    check_floats("teacher", teacher)
    if _is_lazy(input) or _is_lazy(teacher):
        return _of_lazy("divergence", input, teacher, options | {"sample_weight": sample_weight})  # type: ignore[no-any-return]
    if not _private.is_jit_tracing():
        check_teacher_shape("teacher", teacher, input)
    if teacher.device != input.device:
        raise TypeError(f"teacher must be on {input.device}, as the input is, got {teacher.device}")
    targets = Targets(_arguments.read_teacher(teacher), None, _arguments.read_mask(sample_weight))
    return _autograd.evaluate(as_plain(input), targets, read_call("divergence", options))[0]


def linear_divergence(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    given: Given,
    sample_weight: Tensor | None,
    options: Options,
    chunk_size: int | None,
) -> Tensor:
    student, teacher = Layer(input, weight, bias), Layer(*given)
    names = "teacher_input", "teacher_weight", "teacher_bias"
    plan = Plan((student.product_type(), teacher.product_type(names)), check_chunk_size(chunk_size))
    axes = student.axes()
    if not _private.is_jit_tracing():
        check_teacher_shape("the teacher's logits", teacher.axes(names), axes)
    savable: list[Any] = [t if t is None else _arguments.read_teacher(t) for t in given]
    teacher = Layer(*savable)
    labels = input.new_zeros(axes.batch_shape, dtype=torch.int64)
    operands = Operands(
        student, teacher, Targets(labels, None, _arguments.read_mask(sample_weight))
    )
    return _linear.evaluate(operands, read_call("divergence", options), plan)[0]


def _read_log_probs(options: Options, with_entropy: bool, with_prediction: bool) -> Call:
    extras = ("entropy",) * bool(with_entropy) + ("prediction",) * bool(with_prediction)
    return read_call("log_probs", options)._replace(extras=extras)


def _as_returned(outputs: Outputs) -> Tensor | Outputs:
    return outputs if len(outputs) > 1 else outputs[0]


def token_log_probs(
    logits: Tensor, index: Tensor, options: Options, *extras: bool
) -> Tensor | Outputs:
    check_floats("logits", logits)
    if _is_lazy(logits):
        keywords = options | {"return_entropy": extras[0], "return_prediction": extras[1]}
        return _of_lazy("token_log_probs", logits, index, keywords)  # type: ignore[no-any-return]
    targets = _arguments.read_index(index, Axes("logits", tuple(logits.shape), -1))
    return _as_returned(
        _autograd.evaluate(as_plain(logits), targets, _read_log_probs(options, *extras))
    )


def linear_token_log_probs(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: Tensor,
    options: Options,
    chunk_size: int | None,
    *extras: bool,
) -> Tensor | Outputs:
    layer = Layer(input, weight, bias)
    plan, call = _plan(layer, chunk_size), _read_log_probs(options, *extras)
    operands = Operands(layer, None, _arguments.read_index(index, layer.axes()))
    return _as_returned(_linear.evaluate(operands, call, plan))
