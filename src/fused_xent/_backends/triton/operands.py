"""What the stages read of a call."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fused_xent._backends.triton import tiles
from fused_xent._backends.triton.arithmetic import Unit, number, softcap
from fused_xent._backends.triton.tiles import Matrix, Rows, Tile


class Options(NamedTuple):
    """The numbers of either loss."""

    temperature: Unit
    inverse_temperature: tensor
    cap: tensor
    half_cap: Unit
    keep: tensor  # 1 - label_smoothing
    share: tensor  # each class's share of the smoothing
    z_loss: tensor
    gamma_high: tensor
    gamma_low: tensor
    teacher_cap: tensor
    teacher_half_cap: Unit
    teacher_share: tensor
    student_share: tensor


class Operands(NamedTuple):
    options: Options
    rows: Rows
    logits: Matrix
    other: Matrix  # the probabilities, or the teacher's logits
    weight: tensor
    first_class: tensor  # of this shard


class Output(NamedTuple):
    """Where the gradient goes, and what multiplies it."""

    grad: Matrix
    hessian: Matrix
    counted: tensor
    scale: tensor  # of each row and its Hessian
    gradient_scale: tensor  # the same, times what applies to the gradient alone


@triton.jit
def read_logits(
    given: Operands,
    tile: Tile,
    wanted: tensor,
    IS_LAST_USE: constexpr,
    TILING: constexpr,
    WORK: constexpr,
) -> tuple[tensor, tensor]:
    """Return the capped logits, and their slopes."""
    T: constexpr = WORK.dtype
    z = tiles.load(given.logits, tile, wanted, TILING.logits_vector, T, IS_LAST_USE, TILING)
    slope = number(1, T)
    if WORK.has_softcap:
        z, slope = softcap(z, given.options.cap, given.options.half_cap)
    return z, slope


@triton.jit
def is_label(given: Operands, tile: Tile, TILING: constexpr) -> tensor:
    return tiles.holds(tile, given.rows.label - given.first_class, TILING)


@triton.jit
def target_mass(
    given: Operands,
    tile: Tile,
    wanted: tensor,
    IS_LAST_USE: constexpr,
    TILING: constexpr,
    T: constexpr,
) -> tensor:
    """Each class's mass before its weight. A label's own is added for each row."""
    mass = number(given.options.share, T)
    if given.other.pointer is not None:
        q = tiles.load(given.other, tile, wanted, TILING.other_vector, T, IS_LAST_USE, TILING)
        mass = tl.fma(q, number(given.options.keep, T), mass)
    return mass


@triton.jit
def class_weights(given: Operands, tile: Tile, TILING: constexpr, T: constexpr) -> tensor:
    column = Matrix(given.weight, given.first_class + given.rows.number * 0, None)
    return tiles.load(column, tile, given.rows.exists, 1, T, False, TILING)
