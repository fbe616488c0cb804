"""What a program reads at a time: a tile of some rows and one piece of their classes.

A tile has the axes (steps, rows, lanes, vector). Triton lays the threads along the lanes and the
rows, so each thread holds `steps` vectors of one row, and reduces those without the others.

A matrix is a pointer and three strides. Row r starts at (r // inner) * outer_stride +
(r % inner) * inner_stride; None stands for a single batch axis, and for a class step of 1.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fused_xent._backends.triton.arithmetic import INFINITY, nan_unless, narrow, widen


def kernel(function: Callable[..., None]) -> triton.KernelInterface:
    """Triton would compile again whenever a count became 1 or a multiple of 16."""
    matrices = "logits", "other", "out", "hessian"
    names = [n for n in inspect.signature(function).parameters if n.islower() and n not in matrices]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)


class Matrix(NamedTuple):
    """A program's rows of a matrix."""

    pointer: tensor
    start: tensor
    step: tensor


class Rows(NamedTuple):
    number: tensor
    exists: tensor
    label: tensor  # -1 if there is none
    weight: tensor  # float64: 0 if the row is ignored or beyond the end, and NaN for a bad label


class Tile(NamedTuple):
    first: tensor  # the class at offset 0, which is negative if a row starts inside a vector
    vector: tensor  # the offset at which each vector begins
    offset: tensor
    begin: tensor  # the offsets from here to `end` are classes
    end: tensor
    has_edge: tensor  # whether a row may begin or end here


@triton.jit
def lanes(TILING: constexpr) -> tensor:
    return tl.arange(0, TILING.lanes)[None, None, :, None]


@triton.jit
def own_zero(TILING: constexpr, dtype: constexpr) -> tensor:
    """A zero for each thread."""
    ROWS: constexpr = TILING.rows
    LANES: constexpr = TILING.lanes
    return tl.zeros([1, ROWS, LANES, 1], dtype)


@triton.jit
def own_sum(terms: tensor) -> tensor:
    """Each thread's sum of what it holds."""
    return tl.sum(tl.sum(terms, 3, keep_dims=True), 0, keep_dims=True)


@triton.jit
def own_max(values: tensor) -> tensor:
    return tl.max(tl.max(values, 3, keep_dims=True), 0, keep_dims=True)


@triton.jit
def row_sum(terms: tensor) -> tensor:
    """Each row's sum of a value of each of its threads."""
    return tl.sum(terms, 2, keep_dims=True)


@triton.jit
def row_max(values: tensor) -> tensor:
    return tl.max(values, 2, keep_dims=True)


