"""Launches the divergence from a teacher."""

import dataclasses
import functools
from typing import Final

import torch
import triton.language as tl
from torch import Tensor

from fused_xent._backends.triton import divergence_sweeps
from fused_xent._backends.triton.geometry import NO_MATRICES, Outline, describe, outline
from fused_xent._backends.triton.launch import Launch, unit_arguments
from fused_xent._spec.divergence import Divergence

# The last sweep needs this many numbers of each row.
_KEPT: Final = 11


@dataclasses.dataclass(frozen=True)
class _Work:
    """What the kernel is compiled for, beside its tiles."""

    dtype: tl.dtype
    is_quick: bool
    has_softcap: bool
    has_teacher_softcap: bool
    form: str


def _is_narrow(loss: Divergence, *types: torch.dtype) -> bool:
    return loss.suits_float32() and torch.float64 not in types


@functools.lru_cache(maxsize=256)
def _find_launch(
    device: torch.device, loss: Divergence, names: tuple[str, ...], *outlines: Outline | None
) -> Launch:
    given = {k: v for k, v in zip(names, outlines, strict=True) if v is not None}
    logits, teacher = given["logits"], given["other"]
    is_narrow, (teacher_share, student_share) = (
        _is_narrow(loss, logits.dtype, teacher.dtype),
        loss.shares,
    )
    matrices, sweeps = (
        {k: given[k] for k in ("logits", "other", "out") if k in given},
        "row_loss" in given,
    )
    tiling, groups, pieces, arguments = describe(matrices, 8 if is_narrow else 4, not sweeps)
    parts = 1 if sweeps else pieces
    arguments = {
        **NO_MATRICES,
        **arguments,
        **unit_arguments(loss.temperature),
        **unit_arguments((loss.softcap or 1) / 2, "cap_"),
        **unit_arguments((loss.teacher_softcap or 1) / 2, "teacher_cap_"),
        "rows": given["row_scale"].shape.numel(),
        "pieces": pieces,
        "parts": parts,
        "cap": loss.softcap or 1.0,
        "teacher_cap": loss.teacher_softcap or 1.0,
        "inverse_temperature": 1 / loss.temperature,
        "teacher_share": teacher_share,
        "student_share": student_share,
        "TILING": dataclasses.replace(tiling, loops=sweeps),
        "WORK": _Work(
            dtype=tl.float32 if is_narrow else tl.float64,
            is_quick=is_narrow and logits.dtype.itemsize == teacher.dtype.itemsize == 2,
            has_softcap=loss.softcap is not None,
            has_teacher_softcap=loss.teacher_softcap is not None,
            form="forward" if not teacher_share else "reverse" if not student_share else "mixed",
        ),
    }
    return Launch(
        divergence_sweeps.divergence, groups * parts, tiling.rows * tiling.lanes, arguments
    )


def room_for_rows(logits: Tensor, teacher: Tensor, loss: Divergence) -> Tensor:
    dtype = torch.float32 if _is_narrow(loss, logits.dtype, teacher.dtype) else torch.float64
    return logits.new_empty(_KEPT, *logits.shape[:-1], dtype=dtype)


def diverge(loss: Divergence, scale: float, **tensors: Tensor | None) -> None:
    """The tensors are the kernel's. `out` gets the gradient of the scaled losses, times `scale`."""
    logits = tensors["logits"]
    assert logits is not None
    launch = _find_launch(logits.device, loss, tuple(tensors), *map(outline, tensors.values()))
    with torch.cuda.device_of(logits):
        launch(gradient_scale=scale / loss.temperature, **tensors)
