"""How the rows' losses become the result."""

import dataclasses
from typing import Final, Literal, TypeAlias

from fused_xent._spec.checks import NOT_NEGATIVE, check_number

Kind: TypeAlias = Literal["mean", "sum", "none"]


@dataclasses.dataclass(frozen=True)
class Reduction:
    kind: str
    normalizer: float | None = None
    per_row: bool = dataclasses.field(init=False)
    # This divides the sum and the derivatives. None stands for the mean's own denominator.
    divisor: float | None = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {self.kind!r}")
        if self.normalizer is not None:
            checked = check_number("normalizer", self.normalizer, NOT_NEGATIVE)
            object.__setattr__(self, "normalizer", checked)
            if self.kind != "mean":
                raise ValueError(f"normalizer needs reduction='mean', got reduction={self.kind!r}")
        object.__setattr__(self, "per_row", self.kind == "none")
        object.__setattr__(self, "divisor", self.normalizer if self.kind == "mean" else 1.0)


SUM: Final = Reduction("sum")
PER_ROW: Final = Reduction("none")
