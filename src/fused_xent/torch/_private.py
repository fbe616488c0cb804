"""Every private name of torch that the package uses."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _functorch,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch, _pytree

R = TypeVar("R")
T = TypeVar("T", bound=Tensor)

tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
without_subclasses = torch._C.DisableTorchFunctionSubclass
assert_async = torch._assert_async
linear = torch._C._nn.linear  # What `F.linear` is, unless a library has replaced that.
# Whether a gradient comes from `autograd.grad(is_grads_batched=True)`.
is_batched_gradient = _functorch.is_legacy_batchedtensor
is_wrapped_by_transform = _functorch.is_functorch_wrapped_tensor
unwrap_if_dead = _functorch.unwrap_if_dead
is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def cpu_has(instructions: str) -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(instructions))
    return bool(getattr(torch.cpu, f"_is_{instructions}_supported", bool)())


def is_traced() -> bool:
    """Whether something records or intercepts operations, and would miss a direct call.

    A counter of operations alone is not such: it would miss the products inside an operator.
    """
    if is_dynamo_compiling() or _is_tracing():
        return True
    return _len_torch_dispatch_stack() > 0 and any(
        type(mode).__name__ != "_FlopCounterMode"
        for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


def is_transformed(*tensors: Tensor | None) -> bool:
    """Whether vmap, torch.func or forward mode is at work. Those cannot see through a kernel."""
    if _are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )


def has_only_reverse_mode() -> bool:
    """Whether all transforms at work, if any, are vmap or reverse-mode derivatives."""
    kinds = _functorch.TransformType
    stack = _functorch.get_interpreter_stack() or []
    return forward_ad._current_level < 0 and all(t.key() in (kinds.Grad, kinds.Vmap) for t in stack)


def may_have_derivative(tensor: Tensor) -> bool:
    """Whether autograd, forward mode or any transform could differentiate with respect to it."""
    if not _are_functorch_transforms_active():
        return (tensor.requires_grad and torch.is_grad_enabled()) or is_transformed(tensor)
    if is_dynamo_compiling():
        return True
    while is_wrapped_by_transform(tensor):
        if tensor.requires_grad or not has_only_reverse_mode():
            return True
        tensor = _functorch.get_unwrapped(tensor)
    with without_transforms():
        return tensor.requires_grad or forward_ad.unpack_dual(tensor).tangent is not None


def is_mapped(tensor: Tensor) -> bool:
    """Whether it has another value for each index of some vmap."""
    while is_wrapped_by_transform(tensor) and not _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return is_wrapped_by_transform(tensor)


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_recorded() -> bool:
    """Whether the program will run with other shapes, and other tensors that require grad."""
    # The compiler of torch 2.9 takes `is_exporting()` for true.
    return torch.compiler._is_exporting_flag or is_jit_tracing()


def with_memory(upstream: Tensor) -> Tensor:
    """Autograd may pass a gradient of zeros that has no memory."""
    return torch.zeros_like(upstream) if upstream._is_zerotensor() else upstream


def without_autocast() -> AbstractContextManager[None]:
    """For every kind of device, even one that `torch.autocast` does not know."""
    return torch._C._DisableAutocast()


@contextmanager
def without_transforms() -> Iterator[None]:
    """Operations run as they are, under no transform, dispatch mode or tracer."""
    with (
        ExitStack() as stack,
        torch._C._DisableFuncTorch(),
        _python_dispatch._disable_current_modes(),
    ):
        if tracer := torch._C._get_tracing_state():
            set_tracer = torch._C._set_tracing_state  # type: ignore[attr-defined]
            set_tracer(None)
            stack.callback(set_tracer, tracer)
        yield


@contextmanager
def outside_graph_capture() -> Iterator[None]:
    """Operations run at once on another stream, and this thread may wait for them.

    Torch has no Python name for the relaxed mode of capture, but it loads the runtime globally.
    """
    runtime, captured = "hip" if torch.version.hip else "cuda", torch.cuda.current_stream()
    exchange = getattr(ctypes.CDLL(None), f"{runtime}ThreadExchangeStreamCaptureMode")
    mode = ctypes.c_int(2)
    exchange(ctypes.byref(mode))
    try:
        # Streams come from a pool in turn, so one of two is not the captured one.
        streams = torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(streams[streams[0] == captured]):
            yield
    finally:
        exchange(ctypes.byref(mode))


def saved_tensor_hooks() -> Any:
    """The pack and unpack functions in force, such as a checkpoint's, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_in_function() -> bool:
    """Whether this is the forward pass of a custom autograd function, and no mere `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def version(tensor: Tensor) -> int:
    """It counts the edits in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_managed(module: torch.nn.Module) -> bool:
    """Whether its parameters are FSDP's, or the copies that DataParallel makes for one call."""
    return any(vars(module).get(name) for name in ("_is_fsdp_managed_module", "_is_replica"))


