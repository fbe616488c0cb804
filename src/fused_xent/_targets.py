"""Checks of the targets and the weights."""

from typing import Any, Final

import numpy as np

from fused_xent._arrays import as_real_array
from fused_xent._layout import Axes, Layout
from fused_xent._problem import FLOAT32, FLOAT64, INT32, INT64, LOSS_TYPES, Array, Options

_LABEL_TYPES: Final = frozenset({INT32, INT64, FLOAT32, FLOAT64})


class LabelError(ValueError, IndexError):
    """A label that is neither a class nor `ignore_index`."""


def label_error(targets: Any, row: int, layout: Layout, options: Options) -> LabelError:
    position = layout.position(row)
    value = as_real_array("targets", targets).reshape(layout.batch_shape)[position].item()
    ignored = "" if options.ignore_index is None else f" or ignore_index ({options.ignore_index})"
    return LabelError(
        f"targets{list(position) or ''} is {value!r}, "
        f"but a label must be a whole number in [0, {layout.classes}){ignored}"
    )


def holds_labels(shape: tuple[int, ...], is_integer: bool, layout: Axes) -> bool:
    """Whether targets of this shape are labels. If not, they are probabilities."""
    if shape == layout.shape:
        return layout.classes == 1 and is_integer
    if layout.is_per_row(shape):
        return True
    raise ValueError(
        f"targets must have shape {layout.batch_shape} (labels) or {layout.shape} "
        f"(probabilities) for class axis {layout.axis}, got {shape}"
    )


def label_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which backends read labels of this one."""
    if dtype in _LABEL_TYPES:
        return dtype
    return FLOAT64 if dtype.kind not in "iub" else INT32 if dtype.itemsize < 4 else INT64


def probability_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype in LOSS_TYPES else FLOAT32 if dtype.itemsize < 4 else FLOAT64


def match_ignore_index(dtype: np.dtype[Any], options: Options) -> Options:
    """The options with `ignore_index` as it compares with such labels, once they are converted."""
    ignored = options.ignore_index
    if ignored is None or (dtype.kind != "u" and -(2**63) <= ignored < 2**63):
        return options
    # The upper half of uint64 wraps to negative labels, so its `ignore_index` wraps too.
    reachable = dtype.kind == "u" and 0 <= ignored < 2**64
    return options._replace(ignore_index=(ignored + 2**63) % 2**64 - 2**63 if reachable else None)


def as_labels(targets: Array, layout: Layout) -> Array:
    labels = layout.column(targets)
    return labels if labels.dtype in _LABEL_TYPES else labels.astype(label_type(labels.dtype))


def as_probabilities(targets: Array, layout: Layout) -> Array:
    return layout.matrix(targets.astype(probability_type(targets.dtype), copy=False))


def check_weight_shape(shape: tuple[int, ...], classes: int) -> None:
    if shape != (classes,):
        raise ValueError(f"weight must have shape ({classes},), one per class, got {shape}")


def check_sample_weight_shape(shape: tuple[int, ...], layout: Axes) -> None:
    if not layout.is_per_row(shape):
        raise ValueError(
            f"sample_weight must have shape {layout.batch_shape}, one per row, got {shape}"
        )


def as_weight(value: Any, layout: Layout) -> Array:
    weight = as_real_array("weight", value)
    check_weight_shape(weight.shape, layout.classes)
    return np.ascontiguousarray(weight, FLOAT64)


def as_sample_weight(value: Any, layout: Layout) -> Array:
    weight = as_real_array("sample_weight", value)
    check_sample_weight_shape(weight.shape, layout)
    column = layout.column(weight)
    return column if column.dtype == FLOAT32 else column.astype(FLOAT64, copy=False)
