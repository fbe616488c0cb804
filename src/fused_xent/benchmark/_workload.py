"""Seeded inputs, and the error of a result on them."""

import dataclasses
import functools
import math
from typing import Any, Final, NamedTuple

import ml_dtypes
import numpy as np

from fused_xent import fused_softmax_xent, softmax
from fused_xent._backends.protocol import LOSS_TYPES, Array, DType
from fused_xent._spec.cross_entropy import CrossEntropy

IGNORED: Final = -100
# The rows repeat after about this many logits, so that the slow reference can vouch for every row.
_DISTINCT_LOGITS: Final = 1 << 20


class Errors(NamedTuple):
    """Relative errors. Those of the gradient leave out its one rounding to a half type."""

    loss: float
    worst_row: float
    all_rows: float


@dataclasses.dataclass(frozen=True)
class Workload:
    """Normal logits and uniform labels, under a mean."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    loss: CrossEntropy = dataclasses.field(default_factory=CrossEntropy)
    has_weight: bool = False
    has_probabilities: bool = False
    ignored: float = 0.0  # the share of the rows
    deviation: float = 3.0
    axis: int = -1
    order: str = "C"

    @property
    def classes(self) -> int:
        return self.shape[self.axis]

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.classes

    @property
    def type(self) -> DType:
        return np.dtype(self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.type.itemsize

    def options(self) -> dict[str, Any]:
        """The keywords of the array call that are turned on, but for `axis`."""
        weight = np.linspace(0.5, 2, self.classes, dtype=LOSS_TYPES[self.type])
        return self.loss.turned_on() | ({"weight": weight} if self.has_weight else {})

    def arrays(self) -> tuple[Array, Array]:
        """New logits and targets."""
        batch_shape = tuple(np.delete(self.shape, self.axis))

        def repeated(rows: Array) -> Array:
            array = rows[np.arange(self.rows) % len(rows)].reshape(batch_shape + rows.shape[1:])
            array = np.moveaxis(array, -1, self.axis) if rows.ndim > 1 else array
            return np.asarray(array, order=self.order if rows.ndim > 1 else "C")  # type: ignore[call-overload,no-any-return]

        logits, targets = _distinct_rows(self)
        return repeated(logits), repeated(targets)

    def bound(self) -> float:
        """What docs/mathematics.md promises for both errors."""
        # The focal factor multiplies the error of 1 - p by gamma.
        bound = (1e-13 if self.type.itemsize == 8 else 1e-5) * max(1, self.loss.focal_gamma / 50)
        if self.loss.softcap is None:
            return bound
        largest = min(self.loss.softcap, 6 * self.deviation) / self.loss.temperature
        return bound + 8 * float(np.finfo(LOSS_TYPES[self.type]).eps) * largest

    @np.errstate(all="ignore")
    def errors(self, loss: Any, grad: Any) -> Errors:
        """A gradient of None has no error. NaN counts as an infinite one."""
        exact_loss, exact = _reference(self)
        # Terms below the smallest normal number may be flushed.
        limits, temperature = np.finfo(LOSS_TYPES[self.type]), self.loss.temperature
        floor = self.classes * float(limits.tiny) / min(temperature, 1) / self.bound()
        loss, exact_loss = (_saturated(float(x), limits.dtype) for x in (loss, exact_loss))
        found = [abs(loss - exact_loss) / (abs(exact_loss) + floor), 0.0, 0.0]
        if grad is not None:
            exact = _saturated(exact, self.type)
            sizes, distances = _norms(exact), self._distances(np.asarray(grad), exact)
            # Where terms can cancel, the bound is relative to their size.
            cancels = self.has_probabilities or self.loss.label_smoothing or self.loss.z_loss
            terms = 1 / self.rows / temperature / math.sqrt(self.classes)
            sizes += floor + (max(terms, sizes.mean()) if cancels else 0)
            found[1:] = (distances / sizes).max(), float(_norms(distances) / _norms(sizes))
        return Errors(*(math.inf if math.isnan(x) else float(x) for x in found))

    def _distances(self, grad: Array, exact: Array) -> Array:
        """For each distinct row, the largest distance among its repeats."""
        rows = np.moveaxis(grad, self.axis, -1).reshape(self.rows, self.classes)
        slack = np.zeros_like(exact)
        if self.type.itemsize == 2:
            limits = ml_dtypes.finfo(self.type)
            slack = np.maximum(abs(exact) * float(limits.eps), float(limits.smallest_subnormal)) / 2
        distances, first = np.zeros(len(exact)), rows[: len(exact)].tobytes()
        for start in range(0, self.rows, len(exact)):
            block = rows[start : start + len(exact)]
            if not start or block.tobytes() != first:
                part = slice(len(block))
                excess = (
                    abs(_saturated(block.astype(np.float64), self.type) - exact[part]) - slack[part]
                )
                distances[part] = np.maximum(distances[part], _norms(np.maximum(excess, 0)))
        return distances


def _saturated(x: Any, dtype: DType) -> Any:
    """An infinity is the right rounding of what lies beyond a type's range."""
    return np.clip(x, -float(ml_dtypes.finfo(dtype).max), float(ml_dtypes.finfo(dtype).max))


def _norms(x: Array) -> Array:
    """Along the last axis, without underflow in the squares."""
    size = np.maximum(abs(x).max(-1, keepdims=True), np.finfo(float).tiny)
    return np.linalg.norm(x / size, axis=-1) * size[..., 0]  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1)
def _distinct_rows(work: Workload) -> tuple[Array, Array]:
    # An odd period does not line up with any kernel's blocks.
    shape = min(work.rows, max(3, _DISTINCT_LOGITS // work.classes) | 1), work.classes
    rng = np.random.default_rng(0)
    logits = (work.deviation * rng.standard_normal(shape)).astype(work.type)
    if work.has_probabilities:
        return logits, softmax(rng.standard_normal(shape), backend="numpy").astype(work.type)
    labels = rng.integers(work.classes, size=shape[0])
    return logits, np.where(
        rng.permutation(shape[0]) < int(work.ignored * shape[0]), IGNORED, labels
    )


@functools.lru_cache(maxsize=1)
def _reference(work: Workload) -> tuple[float, Array]:
    """The mean loss, and the gradient of each distinct row."""
    logits, targets = _distinct_rows(work)
    repeats = np.bincount(np.arange(work.rows) % len(logits))
    loss, grad = fused_softmax_xent(
        logits.astype(np.float64), targets, sample_weight=repeats, backend="numpy", **work.options()
    )
    return float(loss), grad / repeats[:, None]