def without_memory(kind: type[T], model: Tensor, device: torch.device) -> T:
    """A tensor of a subclass that has the shape, strides and type of `model`."""
    make = Tensor._make_wrapper_subclass
    return make(kind, model.shape, model.stride(), dtype=model.dtype, device=device)


def remove_hooks(module: torch.nn.Module, *hooks: object) -> None:
    """By their functions, because a handle would not survive a copy of the module."""
    for table in module._forward_pre_hooks, module._forward_hooks:
        for key in [key for key, hook in table.items() if hook in hooks]:
            del table[key]
            module._forward_hooks_with_kwargs.pop(key, None)
            module._forward_pre_hooks_with_kwargs.pop(key, None)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python wrappers of its two passes, which cost microseconds."""
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


class Level:
    """The innermost transform, which is vmap or a reverse-mode derivative.

    Torch's own way to take a Function through it builds a class for each call, and costs twice as
    much as torch's whole loss on a small batch.
    """

    def __init__(self, interpreter: Any) -> None:
        self._interpreter, self._number = interpreter, interpreter.level()
        self.is_vmap = interpreter.key() == _functorch.TransformType.Vmap
        self._has_grad = torch.is_grad_enabled()  # A Function's forward pass will hide this.

    @staticmethod
    def innermost() -> "Level | None":
        interpreter = _functorch.peek_interpreter_stack()
        return None if interpreter is None else Level(interpreter)

    def batch_size(self) -> int:
        return _functorch.CVmapInterpreterPtr(self._interpreter).batchSize()

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        """Return the tensor below, and the axis that vmap maps over, if any."""
        if self.is_vmap:
            return _functorch._unwrap_batched(tensor, self._number)
        return _functorch._unwrap_for_grad(tensor, self._number), None

    def wrap(self, tensor: Tensor) -> Tensor:
        if self.is_vmap:
            return _functorch._add_batch_dim(tensor, 0, self._number)
        return _functorch._wrap_for_grad(tensor, self._number)

    def record(self, apply: Callable[..., R], *arguments: object) -> R:
        """Apply a Function for this derivative alone, to which all its tensors must belong."""
        lift = _functorch.CGradInterpreterPtr(self._interpreter).lift
        lifted = [lift(t) if isinstance(t, Tensor) else t for t in arguments]
        was_allowed = _functorch.get_single_level_autograd_function_allowed()
        _functorch.set_single_level_autograd_function_allowed(True)
        try:
            return apply(*lifted)
        finally:
            _functorch.set_single_level_autograd_function_allowed(was_allowed)

    def call_below(self, function: Callable[..., R], *arguments: object) -> R:
        """Call it under the other transforms, and with gradients if those have them."""
        has_grad, had_grad = self._has_grad, torch.is_grad_enabled()
        if has_grad and not self.is_vmap:
            has_grad = _functorch.CGradInterpreterPtr(self._interpreter).prevGradMode()
        layer = _functorch.pop_dynamic_layer_stack()
        torch._C._set_grad_enabled(has_grad)
        try:
            return function(*arguments)
        finally:
            torch._C._set_grad_enabled(had_grad)
            _functorch.push_dynamic_layer_stack(layer)
