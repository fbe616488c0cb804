"""LightGBM's classifier, with label smoothing, a z-loss and the focal loss."""

import functools
import re
from typing import Any, Final, Self

import lightgbm
import numpy as np
from lightgbm.basic import _choose_param_value

from fused_xent import softmax
from fused_xent._backends.protocol import Array
from fused_xent.boosting import (
    _OPTIONS,
    _Objective,
    _objective_of,
    _two_classes,
    _wrong_objective,
)

__all__ = ["LGBMClassifier"]

_LOG_LOSSES: Final = ("binary", "multiclass", "softmax")
# LightGBM's metrics depend on these parameters, and on no others.
_METRIC_PARAMS: Final = {
    *("objective", "num_class", "num_classes", "sigmoid", "num_threads", "multi_error_top_k"),
    *("auc_mu_weights", "alpha", "fair_c", "tweedie_variance_power"),
}
# LightGBM's own floor for a class prior.
_LEAST_PRIOR: Final = 1e-15


class _Training:
    """What LightGBM leaves undone in a fit with a custom objective.

    The scores that it passes to the objective and to the metrics always lack the start.
    """

    def __init__(self, objective: _Objective, params: dict[str, Any]) -> None:
        if params["objective"] not in _LOG_LOSSES:
            given = getattr(params["objective"], "func", params["objective"])
            raise _wrong_objective(given, _LOG_LOSSES)
        self.objective, self.params = objective, params
        self.binary = params["objective"] == "binary"
        self.sigmoid = float(self.get("sigmoid", 1)) if self.binary else 1
        self.verbosity = self.get("verbosity", 1)
        self.start: Any = None
        for name in "pos_bagging_fraction", "neg_bagging_fraction":
            if self.binary and float(self.get(name, 1)) < 1 and int(self.get("bagging_freq", 0)):
                raise ValueError(
                    f"{name} must be 1 with {' or '.join(_OPTIONS)}, because LightGBM ignores it "
                    "under a custom objective; use scale_pos_weight or class_weight"
                )

    def get(self, name: str, default: Any) -> Any:
        """A parameter, under any of its aliases."""
        value = _choose_param_value(name, self.params, None)[name]
        return default if value is None else value

    def is_on(self, name: str, default: bool) -> bool:
        return str(self.get(name, default)).lower() in ("true", "+")

    def begin(self, data: Any, classes: int) -> None:
        labels, self.weight = data.get_label().astype(np.intp), data.get_weight()
        self.start = np.zeros(1 if self.binary else classes)
        # Continued training has initial scores too.
        if data.get_init_score() is None and self.is_on("boost_from_average", True):
            totals = np.bincount(labels, self.weight, classes)
            prior = self.objective.smooth(totals / totals.sum(), classes)
            start = np.log(np.maximum(prior, _LEAST_PRIOR))
            self.start = np.diff(start) / self.sigmoid if self.binary else start
        if self.binary:
            factors = np.array([1, float(self.get("scale_pos_weight", 1))])
            counts = np.bincount(labels, minlength=2)
            if self.is_on("is_unbalance", False) and counts.all():
                if factors[1] != 1:
                    raise ValueError("is_unbalance and scale_pos_weight cannot both be set")
                factors = counts.max() / counts
            if (factors != 1).any():
                self.weight = factors[labels] * (1 if self.weight is None else self.weight)

    def margins(self, scores: Array) -> Array:
        margins: Array = scores + self.start
        return margins if self.sigmoid == 1 else margins * self.sigmoid

    def gradients(self, scores: Array, data: Any) -> tuple[Array, Array]:
        if self.start is None:
            self.begin(data, 2 if self.binary else scores.shape[1])
        grad, hessian = self.objective(data.get_label(), self.margins(scores), self.weight)
        if self.sigmoid != 1:
            return grad * self.sigmoid, hessian * self.sigmoid**2
        return grad, hessian

    def built_in_metrics(self, extra: list[str]) -> Any:
        """They would take raw scores for probabilities, so a booster without trees gives them."""
        names = self.params["metric"] or []
        names = [names] if isinstance(names, str) else list(names)
        params = {name: value for name, value in self.params.items() if name in _METRIC_PARAMS}
        params["metric"] = [name for name in extra if name not in names] + names
        params.update(verbosity=-1, force_col_wise=True)

        def evaluate(labels: Array, scores: Array, weight: Array | None) -> list[Any]:
            blank = np.zeros((len(labels), 1), np.float32)
            scores = scores + self.start
            data = lightgbm.Dataset(blank, labels, weight=weight, init_score=scores, params=params)
            booster = lightgbm.Booster(params, data)
            # This restores the log level, which all boosters share.
            data._update_params({"verbosity": self.verbosity})
            return [result[1:4] for result in booster.eval_train()]

        return evaluate

    def on_probabilities(self, metric: Any) -> Any:
        # LightGBM counts the metric's parameters to decide what to pass.
        @functools.wraps(metric)
        def evaluate(labels: Array, scores: Array, *others: Any) -> Any:
            margins = self.margins(scores)
            if self.binary:
                return metric(labels, softmax(_two_classes(margins, labels)[0])[:, 1], *others)
            return metric(labels, softmax(margins), *others)

        return evaluate

    def add_start(self, env: Any) -> None:
        """Put the start into the first trees at once, because DART goes on to rescale them."""
        if env.iteration == 0:
            for index, tree in enumerate(env.model.dump_model()["tree_info"]):
                for leaf in range(tree["num_leaves"]):
                    value = env.model.get_leaf_output(index, leaf) + self.start[index]
                    env.model.set_leaf_output(index, leaf, value)

    def finish(self, booster: lightgbm.Booster) -> None:
        """Rewrite the model as the built-in objective would have saved it."""
        header, *trees = booster.model_to_string().split("\nTree=")
        for index, start in enumerate(self.start):
            trees[index] = _shift_tree(trees[index], start)
        kind = f"binary sigmoid:{self.sigmoid}"
        if not self.binary:
            kind = f"multiclass num_class:{len(self.start)}"
        # The trees' lengths have changed, and LightGBM reads a model without them too.
        header = re.sub(r"(?m)^tree_sizes=.*", f"objective={kind}", header)
        booster.model_from_string("\nTree=".join([header, *trees]))


