"""Tells `causal_lm_loss` whether a model's labels are already aligned with its logits.

A model whose own loss does not shift them, such as T5Gemma, says so in none of the arguments, and
the only step of the call that has the model at hand is the property `loss_function`. So importing
this module extends that property. It is as before for the stock losses and for causal models.
"""

import threading
from collections.abc import Callable
from typing import Any, Final

import torch
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForMaskedLMLoss, ForTokenClassification

from fused_xent.torch import _private


class _Current(threading.local):
    def __init__(self) -> None:
        self.is_aligned: bool | None = None  # None outside a stand-in
        self.autograd_state: object = None


_current: Final = _Current()
# An entry for each aligned loss that is running, on any thread.
_running: Final[list[None]] = []
_stock_property: Final = PreTrainedModel.loss_function


def labels_are_aligned() -> bool:
    """Whether this runs in the `loss_function` of a model that does not shift its labels."""
    before, now = _current.autograd_state, _autograd_state()
    if _current.is_aligned is None and now is not None and _running:
        raise ValueError(
            "another thread is in the loss_function of a model that does not shift its labels, and "
            "causal_lm_loss cannot know whether this call is part of it: pass shift_labels"
        )
    if _current.is_aligned and before is not None and now is not None and before != now:
        raise ValueError(
            "this model's labels must not be shifted, which causal_lm_loss cannot know if a "
            "checkpoint runs it again: where a loss_function changes the grad mode or the "
            "saved-tensor hooks, as a checkpoint does, pass shift_labels=labels"
        )
    return bool(_current.is_aligned)


def _autograd_state() -> object:
    """A checkpoint changes this. One that is compiled keeps the choice made when it was traced."""
    if torch.compiler.is_compiling():
        return None
    return torch.is_grad_enabled(), _private.saved_tensor_hooks()


class _ModelLoss:
    """Stands in for a user's loss function, and states the model's alignment while that runs."""

    __wrapped__: Any = None  # Pickle and torch.compile look up attributes before `__init__`.
    _is_aligned: bool

    def __init__(self, function: Callable[..., Any], is_aligned: bool) -> None:
        object.__setattr__(self, "__wrapped__", function)
        object.__setattr__(self, "_is_aligned", is_aligned)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outer = _current.is_aligned, _current.autograd_state
        _current.is_aligned, _current.autograd_state = self._is_aligned, _autograd_state()
        is_listed = self._is_aligned and _current.autograd_state is not None
        if is_listed:
            _running.append(None)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            if is_listed:
                _running.pop()
            _current.is_aligned, _current.autograd_state = outer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def _loss_function(model: Any) -> Any:
    function = _stock_property.fget(model)
    if isinstance(function, _ModelLoss):  # It was read from a model, perhaps of another kind.
        function = function.__wrapped__
    stock = LOSS_MAPPING.get(getattr(model, "loss_type", None))
    is_aligned = stock is ForMaskedLMLoss or stock is ForTokenClassification
    # A causal model, such as a teacher, may run inside or beside the loss of one that is aligned.
    if function is stock or function is None or not (is_aligned or _current.is_aligned or _running):
        return function
    return _ModelLoss(function, is_aligned)


PreTrainedModel.loss_function = _stock_property.getter(_loss_function)
