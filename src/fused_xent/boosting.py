"""Objectives for XGBoost and LightGBM. Neither library is imported here."""

import dataclasses
from typing import Final, Literal, TypeAlias

import numpy as np

from fused_xent._api.loss import cross_entropy
from fused_xent._backends.protocol import Array
from fused_xent._host.batch import Batch
from fused_xent._inputs.arrays import as_logits
from fused_xent._inputs.outputs import empty_like
from fused_xent._inputs.targets import LabelError
from fused_xent._inputs.tensors import Data
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.reduction import Reduction

__all__ = ["lightgbm_log_loss", "lightgbm_objective", "xgboost_objective"]

_Library: TypeAlias = Literal["xgboost", "lightgbm"]

# Each is a field of the objective, a field of the loss and a parameter of the classifiers.
_OPTIONS: Final = ("label_smoothing", "z_loss", "focal_gamma")
# XGBoost's own floor. A z-loss can make the true second derivative negative.
_LEAST_HESSIAN: Final = 1e-16


def _read(first: Data, second: Data, sample_weight: Data) -> tuple[Array, Array, Data]:
    """Takes (margins, data set) from `train`, or (labels, margins) from an estimator."""
    if hasattr(second, "get_label"):
        margins, labels, sample_weight = first, second.get_label(), second.get_weight()
    else:
        labels, margins = first, second
    if sample_weight is not None and len(sample_weight) == 0:
        sample_weight = None
    labels = np.asarray(labels)
    if labels.size != len(margins):
        raise ValueError(
            f"y must have one label for each of the {len(margins)} rows, got shape {labels.shape}; "
            "for a multilabel y, use fused_xent.xgboost.XGBClassifier"
        )
    return margins, labels.ravel(), sample_weight


def _two_classes(margins: Array, labels: Array) -> tuple[Array, Array]:
    """The logits and targets for one margin a row."""
    # Each class gets half of the margin, so that a z-loss favours neither.
    logits = np.empty((len(margins), 2), np.result_type(margins, np.float32), order="F")
    np.negative(np.multiply(margins, 0.5, out=logits[:, 1]), out=logits[:, 0])
    if ((labels == 0) | (labels == 1)).all():
        return logits, labels
    valid = (labels >= 0) & (labels <= 1)
    if not valid.all():
        row = valid.argmin()
        raise LabelError(
            f"y[{row}] is {labels[row]}, but a binary label must be from 0 to 1; "
            "for more classes, set the library's num_class"
        )
    return logits, np.stack([1 - labels, labels]).T


@dataclasses.dataclass(frozen=True, eq=False)
class _Objective:
    library: _Library
    weight: Data = None
    # A pickle that lacks an option gets its default from the class.
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    focal_gamma: float = 0.0

    def __post_init__(self) -> None:
        self.loss()

    def loss(self) -> CrossEntropy:
        return CrossEntropy(**{name: getattr(self, name) for name in _OPTIONS})

    def __call__(
        self, first: Data, second: Data, sample_weight: Data = None
    ) -> tuple[Array, Array]:
        margins, labels, sample_weight = _read(first, second, sample_weight)
        binary = margins.ndim == 1
        if binary:
            margins, labels = _two_classes(margins, labels)
        classes = margins.shape[1]
        # The libraries enlarge the Hessian, because its diagonal alone would overshoot.
        boost = 1 if binary else 2 if self.library == "xgboost" else classes / max(classes - 1, 1)
        # The true focal Hessian can be negative. The kernel's is positive, and this makes it an
        # upper bound of the true one, so that steps do not overshoot.
        boost *= 1 + self.focal_gamma
        # A binary z-loss takes the mean of the two classes' derivatives.
        share = 0.5 if binary and self.z_loss else 1
        logits = as_logits("margins", margins)
        batch = Batch(logits, labels, self.weight, sample_weight, self.loss())
        grads, hessians = logits if binary else empty_like(logits), batch.add_extra("hessian")
        batch.evaluate(Reduction("mean", normalizer=1 / (boost * share)), grads, 1 / boost)
        grad, hessian = (grads[:, 1], hessians[:, 1]) if binary else (grads, hessians)
        if binary and self.z_loss:
            # This is the chain rule from the two halves. The last term is their mixed derivative's.
            grad -= grads[:, 0]
            hessian += hessians[:, 0]
            hessian -= (
                boost * self.z_loss / 2 * (1 if sample_weight is None else np.ravel(sample_weight))
            )
        if self.z_loss or self.focal_gamma:
            np.maximum(hessian, _LEAST_HESSIAN, out=hessian)
        return grad, hessian

    def smooth(self, prior: Array, classes: int) -> Array:
        """The mean of the smoothed targets, which is where boosting should start."""
        return (1 - self.label_smoothing) * prior + self.label_smoothing / classes


