"""Training a language model without its logits. The model's own forward pass runs unchanged."""

import contextlib
import dataclasses
import functools
import gc
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Final, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.torch import _private
from fused_xent.torch._arguments import read_reals
from fused_xent.transformers import _wrapper
from fused_xent.transformers._lazy.expression import watches_of
from fused_xent.transformers._lazy.tensor import Pending, is_called_by
from fused_xent.transformers._scope import Scope, current

Model = TypeVar("Model", bound=Module)

_SETTINGS: Final = "_fused_xent"


@dataclasses.dataclass
class _Settings:
    loss: CrossEntropy = dataclasses.field(default_factory=CrossEntropy)
    eval_logits: bool = True
    is_on: bool = True
    has_warned: bool = False
    weight: Tensor | None = None
    lazy_logits: bool = False

    def has_options(self) -> bool:
        return self.loss != _DEFAULT.loss or self.weight is not None

    def options(self) -> dict[str, Any]:
        options = self.loss.turned_on()
        return options if self.weight is None else options | {"weight": self.weight}

    def warn(self, model_name: str, cause: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            message = f"{model_name} holds its logits, because of {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


_DEFAULT: Final = _Settings()


def patch(
    model: Model,
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    focal_gamma: float = 0.0,
    weight: Tensor | None = None,
    eval_logits: bool = True,
    lazy_logits: bool = False,
) -> Model:
    """Make `model` skip its logits whenever it is in training mode and is given labels.

        loss = the model's own, such as mean(-log_softmax(head(hidden))[next token])

    `output.logits` is then lazy: the usual losses and metrics evaluate it in chunks, and anything
    else computes it, with one warning. `model` may be inside any wrapper.

    Args:
        label_smoothing: An option of the model's cross-entropy, in training and in evaluation. So
            are `z_loss`, `focal_gamma` and the classes' `weight`.
        eval_logits: With False, evaluation with labels skips the logits too.
        lazy_logits: With True, so do calls without labels.

    >>> import torch
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> from fused_xent.transformers import patch
    >>> model = patch(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12)), z_loss=1e-4)
    >>> tokens = torch.tensor([[464, 3290, 3332]])
    >>> output = model.train()(tokens, labels=tokens)
    >>> output.logits.argmax(-1).shape
    torch.Size([1, 3])
    >>> output.loss.backward()
    """
    loss = CrossEntropy(label_smoothing=label_smoothing, z_loss=z_loss, focal_gamma=focal_gamma)
    weight = None if weight is None else read_reals("weight", weight)
    models = list(_language_models(model))
    if not models:
        raise TypeError(f"model must be or wrap a Transformers model, got {type(model).__name__}")
    for inner in models:
        if not _is_format_1(inner):
            _wrapper.wrap(inner, _forward)
        _watch_wrapper(inner)
        settings = _Settings(loss, bool(eval_logits), weight=weight, lazy_logits=bool(lazy_logits))
        setattr(inner, _SETTINGS, settings)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> from fused_xent.transformers import patch, unpatch
    >>> model = patch(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12)), z_loss=1e-4)
    >>> unpatch(model) is model
    True
    """
    for inner in _language_models(model):
        if _is_format_1(inner):
            del inner.forward
        for module in inner.modules():
            _wrapper.unwrap(module)
        _private.remove_hooks(inner, _wrap_again, _restore_wrapper)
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


def _watch_wrapper(model: Module) -> None:
    _private.remove_hooks(model, _wrap_again, _restore_wrapper)
    model.register_forward_pre_hook(_restore_wrapper, with_kwargs=True)


def _has_wrapper(model: Module) -> bool:
    """A library that takes its own wrapper off, or a pickle of what it leaves, can drop ours."""
    is_plain = type(model.forward) is MethodType and model.forward.__func__ is type(model).forward
    return "forward" in vars(model) and not is_plain


def _restore_wrapper(model: Module, args: Any, kwargs: Any) -> None:
    if not _has_wrapper(model):
        _wrap_with_hooks(model, args, kwargs)


@torch.compiler.disable
def _wrap_with_hooks(model: Module, args: Any, kwargs: Any) -> None:
    """Torch has already looked up `forward`, so for this call a hook takes the wrapper's place."""
    _wrapper.wrap(model, _forward)
    if not _applies(model, args, kwargs) or (scope := _open(model, args, kwargs)) is None:
        return
    entered = _enter(scope)

    @torch.compiler.disable
    def close(_: Module, __: Any, output: Any) -> Any:
        handle.remove()
        entered.close()
        # Torch still holds the output, so nothing can tell whether a hook has kept the logits.
        return None if output is None else _close(model, scope, [output], looks_for_kept=False)

    handle = model.register_forward_hook(close, prepend=True, always_call=True)


def _wrap_again(model: Module, args: Any, kwargs: Any, output: Any) -> Any:
    """Pickles of version 0.2 have this hook, which comes too late for the call that it sees."""
    if _has_wrapper(model):
        return output
    _wrapper.wrap(model, _forward)
    is_wrong = getattr(model, _SETTINGS).has_options() and _has_labels(model, args, kwargs)
    return model.forward(*args, **kwargs) if is_wrong else output


