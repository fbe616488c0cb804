"""What a program reads: a tile of some rows and one piece of their classes, held in registers.

Per-row values keep two axes. Triton lays neighbouring threads along the last one, so for
class-major data the classes are on AXIS 0.

A matrix is a pointer and three strides. Row r starts at (r // inner) * outer_stride +
(r % inner) * inner_stride; None stands for a single batch axis, and for a class step of 1.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fused_xent._backends.triton.arithmetic import nan_unless, narrow, number, widen


def kernel(function: Callable[..., None]) -> triton.KernelInterface:
    """Triton would compile again whenever a count became 1 or a multiple of 16."""
    matrices = "logits", "teacher", "probabilities", "out", "hessian"
    names = [n for n in inspect.signature(function).parameters if n.islower() and n not in matrices]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)


class Tile(NamedTuple):
    first: tensor  # the class at offset 0, which is negative if a row starts inside a vector
    offset: tensor
    inside: tensor  # whether an offset is a class
    touched: tensor  # whether any of its vector is
    whole: tensor  # whether all of its vector is


@triton.jit
def find_rows(pieces: tensor, ROWS: constexpr, AXIS: constexpr) -> tuple[tensor, tensor]:
    """Return this program's rows, and its piece."""
    program = tl.program_id(0)
    row = (program // pieces).to(tl.int64) * ROWS + tl.expand_dims(tl.arange(0, ROWS), AXIS)
    return row, program % pieces


@triton.jit
def row_start(
    row: tensor, rows: tensor, inner: tensor, outer_stride: tensor, inner_stride: tensor
) -> tensor:
    """With more than two batch axes, `outer_stride` is a table of offsets."""
    if inner is None:
        start = row * inner_stride
    else:
        outer = row // inner
        start = (row - outer * inner) * inner_stride
        if outer_stride.dtype.is_ptr():
            start += tl.load(outer_stride + outer, row < rows, 0)
        else:
            start += outer * outer_stride
    return start


@triton.jit
def place(
    start: tensor,
    piece: tensor,
    classes: tensor,
    CLASSES: constexpr,
    AXIS: constexpr,
    VECTOR: constexpr,
    RAGGED: constexpr,
) -> Tile:
    """Pieces begin on a boundary of 16 bytes in the matrix whose rows begin at `start`."""
    first = piece.to(tl.int64) * CLASSES
    if RAGGED:
        first -= start & (VECTOR - 1)
    offset = tl.expand_dims(tl.arange(0, CLASSES), 1 - AXIS)
    end = tl.minimum(classes - first, CLASSES).to(tl.int32)
    # Triton loads a vector at once only if it can see that the mask is the same across it.
    vector = offset // VECTOR * VECTOR
    touched = vector < end
    inside, whole = touched, touched
    if RAGGED:
        begin = tl.maximum(-first, 0).to(tl.int32)
        inside = (offset >= begin) & (offset < end)
        whole = (vector >= begin) & (vector + VECTOR <= end)
    return Tile(first, offset, inside, touched, whole)


@triton.jit
def has_edge(piece: tensor, pieces: tensor, RAGGED: constexpr) -> tensor:
    """Whether a row may begin or end within this piece. The others need no mask."""
    return (piece == 0) | (piece >= pieces - 2) if RAGGED else piece == pieces - 1


@triton.jit
def _addresses(
    matrix: tensor, start: tensor, step: tensor, tile: Tile, VECTOR: constexpr
) -> tensor:
    if step is None:
        # This changes no value. It shows Triton that the vectors are aligned.
        addresses = matrix + (start + tile.first) // VECTOR * VECTOR + tile.offset
    else:
        addresses = matrix + start + (tile.first + tile.offset) * step
    return addresses


@triton.jit
def load(
    matrix: tensor,
    start: tensor,
    step: tensor,
    tile: Tile,
    wanted: tensor,
    VECTOR: constexpr,
    T: constexpr,
) -> tensor:
    """Rows that are not `wanted` are 0, and values outside the classes are undefined.

    A vector at a row's end takes in its neighbours. It is aligned, so they share its page.
    """
    mask = wanted & (tile.touched if VECTOR > 1 else tile.inside)
    return widen(tl.load(_addresses(matrix, start, step, tile, VECTOR), mask, 0.0), T)


@triton.jit
def store(
    matrix: tensor,
    start: tensor,
    step: tensor,
    tile: Tile,
    wanted: tensor,
    values: tensor,
    is_ragged: tensor,
    VECTOR: constexpr,
) -> None:
    addresses = _addresses(matrix, start, step, tile, VECTOR)
    values = narrow(values, matrix.dtype.element_ty)
    tl.store(addresses, values, wanted & (tile.whole if VECTOR > 1 else tile.inside))
    if VECTOR > 1:  # noqa: SIM102, because only the outer test is made at compile time
        if is_ragged:
            tl.store(addresses, values, wanted & tile.inside & ~tile.whole)


@triton.jit
def read_rows(
    row: tensor,
    rows: tensor,
    labels: tensor,
    sample_weight: tensor,
    ignore_index: tensor,
    all_classes: tensor,
) -> tuple[tensor, tensor]:
    """The label scan. Return each row's label, or -1, and its weight in float64.

    The weight is 0 if the row is ignored or beyond the end, and NaN if its label is no class.
    """
    counted = row < rows
    label, weight = tl.full(row.shape, -1, tl.int64), tl.full(row.shape, 1, tl.float64)
    if sample_weight is not None:
        weight = widen(tl.load(sample_weight + row, counted), tl.float64)
    if labels is not None:
        given = tl.load(labels + row, counted, 0)
        label = given.to(tl.int64)
        is_whole = label.to(given.dtype) == given
        if ignore_index is not None:
            counted &= ~(is_whole & (label == ignore_index))
        is_class = is_whole & (label >= 0) & (label < all_classes)
        label, weight = tl.where(is_class & counted, label, -1), nan_unless(is_class, weight)
    return label, tl.where(counted, weight, 0)


@triton.jit
def label_offset(label: tensor, first: tensor, CLASSES: constexpr) -> tensor:
    """Where a label lies in a tile that begins at class `first`, or -1."""
    offset = label - first
    return tl.where((offset >= 0) & (offset < CLASSES), offset, -1).to(tl.int32)


@triton.jit
def target_mass(probabilities: tensor, keep: tensor, share: tensor, T: constexpr) -> tensor:
    """Each class's mass before its weight. A label's own is added for each row."""
    mass = number(share, T)
    if probabilities is not None:
        mass = tl.fma(probabilities, number(keep, T), mass)
    return mass
