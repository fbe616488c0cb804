"""One forward pass of a patched model.

The head runs once, on its real input and with its hooks, adapters and dropout. Only its matrix
products are put off: each gives a `Pending`.
"""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate
from torch.overrides import TorchFunctionMode

from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.torch import _private, cross_entropy
from fused_xent.torch._arguments import legacy_reduction
from fused_xent.torch._distributed.dtensor import whole
from fused_xent.torch._tensors import needs_grad
from fused_xent.transformers import _steps
from fused_xent.transformers._expression import Expression, tensors_of
from fused_xent.transformers._expression_loss import expression_loss
from fused_xent.transformers._pending import Pending, PendingDTensor


class _Current(threading.local):
    # The compiler of torch 2.9 would take a default on the class for the thread's own value.
    def __init__(self) -> None:
        self.scope: Scope | None = None


current: Final = _Current()


class Scope:
    def __init__(self, model: Any, loss: CrossEntropy, defers: bool) -> None:
        # The head is looked up each time, because an adapter or a resize may replace it.
        head = model.get_output_embeddings()
        self.head = head if isinstance(head, torch.nn.Module) else None
        self.model_id, self.defers = id(model), defers
        self.options = {
            k: v for k, v in dataclasses.asdict(loss).items() if v != getattr(CrossEntropy, k)
        }
        self.pendings: weakref.WeakValueDictionary[int, Pending] = weakref.WeakValueDictionary()
        self.has_logits = self.has_loss = False
        self.modes = contextlib.ExitStack()
        # The operation for which logits were computed, if any was.
        self.needed_by: str | None = None
        self._backward_hooks: list[Callable[[Tensor], Tensor]] = []
        self._autograd = torch.is_grad_enabled(), _private.saved_tensor_hooks()
        self._is_in_head = False
        # The computed logits, and all that is made of them.
        self._derived: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def is_in_own_autograd(self) -> bool:
        """Not so in a custom function or a checkpoint, which have their own backward pass."""
        is_open = current.scope is self
        return is_open and self._autograd == (
            torch.is_grad_enabled(),
            _private.saved_tensor_hooks(),
        )

    @contextlib.contextmanager
    def own_autograd(self) -> Iterator[None]:
        """Logits that are computed late get the history that they would have had."""
        is_enabled, hooks = self._autograd
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(is_enabled))
            if hooks != _private.saved_tensor_hooks():
                pack, unpack = hooks or (Tensor.detach, Tensor.detach)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
            yield

    @torch.compiler.disable
    def run_head(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_in_head:  # It has been wrapped twice.
            return forward(*args, **kwargs)
        before, self._is_in_head = self.needed_by, True
        try:
            with _DeferProducts(self) if self.defers else contextlib.nullcontext():
                output = forward(*args, **kwargs)
        finally:
            self._is_in_head = False
        if isinstance(output, Pending) and not output.is_computed():
            self.needed_by = before  # What the head computed on its way was not its logits.
        if self.options and not self.has_logits:
            self.modes.enter_context(_ApplyOptions(self))
        self.has_logits = True
        self.note_derived(output)
        return output

    def note_derived(self, result: object) -> None:
        for tensor in _private.tree_leaves(result):
            if isinstance(tensor, Tensor) and not isinstance(tensor, Pending):
                self._derived[id(tensor)] = tensor

    def is_derived(self, value: object) -> bool:
        return isinstance(value, Pending) or id(value) in self._derived

    def is_own_loss(self, logits: Tensor, target: Tensor) -> bool:
        """Whether this is a cross-entropy of the head's logits and of labels, and no other."""
        return (
            self.is_derived(logits) and target.shape != logits.shape and self.is_in_own_autograd()
        )

    def record(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        """The result of an operation on pending logits, or None if it needs their values."""
        if function is F.cross_entropy:
            return self.torch_cross_entropy(*args, **kwargs)
        if name == "register_hook" and getattr(args[1], "__module__", "").startswith(
            "torch.distributed.fsdp"
        ):
            # FSDP does not look at the gradient. It wants to gather weights before they are used.
            self._backward_hooks.append(args[1])
            with _private.without_subclasses():
                return function(*args, **kwargs)
        return _steps.extend(name, function, args, kwargs)

    def run(self, expression: Expression, function: Callable[[Expression], Tensor]) -> Tensor:
        """FSDP may have freed the head's weights when its forward ended."""
        local = (t.to_local() if isinstance(t, DTensor) else t for t in tensors_of(expression))
        is_freed = any(t.numel() and not t.untyped_storage().nbytes() for t in local)
        modules = self.head.modules() if is_freed and self.head is not None else ()
        with contextlib.ExitStack() as stack:
            for module in modules:
                if isinstance(module, FSDPModule):
                    module.unshard()
                    stack.callback(module.reshard)
            result = function(expression)
        for hook in self._backward_hooks if result.requires_grad else ():
            result.register_hook(hook)
        return result

    def torch_cross_entropy(
        self,
        input: Tensor,
        target: Tensor,
        size_average: bool | None = None,
        reduce: bool | None = None,
        **options: Any,
    ) -> Tensor:
        options["reduction"] = legacy_reduction(size_average, reduce, options["reduction"])
        return self.cross_entropy(input, target, options)

    def cross_entropy(self, logits: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
        """Takes the keywords of `fused_xent.torch.cross_entropy`."""
        is_own = self.is_own_loss(logits, target)
        if is_own:
            self.has_loss, options = True, options | self.options
        axis = options.get("axis")
        axis = min(1, logits.ndim - 1) if axis is None else axis
        if isinstance(logits, Pending) and not (
            logits.is_computed()
            or axis % logits.ndim != logits.ndim - 1
            or not is_own
            or options.get("process_group") is not None
            or needs_grad(options.get("weight"))
        ):
            return self._fused(logits, whole(target), options)
        logits, target = (
            t.compute("cross_entropy") if isinstance(t, Pending) else t for t in (logits, target)
        )
        return cross_entropy(logits, target, **options)

    def _fused(self, logits: Pending, labels: Tensor, options: dict[str, Any]) -> Tensor:
        check_label_count(labels, logits)
        labels, classes = labels.reshape(logits.shape[:-1]), logits.shape[-1]
        options = {k: whole(v) for k, v in options.items() if k not in ("axis", "process_group")}
        loss = self.run(logits.expression, lambda e: expression_loss(e, classes, labels, options))
        if isinstance(logits, PendingDTensor):
            return DTensor.from_local(loss, logits.device_mesh, [Replicate()])
        return loss.to(logits.device)


def check_label_count(labels: Tensor, logits: Tensor) -> None:
    if labels.numel() != (positions := logits.shape[:-1].numel()):
        raise ValueError(
            f"labels must have one entry for each of the {positions} positions that the model "
            f"predicts, got {labels.numel()}: they and the inputs differ in length"
        )


class _DeferProducts(TorchFunctionMode):
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @torch.compiler.disable
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = None
        if not self._scope.is_in_own_autograd():
            pass
        elif function is F.linear:
            result = _steps.linear(self._scope, *args, **kwargs or {})
        elif function.__name__ in ("matmul", "__matmul__") and not kwargs and args[1].ndim == 2:
            result = _steps.linear(self._scope, args[0], args[1].T)
        return function(*args, **kwargs or {}) if result is None else result


class _ApplyOptions(TorchFunctionMode):
    """The options of `patch` reach the loss of logits that were computed, too."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @torch.compiler.disable
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        scope, kwargs = self._scope, kwargs or {}
        if function is F.cross_entropy and scope.is_own_loss(*args):
            return scope.torch_cross_entropy(*args, **kwargs)
        result = function(*args, **kwargs)
        # A cast to the logits' device or type takes nothing of their values.
        sources = args[:1] if function.__name__ in ("to", "type_as") else (args, kwargs)
        if any(map(scope.is_derived, _private.tree_leaves(sources))):
            scope.note_derived(result)
        return result
