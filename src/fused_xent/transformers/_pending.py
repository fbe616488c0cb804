"""A stand-in for logits that have not been computed."""

import dataclasses
from typing import Any, NoReturn

import torch
from torch import Tensor


class UnsupportedModelError(ValueError):
    """The model does something to its logits that the fused loss would not reproduce."""

    def __init__(self, model: str, cause: str) -> None:
        super().__init__(model, cause)

    def __str__(self) -> str:
        return (
            f"cannot train {self.args[0]} without its logits: {self.args[1]}. "
            "A model that calls its loss_function can use causal_lm_loss there instead"
        )


@dataclasses.dataclass(frozen=True, eq=False)
class PendingLogits:
    """Records what the model does to its head's output. All but a softcap is refused."""

    model: str
    hidden: Tensor
    head: torch.nn.Linear
    steps: tuple[tuple[str, float], ...] = ()

    def softcap(self) -> float | None:
        match self.steps:
            case ():
                return None
            case (("divide by", cap), ("tanh", _), ("multiply by", again)) if cap == again:
                return cap
        self._refuse(", ".join(f"{step} {by}" if by else step for step, by in self.steps))

    def _refuse(self, operation: str) -> NoReturn:
        raise UnsupportedModelError(self.model, f"it applies '{operation}' to them")

    def _then(self, step: str, by: Any = 0) -> "PendingLogits":
        if not isinstance(by, int | float):
            self._refuse(f"{step} a tensor")
        return self if by == 1 else dataclasses.replace(self, steps=(*self.steps, (step, by)))

    def __truediv__(self, by: Any) -> "PendingLogits":
        return self._then("divide by", by)

    def __mul__(self, by: Any) -> "PendingLogits":
        return self._then("multiply by", by)

    __rmul__ = __mul__

    def __add__(self, other: Any) -> NoReturn:
        self._refuse("add")

    __radd__ = __sub__ = __rsub__ = __add__

    def __getitem__(self, *arguments: Any) -> NoReturn:
        self._refuse("indexing")

    __setitem__ = __getitem__

    def __getattr__(self, name: str) -> Any:
        if name in ("float", "contiguous"):
            return lambda: self
        if name == "tanh":
            return lambda: self._then("tanh")
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse(name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.tanh:
            return args[0].tanh()
        given = next((a for a in args if isinstance(a, cls)), None)
        raise UnsupportedModelError(
            given.model if given else "the model", f"it applies '{function.__name__}' to them"
        )
