"""XGBoost's classifier, with label smoothing, a z-loss and the focal loss."""

import functools
import json
from typing import Any, Final, Self

import numpy as np
import xgboost

from fused_xent._backends.protocol import Array
from fused_xent.boosting import _OPTIONS, _Objective, _objective_of, _wrong_objective

__all__ = ["XGBClassifier"]

_LOG_LOSSES: Final = ("binary:logistic", "reg:logistic", "multi:softprob", "multi:softmax")
# XGBoost adds this to a class prior before it takes the logarithm.
_PRIOR_OFFSET: Final = 1e-6


class _Training(xgboost.callback.TrainingCallback):
    """Supplies the gradients of one fit.

    The booster keeps its built-in objective, which serves its metrics, predictions and saved files.
    """

    def __init__(self, objective: _Objective, continued: bool) -> None:
        self.objective, self.continued = objective, continued

    def before_training(self, model: Any) -> Any:
        config = json.loads(model.save_config())["learner"]
        objective, shape = config["objective"], config["learner_model_param"]
        if objective["name"] not in _LOG_LOSSES:
            raise _wrong_objective(objective["name"], _LOG_LOSSES)
        self.softmax = objective["name"].startswith("multi:")
        self.classes = int(shape["num_class"])
        self.positive_weight = float(objective.get("reg_loss_param", {}).get("scale_pos_weight", 1))
        self.needs_start = shape["boost_from_average"] == "1" and not self.continued
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        # This lasts for one call, so that a checkpoint holds nothing of ours.
        model.update = functools.partial(self.update, model)
        return False

    def update(self, model: Any, data: xgboost.DMatrix, iteration: int, fobj: Any) -> None:
        del model.update
        if fobj is not None:
            raise _wrong_objective("a function", _LOG_LOSSES)
        if self.needs_start:
            model.set_param("base_score", self.start(data).tolist())
            self.needs_start = False
        model.update(data, iteration, self.objective if self.softmax else self.binary_gradients)

    def weights(self, data: xgboost.DMatrix) -> Array:
        """One for each label, or empty if they are all 1."""
        labels = data.get_label().ravel()
        weights: Array = data.get_weight().repeat(len(labels) // data.num_row())
        if self.positive_weight == 1:
            return weights
        return np.where(labels == 1, self.positive_weight, 1) * (weights if len(weights) else 1)

    def start(self, data: xgboost.DMatrix) -> Array:
        """XGBoost's estimate, smoothed: probabilities if binary, and otherwise margins."""
        labels, weights = data.get_label(), self.weights(data).astype(float)
        weights = weights.reshape(labels.shape) if len(weights) else np.ones(labels.shape)
        if self.softmax:
            totals = np.bincount(labels.astype(np.intp), weights, self.classes)
            prior = self.objective.smooth(totals / totals.sum(), self.classes)
            start: Array = np.log(prior + _PRIOR_OFFSET)
            return start - float(start.mean())
        start = self.objective.smooth(np.atleast_1d(np.average(labels, 0, weights)), 2)
        # With `scale_pos_weight`, XGBoost takes just one Newton step from a zero margin.
        return start if self.positive_weight == 1 else 1 / (1 + np.exp(2 - 4 * start))

    def binary_gradients(self, margins: Array, data: xgboost.DMatrix) -> tuple[Array, Array]:
        """Each column of a multilabel y is a binary problem of its own."""
        grad, hessian = self.objective(
            data.get_label().ravel(), margins.ravel(), self.weights(data)
        )
        return grad.reshape(margins.shape), hessian.reshape(margins.shape)


class XGBClassifier(xgboost.XGBClassifier):
    """`xgboost.XGBClassifier` with more options for its loss. It takes all the same arguments.

        loss = -sum(q * log(p)), where q = (1 - label_smoothing) * one_hot(y) + label_smoothing / K

    Args:
        label_smoothing: The share of each target that is spread evenly over the classes.
        z_loss: Adds z_loss * logsumexp**2 to each row's loss.
        focal_gamma: Multiplies a row's cross-entropy by (1 - p[label])**focal_gamma.

    >>> from fused_xent.xgboost import XGBClassifier
    >>> X, y = [[0], [1], [2]] * 30, [0, 1, 2] * 30
    >>> XGBClassifier(label_smoothing=0.1, n_estimators=5).fit(X, y).predict(X[:3]).tolist()
    [0, 1, 2]
    """

    def __init__(
        self,
        *,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        focal_gamma: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.focal_gamma = focal_gamma

    def get_xgb_params(self) -> dict[str, Any]:
        return {k: v for k, v in super().get_xgb_params().items() if k not in _OPTIONS}

    # scikit-learn reads this signature to learn that `fit` takes sample weights.
    @functools.wraps(xgboost.XGBClassifier.fit)
    def fit(self, *args: Any, xgb_model: Any = None, **kwargs: Any) -> Self:
        callbacks = self.callbacks
        if objective := _objective_of(self, "xgboost"):
            self.callbacks = [*(callbacks or ()), _Training(objective, xgb_model is not None)]
        try:
            super().fit(*args, xgb_model=xgb_model, **kwargs)
        finally:
            self.callbacks = callbacks
        return self
