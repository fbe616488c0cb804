"""Between the caller's axes and a backend's rows and classes."""

import functools
import math
from typing import TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fused_xent._backends.protocol import Array
from fused_xent._spec.checks import check_integer

Axis: TypeAlias = int | tuple[int, ...] | None


def class_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """For a call that takes several, or None for all."""
    given = range(ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    return normalize_axis_tuple([check_integer("axis", i) for i in given], ndim, "axis")


class Axes:
    """Which axis of the logits holds the classes."""

    __slots__ = ("axis", "batch_shape", "classes", "shape")

    def __init__(self, name: str, shape: tuple[int, ...], axis: int) -> None:
        ndim = len(shape)
        if ndim == 0:
            raise ValueError(f"{name} must have a class axis, got a scalar")
        axis = check_integer("axis", axis)
        if not -ndim <= axis < ndim:
            raise ValueError(f"axis must be in [{-ndim}, {ndim}) for shape {shape}, got {axis}")
        self.shape = shape
        self.axis: int = axis % ndim
        self.classes: int = shape[axis]
        if self.classes == 0:
            raise ValueError(f"{name} must have at least one class, got shape {shape}")
        self.batch_shape = self._without_classes(shape)

    def _without_classes(self, per_axis: tuple[int, ...]) -> tuple[int, ...]:
        return per_axis[: self.axis] + per_axis[self.axis + 1 :]

    def is_per_row(self, shape: tuple[int, ...]) -> bool:
        """Whether this is the logits' shape without the class axis, or with it as size 1."""
        batch, axis = self.batch_shape, self.axis
        return shape == batch or shape == (*batch[:axis], 1, *batch[axis:])


class Layout(Axes):
    """Puts the class axis last and the batch axes in memory order, so rows are read in turn."""

    __slots__ = ("_order", "rows")

    def __init__(
        self, name: str, shape: tuple[int, ...], strides: tuple[int, ...], axis: int
    ) -> None:
        super().__init__(name, shape, axis)
        self.rows, strides = math.prod(self.batch_shape), self._without_classes(strides)
        order = sorted(range(len(strides)), key=lambda batch_axis: -abs(strides[batch_axis]))
        is_in_order = self.axis == len(strides) and order == sorted(order)
        self._order = None if is_in_order else order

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

    def per_row(self, column: Array) -> Array:
        """The inverse of `column`, as a view."""
        if self._order is None:
            return column.reshape(self.batch_shape)
        ordered = column.reshape([self.batch_shape[i] for i in self._order])
        return ordered.transpose(np.argsort(self._order))

    def position(self, row: int) -> tuple[int, ...]:
        """A row's index along the batch axes."""
        order = self._order or range(len(self.batch_shape))
        index = np.unravel_index(row, [self.batch_shape[i] for i in order])
        return tuple(int(i) for _, i in sorted(zip(order, index, strict=True)))


_known_layout = functools.lru_cache(Layout)


def layout_of(name: str, logits: Array, axis: int) -> Layout:
    make = _known_layout if type(axis) is int else Layout
    return make(name, logits.shape, logits.strides, axis)
