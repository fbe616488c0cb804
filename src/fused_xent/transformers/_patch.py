"""Training a language model without its logits. The model's own forward pass runs unchanged."""

import dataclasses
import gc
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Final, TypeVar

import torch
from torch.nn import Module

from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.torch import _private
from fused_xent.transformers import _wrapper
from fused_xent.transformers._pending import Pending
from fused_xent.transformers._scope import Scope, current

Model = TypeVar("Model", bound=Module)

_SETTINGS: Final = "_fused_xent"


@dataclasses.dataclass
class _Settings:
    loss: CrossEntropy = dataclasses.field(default_factory=CrossEntropy)
    eval_logits: bool = True
    is_on: bool = True
    has_warned: bool = False

    def changes(self, model: Module) -> bool:
        """Whether a call with labels differs from that of the unpatched model."""
        return self.is_on and (model.training or not self.eval_logits or self.loss != _DEFAULT.loss)


_DEFAULT: Final = _Settings()


def patch(
    model: Model, *, label_smoothing: float = 0.0, z_loss: float = 0.0, eval_logits: bool = True
) -> Model:
    """Make `model` skip its logits whenever it is in training mode and is given labels.

    Its output then has `logits=None`. If the model does something to its logits that needs them
    all, they are computed as usual, with one warning. `model` may be inside any wrapper.

    Args:
        label_smoothing: An option of the model's cross-entropy, in training and in evaluation.
        z_loss: Likewise.
        eval_logits: With False, evaluation with labels skips the logits too.
    """
    loss = CrossEntropy(label_smoothing=label_smoothing, z_loss=z_loss)
    models = list(_language_models(model))
    if not models:
        raise TypeError(f"model must be or wrap a Transformers model, got {type(model).__name__}")
    for inner in models:
        if not _is_format_1(inner):
            _wrapper.wrap(inner, _forward)
        _private.remove_hooks(inner, _wrap_again)
        inner.register_forward_hook(_wrap_again, prepend=True, with_kwargs=True)
        setattr(inner, _SETTINGS, _Settings(loss, bool(eval_logits)))
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`."""
    for inner in _language_models(model):
        if _is_format_1(inner):
            del inner.forward
        for module in inner.modules():
            _wrapper.unwrap(module)
        _private.remove_hooks(inner, _wrap_again)
        was_patched = vars(inner).pop(_SETTINGS, None) is not None
        if was_patched and "forward" in vars(inner):
            # Another wrapper may hold ours, which from now on only passes calls on.
            setattr(inner, _SETTINGS, _Settings(is_on=False))
    return model


def _language_models(module: object) -> Iterator[Module]:
    if isinstance(module, Module) and hasattr(type(module), "get_output_embeddings"):
        yield module
    elif isinstance(module, Module):
        for child in module.children():
            yield from _language_models(child)


def _is_format_1(model: Module) -> bool:
    """Its pickles have a partial of `_forward`, and no settings."""
    return getattr(vars(model).get("forward"), "func", None) is _forward


def _wrap_again(model: Module, args: Any, kwargs: Any, output: Any) -> Any:
    """A library that takes its own wrapper off, or a pickle of what it leaves, can drop ours."""
    own = type(model).forward
    if "forward" in vars(model) and not (
        type(model.forward) is MethodType and model.forward.__func__ is own
    ):
        return output
    _wrapper.wrap(model, _forward)
    return model.forward(*args, **kwargs) if _has_labels(model, args, kwargs) else output


def _head_forward(head: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if current.scope is None or current.scope.head is not head:
        return forward(*args, **kwargs)
    return current.scope.run_head(forward, args, kwargs)


def _has_labels(model: Module, args: Any, kwargs: Any) -> bool:
    by_position = _parameter_names(type(model))[: len(args)] if len(args) > 1 else ()
    if "labels" in by_position:
        return args[by_position.index("labels")] is not None
    return kwargs.get("labels") is not None


def _forward(model: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # A call that stays as it is compiles without a graph break. Format 1 has no settings yet.
    settings = getattr(model, _SETTINGS, _DEFAULT)
    if not (settings.changes(model) and _has_labels(model, args, kwargs)):
        return forward(*args, **kwargs)
    return _forward_with_labels(model, forward, args, kwargs)


@torch.compiler.assume_constant_result
def _parameter_names(kind: type[Module]) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


@torch.compiler.disable(recursive=False)
def _forward_with_labels(model: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    scope, outer = _open(model), current.scope
    if scope is None:
        return forward(*args, **kwargs)
    current.scope = scope
    try:
        with scope.modes:
            # A list lets `_close` drop the only reference to the output.
            output = [forward(*args, **kwargs)]
    finally:
        current.scope = outer
    return _close(model, scope, output)


@torch.compiler.disable
def _open(model: Any) -> Scope | None:
    if current.scope is not None and current.scope.model_id == id(model):  # It is wrapped twice.
        return None
    settings = vars(model).setdefault(_SETTINGS, _Settings())
    scope = Scope(model, settings.loss, defers=model.training or not settings.eval_logits)
    if scope.head is not None:
        _wrapper.wrap(scope.head, _head_forward)
    return scope


@torch.compiler.disable
def _close(model: Module, scope: Scope, outputs: list[Any]) -> Any:
    name, settings = type(model).__name__, getattr(model, _SETTINGS)
    if scope.options and not scope.has_loss:
        raise ValueError(
            f"{' and '.join(scope.options)} cannot reach the loss of {name}, which is not a "
            "cross_entropy of its output embeddings' logits, outside any checkpoint: patch it "
            "without options"
        )
    is_fused = scope.has_loss and scope.needed_by is None
    output = _without_pending(outputs.pop(), is_fused)
    if scope.pendings and not settings.has_warned:
        gc.collect()  # Compiling leaves cycles that refer to them.
    # What a hook has kept must not see the weights of a later step.
    for pending in list(scope.pendings.values()):
        pending.compute("keeping them after its forward pass")
    # A trainer's own head, as TRL's is, makes neither logits nor a cross-entropy.
    has_logits = scope.has_logits or getattr(output, "logits", None) is not None
    if (
        scope.defers
        and has_logits
        and not settings.has_warned
        and (scope.needed_by or not scope.has_loss)
    ):
        settings.has_warned = True
        cause = scope.needed_by or "a loss that is not a cross_entropy of its output embeddings"
        warnings.warn(f"{name} holds its logits, because of {cause}", RuntimeWarning, stacklevel=2)
    return output


def _without_pending(output: Any, is_fused: bool) -> Any:
    def replace(pending: Pending) -> torch.Tensor | None:
        return None if is_fused else pending.compute("returning them")

    if isinstance(output, Pending):
        return replace(output)
    if type(output) in (tuple, list):
        return type(output)(_without_pending(item, is_fused) for item in output)
    if isinstance(output, dict):
        items = {key: _without_pending(value, is_fused) for key, value in output.items()}
        if any(items[key] is not value for key, value in output.items()):
            return type(output)(**items)
    return output
