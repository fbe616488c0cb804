"""Multiclass objectives for XGBoost and LightGBM. Neither library is imported here."""

import dataclasses
from typing import Any, Final, Literal

import numpy as np

from fused_xent._api.loss import fused_softmax_xent
from fused_xent._backends.protocol import Array
from fused_xent._spec.cross_entropy import CrossEntropy

__all__ = ["lightgbm_objective", "xgboost_objective"]

# XGBoost's own floor. A z-loss can make the true second derivative negative.
_LEAST_HESSIAN: Final = 1e-16


@dataclasses.dataclass(frozen=True, eq=False)
class _Objective:
    library: Literal["xgboost", "lightgbm"]
    weight: Any
    label_smoothing: float
    z_loss: float

    def __post_init__(self) -> None:
        CrossEntropy(label_smoothing=self.label_smoothing, z_loss=self.z_loss)

    def __call__(self, first: Any, second: Any, sample_weight: Any = None) -> tuple[Array, Array]:
        """Takes (margins, data set) from `train`, or (labels, margins) from an estimator."""
        if hasattr(second, "get_label"):
            margins, labels, sample_weight = first, second.get_label(), second.get_weight()
        else:
            labels, margins = first, second
        if sample_weight is not None and len(sample_weight) == 0:
            sample_weight = None

        binary = margins.ndim == 1
        if binary:
            # One margin is the logit of class 1 against a fixed 0.
            margins = np.stack([np.zeros_like(margins), margins]).T
        classes = margins.shape[1]
        # The libraries enlarge the Hessian, because its diagonal alone would overshoot.
        boost = 1 if binary else 2 if self.library == "xgboost" else classes / max(classes - 1, 1)
        result = fused_softmax_xent(
            margins,
            labels,
            weight=self.weight,
            sample_weight=sample_weight,
            ignore_index=None,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            normalizer=1 / boost,
            grad_scale=1 / boost,
            extras=("hessian",),
        )
        if self.z_loss:
            np.maximum(result.hessian, _LEAST_HESSIAN, out=result.hessian)
        return (
            (result.grad[:, 1], result.hessian[:, 1]) if binary else (result.grad, result.hessian)
        )


def xgboost_objective(
    *, weight: Any = None, label_smoothing: float = 0.0, z_loss: float = 0.0
) -> _Objective:
    """Return an objective for `xgboost.train(obj=...)` or `XGBClassifier(objective=...)`.

    `weight` has an entry for each class.
    """
    return _Objective("xgboost", weight, label_smoothing, z_loss)


def lightgbm_objective(
    *, weight: Any = None, label_smoothing: float = 0.0, z_loss: float = 0.0
) -> _Objective:
    """Return an objective for LightGBM's `params["objective"]` or `LGBMClassifier(objective=...)`.

    `weight` has an entry for each class. With a custom objective, LightGBM predicts raw scores.
    """
    return _Objective("lightgbm", weight, label_smoothing, z_loss)
