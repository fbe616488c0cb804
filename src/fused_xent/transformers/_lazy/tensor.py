"""Logits that are not computed until something needs their values.

A `Pending` is a tensor with a shape, a type and a device, and a formula in place of memory. A step
that treats each row by itself extends the formula, and one that reduces each row evaluates it in
chunks. Any other operation computes the logits and runs on those, so the result is never changed.
"""

import functools
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Final, Protocol, Self, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate

from fused_xent.torch import _private
from fused_xent.torch._autograd.derived import gradients_of
from fused_xent.transformers._lazy.expression import (
    Expression,
    evaluate,
    rebuild,
    tensors_of,
    watches_of,
    with_tensors,
)

T = TypeVar("T")

# These autograd functions copy their input and leave its gradient alone, so it can stay lazy.
_DDP_SINK: Final = "_DDPSink.forward"
_DEEPSPEED_HOOK: Final = "PreBackwardFunctionForModule.forward"
_METADATA: Final = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "__hash__"),
    *("dtype", "element_size", "itemsize", "is_floating_point", "is_complex"),
    *("device", "is_cpu", "is_cuda", "is_meta", "layout", "is_sparse", "is_nested"),
    *("is_contiguous", "stride", "requires_grad", "grad_fn", "_base"),
}


class ForwardPass(Protocol):
    """What pending logits need of the forward pass that made them."""

    pendings: "WeakValueDictionary[int, Pending]"

    def may_defer(self) -> bool: ...
    def own_autograd(self) -> AbstractContextManager[None]: ...
    def note_need(self, cause: str | None) -> None: ...
    def record(self, name: str, function: Any, args: Any, kwargs: Any) -> Any: ...
    def run(self, expression: Expression, function: Callable[[], T]) -> T: ...
    def loss(self, name: str, logits: Tensor, target: Tensor, options: dict[str, Any]) -> Any: ...


def is_called_by(name: str) -> bool:
    return any(name in frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None))


def _cause(operation: str) -> str:
    if not _private.is_in_function() and _private.saved_tensor_hooks() is None:
        return operation
    if is_called_by("BackwardHook."):
        return "a module's backward hook"
    return f"{operation} in a custom autograd function or a checkpoint"