@triton.jit
def find_rows(parts: tensor, TILING: constexpr) -> tuple[tensor, tensor]:
    """Return this program's rows, and which of their parts it takes."""
    program = tl.program_id(0)
    first = (program // parts).to(tl.int64) * TILING.rows
    return first + tl.arange(0, TILING.rows)[None, :, None, None], program % parts


@triton.jit
def find_pieces(
    part: tensor, span: tensor, pieces: tensor, TILING: constexpr
) -> tuple[tensor, ...]:
    """The first piece of a part, and the end. The compiler removes a loop that runs once."""
    if TILING.loops:
        first, end = part * span, tl.minimum(part * span + span, pieces)
    else:
        first, end = part, part + 1
    return first, end


@triton.jit
def row_start(
    row: tensor, rows: tensor, inner: tensor, outer_stride: tensor, inner_stride: tensor
) -> tensor:
    """With more than two batch axes, `outer_stride` is a table of offsets."""
    if inner is None:
        start = row * inner_stride
    else:
        outer = (row.to(rows.dtype) // inner).to(tl.int64)  # This is in 32 bits if the rows allow.
        start = (row - outer * inner) * inner_stride
        if outer_stride.dtype.is_ptr():
            start += tl.load(outer_stride + outer, row < rows, 0)
        else:
            start += outer * outer_stride
    return start


@triton.jit
def place(start: tensor, piece: tensor, classes: tensor, TILING: constexpr) -> Tile:
    """Pieces begin on a boundary of 16 bytes in the matrix whose rows begin at `start`."""
    first = piece.to(tl.int64) * TILING.width
    has_edge, begin = first + TILING.width > classes, 0
    if TILING.is_ragged:
        has_edge |= piece == 0
        first -= start & (TILING.vector - 1)
        begin = tl.maximum(-first, 0).to(tl.int32)
    steps = tl.arange(0, TILING.steps)[:, None, None, None]
    vector = (steps * TILING.lanes + lanes(TILING)) * TILING.vector
    offset = vector + tl.arange(0, TILING.vector)[None, None, None, :]
    end = tl.minimum(classes - first, TILING.width).to(tl.int32)
    return Tile(first, vector, offset, begin, end, has_edge)


@triton.jit
def inside(tile: Tile, TILING: constexpr) -> tensor:
    """Whether each offset is a class."""
    if TILING.is_ragged:
        is_class = (tile.offset >= tile.begin) & (tile.offset < tile.end)
    else:
        is_class = tl.broadcast(tile.vector < tile.end, tile.offset)[0]
    return is_class


@triton.jit
def _as_vectors(values: tensor, TILING: constexpr, BY_ROWS: constexpr = False) -> tensor:
    """With two axes, of all vectors and within one, Triton has no choice of layout."""
    COUNT: constexpr = TILING.steps * TILING.rows * TILING.lanes
    values = tl.broadcast_to(values, TILING.steps, TILING.rows, TILING.lanes, values.shape[3])
    values = tl.permute(values, 1, 0, 2, 3) if BY_ROWS else values
    return tl.reshape(values, COUNT, values.shape[3])


@triton.jit
def _addresses(
    matrix: Matrix, tile: Tile, VECTOR: constexpr, TILING: constexpr, BY_ROWS: constexpr = False
) -> tensor:
    # Dividing and multiplying changes no value. It shows Triton that the vectors are aligned.
    offset = _as_vectors(tile.vector // TILING.vector, TILING, BY_ROWS) * TILING.vector
    within = tl.arange(0, TILING.vector)[None, :]
    if matrix.step is None:
        first = _as_vectors(matrix.start + tile.first, TILING, BY_ROWS) // VECTOR * VECTOR
        addresses = matrix.pointer + first + offset + within
    else:
        first = _as_vectors(matrix.start + tile.first * matrix.step, TILING)
        addresses = matrix.pointer + first + (offset + within).to(tl.int64) * matrix.step
    return addresses


@triton.jit
def load(
    matrix: Matrix,
    tile: Tile,
    wanted: tensor,
    VECTOR: constexpr,
    T: constexpr,
    IS_LAST_USE: constexpr,
    TILING: constexpr,
) -> tensor:
    """What is not loaded is -inf.

    A vector at a row's end takes in its neighbours. It is aligned, so they share its page.
    """
    mask = wanted & (tile.vector < tile.end if VECTOR > 1 else inside(tile, TILING))
    POLICY: constexpr = "evict_first" if IS_LAST_USE and VECTOR > 1 else ""
    at = _addresses(matrix, tile, VECTOR, TILING)
    values = tl.load(at, _as_vectors(mask, TILING), -INFINITY, eviction_policy=POLICY)
    return widen(tl.reshape(values, TILING.steps, TILING.rows, TILING.lanes, TILING.vector), T)


@triton.jit
def without_neighbours(z: tensor, tile: Tile, TILING: constexpr) -> tensor:
    """Loaded logits, with -inf everywhere outside the classes."""
    if TILING.is_ragged:  # noqa: SIM102, because only the outer test is made at compile time
        if tile.has_edge:
            z = tl.where(inside(tile, TILING), z, -INFINITY)
    return z


@triton.jit
def store(
    matrix: Matrix,
    tile: Tile,
    wanted: tensor,
    values: tensor,
    VECTOR: constexpr,
    TILING: constexpr,
) -> None:
    # No cache gathers stores, so where a thread holds a row, the threads first trade their values.
    BY_ROWS: constexpr = TILING.lanes == 1 and matrix.step is None
    values = _as_vectors(narrow(values, matrix.pointer.dtype.element_ty), TILING, BY_ROWS)
    at = _addresses(matrix, tile, VECTOR, TILING, BY_ROWS)
    if VECTOR == 1:
        tl.store(at, values, _as_vectors(wanted & inside(tile, TILING), TILING, BY_ROWS))
    else:
        is_whole = (tile.vector >= tile.begin) & (tile.vector + TILING.vector <= tile.end)
        # The cache is better spent on logits that will be read again.
        tl.store(at, values, _as_vectors(wanted & is_whole, TILING), eviction_policy="evict_first")
        if TILING.is_ragged:  # noqa: SIM102, because only the outer test is made at compile time
            if tile.has_edge:
                tl.store(at, values, _as_vectors(wanted & inside(tile, TILING) & ~is_whole, TILING))


@triton.jit
def read_rows(
    row: tensor,
    rows: tensor,
    labels: tensor,
    sample_weight: tensor,
    ignore_index: tensor,
    all_classes: tensor,
) -> Rows:
    """The label scan."""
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
    return Rows(row, row < rows, label, tl.where(counted, weight, 0))


@triton.jit
def is_label(label: tensor, tile: Tile, TILING: constexpr) -> tensor:
    offset = label - tile.first
    return tile.offset == tl.where((offset >= 0) & (offset < TILING.width), offset, -1).to(tl.int32)
