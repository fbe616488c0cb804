"""Describes tensors to the kernels, and cuts them into tiles."""

import dataclasses
import math
from typing import Any, Final, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

Arguments: TypeAlias = dict[str, object]
Stage: TypeAlias = Literal["measure", "write", "fused"]

MATRICES: Final[tuple[str, ...]] = "logits", "other", "out", "hessian"
NO_MATRICES: Final = {f"{name}_{stride}": 0 for name in MATRICES for stride in ("outer", "inner")}
# The fewest and the most threads of a program.
THREADS: Final = 128
MOST_THREADS: Final = 1024
# Fewer classes are not worth moving in vectors, nor sharing between threads.
_FEW_CLASSES: Final = 64


class Signature(NamedTuple):
    """All that a launch depends on of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    address: int  # modulo the widest run of bytes that a thread takes at once

    def is_aligned_beside(self, followed: "Signature") -> bool:
        """A wider type has more than 16 bytes beside each of the followed matrix's vectors."""
        size = 16 * max(1, self.dtype.itemsize // followed.dtype.itemsize)
        return self.strides[-1] == 1 and self.address % size == 0


def signature_of(tensor: Tensor | None) -> Signature | None:
    if tensor is None:
        return None
    return Signature(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 64)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """What a kernel is compiled for. tiles.py explains the first four."""

    steps: int
    rows: int
    lanes: int
    vector: int = 1
    is_ragged: bool = False  # whether a row may begin or end inside a vector
    loops: bool = False  # whether a program takes more than one piece
    # How many elements of each matrix move at once.
    logits_vector: int = 1
    other_vector: int = 1
    out_vector: int = 1
    hessian_vector: int = 1

    @property
    def edges(self) -> "Tiling":
        """For the classes before a row's first whole vector, and after its last."""
        return Tiling(max(1, 2 * self.vector // self.lanes), self.rows, self.lanes, loops=True)


class RowOffsets(NamedTuple):
    """The batch axes before the last, where there are several."""

    lengths: list[int]
    strides: list[int]

    def table(self, device: torch.device) -> Tensor:
        offsets = torch.zeros((), dtype=torch.int64, device=device)
        for length, stride in zip(*self, strict=True):
            offsets = offsets[..., None] + stride * torch.arange(length, device=device)
        return offsets


class Limits(NamedTuple):
    """What the registers allow for a kind of work."""

    held: int  # classes of one thread at a time
    lanes: int


class Geometry(NamedTuple):
    tiling: Tiling
    pieces: int
    arguments: Arguments


def power_of_2(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _batch_axes(matrices: list[Signature]) -> list[tuple[int, list[int]]]:
    """Each axis's length and its strides. Axes that follow each other in all matrices are one."""
    axes: list[tuple[int, list[int]]] = []
    for axis, length in enumerate(matrices[0].shape[:-1]):
        strides = [matrix.strides[axis] for matrix in matrices]
        if length > 1 and axes and axes[-1][1] == [length * stride for stride in strides]:
            axes[-1] = axes[-1][0] * length, strides
        elif length > 1:
            axes.append((length, strides))
    return axes or [(1, [0] * len(matrices))]


def _share_row(classes: int, itemsize: int, stage: Stage) -> tuple[int, int]:
    """How many threads share a row that lies along memory, and the classes that each would hold.

    Every thread of a row repeats its finish, so short rows get few.
    """
    if stage == "write":
        return min(max(power_of_2(classes - classes % 8) // 16, 8), THREADS), 16
    at_most = power_of_2(classes + 1) // 2
    if stage == "measure":
        return (THREADS, 16) if classes >= 8192 else (min(max(at_most // 64, 4), 32), 32)
    # With more threads for a row, fewer rows are under way, and those stay in the cache.
    for_cache = min(power_of_2(classes * itemsize) // 256, MOST_THREADS)
    return max(min(at_most // 32, 32), for_cache, 4), 32


def describe(matrices: dict[str, Signature], stage: Stage, limits: Limits) -> Geometry:
    """Tiles follow `out`, or else the logits."""
    followed_name = "out" if "out" in matrices else "logits"
    followed, axes = matrices[followed_name], _batch_axes(list(matrices.values()))
    lengths, classes = [length for length, _ in axes], followed.shape[-1]
    strides = {name: [each[i] for _, each in axes] for i, name in enumerate(matrices)}
    is_class_major = (
        followed.strides[-1] > 1 and 0 < strides[followed_name][-1] < followed.strides[-1]
    )
    itemsize, lanes, vector = followed.dtype.itemsize, 1, 1
    if classes >= _FEW_CLASSES and not is_class_major:
        lanes, held = _share_row(classes, itemsize, stage)
        vector = 16 // itemsize if followed.is_aligned_beside(followed) else 1
    elif stage == "write":
        held = 32 // itemsize if is_class_major else 16
    else:
        held = 8 if classes < _FEW_CLASSES else 32
    lanes = min(lanes, limits.lanes)
    steps = max(1, min(held, limits.held, power_of_2(classes) // lanes) // vector)
    is_ragged = any(count % vector for count in (classes, *strides[followed_name]))

    arguments: Arguments = {"inner": lengths[-1] if len(axes) > 1 else None, "classes": classes}
    vectors: dict[str, Any] = {}
    for name, matrix in matrices.items():
        *outer, arguments[f"{name}_inner"] = strides[name]
        if outer:
            arguments[f"{name}_outer"] = RowOffsets(lengths[:-1], outer) if outer[1:] else outer[0]
        if matrix.strides[-1] != 1:
            arguments[f"{name}_step"] = matrix.strides[-1]
        # A matrix moves in vectors if its rows and the followed ones begin alike within a vector.
        shifts = (a - b for a, b in zip(strides[name], strides[followed_name], strict=True))
        if matrix.is_aligned_beside(followed) and not any(shift % vector for shift in shifts):
            vectors[f"{name}_vector"] = min(vector, 16 // matrix.dtype.itemsize)
    pieces = math.ceil(classes // vector / (steps * lanes))
    # Each program that measures leaves two sums, so those of short rows take more rows.
    rows = max(1, THREADS * (2 if stage == "measure" and lanes <= 4 else 1) // lanes)
    tiling = Tiling(steps, rows, lanes, vector, is_ragged, **vectors)
    return Geometry(tiling, pieces, arguments | {"pieces": pieces})
