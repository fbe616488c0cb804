"""A call's options and operands, as values that pass through JAX's transforms."""

import dataclasses
from typing import Any, Final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from fused_xent._backends.protocol import LOSS_TYPES, DType
from fused_xent._spec import checks
from fused_xent._spec.cross_entropy import RANGES, CrossEntropy

IGNORED: Final = -100
_OFF: Final = {name: getattr(CrossEntropy(), name) for name in RANGES}
_STATIC: Final = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """Under `vmap`, the arrays may gain leading axes that broadcast against the rows."""

    known: CrossEntropy = dataclasses.field(metadata=_STATIC)
    traced: dict[str, Array] = dataclasses.field(default_factory=dict)
    weight: Array | None = None

    def options(self) -> dict[str, Any]:
        """Those that are turned on."""
        return self.known.turned_on() | self.traced

    def without_smoothing(self) -> "Loss":
        traced = {name: x for name, x in self.traced.items() if name != "label_smoothing"}
        return Loss(dataclasses.replace(self.known, label_smoothing=0.0), traced, self.weight)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """Targets without the class axis are int32 labels, which may be `IGNORED` or no class."""

    logits: Array
    targets: Array
    loss: Loss
    axis: int = dataclasses.field(metadata=_STATIC)  # It is negative, so vmap leaves it be.

    def has_labels(self) -> bool:
        return self.targets.ndim < self.logits.ndim


def loss_type(logits: Array) -> DType:
    return LOSS_TYPES[logits.dtype]


def is_sharded(x: Any, axis: int) -> bool:
    """Whether the type of `x` says so, as it does on a mesh with explicit axes."""
    return x.sharding.spec[x.ndim + axis] is not None


def gather_last(x: Array, index: Array, sharding: Any) -> Array:
    """`x[..., index]`, which on explicit mesh axes must be told the sharding of its result."""
    sharding = sharding if sharding.mesh.explicit_axes else None
    return x.at[..., index].get(mode="clip", out_sharding=sharding)


_checked = checks.cached(CrossEntropy)


def read_loss(weight: ArrayLike | None, **options: Any) -> Loss:
    traced = {name: x for name, x in options.items() if isinstance(x, jax.core.Tracer)}
    for name, x in traced.items():
        if x.ndim or jnp.iscomplexobj(x):
            raise ValueError(f"{name} must be a real scalar, got {x.dtype} of shape {x.shape}")
        options[name] = _OFF[name]
    known = _checked(None, *(_OFF | options).values())
    return Loss(known, traced, None if weight is None else jnp.asarray(weight))  # type: ignore[arg-type]


def for_logits(loss: Loss, dtype: DType, classes: int) -> tuple[Loss, Array | None]:
    """The loss with its arrays in `dtype`, and whether its traced options are in range.

    A compiled program cannot raise, so those that are not get values that the core accepts.
    """
    if (weight := loss.weight) is not None:
        if weight.shape != (classes,) or jnp.iscomplexobj(weight):
            raise ValueError(
                f"weight must be real and have shape ({classes},), "
                f"got {weight.dtype} of shape {weight.shape}"
            )
        weight = weight.astype(dtype)
    if not loss.traced:
        return Loss(loss.known, {}, weight), None
    traced, limits = {name: x.astype(dtype) for name, x in loss.traced.items()}, np.finfo(dtype)
    options, is_valid = loss.options() | traced, jnp.array(True)
    for name, x in traced.items():
        lowest, highest, _ = RANGES[name]
        lowest = lowest and max(lowest, float(limits.tiny))
        is_valid &= (x >= lowest) & (x <= min(highest, float(limits.max)))
    is_valid &= (options.get("focal_gamma", 0) == 0) | (options.get("label_smoothing", 0) == 0)
    safe = {
        name: jnp.where(is_valid, x, float(RANGES[name].lowest > 0)) for name, x in traced.items()
    }
    return Loss(loss.known, safe, weight), is_valid


def read_labels(labels: ArrayLike, ignore_index: int | None) -> tuple[Array, int | None]:
    """The labels as an array, and the index that is ignored among those."""
    ignore_index = _checked(ignore_index).ignore_index
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "iu":
        # JAX would drop the high bits.
        labels, ignore_index = standard_labels(np, labels, ignore_index), IGNORED
    return jnp.asarray(labels), ignore_index


def standard_labels(xp: Any, labels: Any, ignore_index: int | None) -> Any:
    """As int32, with IGNORED for the ignored ones, and no class for any that is too large."""
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, got {labels.dtype}")
    if ignore_index == IGNORED and labels.dtype == np.int32:
        return labels
    limits = np.iinfo(labels.dtype)
    is_class = (labels >= 0) & (labels <= np.array(min(limits.max, 2**31 - 1), labels.dtype))
    standard = xp.where(is_class, labels.astype(np.int32), -1)
    if ignore_index is None or not limits.min <= ignore_index <= limits.max:
        return standard
    return xp.where(labels == np.array(ignore_index, labels.dtype), IGNORED, standard)
