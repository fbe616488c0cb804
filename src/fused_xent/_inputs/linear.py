"""Checks of the arguments of a linear form."""

from collections.abc import Sequence

from fused_xent._inputs.axes import Axes
from fused_xent._inputs.targets import Shaped
from fused_xent._spec.checks import check_integer


def check_linear_shapes(
    names: Sequence[str], x: Shaped, weight: Shaped, bias: Shaped | None, class_axis: int = 0
) -> Axes:
    """Return the axes of the logits. `names` are the caller's for the three arrays."""
    if not len(x.shape) or len(weight.shape) != 2 or x.shape[-1] != weight.shape[1 - class_axis]:
        wanted = "(features, classes)" if class_axis else "(classes, features)"
        raise ValueError(
            f"{names[0]} and {names[1]} must have shapes (..., features) and {wanted}, "
            f"got {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    classes = weight.shape[class_axis]
    if bias is not None and tuple(bias.shape) != (classes,):
        raise ValueError(f"{names[2]} must have shape ({classes},), got {tuple(bias.shape)}")
    return Axes(names[1], (*x.shape[:-1], classes), -1)


def check_chunk_size(given: int | None) -> int | None:
    size = None if given is None else check_integer("chunk_size", given)
    if size is not None and size < 1:
        raise ValueError(f"chunk_size must be at least 1, got {size}")
    return size
