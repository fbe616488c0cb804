"""Between the caller's axes and a backend's rows and classes."""

import math
from typing import Any

import numpy as np

from fused_xent._options import check_integer
from fused_xent._problem import Array


class Axes:
    """Which axis of the logits holds the classes."""

    __slots__ = ("axis", "batch_shape", "classes", "shape")

    def __init__(self, name: str, shape: tuple[int, ...], axis: Any) -> None:
        ndim = len(shape)
        if ndim == 0:
            raise ValueError(f"{name} must have a class axis, got a scalar")
        if type(axis) is not int:
            axis = check_integer("axis", axis)
        if not -ndim <= axis < ndim:
            raise ValueError(f"axis must be in [{-ndim}, {ndim}) for shape {shape}, got {axis}")
        self.shape = shape
        self.axis: int = axis % ndim
        self.classes: int = shape[axis]
        if self.classes == 0:
            raise ValueError(f"{name} must have at least one class, got shape {shape}")
        self.batch_shape = shape[:-1] if axis == -1 else self._without_classes(shape)

    def _without_classes(self, per_axis: tuple[int, ...]) -> tuple[int, ...]:
        return per_axis[: self.axis] + per_axis[self.axis + 1 :]

    def is_per_row(self, shape: tuple[int, ...]) -> bool:
        """Whether this is the logits' shape without the class axis, or with it as size 1."""
        batch, axis = self.batch_shape, self.axis
        return shape == batch or shape == (*batch[:axis], 1, *batch[axis:])


class Layout(Axes):
    """Puts the class axis last and the batch axes in memory order, so rows are read in turn."""

    __slots__ = ("_order",)

    def __init__(self, name: str, logits: Array, axis: Any) -> None:
        Axes.__init__(self, name, logits.shape, axis)
        self._order: list[int] | None = None
        last = logits.ndim - 1
        if self.axis != last or (last > 1 and not logits.flags.c_contiguous):
            strides = self._without_classes(logits.strides)
            self._order = sorted(range(last), key=lambda batch_axis: -abs(strides[batch_axis]))

    @property
    def rows(self) -> int:
        return math.prod(self.batch_shape)

    def matrix(self, array: Array) -> Array:
        """A view of an array of the logits' shape."""
        if self._order is None:
            return array
        return array.transpose([*(i + (i >= self.axis) for i in self._order), self.axis])

    def column(self, array: Array) -> Array:
        """A per-row array, contiguous and in the order of the rows."""
        if self._order is not None:
            array = array.reshape(self.batch_shape).transpose(self._order)
        return array.ravel()

    def per_row(self, column: Array) -> Any:
        """The inverse of `column`; a scalar if there is no batch axis."""
        if self._order is None:
            return column.reshape(self.batch_shape)[()]
        ordered = column.reshape([self.batch_shape[i] for i in self._order])
        return ordered.transpose(np.argsort(self._order))

    def position(self, row: int) -> tuple[int, ...]:
        """A row's index along the batch axes."""
        order = self._order or range(len(self.batch_shape))
        index = np.unravel_index(row, [self.batch_shape[i] for i in order])
        return tuple(int(i) for _, i in sorted(zip(order, index, strict=True)))