class Pending(Tensor):
    _expression: Expression
    scope: ForwardPass
    # A view knows its base and how to take itself from it, so that edits in place reach both.
    view_of: "tuple[Pending, Callable[[Tensor], Tensor]] | None" = None
    value: Tensor | None = None
    # Whether a gradient may already go to the formula's tensors without passing this one.
    is_bypassed = False
    _is_from_ddp = False
    # The edits of the value that this tensor's own history knows, which C++ code goes by.
    _version_in_history: int | None = 0

    @classmethod
    def make(
        cls, expression: Expression, scope: ForwardPass, meta: Tensor, device: torch.device
    ) -> Self:
        """`meta` has the logits' shape, strides and type."""
        if not torch.is_grad_enabled() and any(t.requires_grad for t in tensors_of(expression)):
            expression = rebuild(expression, Tensor.detach, Tensor.detach)
        blank = functools.partial(_private.without_memory, cls, meta, device)
        pending: Self = _Origin.apply(expression, blank, *tensors_of(expression))  # type: ignore[no-untyped-call]
        return pending._fill(expression, scope)

    def _fill(self, expression: Expression, scope: ForwardPass) -> Self:
        self._expression, self.scope = expression, scope
        scope.pendings[id(self)] = self
        return self

    @property
    def expression(self) -> Expression:
        if self._is_from_ddp:  # Its autograd function must run in each backward pass.
            self._is_from_ddp = False
            with torch.inference_mode(False), torch.enable_grad():
                self._expression = rebuild(self._expression, lambda t: _After.apply(t, self))  # type: ignore[no-untyped-call]
        return self._expression

    def is_computed(self) -> bool:
        return self.value is not None or (
            self.view_of is not None and self.view_of[0].is_computed()
        )

    def __repr__(self) -> str:  # type: ignore[override]
        if self.is_computed():
            return repr(self.compute(None))
        return f"<lazy logits of shape {tuple(self.shape)}, {self.dtype}, on {self.device}>"

    def note_bypass(self) -> None:
        self.is_bypassed = True
        if self.view_of is not None:
            self.view_of[0].note_bypass()

    def _is_history_stale(self) -> bool:
        if not self.is_computed():
            return False
        with torch.enable_grad(), _private.without_subclasses():
            value = self.compute(None)
            is_edited = _private.version(value) != self._version_in_history
            return value.requires_grad and (is_edited or not self.requires_grad)

    def _follow_value(self) -> None:
        """After an edit in place or a hook, a custom function's gradient must go to the value."""
        if self._is_history_stale():
            assert self.value is not None
            with self.scope.own_autograd(), _private.without_subclasses():
                _Follow.apply(self, self.value)  # type: ignore[no-untyped-call]
            self._version_in_history = _private.version(self.value)

    def _prepare_for_hook(self, name: str) -> None:
        if self.is_bypassed:
            raise RuntimeError(
                f"{name} would miss the gradient of an earlier use of these lazy logits, such as "
                "the model's own loss: call it before any use, or unpatch the model"
            )
        self._version_in_history = None

    def _check_history(self) -> None:
        if self._is_history_stale():
            raise RuntimeError(
                "these lazy logits were edited in place through a view, which a custom autograd "
                "function would not notice: give it logits.clone()"
            )

    def run(self, function: Callable[[], T]) -> T:
        """Call something that evaluates the formula, while its weights are at hand."""
        for watch in watches_of(self.expression):
            watch.check()
        return self.scope.run(self.expression, function)

    def compute(self, operation: str | None) -> Tensor:
        """`operation` is what needs the values, for the warning."""
        if self.value is None:
            cause = None if operation is None else _cause(operation)
            with self.scope.own_autograd():
                self.value = self._compute(cause)
        # A custom function would give a tensor that it returns a new history.
        is_exposed = not torch.is_grad_enabled() and operation not in _METADATA
        return self.value.detach() if is_exposed else self.value

    def _compute(self, cause: str | None) -> Tensor:
        if self.view_of is None:
            value: Tensor = self.run(lambda: evaluate(self.expression))
            self.scope.note_need(cause)
            return value
        base, take = self.view_of
        if base.value is None:
            base.value = base._compute(cause)
        with _private.without_subclasses():
            return take(base.value if self.requires_grad else base.value.detach())

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        pendings = [t for t in _private.tree_leaves((args, kwargs)) if isinstance(t, Pending)]
        is_lazy = not any(t.is_computed() for t in pendings)
        # One that is in an unknown container goes on to `__torch_dispatch__`.
        if not pendings or (is_lazy and name in _METADATA):
            with _private.without_subclasses():
                return function(*args, **kwargs)
        if is_lazy and name in ("clone", "detach") and _private.is_in_function():
            source, is_from_ddp = pendings[0], is_called_by(_DDP_SINK)
            if type(source) is Pending and (is_from_ddp or is_called_by(_DEEPSPEED_HOOK)):
                copy = _private.without_memory(Pending, source, source.device)
                copy._is_from_ddp = is_from_ddp
                return copy._fill(source.expression, source.scope)
        if is_lazy and pendings[0].scope.may_defer():
            result = pendings[0].scope.record(name, function, args, kwargs)
            if result is not None:
                return result
        if name in ("register_hook", "retain_grad"):
            pendings[0]._prepare_for_hook(name)
        args, kwargs = _private.tree_map_only(Pending, lambda t: t.compute(name), (args, kwargs))
        if _private.is_in_function() and name not in _METADATA:
            for pending in pendings:
                pending._check_history()
        result = function(*args, **kwargs)
        if not _private.is_in_function() and name not in _METADATA:
            for pending in [t for given in pendings for t in given.scope.pendings.values()]:
                pending._follow_value()
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """What C++ code does to it. Autograd has already recorded that, as a use of `_Origin`."""

        def values(pending: Pending) -> Tensor:
            if pending.is_computed():
                pending._check_history()
                return pending.compute(None).detach()
            pending.scope.note_need(function.__name__)
            detached = rebuild(pending.expression, Tensor.detach, Tensor.detach)
            return pending.run(lambda: evaluate(detached))  # type: ignore[no-any-return]

        args, kwargs = _private.tree_map_only(Pending, values, (args, kwargs or {}))
        return function(*args, **kwargs)

    @torch.compiler.disable
    def __fused_loss__(
        self, name: str, logits: Tensor, target: Tensor, options: dict[str, Any]
    ) -> Any:
        """A function of `fused_xent.torch`, of which these logits are an argument."""
        return self.scope.loss(name, logits, target, options)


