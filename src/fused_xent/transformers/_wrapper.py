"""A wrapper of a module's `forward` that survives copies, pickles and Accelerate.

Unlike a hook, it sees direct calls of `forward`, and torch.compile notices that it is there.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, Final

import torch
from torch.nn import Module

from fused_xent.torch import _private

_replica: Final = threading.local()


def wrap(module: Module, run: Callable[..., Any]) -> None:
    """Calls become `run(module, forward, *args, **kwargs)`. It must allow for being nested."""
    if not isinstance(module.forward, _Forward):
        module.forward = _Forward(module, vars(module).get("forward"), run)
        _private.remove_hooks(module, _note_replica)
        module.register_forward_pre_hook(_note_replica)


def unwrap(module: Module) -> None:
    """A wrapper that another one holds stays where it is."""
    if isinstance(forward := vars(module).get("forward"), _Forward):
        del module.forward
        if forward.previous is not None:
            module.forward = forward.previous
    _private.remove_hooks(module, _note_replica)


def _note_replica(module: Module, _: object) -> None:
    """DataParallel's copies of a module share its `forward`, which must learn who is calling."""
    forward = vars(module).get("forward")
    if isinstance(forward, _Forward) and forward.module() is not module:
        _replica.module = module


class _Forward:
    """It acts as a bound method, but refers to the module weakly, so that `del` frees that."""

    def __init__(self, module: Module, previous: Any, run: Callable[..., Any]) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)
        self.previous, self.run = previous, run
        # These are what torch.export and others read of a method.
        self.__name__, self.__code__ = "forward", type(module).forward.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self.module(), self.previous, self.run)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if not torch.compiler.is_compiling():
            module = vars(_replica).pop("module", module)
        if module is None:
            raise ReferenceError(
                "this forward has outlived its model: keep the model, and call that"
            )
        forward = self.previous or functools.partial(type(module).forward, module)
        return self.run(module, forward, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainer learns from this what to pass."""
        module = self.module()
        return inspect.signature(self.previous or MethodType(type(module).forward, module))

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate wraps this and binds it again, so that a copy of the model runs the copy."""
        own = self.previous.__func__ if self.previous else type(self.module()).forward
        return _unbound(own, self.run)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Accelerate binds this when it removes its own wrapper."""
        return _unbound(type(self.module()).forward, self.run)


def _unbound(function: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    def forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(module, functools.partial(function, module), *args, **kwargs)

    forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return forward
