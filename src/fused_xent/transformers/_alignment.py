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
        self.is_aligned = False
        self.autograd_state: object = None


_current: Final = _Current()
_stock_property: Final = PreTrainedModel.loss_function


def labels_are_aligned() -> bool:
    """Whether this runs in the `loss_function` of a model that does not shift its labels."""
    if not _current.is_aligned:
        return False
    before, now = _current.autograd_state, _autograd_state()
    if before is not None and now is not None and before != now:
        raise ValueError(
            "this model's labels must not be shifted, which causal_lm_loss cannot know when a "
            "checkpoint runs it again: under a checkpoint or no_grad, pass shift_labels=labels"
        )
    return True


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
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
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
    stock = LOSS_MAPPING.get(getattr(model, "loss_type", None))
    is_aligned = stock is ForMaskedLMLoss or stock is ForTokenClassification
    # A causal model, such as a teacher, may run inside the loss of one that is aligned.
    if function is stock or not (is_aligned or _current.is_aligned):
        return function
    return _ModelLoss(function, is_aligned)


PreTrainedModel.loss_function = _stock_property.getter(_loss_function)
