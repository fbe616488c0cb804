"""What the stages of the cross-entropy read of a call."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fused_xent._backends.triton import tiles
from fused_xent._backends.triton.arithmetic import Unit, number
from fused_xent._backends.triton.tiles import Matrix, Rows, Tile


class Options(NamedTuple):
    """The numbers of the loss."""

    temperature: Unit
    inverse_temperature: tensor
    cap: tensor
    half_cap: Unit
    keep: tensor  # 1 - label_smoothing
    share: tensor  # each class's share of the smoothing
    z_loss: tensor
    gamma_high: tensor
    gamma_low: tensor


class Operands(NamedTuple):
    rows: Rows
    logits: Matrix
    probabilities: Matrix
    weight: tensor
    classes: tensor
    first_class: tensor  # of this shard
    lead: tensor  # where the rows begin in the matrix that the tiles follow


@triton.jit
def is_label(given: Operands, tile: Tile, TILING: constexpr) -> tensor:
    offset = given.rows.label - given.first_class - tile.first
    return tile.offset == tl.where((offset >= 0) & (offset < TILING.width), offset, -1).to(tl.int32)


@triton.jit
def target_mass(
    given: Operands,
    options: Options,
    tile: Tile,
    wanted: tensor,
    TILING: constexpr,
    T: constexpr,
    IS_LAST_USE: constexpr,
) -> tensor:
    """Each class's mass before its weight. A label's own is added for each row."""
    mass = number(options.share, T)
    if given.probabilities.pointer is not None:
        q = tiles.load(
            given.probabilities, tile, wanted, TILING.other_vector, T, IS_LAST_USE, TILING
        )
        mass = tl.fma(q, number(options.keep, T), mass)
    return mass


@triton.jit
def class_weights(given: Operands, tile: Tile, T: constexpr, TILING: constexpr) -> tensor:
    column = Matrix(given.weight, given.first_class + given.rows.number * 0, None)
    return tiles.load(column, tile, given.rows.exists, 1, T, False, TILING)