class _Origin(torch.autograd.Function):
    """A custom autograd function takes a Pending for an ordinary tensor, and sends it gradients."""

    @staticmethod
    def forward(
        ctx: Any, expression: Expression, blank: Callable[[], Tensor], *_: Tensor
    ) -> Tensor:
        ctx.expression = expression
        ctx.set_materialize_grads(False)
        return blank()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        def logits(*tensors: Tensor) -> list[Tensor]:
            for watch in watches_of(ctx.expression):
                watch.check()
            return [evaluate(with_tensors(ctx.expression, tensors))]

        needs = ctx.needs_input_grad[2:]
        return None, None, *gradients_of(logits, tensors_of(ctx.expression), needs, [upstream])


class _Follow(torch.autograd.Function):
    """Gives the first tensor a new history, which leads to the second."""

    @staticmethod
    def forward(ctx: Any, pending: Tensor, _: Tensor) -> Tensor:
        ctx.mark_dirty(pending)
        return pending

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream


class _After(torch.autograd.Function):
    """The first tensor, whose backward pass also reaches the second, with no gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, _: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


class Transposed(Pending):
    """A view with the classes on axis 1, which only a cross-entropy takes without computing it."""


class PendingDTensor(Pending):
    """The output of a tensor-parallel head. Its formula is that of the whole logits."""

    device_mesh: Any
    placements: tuple[Placement, ...]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The code around such a head asks whether its output is a DTensor."""
        return DTensor

    def redistribute(
        self, device_mesh: Any = None, placements: Sequence[Placement] | None = None, **options: Any
    ) -> Tensor:
        is_plain = device_mesh in (None, self.device_mesh) and options.keys() <= {"async_op"}
        if placements is None or not is_plain or self.is_computed():
            return self._real("redistribute").redistribute(device_mesh, placements, **options)
        return distribute(self.whole, self.device_mesh, placements)

    def to_local(self, **options: Any) -> Tensor:
        if self.placements == (Replicate(),) and not any(options.values()):
            return self.whole
        return self._real("to_local").to_local(**options)

    def full_tensor(self, **options: Any) -> Tensor:
        return self._real("full_tensor").full_tensor(**options) if options else self.whole

    @property
    def whole(self) -> Pending:
        assert self.view_of is not None
        return self.view_of[0]

    def _real(self, operation: str) -> DTensor:
        return self.compute(operation)  # type: ignore[return-value]


def distribute(whole: Pending, mesh: Any, placements: Sequence[Placement]) -> Pending:
    def take(logits: Tensor) -> Tensor:
        return DTensor.from_local(logits, mesh, [Replicate()]).redistribute(mesh, placements)

    pending = PendingDTensor.make(whole.expression, whole.scope, whole, whole.device)
    pending.view_of = (whole, take)
    pending.device_mesh = mesh
    pending.placements = tuple(placements)
    return pending
