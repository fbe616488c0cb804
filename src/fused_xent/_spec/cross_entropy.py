"""The cross-entropy and its options."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Final

from fused_xent._spec import checks

EXTRAS: Final = ("logsumexp", "entropy", "prediction", "hessian")
# The options that are real numbers.
RANGES: Final = {
    "label_smoothing": checks.FRACTION,
    "temperature": checks.SCALE,
    "softcap": checks.SCALE,
    "z_loss": checks.NOT_NEGATIVE,
    "focal_gamma": checks.NOT_NEGATIVE,
}


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """The options are those of `fused_softmax_xent`. Each default turns its option off."""

    ignore_index: int | None = None
    label_smoothing: float = 0.0
    temperature: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    focal_gamma: float = 0.0

    def __post_init__(self) -> None:
        if self.ignore_index is not None:
            index = checks.as_scalar("ignore_index", self.ignore_index)
            index = int(index) if isinstance(index, float) and index.is_integer() else index
            object.__setattr__(self, "ignore_index", checks.check_integer("ignore_index", index))
        for name, allowed in RANGES.items():
            value = getattr(self, name)
            if value is not None or name != "softcap":
                object.__setattr__(self, name, checks.check_number(name, value, allowed))
        if self.focal_gamma and self.label_smoothing:
            raise ValueError(f"focal_gamma needs label_smoothing=0, got {self.label_smoothing}")

    def turned_on(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {name: x for name, x in vars(self).items() if x != getattr(CrossEntropy, name)}

    def suits_float32(self) -> bool:
        """Whether float32 has the range for the options' products, and the digits for gamma."""
        sizes = [getattr(self, name) for name in RANGES]
        return self.focal_gamma <= 5 and all(not x or 2**-30 <= x <= 2**30 for x in sizes)

    def check_probability_targets(self) -> None:
        if self.focal_gamma:
            raise ValueError("focal_gamma needs targets that are labels, got probabilities")

    def check_extras(self, extras: Iterable[str]) -> tuple[str, ...]:
        if not isinstance(extras, Iterable):
            raise TypeError(f"extras must be a sequence of names from {EXTRAS}, got {extras!r}")
        names = (extras,) if isinstance(extras, str) else tuple(extras)
        for name in names:
            if name not in EXTRAS:
                raise ValueError(f"extras must be among {EXTRAS}, got {name!r}")
        if "hessian" in names and self.softcap is not None:
            raise ValueError(f"extras has 'hessian', so softcap must be None, got {self.softcap}")
        if "hessian" in names and self.focal_gamma:
            raise ValueError(
                f"extras has 'hessian', so focal_gamma must be 0, got {self.focal_gamma}"
            )
        return names