def _shift_tree(tree: str, amount: float) -> str:
    """Shift the values that `set_leaf_output` cannot reach."""

    def shift(line: re.Match[str]) -> str:
        return line[1] + " ".join(str(float(value) + amount) for value in line[2].split())

    return re.sub(r"(?m)^((?:leaf_const|internal_value)=)(.*)", shift, tree)


class _SkipReset:
    """A callback that keeps LightGBM from resetting a booster whose objective is custom already.

    The reset would change which features are sampled, and fail on data too small to split.
    """

    before_iteration = True

    def __call__(self, env: Any) -> None:
        env.model._Booster__set_objective_to_none = True


class _Model(lightgbm.LGBMModel):
    """Comes after LightGBM's classifier, whose `fit` calls this one with its labels encoded."""

    _fit_params: dict[str, Any] | None = None

    def _process_params(self, stage: str) -> dict[str, Any]:
        if stage == "fit" and self._fit_params:
            return self._fit_params
        return {k: v for k, v in super()._process_params(stage).items() if k not in _OPTIONS}

    def fit(self, X: Any, y: Any, *, eval_metric: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        objective = _objective_of(self, "lightgbm")
        if objective is None:
            super().fit(X, y, eval_metric=eval_metric, **kwargs)
            return self
        training = _Training(objective, self._process_params("fit"))
        watches_training = any(pair[0] is X and pair[1] is y for pair in kwargs["eval_set"] or ())
        if watches_training and training.get("boosting", "gbdt") == "dart":
            raise ValueError(
                f"with {' or '.join(_OPTIONS)}, eval_set must hold a copy of X, not X itself, "
                "because DART loses trees when a custom metric reads its training scores"
            )
        given = eval_metric if isinstance(eval_metric, list) else [eval_metric]
        metrics = [training.built_in_metrics([name for name in given if isinstance(name, str)])]
        metrics += [training.on_probabilities(metric) for metric in given if callable(metric)]
        # LightGBM copies its parameters deeply, which would copy the object of a bound method.
        ours = {"objective": lambda *args: training.gradients(*args), "metric": "None"}
        self._fit_params = training.params | ours
        # LightGBM sets an attribute on each callback, which a bound method cannot take.
        add_start = functools.partial(training.add_start)
        kwargs["callbacks"] = [_SkipReset(), add_start, *(kwargs["callbacks"] or ())]
        try:
            super().fit(X, y, eval_metric=metrics, **kwargs)
        finally:
            del self._fit_params
        training.finish(self.booster_)
        return self


class LGBMClassifier(lightgbm.LGBMClassifier, _Model):  # type: ignore[misc]
    """`lightgbm.LGBMClassifier` with more options for its loss. It takes all the same arguments.

        loss = -sum(q * log(p)), where q = (1 - label_smoothing) * one_hot(y) + label_smoothing / K

    Args:
        label_smoothing: The share of each target that is spread evenly over the classes.
        z_loss: Adds z_loss * logsumexp**2 to each row's loss.
        focal_gamma: Multiplies a row's cross-entropy by (1 - p[label])**focal_gamma.

    >>> from fused_xent.lightgbm import LGBMClassifier
    >>> X, y = [[0], [1], [2]] * 30, [0, 1, 2] * 30
    >>> LGBMClassifier(label_smoothing=0.1, verbose=-1).fit(X, y).predict(X[:3]).tolist()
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
