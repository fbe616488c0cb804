"""One forward pass of a patched model.

The head runs once, on its real input and with its hooks, adapters and dropout. Only its matrix
products are put off: each gives a `Pending`.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Final, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.overrides import TorchFunctionMode

import fused_xent.torch as losses
from fused_xent.torch import _private
from fused_xent.torch._arguments import legacy_reduction
from fused_xent.torch._distributed.dtensor import whole
from fused_xent.torch._tensors import needs_grad
from fused_xent.transformers import _sharding
from fused_xent.transformers._lazy import evaluation, steps, uses
from fused_xent.transformers._lazy.expression import Expression, tensors_of
from fused_xent.transformers._lazy.tensor import Pending, PendingDTensor, Transposed

T = TypeVar("T")


class _Current(threading.local):
    # The compiler of torch 2.9 would take a default on the class for the thread's own value.
    def __init__(self) -> None:
        self.scope: Scope | None = None


current: Final = _Current()


class Scope:
    def __init__(
        self, model: Any, options: dict[str, Any], defers: bool, warn: Callable[[str], None]
    ) -> None:
        """`options` are keywords for the model's own loss. `warn` takes a cause."""
        # The head is looked up each time, because an adapter or a resize may replace it.
        head = model.get_output_embeddings()
        self.head = head if isinstance(head, torch.nn.Module) else None
        self.model_id, self.defers = id(model), defers
        self.options, self.warn, self.is_open = options, warn, True
        self.pendings: weakref.WeakValueDictionary[int, Pending] = weakref.WeakValueDictionary()
        self.has_logits = self.has_loss = False
        self.modes = contextlib.ExitStack()
        # Why logits were computed during the forward pass, if they were.
        self.needed_by: str | None = None
        self._backward_hooks: list[Callable[[Tensor], Tensor]] = []
        self._autograd = torch.is_grad_enabled(), _private.saved_tensor_hooks()
        self._is_in_head, self._is_in_function = False, _private.is_in_function()
        # The computed logits, and all that is made of them.
        self._derived: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def is_in_own_autograd(self) -> bool:
        """Not so in a custom function or a checkpoint, which have their own backward pass."""
        is_open = current.scope is self
        return is_open and self._autograd == (
            torch.is_grad_enabled(),
            _private.saved_tensor_hooks(),
        )

    def may_defer(self) -> bool:
        """As `is_in_own_autograd`, but in any grad mode, and after the forward pass too."""
        is_foreign = _private.is_in_function() != self._is_in_function or _private.is_transformed()
        return not is_foreign and self._autograd[1] == _private.saved_tensor_hooks()

    def can_outlive_forward(self) -> bool:
        """A checkpoint around the model replays its forward pass, and nothing that comes later."""
        is_checkpointed = (
            self._is_in_function or _private.is_in_backward() or self._autograd[1] is not None
        )
        return not is_checkpointed and self.head is not None and _sharding.stays_at_hand(self.head)

    def note_need(self, cause: str | None) -> None:
        if self.is_open:
            self.needed_by = self.needed_by or cause
        elif cause is not None:
            self.warn(cause)

    @contextlib.contextmanager
    def own_autograd(self) -> Iterator[None]:
        """Logits that are computed late get the history that they would have had."""
        hooks = self._autograd[1]
        with contextlib.ExitStack() as stack:
            # A formula that was made without gradients holds no tensor that requires one.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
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
            with (
                _sharding.with_torchs_linear(),
                _DeferProducts(self) if self.defers else contextlib.nullcontext(),
            ):
                output = forward(*args, **kwargs)
        finally:
            self._is_in_head = False
        if isinstance(output, Pending) and not output.is_computed():
            self.needed_by = before  # What the head computed on its way was not its logits.
        else:
            self.note_need("a head that is no plain matrix product")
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
        if name == "register_hook" and _sharding.is_gathering_hook(args[1]):
            self._backward_hooks.append(args[1])
            with _private.without_subclasses():
                return function(*args, **kwargs)
        if any(isinstance(t, Transposed) for t in args):
            return None
        result = steps.extend(name, function, args, kwargs)
        result = uses.reduce(name, function, args, kwargs) if result is None else result
        return _bypassing(args, result)

    def run(self, expression: Expression, function: Callable[[], T]) -> T:
        with _sharding.gathered(self.head, tensors_of(expression)):
            result = function()
        gather = functools.partial(
            _sharding.gathering_on_the_way_back, self.head, self._backward_hooks
        )
        return _private.tree_map_only(Tensor, gather, result)  # type: ignore[no-any-return]

    def torch_cross_entropy(
        self,
        input: Tensor,
        target: Tensor,
        size_average: bool | None = None,
        reduce: bool | None = None,
        **options: Any,
    ) -> Tensor:
        options["reduction"] = legacy_reduction(size_average, reduce, options["reduction"])
        return self.loss("cross_entropy", input, target, options)  # type: ignore[no-any-return]

    def loss(self, name: str, logits: Tensor, target: Tensor, options: dict[str, Any]) -> Any:
        """The function of `fused_xent.torch` that has this name."""
        if name == "cross_entropy" and self.is_own_loss(logits, target):
            self.has_loss = True
            options = options | evaluation.on_device(self.options, logits.device)
        if self.may_defer():
            fuse: Any = _cross_entropy if name == "cross_entropy" else getattr(uses, name)
            if (result := fuse(logits, target, options)) is not None:
                return _bypassing((logits, target), result)
        given = (t.compute(name) if isinstance(t, Pending) else t for t in (logits, target))
        return getattr(losses, name)(*given, **options)


def _bypassing(operands: Any, result: T) -> T:
    """A view is computed from its base, but any other result goes by the formula alone."""
    results = (t for t in _private.tree_leaves(result) if isinstance(t, Tensor))
    if any(t.requires_grad and getattr(t, "view_of", None) is None for t in results):
        for operand in operands:
            if isinstance(operand, Pending) and operand is not result:
                operand.note_bypass()
    return result


def _cross_entropy(logits: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor | None:
    axis = min(1, logits.ndim - 1) if options.get("axis") is None else options["axis"]
    if isinstance(logits, Transposed):
        assert logits.view_of is not None
        if axis != 1 or getattr(target, "shape", None) != logits.view_of[0].shape[:-1]:
            return None
        logits, axis = logits.view_of[0], -1
    if (
        not isinstance(logits, Pending)
        or logits.is_computed()
        or axis not in (-1, logits.ndim - 1)
        or not isinstance(target, Tensor)
        or isinstance(target, Pending)
        or options.get("process_group") is not None
        or needs_grad(options.get("weight"))
    ):
        return None
    target, shape = whole(target), logits.shape
    if target.shape != shape:
        check_label_count(target, logits)
        target = target.reshape(shape[:-1])
    elif any(isinstance(t, DTensor) for t in tensors_of(logits.expression)):
        return None
    options = {k: whole(v) for k, v in options.items() if k not in ("axis", "process_group")}
    loss = logits.run(lambda: evaluation.cross_entropy(logits.expression, shape, target, options))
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
        result, is_matmul = None, function.__name__ in ("matmul", "__matmul__") and not kwargs
        if not (function is _private.linear or (is_matmul and args[1].ndim == 2)):
            pass
        elif not self._scope.is_in_own_autograd():
            self._scope.note_need("a head in a custom autograd function or a checkpoint")
        elif is_matmul:
            result = steps.linear(self._scope, args[0], args[1].T)
        else:
            result = steps.linear(self._scope, *args, **kwargs or {})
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
