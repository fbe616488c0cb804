"""Describes tensors to the kernels, and cuts them into tiles."""

import math
from typing import Final, TypeAlias

import torch
from torch import Tensor

Arguments: TypeAlias = dict[str, object]

# A program has this many threads, which is Triton's default on NVIDIA.
_THREADS: Final = 128
# Fewer classes are not worth moving in vectors, nor reducing across threads.
_FEW_CLASSES: Final = 64


def power_of_2(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _batch_axes(matrices: list[Tensor]) -> list[tuple[int, list[int]]]:
    """Each axis's length and its strides. Axes that follow each other in all matrices are one."""
    axes: list[tuple[int, list[int]]] = []
    for axis, length in enumerate(matrices[0].shape[:-1]):
        strides = [matrix.stride(axis) for matrix in matrices]
        if length > 1 and axes and axes[-1][1] == [length * stride for stride in strides]:
            axes[-1] = axes[-1][0] * length, strides
        elif length > 1:
            axes.append((length, strides))
    return axes or [(1, [0] * len(matrices))]


def _outer_stride(lengths: list[int], strides: list[int], device: torch.device) -> object:
    if len(lengths) < 2:
        return strides[0] if strides else None
    offsets = torch.zeros((), dtype=torch.int64, device=device)
    for length, stride in zip(lengths, strides, strict=True):
        offsets = offsets[..., None] + stride * torch.arange(length, device=device)
    return offsets


def describe(per_thread: int, reduces: bool, **named: Tensor | None) -> tuple[int, Arguments]:
    """Return the number of programs, and their arguments. Tiles follow the first matrix."""
    matrices = {name: matrix for name, matrix in named.items() if matrix is not None}
    lead, axes = next(iter(matrices.values())), _batch_axes(list(matrices.values()))
    lengths, classes = [length for length, _ in axes], lead.shape[-1]
    lead_strides = [strides[0] for _, strides in axes]
    is_class_major = lead.stride(-1) > 1 and 0 < lead_strides[-1] < lead.stride(-1)
    is_across_rows = is_class_major or (reduces and classes < _FEW_CLASSES)

    def is_aligned(matrix: Tensor) -> bool:
        """A wider type has more than 16 bytes beside each of the lead's vectors."""
        size = 16 * max(1, matrix.itemsize // lead.itemsize)
        return matrix.stride(-1) == 1 and matrix.data_ptr() % size == 0

    vector = 16 // lead.itemsize if is_aligned(lead) and classes >= _FEW_CLASSES else 1
    is_ragged = any(count % vector for count in (classes, *lead_strides))
    reach = classes + (vector - 1 if is_ragged else 0)
    size = _THREADS * per_thread
    if is_across_rows:
        # A thread has whole pieces, unless their statistics would be a large part of the logits.
        width = min(power_of_2(classes), per_thread * (4 if classes > 1024 else 1))
        height = min(size // width, 2 * _THREADS)
    else:
        width = min(power_of_2(reach), size)
        # With narrow rows a thread holds many of them and their addresses, so it gets fewer logits.
        height = max(1, (size if width >= _THREADS else size // 4) // width)
    pieces = math.ceil(reach / width)
    arguments: Arguments = {
        "inner": lengths[-1] if len(axes) > 1 else None,
        "classes": classes,
        "pieces": pieces,
        "ROWS": height,
        "CLASSES": width,
        "AXIS": 0 if is_across_rows else 1,
        "VECTOR": vector,
        "RAGGED": is_ragged,
    }
    for name in named:
        arguments |= dict.fromkeys([name, f"{name}_outer", f"{name}_inner", f"{name}_step"])
        arguments[f"{name.upper()}_VECTOR"] = 1
    for index, (name, matrix) in enumerate(matrices.items()):
        own = [strides[index] for _, strides in axes]
        arguments[name], arguments[f"{name}_inner"] = matrix, own[-1]
        arguments[f"{name}_outer"] = _outer_stride(lengths[:-1], own[:-1], matrix.device)
        # If Triton saw that classes adjoin, it would lay the threads along them.
        if is_across_rows or matrix.stride(-1) != 1:
            arguments[f"{name}_step"] = matrix.stride(-1)
        # A matrix moves in vectors if its rows begin at the same place in one as the lead's do.
        is_in_step = not any((a - b) % vector for a, b in zip(own, lead_strides, strict=True))
        if is_aligned(matrix) and is_in_step:
            arguments[f"{name.upper()}_VECTOR"] = min(vector, 16 // matrix.itemsize)
    return math.ceil(math.prod(lengths) / height) * pieces, arguments
