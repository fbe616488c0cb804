"""Softmax regression and the boosting objectives."""

import functools

import numpy as np
import pytest

from fused_xent import boosting
from fused_xent.benchmark._workload import Workload


@functools.cache
def classification():
    """The data, and the lowest objective that LogisticRegression reaches on them."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((100_000, 64))
    y = (0.3 * X @ rng.standard_normal((64, 100)) + rng.gumbel(size=(100_000, 100))).argmax(1)
    model = pytest.importorskip("sklearn.linear_model").LogisticRegression()
    return X, y, objective(model.fit(X, y), X, y)


def objective(model, X, y):
    penalty = np.square(model.coef_).sum() / (2 * len(y))
    return penalty - np.log(model.predict_proba(X)[np.arange(len(y)), y]).mean()


@pytest.mark.parametrize("name", ["fused-xent", "peer"])
def test_softmax_regression(measure, name):
    X, y, best = classification()
    from sklearn.linear_model import LogisticRegression

    from fused_xent.sklearn import SoftmaxRegression

    model = SoftmaxRegression() if name == "fused-xent" else LogisticRegression()
    row = "fit 100000 rows, 64 features, 100 classes; peer: LogisticRegression"
    measure(
        "trainers",
        row,
        name,
        lambda: model.fit(X, y),
        lambda model: np.testing.assert_allclose(objective(model, X, y), best, 1e-6),
    )


def numpy_objective(labels, margins, boost):
    p = np.exp(margins - margins.max(1, keepdims=True))
    p /= p.sum(1, keepdims=True)
    hessian = boost * p * (1 - p)
    p[np.arange(len(p)), labels.astype(np.intp)] -= 1
    return p, hessian


@pytest.mark.parametrize("name", ["fused-xent", "peer"])
@pytest.mark.parametrize(
    ("library", "dtype", "order", "boost"),
    [("XGBoost", "float32", "C", 2), ("LightGBM", "float64", "F", 10 / 9)],
)
def test_boosting(measure, library, dtype, order, boost, name):
    margins, labels = Workload((1_000_000, 10), dtype, order=order).arrays()
    peer = functools.partial(numpy_objective, boost=boost)
    function = peer if name == "peer" else getattr(boosting, f"{library.lower()}_objective")()
    call = functools.partial(function, labels.astype(np.float32), margins)
    row = f"{library} objective, 1000000 rows, 10 classes; peer: NumPy"
    measure(
        "trainers",
        row,
        name,
        call,
        lambda got: np.testing.assert_allclose(got, peer(labels, margins), atol=1e-5),
    )
