"""Softmax regression as a scikit-learn classifier."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, ClassVar, Final, Self

import numpy as np
import scipy.optimize
from sklearn.base import BaseEstimator, ClassifierMixin, _fit_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import compute_class_weight
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.multiclass import _check_partial_fit_first_call, check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from fused_xent._linear import LinearLoss, choose_chunk_size
from fused_xent._problem import MEAN, Array, Options
from fused_xent._softmax import log_softmax, softmax
from fused_xent._threads import get_num_threads

__all__ = ["SoftmaxRegression"]

# Less work than this does not pay for handing it to a thread.
_LOGITS_PER_THREAD: Final = 1 << 16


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
    verbose : int
        Whether to show a progress bar with the loss.

    Attributes
    ----------
    classes_, coef_, intercept_, n_iter_, n_features_in_, feature_names_in_
        As in `LogisticRegression`.
    loss_curve_ : list of float
        The objective after each iteration of `fit`, or before each step of `partial_fit`.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "C": [Interval(Real, 0, None, closed="right")],
        "tol": [Interval(Real, 0, None, closed="left")],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "fit_intercept": ["boolean"],
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "warm_start": ["boolean"],
        "label_smoothing": [Interval(Real, 0, 1, closed="both")],
        "learning_rate": [Interval(Real, 0, None, closed="neither")],
        "batch_size": [Interval(Integral, 1, None, closed="left")],
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        *,
        C: float = 1.0,
        tol: float = 1e-4,
        max_iter: int = 100,
        fit_intercept: bool = True,
        class_weight: dict[Any, float] | str | None = None,
        warm_start: bool = False,
        label_smoothing: float = 0.0,
        learning_rate: float = 0.1,
        batch_size: int = 256,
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
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @_fit_context(prefer_skip_nested_validation=True)  # type: ignore[untyped-decorator]
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Minimise the objective with L-BFGS."""
        X, y = self._read(X, y, reset=True)
        classes = np.unique(y)
        _check_class_count(classes)
        labels, weights = self._encode(X, y, sample_weight, classes)
        total = float(X.shape[0] if weights is None else weights.sum())
        if total <= 0:
            raise ValueError(f"the sample and class weights must have a positive sum, got {total}")
        start = self._start(X, classes, self.warm_start)
        curve: list[float] = []
        threads = min(get_num_threads(), X.shape[0] * len(classes) // _LOGITS_PER_THREAD)

        with (
            tqdm(total=self.max_iter, disable=not self.verbose) as progress,
            _row_threads(threads) as run,
        ):
            objective = self._objective(
                X, labels, weights, len(classes), total, max(threads, 1), run
            )

            def record(intermediate_result: Any) -> None:
                _record(curve, progress, intermediate_result.fun)

            options = {
                "maxiter": self.max_iter,
                "maxls": 50,
                "gtol": self.tol,
                "ftol": 64 * np.finfo(float).eps,
            }
            found = scipy.optimize.minimize(
                objective, start, method="L-BFGS-B", jac=True, callback=record, options=options
            )
        if not found.success:
            message = (
                f"L-BFGS stopped after {found.nit} iterations without converging ({found.message})"
            )
            warnings.warn(
                f"{message}: raise max_iter, or scale the data", ConvergenceWarning, stacklevel=3
            )
        self.classes_, self.loss_curve_, self._weight_seen = classes, curve, total
        self.n_iter_ = np.array([min(found.nit, self.max_iter)], np.int32)
        self._keep(found.x, X)
        return self

    @_fit_context(prefer_skip_nested_validation=True)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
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
        _check_partial_fit_first_call(self, classes)
        labels, weights = self._encode(X, y, sample_weight, self.classes_)
        if first:
            self.loss_curve_, self._weight_seen = [], 0.0
        parameters = self._start(X, self.classes_, not first)
        weights = np.ones(len(labels)) if weights is None else weights
        self._weight_seen += float(weights.sum())
        batches = [slice(i, i + self.batch_size) for i in range(0, len(labels), self.batch_size)]
        batches = [batch for batch in batches if weights[batch].sum() > 0]
        with tqdm(total=len(batches), disable=not self.verbose) as progress:
            for batch in batches:
                objective = self._objective(
                    X[batch], labels[batch], weights[batch], len(self.classes_), self._weight_seen
                )
                value, gradient = objective(parameters)
                # An implicit step for the penalty: a small C cannot make it diverge.
                self._split(gradient, X)[0][...] /= 1 + self.learning_rate / (
                    self.C * self._weight_seen
                )
                parameters -= self.learning_rate * gradient
                _record(self.loss_curve_, progress, value)
        self.n_iter_ = np.array([len(self.loss_curve_)], np.int32)
        self._keep(parameters, X)
        return self

    def decision_function(self, X: Any) -> Array:
        """Return Wx + b. With two classes, that is one score for each row."""
        check_is_fitted(self, "coef_")
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        scores: Array = X @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> Array:
        """Return the class with the highest score."""
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]  # type: ignore[no-any-return]

    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each class in `classes_`."""
        return softmax(self._logits(X))

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of `predict_proba`, finite even where that underflows."""
        return log_softmax(self._logits(X))

    def _logits(self, X: Any) -> Array:
        scores = self.decision_function(X)
        return scores if scores.ndim == 2 else np.column_stack([np.zeros_like(scores), scores])

    def _read(self, X: Any, y: Any, reset: bool) -> tuple[Any, Array]:
        X, y = validate_data(
            self, X, y, accept_sparse="csr", dtype=[np.float64, np.float32], reset=reset
        )
        check_classification_targets(y)
        return X, y

    def _encode(
        self, X: Any, y: Array, sample_weight: Any, classes: Array
    ) -> tuple[Array, Array | None]:
        """Each row's class number, and its weight with the class's folded in."""
        unknown = np.setdiff1d(y, classes)
        if len(unknown):
            raise ValueError(f"y must hold labels from {classes.tolist()}, got {unknown.tolist()}")
        labels = np.searchsorted(classes, y)
        if sample_weight is None and self.class_weight is None:
            return labels, None
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64)
        if self.class_weight is not None:
            by_class = compute_class_weight(
                self.class_weight, classes=classes, y=y, sample_weight=weights
            )
            # A class whose rows all have weight 0 is balanced by an infinite factor.
            weights = weights * np.where(weights == 0, 0, by_class[labels])
        return labels, weights

    def _start(self, X: Any, classes: Array, resume: bool) -> Array:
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

    def _split(self, parameters: Array, X: Any) -> tuple[Array, Array | None]:
        rows = len(parameters) // (X.shape[1] + self.fit_intercept)
        size = rows * X.shape[1]
        return parameters[:size].reshape(rows, -1), parameters[
            size:
        ] if self.fit_intercept else None

    def _keep(self, parameters: Array, X: Any) -> None:
        coef, intercept = self._split(parameters.astype(X.dtype), X)
        self.coef_: Array = coef
        self.intercept_: Array = np.zeros(len(coef), X.dtype) if intercept is None else intercept

    def _objective(
        self,
        X: Any,
        labels: Array,
        weights: Array | None,
        classes: int,
        all_weight: float,
        parts: int = 1,
        run: Any = map,
    ) -> Callable[[Array], tuple[float, Array]]:
        """The mean loss over these rows, plus the penalty for data of `all_weight`.

        The rows are cut into `parts`, over which `run` maps.
        """
        options = Options(reduction=MEAN, label_smoothing=float(self.label_smoothing))
        divisor = float(len(labels) if weights is None else weights.sum())
        chunk_size = choose_chunk_size(len(labels), classes * X.dtype.itemsize)
        bounds = pairwise(len(labels) * part // parts for part in range(parts + 1))
        shares = [
            LinearLoss(
                X,
                labels,
                None,
                weights,
                options,
                divisor,
                chunk_size,
                threads=1 if parts > 1 else None,
                rows=range(*rows),
            )
            for rows in bounds
        ]
        strength = 1 / (self.C * all_weight)

        def objective(parameters: Array) -> tuple[float, Array]:
            coef, intercept = self._split(parameters, X)
            # With two classes, the first one's logit is fixed at 0.
            fixed = classes - len(coef)
            weight = np.pad(coef.astype(X.dtype), ((fixed, 0), (0, 0)))
            bias = None if intercept is None else np.pad(intercept.astype(X.dtype), (fixed, 0))
            losses, grad_weights, grad_biases = zip(
                *run(lambda share: share(weight, bias), shares), strict=True
            )
            flat = [(np.sum(grad_weights, 0)[fixed:] + strength * coef).ravel()]
            if bias is not None:
                flat.append(np.sum(grad_biases, 0)[fixed:])
            return float(sum(losses) + strength / 2 * np.square(coef).sum()), np.concatenate(flat)

        return objective


@contextlib.contextmanager
def _row_threads(threads: int) -> Iterator[Any]:
    """Yields a `map`. Threads that each take their rows through all steps keep them in cache,
    where the BLAS's threads and the kernel's would take turns and spin in each other's way.
    """
    if threads <= 1:
        yield map
        return
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
        yield pool.map


def _check_class_count(classes: Array) -> None:
    if len(classes) < 2:
        raise ValueError(
            f"training needs at least 2 classes, got {len(classes)} class: {classes.tolist()}"
        )


def _record(curve: list[float], progress: Any, loss: float) -> None:
    curve.append(float(loss))
    progress.set_postfix(loss=f"{loss:.6g}", refresh=False)
    progress.update()
