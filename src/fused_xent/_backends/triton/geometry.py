"""Describes tensors to the kernels, and cuts them into tiles."""

import dataclasses
import math
from typing import Final, NamedTuple, TypeAlias

import torch
from torch import Tensor

Arguments: TypeAlias = dict[str, object]

MATRICES: Final = "logits", "other", "out", "hessian"
NO_MATRICES: Final = {f"{name}_{stride}": 0 for name in MATRICES for stride in ("outer", "inner")}
# A program has at least this many threads.
THREADS: Final = 128
# Fewer classes are not worth moving in vectors, nor sharing between threads.
_FEW_CLASSES: Final = 64
KNOBS = dict(
    few=64,
    min_lanes=8,
    sweep_pieces=2,
    max_lanes=1024,
    read_lanes=128,
    per=None,
    few_lanes=1,
    threads=128,
    once_span=1,
)


class Outline(NamedTuple):
    """All that a launch depends on of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    address: int  # modulo the widest run of bytes that a thread takes at once

    def is_aligned_beside(self, lead: "Outline") -> bool:
        """A wider type has more than 16 bytes beside each of the lead's vectors."""
        size = 16 * max(1, self.dtype.itemsize // lead.dtype.itemsize)
        return self.strides[-1] == 1 and self.address % size == 0


def outline(tensor: Tensor | None) -> Outline | None:
    if tensor is None:
        return None
    return Outline(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 64)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """What a kernel is compiled for. tiles.py explains the first four."""

    steps: int
    rows: int
    lanes: int
    vector: int = 1
    is_ragged: bool = False  # whether a row may begin or end inside a vector
    loops: bool = False  # whether a program takes more than one piece
    reads_once: bool = True
    # How many elements of each matrix move at once.
    logits_vector: int = 1
    other_vector: int = 1
    out_vector: int = 1
    hessian_vector: int = 1

    @property
    def width(self) -> int:
        return self.steps * self.lanes * self.vector


class RowOffsets(NamedTuple):
    """The batch axes before the last, where there are several."""

    lengths: list[int]
    strides: list[int]

    def table(self, device: torch.device) -> Tensor:
        offsets = torch.zeros((), dtype=torch.int64, device=device)
        for length, stride in zip(*self, strict=True):
            offsets = offsets[..., None] + stride * torch.arange(length, device=device)
        return offsets


class Geometry(NamedTuple):
    tiling: Tiling
    groups: int  # of rows, each of which is a tile's height
    pieces: int
    arguments: Arguments


def power_of_2(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _batch_axes(matrices: list[Outline]) -> list[tuple[int, list[int]]]:
    """Each axis's length and its strides. Axes that follow each other in all matrices are one."""
    axes: list[tuple[int, list[int]]] = []
    for axis, length in enumerate(matrices[0].shape[:-1]):
        strides = [matrix.strides[axis] for matrix in matrices]
        if length > 1 and axes and axes[-1][1] == [length * stride for stride in strides]:
            axes[-1] = axes[-1][0] * length, strides
        elif length > 1:
            axes.append((length, strides))
    return axes or [(1, [0] * len(matrices))]


def describe(matrices: dict[str, Outline], per_thread: int, reads_once: bool) -> Geometry:
    """Tiles follow `out`, or else the logits. A thread holds up to `per_thread` classes."""
    K = KNOBS
    per_thread = K["per"] or per_thread
    lead_name = "out" if "out" in matrices else "logits"
    lead, axes = matrices[lead_name], _batch_axes(list(matrices.values()))
    lengths, classes = [length for length, _ in axes], lead.shape[-1]
    strides = {name: [each[i] for _, each in axes] for i, name in enumerate(matrices)}
    is_class_major = lead.strides[-1] > 1 and 0 < strides[lead_name][-1] < lead.strides[-1]
    is_row_a_thread = is_class_major or classes < K["few"]

    vector = 16 // lead.dtype.itemsize
    vector = vector if lead.is_aligned_beside(lead) and not is_row_a_thread else 1
    is_ragged = any(count % vector for count in (classes, *strides[lead_name]))
    reach = classes + (vector - 1 if is_ragged else 0)
    per_thread = max(per_thread, vector)
    if is_row_a_thread:
        lanes = 1 if is_class_major else K["few_lanes"]
    else:
        lanes = max(K["min_lanes"], min(power_of_2(reach) // per_thread, K["read_lanes"]))
        if not reads_once:
            # With more threads for a row, fewer rows are under way, and those stay in the cache.
            lanes = max(
                lanes, min(power_of_2(reach) // per_thread // K["sweep_pieces"], K["max_lanes"])
            )
    steps = max(1, min(per_thread, power_of_2(reach) // lanes) // vector)

    arguments: Arguments = {"inner": lengths[-1] if len(axes) > 1 else None, "classes": classes}
    vectors = {}
    for name, matrix in matrices.items():
        *outer, arguments[f"{name}_inner"] = strides[name]
        if outer:
            arguments[f"{name}_outer"] = RowOffsets(lengths[:-1], outer) if outer[1:] else outer[0]
        if matrix.strides[-1] != 1:
            arguments[f"{name}_step"] = matrix.strides[-1]
        # A matrix moves in vectors if its rows begin at the same place in one as the lead's do.
        shifts = (a - b for a, b in zip(strides[name], strides[lead_name], strict=True))
        if matrix.is_aligned_beside(lead) and not any(shift % vector for shift in shifts):
            vectors[f"{name}_vector"] = min(vector, 16 // matrix.dtype.itemsize)
    height = max(1, K["threads"] // lanes)
    tiling = Tiling(steps, height, lanes, vector, is_ragged, False, reads_once, **vectors)
    groups = math.ceil(math.prod(lead.shape[:-1]) / height)
    return Geometry(tiling, groups, math.ceil(reach / tiling.width), arguments)
