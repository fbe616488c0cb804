"""What a program reads at a time: a tile of some rows and one piece of their classes.

A tile has the axes (steps, rows, lanes, vector). Triton lays the threads along the lanes and the
rows, so each thread holds `steps` vectors of one row, and reduces those without the others.

A matrix is a pointer and three strides. Row r starts at (r // inner) * outer_stride +
(r % inner) * inner_stride; None stands for a single batch axis, and for a class step of 1.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fused_xent._backends.triton.arithmetic import INFINITY, nan_unless, narrow, widen

State = TypeVar("State")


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


class Stretch(NamedTuple):
    """The pieces from `first` to `end`. Rows begin at `first_element` of the followed matrix."""

    first_element: tensor
    classes: tensor
    first: tensor
    end: tensor


class Tile(NamedTuple):
    first: tensor  # the class at offset 0
    vector: tensor  # the number of each vector
    inside: tensor  # whether it holds classes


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
    """Return this program's rows, and which of their parts it takes. None stands for one part."""
    group, part = tl.program_id(0), tl.zeros([], tl.int32)
    if parts is not None:
        group, part = group // parts, group % parts
    return group.to(tl.int64) * TILING.rows + tl.arange(0, TILING.rows)[None, :, None, None], part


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
def _slots(TILING: constexpr) -> tensor:
    return tl.arange(0, TILING.steps)[:, None, None, None] * TILING.lanes + lanes(TILING)


@triton.jit
def _visit_edges(
    VISIT: constexpr,
    state: "State",
    context: "object",
    stretch: Stretch,
    head: tensor,
    TILING: constexpr,
    WORK: constexpr,
) -> State:
    """One small tile has the `head` classes before a row's whole vectors, and those after them."""
    if TILING.is_ragged:
        EDGES: constexpr = TILING.edges
        if stretch.first == 0:
            each = _slots(EDGES)
            at = tl.where(each < head, each, each + ((stretch.classes - head) & -TILING.vector))
            # Near the limit of 32 bits, a slot beyond the last class wraps around.
            tile = Tile(stretch.first_element * 0, at, (at >= 0) & (at < stretch.classes))
            state = VISIT(state, context, tile, EDGES, WORK)
    return state


@triton.jit
def sweep(
    VISIT: constexpr,
    state: "State",
    context: "object",
    stretch: Stretch,
    BACKWARDS: constexpr,
    TILING: constexpr,
    WORK: constexpr,
) -> State:
    """Replace the state by VISIT(state, context, tile, TILING, WORK) for each tile."""
    VECTOR: constexpr = TILING.vector
    head = (-stretch.first_element & (VECTOR - 1)).to(tl.int32) if TILING.is_ragged else 0
    vectors, slot, done = (stretch.classes - head) // VECTOR, _slots(TILING), stretch.first * 0
    if BACKWARDS:
        state = _visit_edges(VISIT, state, context, stretch, head, TILING, WORK)
    count = stretch.end - stretch.first if TILING.loops else 1  # The compiler removes a loop of 1.
    while done < count:
        piece = stretch.first + (count - 1 - done if BACKWARDS else done)
        before = piece.to(tl.int64) * slot.numel
        inside = slot < tl.minimum(vectors - before, slot.numel).to(tl.int32)
        state = VISIT(state, context, Tile(head + before * VECTOR, slot, inside), TILING, WORK)
        done += 1
    if not BACKWARDS:
        state = _visit_edges(VISIT, state, context, stretch, head, TILING, WORK)
    return state


@triton.jit
def holds(tile: Tile, wanted: tensor, TILING: constexpr) -> tensor:
    """Where a tile has each row's wanted class. It is compared in 32 bits if the tile allows."""
    offset = tile.vector * TILING.vector + tl.arange(0, TILING.vector)[None, None, None, :]
    MOST: constexpr = offset.dtype.get_int_max_value()
    return offset == tl.minimum(tl.maximum(wanted - tile.first, -1), MOST).to(offset.dtype)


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
    offset = _as_vectors(tile.vector, TILING, BY_ROWS) * TILING.vector
    within = tl.arange(0, TILING.vector)[None, :]
    if matrix.step is None:
        first = _as_vectors(matrix.start + tile.first, TILING, BY_ROWS) // VECTOR * VECTOR
        if TILING.vector == 1 and TILING.rows == 1:
            # The compiler of Triton 3.6 for AMD aborts if these are added to the pointer in turn.
            addresses = matrix.pointer + (first + offset)
        else:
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
    """What is not loaded is -inf."""
    POLICY: constexpr = "evict_first" if IS_LAST_USE and VECTOR > 1 and TILING.lanes >= 8 else ""
    at, mask = _addresses(matrix, tile, VECTOR, TILING), _as_vectors(wanted & tile.inside, TILING)
    values = tl.load(at, mask, -INFINITY, eviction_policy=POLICY)
    return widen(tl.reshape(values, TILING.steps, TILING.rows, TILING.lanes, TILING.vector), T)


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
    # The cache is better spent on logits that will be read again.
    POLICY: constexpr = "evict_first" if VECTOR > 1 and TILING.lanes >= 8 else ""
    tl.store(at, values, _as_vectors(wanted & tile.inside, TILING, BY_ROWS), eviction_policy=POLICY)


@triton.jit
def _each_thread(values: tensor, TILING: constexpr) -> tensor:
    values = tl.broadcast_to(values, 1, TILING.rows, TILING.lanes, 1)
    return tl.reshape(values, TILING.rows * TILING.lanes, 1)


@triton.jit
def store_rows(
    pointer: tensor, at: tensor, values: tensor, wanted: tensor, TILING: constexpr
) -> None:
    """Each row's first lane stores its value, so that none has to move between threads."""
    mask = _each_thread(wanted & (lanes(TILING) == 0), TILING)
    tl.store(pointer + _each_thread(at, TILING), _each_thread(values, TILING), mask)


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
