"""The divergence between a student's softmax and a teacher's, and its options."""

import dataclasses
from typing import ClassVar, Final

from fused_xent._spec import checks

RANGES: Final = {
    "beta": checks.FRACTION,
    "temperature": checks.SCALE,
    "softcap": checks.SCALE,
    "teacher_softcap": checks.SCALE,
}


@dataclasses.dataclass(frozen=True)
class Divergence:
    """The options are those of `fused_softmax_divergence`."""

    beta: float = 0.0
    temperature: float = 1.0
    softcap: float | None = None
    teacher_softcap: float | None = None
    # The student's share of the mixture. It is kept apart, because 1 - (1 - beta) is not beta.
    student_share: float | None = None
    # Where code serves both losses, the teacher takes the place of probability targets.
    ignore_index: ClassVar[None] = None

    def __post_init__(self) -> None:
        for name, allowed in RANGES.items():
            value = getattr(self, name)
            if value is not None or not name.endswith("softcap"):
                object.__setattr__(self, name, checks.check_number(name, value, allowed))

    @property
    def shares(self) -> tuple[float, float]:
        """The teacher's share of the mixture, and the student's."""
        return self.beta, 1 - self.beta if self.student_share is None else self.student_share

    def swapped(self) -> "Divergence":
        """The same loss with the roles exchanged, whose gradient is the teacher's."""
        teacher, student = self.shares
        return Divergence(student, self.temperature, self.teacher_softcap, self.softcap, teacher)

    def check_probability_targets(self) -> None:
        """No option rules them out."""

    def suits_float32(self) -> bool:
        sizes = *self.shares, self.temperature, self.softcap, self.teacher_softcap
        return all(not x or 2**-30 <= x <= 2**30 for x in sizes)