def _head_forward(head: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if current.scope is None or current.scope.head is not head:
        return forward(*args, **kwargs)
    return current.scope.run_head(forward, args, kwargs)


def _has_labels(model: Module, args: Any, kwargs: Any) -> bool:
    by_position = _parameter_names(type(model))[: len(args)] if len(args) > 1 else ()
    if "labels" in by_position:
        return args[by_position.index("labels")] is not None
    return kwargs.get("labels") is not None


def _applies(model: Module, args: Any, kwargs: Any) -> bool:
    """Whether this call differs from the unpatched model's. Pickles of 0.1 have no settings."""
    settings = getattr(model, _SETTINGS, _DEFAULT)
    if settings.is_on and _has_labels(model, args, kwargs):
        return model.training or not settings.eval_logits or settings.has_options()
    if not settings.lazy_logits:
        return False
    # Generation needs its few logits at once. These signs of it spare a compiled one a graph break.
    kept = kwargs.get("logits_to_keep")
    is_generating = kwargs.get("past_key_values") is not None or (type(kept) is int and kept == 1)
    return torch.is_grad_enabled() or not is_generating


def _forward(model: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # A call that stays as it is compiles without a graph break.
    if not _applies(model, args, kwargs):
        return forward(*args, **kwargs)
    return _forward_in_scope(model, forward, args, kwargs)


@torch.compiler.assume_constant_result
def _parameter_names(kind: type[Module]) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


@torch.compiler.disable(recursive=False)
def _forward_in_scope(model: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    scope = _open(model, args, kwargs)
    if scope is None:
        return forward(*args, **kwargs)
    with _enter(scope):
        # A list lets `_close` drop the only reference to the output.
        output = [forward(*args, **kwargs)]
    return _close(model, scope, output)


@torch.compiler.disable
def _open(model: Any, args: Any, kwargs: Any) -> Scope | None:
    if current.scope is not None and current.scope.model_id == id(model):  # It is wrapped twice.
        return None
    settings = vars(model).setdefault(_SETTINGS, _Settings())
    warn = functools.partial(settings.warn, type(model).__name__)
    has_labels = _has_labels(model, args, kwargs)
    defers = not has_labels or model.training or not settings.eval_logits
    scope = Scope(model, settings.options() if has_labels else {}, defers, warn)
    if not has_labels and (is_called_by("GenerationMixin.") or not scope.can_outlive_forward()):
        return None
    if scope.head is not None:
        _wrapper.wrap(scope.head, _head_forward)
    return scope


@torch.compiler.disable
def _enter(scope: Scope) -> contextlib.ExitStack:
    scope.modes.callback(setattr, current, "scope", current.scope)
    current.scope = scope
    return scope.modes


@torch.compiler.disable
def _close(model: Module, scope: Scope, outputs: list[Any], looks_for_kept: bool = True) -> Any:
    name, settings = type(model).__name__, getattr(model, _SETTINGS)
    if scope.options and not scope.has_loss:
        raise ValueError(
            f"{' and '.join(scope.options)} cannot reach the loss of {name}, which is not a "
            "cross_entropy of its output embeddings' logits, outside any checkpoint: patch it "
            "without options"
        )
    inner, scope.pendings = scope.pendings, type(scope.pendings)()
    stays_lazy = scope.can_outlive_forward()

    def for_caller(pending: Pending) -> Tensor | None:
        if scope.needed_by is not None or not (stays_lazy or scope.has_loss):
            return pending.compute("a loss that is not a cross_entropy of its output embeddings")
        if not stays_lazy:
            return None
        if type(pending) is not Pending:
            return pending.compute("returning them transposed")
        for watch in watches_of(pending.expression):
            watch.start()
        # This is a new tensor, so that only those that something else has kept stay alive.
        fresh = Pending.make(pending.expression, scope, pending, pending.device)
        fresh.is_bypassed = pending.is_bypassed
        return fresh

    output = _replace_pending(outputs.pop(), for_caller)
    if looks_for_kept and inner and not settings.has_warned:
        gc.collect()  # Compiling leaves cycles that refer to them.
    for pending in list(inner.values()):
        if looks_for_kept:  # A hook expects to find its logits after the optimizer's step.
            pending.compute("keeping them after its forward pass")
        for watch in () if looks_for_kept else watches_of(pending.expression):
            watch.start()
    scope.is_open = False
    # A trainer's own head, as TRL's is, makes neither logits nor a cross-entropy.
    if not scope.has_logits and getattr(output, "logits", None) is not None:
        scope.needed_by = "a loss that is not a cross_entropy of its output embeddings"
    if scope.defers and scope.needed_by is not None:
        scope.warn(scope.needed_by)
    return output


def _replace_pending(output: Any, replace: Callable[[Pending], Tensor | None]) -> Any:
    if isinstance(output, Pending):
        return replace(output)
    if type(output) in (tuple, list):
        return type(output)(_replace_pending(item, replace) for item in output)
    if isinstance(output, dict):
        items = {key: _replace_pending(value, replace) for key, value in output.items()}
        if any(items[key] is not value for key, value in output.items()):
            return type(output)(**items)
    return output
