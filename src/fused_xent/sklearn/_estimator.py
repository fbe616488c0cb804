"""The estimator: its parameters, its checks of the data, and its predictions."""

from numbers import Integral, Real
from typing import ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state, compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fused_xent._api.softmax import log_softmax, softmax
from fused_xent._backends.protocol import Array
from fused_xent._inputs.tensors import Data
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.sklearn._objective import Objective
from fused_xent.sklearn._optimizers import gradient_steps, lbfgs
from fused_xent.sklearn._private import (
    Interval,
    StrOptions,
    check_partial_fit_first_call,
    check_sample_weight,
    fit_context,
)


class SoftmaxRegression(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """The model p = softmax(Wx + b), trained on the fused kernel.

    `fit` minimises sum(s * loss) / S + ||W||^2 / (2 C S), where S = sum(s), as
    `LogisticRegression` does. With two classes W has one row, the second class's.

    Parameters
    ----------
    C, tol, max_iter, fit_intercept, class_weight, warm_start
        As in `sklearn.linear_model.LogisticRegression`. `C=numpy.inf` turns the penalty off.
    label_smoothing : float
        The share of each target that is spread evenly over the classes.
    learning_rate : float
        The step size of `partial_fit`.
    batch_size : int
        The rows in each step of `partial_fit`.
    random_state : int, RandomState or None
        Unless None, `partial_fit` shuffles the rows of each call with it. `fit` is deterministic.
    verbose : int
        Whether to show a progress bar with the loss.

    Attributes
    ----------
    classes_, coef_, intercept_, n_iter_, n_features_in_, feature_names_in_
        As in `LogisticRegression`.
    loss_curve_ : list of float
        The objective after each iteration of `fit`, or before each step of `partial_fit`.

    Examples
    --------
    >>> from fused_xent.sklearn import SoftmaxRegression
    >>> X, y = [[0], [1], [2]] * 30, [0, 1, 2] * 30
    >>> SoftmaxRegression().fit(X, y).predict(X[:3]).tolist()
    [0, 1, 2]
    """

    _parameter_constraints: ClassVar[dict[str, list[object]]] = {
        "C": [Interval(Real, 0, None, closed="right")],
        "tol": [Interval(Real, 0, None, closed="left")],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "fit_intercept": ["boolean"],
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "warm_start": ["boolean"],
        "label_smoothing": [Interval(Real, 0, 1, closed="both")],
        "learning_rate": [Interval(Real, 0, None, closed="neither")],
        "batch_size": [Interval(Integral, 1, None, closed="left")],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
    }
    # Pickles of version 0.1 lack these attributes.
    random_state: int | np.random.RandomState | None = None
    _shuffler: np.random.RandomState | None = None

    def __init__(
        self,
        *,
        C: float = 1.0,
        tol: float = 1e-4,
        max_iter: int = 100,
        fit_intercept: bool = True,
        class_weight: dict[object, float] | str | None = None,
        warm_start: bool = False,
        label_smoothing: float = 0.0,
        learning_rate: float = 0.1,
        batch_size: int = 256,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
    ) -> None:
        self.C = C
        self.tol = tol
        self.max_iter = max_iter
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.warm_start = warm_start
        self.label_smoothing = label_smoothing
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @fit_context(prefer_skip_nested_validation=True)  # type: ignore[untyped-decorator]
    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Minimise the objective with L-BFGS."""
        X, y = self._read(X, y, reset=True)
        classes = np.unique(y)
        _check_class_count(classes)
        labels, weights = self._encode(X, y, sample_weight, classes)
        total = float(weights.sum())
        if total <= 0:
            raise ValueError(f"the sample and class weights must have a positive sum, got {total}")
        objective = self._objective(X, labels, weights, len(classes), total)
        start = self._start(X, classes, self.warm_start)
        parameters, self.loss_curve_ = lbfgs(
            objective, start, self.max_iter, self.tol, self.verbose
        )
        self.classes_, self._weight_seen = classes, total
        self._shuffler = None
        self.n_iter_ = np.array([min(len(self.loss_curve_), self.max_iter)], np.int32)
        self._keep(objective, parameters)
        return self

    @fit_context(prefer_skip_nested_validation=True)  # type: ignore[untyped-decorator]
    def partial_fit(
        self, X: Data, y: Data, classes: Data = None, sample_weight: Data = None
    ) -> Self:
        """Take a gradient step for each `batch_size` rows. The first call needs `classes`.

        In the penalty, S is the weight of all rows seen so far.
        """
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all the data: give partial_fit a dict, "
                "such as one from sklearn.utils.class_weight.compute_class_weight"
            )
        first = not hasattr(self, "coef_")
        X, y = self._read(X, y, reset=first)
        if first and classes is not None:
            _check_class_count(np.unique(classes))
        check_partial_fit_first_call(self, classes)
        labels, weights = self._encode(X, y, sample_weight, self.classes_)
        if first:
            self.loss_curve_, self._weight_seen = [], 0.0
        start = self._start(X, self.classes_, not first)
        if self.random_state is not None:
            # One generator serves all calls, so that each pass over the same data has a new order.
            self._shuffler = self._shuffler or check_random_state(self.random_state)
            order = self._shuffler.permutation(len(labels))
            X, labels, weights = X[order], labels[order], weights[order]
        self._weight_seen += float(weights.sum())
        objective = self._objective(X, labels, weights, len(self.classes_), self._weight_seen or 1)
        parameters, curve = gradient_steps(
            objective, start, self.batch_size, self.learning_rate, self.verbose
        )
        self.loss_curve_ += curve
        self.n_iter_ = np.array([len(self.loss_curve_)], np.int32)
        self._keep(objective, parameters)
        return self

    def decision_function(self, X: Data) -> Array:
        """Return Wx + b. With two classes, that is one score for each row."""
        check_is_fitted(self, "coef_")
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        scores: Array = X @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Data) -> Array:
        """Return the class with the highest score."""
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]  # type: ignore[no-any-return]

    def predict_proba(self, X: Data) -> Data:
        """Return the probability of each class in `classes_`."""
        return softmax(self._logits(X))

    def predict_log_proba(self, X: Data) -> Data:
        """Return the logarithm of `predict_proba`, finite even where that underflows."""
        return log_softmax(self._logits(X))

    def _logits(self, X: Data) -> Array:
        scores = self.decision_function(X)
        return scores if scores.ndim == 2 else np.column_stack([np.zeros_like(scores), scores])

    def _read(self, X: Data, y: Data, reset: bool) -> tuple[Data, Array]:
        X, y = validate_data(
            self, X, y, accept_sparse="csr", dtype=[np.float64, np.float32], reset=reset
        )
        check_classification_targets(y)
        return X, y

    def _encode(
        self, X: Data, y: Array, sample_weight: Data, classes: Array
    ) -> tuple[Array, Array]:
        """Each row's class number, and its weight with the class's folded in."""
        unknown = np.setdiff1d(y, classes)
        if len(unknown):
            raise ValueError(f"y must hold labels from {classes.tolist()}, got {unknown.tolist()}")
        labels = np.searchsorted(classes, y)
        weights = check_sample_weight(sample_weight, X, dtype=np.float64)
        if self.class_weight is not None:
            by_class = compute_class_weight(
                self.class_weight, classes=classes, y=y, sample_weight=weights
            )
            # A class whose rows all have weight 0 is balanced by an infinite factor.
            weights = weights * np.where(weights == 0, 0, by_class[labels])
        return labels, weights

    def _start(self, X: Data, classes: Array, resume: bool) -> Array:
        """The flat parameters: W, then b if it is fitted."""
        shape = 1 if len(classes) == 2 else len(classes), X.shape[1]
        if not (resume and hasattr(self, "coef_")):
            return np.zeros(shape[0] * (shape[1] + self.fit_intercept))
        if self.coef_.shape != shape:
            raise ValueError(
                f"warm_start has coef_ of shape {self.coef_.shape}, but the data need {shape}"
            )
        parts = (
            [self.coef_.ravel(), self.intercept_] if self.fit_intercept else [self.coef_.ravel()]
        )
        return np.concatenate(parts, dtype=np.float64)

    def _objective(
        self, X: Data, labels: Array, weights: Array, classes: int, all_weight: float
    ) -> Objective:
        loss = CrossEntropy(label_smoothing=self.label_smoothing)
        return Objective(X, labels, weights, classes, loss, penalty=1 / (self.C * all_weight))

    def _keep(self, objective: Objective, parameters: Array) -> None:
        coef, intercept = objective.split(parameters.astype(objective.X.dtype))
        self.coef_: Array = coef
        self.intercept_: Array = (
            intercept if self.fit_intercept else np.zeros(len(coef), coef.dtype)
        )


def _check_class_count(classes: Array) -> None:
    if len(classes) < 2:
        raise ValueError(
            f"training needs at least 2 classes, got {len(classes)} class: {classes.tolist()}"
        )
