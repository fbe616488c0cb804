"""The one way from a caller's arrays to a CPU backend. Every adapter comes through here."""

import numpy as np

from fused_xent._backends import get_backend
from fused_xent._backends.protocol import (
    FLOAT32,
    FLOAT64,
    INT64,
    LOSS_TYPES,
    STATISTICS,
    Array,
    BadRowError,
    Problem,
    Shard,
)
from fused_xent._inputs import targets as checks
from fused_xent._inputs.arrays import as_real_array
from fused_xent._inputs.axes import layout_of
from fused_xent._inputs.outputs import empty_like
from fused_xent._inputs.tensors import Data
from fused_xent._runtime import threads
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.reduction import Reduction


class Batch(Problem):
    """The problem of logits that have passed `as_logits`. Targets and weights are checked here."""

    targets_name = "targets"  # in the error for a bad label

    def __init__(
        self,
        logits: Array,
        targets: Data,
        weight: Data,
        sample_weight: Data,
        loss: CrossEntropy,
        axis: int = -1,
        backend: str | None = None,
        shard: Shard | None = None,
    ) -> None:
        self._backend, self._given_logits = get_backend(backend), logits
        self.layout = layout = layout_of("logits", logits, axis)
        self.logits, self.loss = layout.matrix(logits), loss
        self.threads, self.shard = threads.count, shard
        self.targets = y = as_real_array("targets", targets)
        dtype, shape = y.dtype, y.shape
        if shape == layout.batch_shape or checks.holds_labels(shape, dtype.kind in "iub", layout):
            self.labels = layout.column(
                y if dtype is INT64 else y.astype(checks.label_type(dtype), copy=False)
            )
            self.ignore_index = checks.as_int64_label(loss.ignore_index, dtype.kind == "u")
        else:
            loss.check_probability_targets()
            self.probabilities = layout.matrix(y.astype(checks.probability_type(dtype), copy=False))
        if weight is not None or sample_weight is not None:
            self._read_weights(weight, sample_weight)

    @property
    def _all_classes(self) -> int:
        return self.layout.classes if self.shard is None else self.shard.all_classes

    def _read_weights(self, weight: Data, sample_weight: Data) -> None:
        by_class = None if weight is None else as_real_array("weight", weight)
        by_row = None if sample_weight is None else as_real_array("sample_weight", sample_weight)
        checks.check_weight_shapes(by_class, by_row, self.layout, self._all_classes)
        if by_class is not None:
            self.weight = np.ascontiguousarray(by_class, FLOAT64)
        if by_row is not None:
            dtype = FLOAT32 if by_row.dtype == FLOAT32 else FLOAT64
            self.sample_weight = self.layout.column(by_row).astype(dtype, copy=False)

    def _label_error(self, bad: BadRowError) -> checks.LabelError:
        position = self.layout.position(bad.args[0])
        label = self.targets.reshape(self.layout.batch_shape)[position].item()
        ignored = self.loss.ignore_index
        return checks.LabelError(
            f"{self.targets_name}{list(position) or ''} is {label!r}, but a label must be a whole "
            f"number in [0, {self._all_classes})"
            + ("" if ignored is None else f" or ignore_index ({ignored})")
        )

    def add_extra(self, name: str) -> Array:
        """Return the array that `evaluate` will fill with this extra, with the caller's axes."""
        if name == "hessian":
            hessian = empty_like(self._given_logits)
            self.hessian = self.layout.matrix(hessian)
            return hessian
        dtype = INT64 if name == "prediction" else LOSS_TYPES[self.logits.dtype]
        setattr(self, name, column := np.empty(self.layout.rows, dtype))
        return self.layout.per_row(column)

    def scan(self) -> tuple[Array, float]:
        """Return a column of row weights, 0 where a row is ignored, and the mean's denominator."""
        row_weights = np.empty(self.layout.rows)
        try:
            return row_weights, self._backend.scan(self, row_weights)
        except BadRowError as bad:
            raise self._label_error(bad) from None

    def measure(self) -> Array:
        """Return a column of statistics. The labels must have passed a scan."""
        statistics = np.empty(self.layout.rows, STATISTICS)
        self._backend.measure(self, statistics)
        return statistics

    def evaluate(self, reduction: Reduction, grad: Array | None = None, scale: float = 1.0) -> Data:
        """Return the loss, and fill `grad` with `scale` times its gradient."""
        layout, loss_type = self.layout, LOSS_TYPES[self.logits.dtype]
        self.divisor = reduction.divisor
        if grad is not None:
            self.out, self.grad_scale = layout.matrix(grad), scale
        if reduction.per_row:
            self.row_loss = np.empty(layout.rows, loss_type)
        try:
            loss = self._backend.evaluate(self)
        except BadRowError as bad:
            raise self._label_error(bad) from None
        return loss_type.type(loss) if self.row_loss is None else layout.per_row(self.row_loss)[()]


def without_logits(shape: tuple[int, ...]) -> Array:
    """Stands in for logits of this shape in a Batch that is only scanned."""
    return np.broadcast_to(np.float32(0), shape)