def _objective_of(classifier: Data, library: _Library) -> _Objective | None:
    """None if no option is set, for then the library's own objective is the same and is faster."""
    options = {name: getattr(classifier, name) for name in _OPTIONS}
    objective = _Objective(library, **options)
    return objective if any(options.values()) else None


def _wrong_objective(given: Data, allowed: tuple[str, ...]) -> ValueError:
    return ValueError(
        f"with {' or '.join(_OPTIONS)}, objective must be among {allowed}, got {given!r}"
    )


def xgboost_objective(
    *,
    weight: Data = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    focal_gamma: float = 0.0,
) -> _Objective:
    """Return an objective for `xgboost.train(obj=...)` or `XGBClassifier(objective=...)`.

        grad = p - y, hessian = 2 * p * (1 - p), where p is the softmax of K > 1 margins

    `weight` has an entry for each class.

    >>> import numpy as np
    >>> from fused_xent.boosting import xgboost_objective
    >>> grad, hessian = xgboost_objective()(np.array([1]), np.zeros((1, 4)))
    >>> grad.round(4).tolist(), hessian.round(4).tolist()
    ([[0.25, -0.75, 0.25, 0.25]], [[0.375, 0.375, 0.375, 0.375]])
    """
    return _Objective("xgboost", weight, label_smoothing, z_loss, focal_gamma)


def lightgbm_objective(
    *,
    weight: Data = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    focal_gamma: float = 0.0,
) -> _Objective:
    """Return an objective for LightGBM's `params["objective"]` or `LGBMClassifier(objective=...)`.

        grad = p - y, hessian = K / (K - 1) * p * (1 - p), where p is the softmax of K > 1 margins

    `weight` has an entry for each class. With a custom objective, LightGBM predicts raw scores.

    >>> import numpy as np
    >>> from fused_xent.boosting import lightgbm_objective
    >>> grad, hessian = lightgbm_objective()(np.array([1]), np.zeros((1, 4)))
    >>> grad.round(4).tolist(), hessian.round(4).tolist()
    ([[0.25, -0.75, 0.25, 0.25]], [[0.25, 0.25, 0.25, 0.25]])
    """
    return _Objective("lightgbm", weight, label_smoothing, z_loss, focal_gamma)


def lightgbm_log_loss(
    first: Data, second: Data, sample_weight: Data = None
) -> tuple[str, float, bool]:
    """The log loss of raw scores, for `feval=` or `eval_metric=` beside `lightgbm_objective`.

        loss = mean(-log_softmax(margins)[y])

    >>> import numpy as np
    >>> from fused_xent.boosting import lightgbm_log_loss
    >>> name, loss, is_higher_better = lightgbm_log_loss(np.array([1]), np.zeros((1, 4)))
    >>> print(name, f"{loss:.4f}")
    multi_logloss 1.3863
    """
    margins, labels, sample_weight = _read(first, second, sample_weight)
    name = "multi_logloss"
    if margins.ndim == 1:
        name = "binary_logloss"
        margins, labels = _two_classes(margins, labels)
    loss = cross_entropy(margins, labels, sample_weight=sample_weight, ignore_index=None)
    return name, float(loss), False
