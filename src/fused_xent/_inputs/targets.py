"""Checks of the targets and the weights."""

from typing import Final, Protocol

from fused_xent._backends.protocol import FLOAT32, FLOAT64, INT32, INT64, LOSS_TYPES, DType
from fused_xent._inputs.axes import Axes

LABEL_TYPES: Final = frozenset({INT32, INT64, FLOAT32, FLOAT64})


class LabelError(ValueError, IndexError):
    """A label that is neither a class nor `ignore_index`."""


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


def holds_labels(shape: tuple[int, ...], is_integer: bool, axes: Axes) -> bool:
    """Whether targets of this shape are labels. If not, they are probabilities."""
    if shape == axes.shape:
        return axes.classes == 1 and is_integer
    if axes.is_per_row(shape):
        return True
    hint = "; for classes on the last axis, pass axis=-1" if shape == axes.shape[:-1] else ""
    raise ValueError(
        f"targets must have shape {axes.batch_shape} (labels) or {axes.shape} "
        f"(probabilities) for class axis {axes.axis}, got {shape}{hint}"
    )


def check_weight_shapes(
    weight: Shaped | None, sample_weight: Shaped | None, axes: Axes, classes: int
) -> None:
    """`classes` counts those of all shards."""
    if weight is not None and (shape := tuple(weight.shape)) != (classes,):
        raise ValueError(f"weight must have shape ({classes},), one per class, got {shape}")
    if sample_weight is not None and not axes.is_per_row(shape := tuple(sample_weight.shape)):
        raise ValueError(
            f"sample_weight must have shape {axes.batch_shape}, one per row, got {shape}"
        )


def check_teacher_shape(name: str, teacher: Shaped, student: Shaped) -> None:
    if tuple(teacher.shape) != tuple(student.shape):
        shapes = tuple(student.shape), tuple(teacher.shape)
        raise ValueError(f"{name} must have the student's shape {shapes[0]}, got {shapes[1]}")


def label_type(dtype: DType) -> DType:
    """The type in which backends read labels of this one."""
    if dtype in LABEL_TYPES:
        return dtype
    return FLOAT64 if dtype.kind not in "iub" else INT32 if dtype.itemsize < 4 else INT64


def probability_type(dtype: DType) -> DType:
    return dtype if dtype in LOSS_TYPES else FLOAT32 if dtype.itemsize < 4 else FLOAT64


def as_int64_label(ignore_index: int | None, is_unsigned: bool) -> int | None:
    """`ignore_index` as it compares with labels converted to int64, or None if none can match."""
    lowest = 0 if is_unsigned else -(2**63)
    if ignore_index is None or not lowest <= ignore_index < lowest + 2**64:
        return None
    # The upper half of uint64 wraps to negative numbers.
    return ignore_index if ignore_index < 2**63 else ignore_index - 2**64
