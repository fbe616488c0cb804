"""Classes spread over the ranks of a process group, in rank order."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fused_xent._backends.protocol import Shard
from fused_xent._inputs.axes import Axes
from fused_xent._inputs.targets import LabelError
from fused_xent.torch._call import Call, Targets
from fused_xent.torch._distributed.collectives import all_gather
from fused_xent.torch._labels import scan_on_host
from fused_xent.torch._tensors import needs_grad, on_host


class _Report(NamedTuple):
    """What each rank tells the others."""

    refused: int = False
    has_bad_label: int = False
    classes: int = 0
    rows: int = 0
    has_labels: int = False


def _exchange(report: _Report, group: dist.ProcessGroup, input: object) -> list[_Report]:
    local = torch.tensor(report, device=getattr(input, "device", None))
    return [_Report(*numbers) for numbers in all_gather(local, group).tolist()]


def _agree(report: _Report, group: dist.ProcessGroup, input: Tensor) -> list[_Report]:
    """Return every rank's report, or raise if any rank has raised."""
    reports = _exchange(report, group, input)
    for rank, other in enumerate(reports):
        if other.has_bad_label:
            raise LabelError(f"targets holds a label that is no class on rank {rank}")
        if other.refused:
            raise ValueError(f"rank {rank} refused its arguments; its error names the cause")
    return reports


def tell_other_ranks(error: Exception, group: dist.ProcessGroup | None, input: object) -> None:
    """Call this before raising, so that the other ranks raise too and none is left waiting."""
    if group is not None:
        _exchange(_Report(True, isinstance(error, LabelError)), group, input)


def with_shard(
    group: dist.ProcessGroup,
    input: Tensor,
    find_axes: Callable[[], Axes],
    targets: Targets,
    call: Call,
) -> Call:
    """Find this rank's classes, and check the targets against those of all ranks."""

    @contextlib.contextmanager
    def checking() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            tell_other_ranks(error, group, input)
            raise

    with checking():
        axes = find_axes()
        has_labels = Targets(targets.target).check_shapes(axes, axes.classes)
        if needs_grad(targets.weight):
            raise ValueError("with a process_group, weight must not require grad")
    report = _Report(classes=axes.classes, rows=math.prod(axes.batch_shape), has_labels=has_labels)
    reports = _agree(report, group, input)
    if any(other.rows != report.rows for other in reports):
        raise ValueError(
            f"all ranks must have the same rows, got {[r.rows for r in reports]} of them"
        )
    if any(other.has_labels != has_labels for other in reports):
        raise ValueError(
            "targets must be labels on all ranks or probabilities on all: give labels as integers"
        )
    classes = [other.classes for other in reports]
    call = call._replace(
        group=group, shard=Shard(sum(classes[: dist.get_rank(group)]), sum(classes))
    )
    with checking():
        targets.check_shapes(axes, sum(classes))
        if has_labels and on_host(targets.target):
            scan_on_host(axes.shape, Targets(targets.target), call)
    _agree(report, group, input)
    return call
