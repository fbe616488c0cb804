import pickle

import numpy as np
import pytest
from sklearn import datasets

from fused_xent import LabelError, cross_entropy, softmax
from fused_xent.boosting import lightgbm_log_loss, lightgbm_objective, xgboost_objective

xgboost = pytest.importorskip("xgboost")
lightgbm = pytest.importorskip("lightgbm")

LIGHTGBM = {"boost_from_average": False, "verbose": -1, "num_leaves": 6}


def data(name, weighted):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return X, y, np.random.default_rng(0).uniform(0.5, 2, len(y)) if weighted else None


def xgboost_margins(X, y, weights, objective=None):
    classes = y.max() + 1
    matrix = xgboost.DMatrix(X, y, weight=weights, base_margin=np.zeros((len(y), classes)))
    settings = {"objective": "multi:softprob", "num_class": classes, "max_depth": 3}
    return xgboost.train(settings, matrix, 8, obj=objective).predict(matrix, output_margin=True)


def lightgbm_margins(X, y, weights, objective=None):
    settings = {"objective": objective or "multiclass", "num_class": y.max() + 1, **LIGHTGBM}
    return lightgbm.train(settings, lightgbm.Dataset(X, y, weight=weights), 8).predict(
        X, raw_score=True
    )


each_library = pytest.mark.parametrize(
    ("margins", "objective"),
    [(xgboost_margins, xgboost_objective), (lightgbm_margins, lightgbm_objective)],
)


@each_library
@pytest.mark.parametrize("name", ["digits", "wine", "breast_cancer"])
@pytest.mark.parametrize("weighted", [False, True])
def test_reproduces_the_built_in(margins, objective, name, weighted):
    problem = data(name, weighted)
    np.testing.assert_allclose(
        margins(*problem, pickle.loads(pickle.dumps(objective()))), margins(*problem), atol=1e-4
    )


@each_library
def test_options(margins, objective):
    X, y, _ = data("wine", False)
    weight = np.array([1, 4, 0.5])
    np.testing.assert_allclose(
        margins(X, y, None, objective(weight=weight)), margins(X, y, weight[y]), atol=1e-4
    )
    plain = margins(X, y, None, objective())
    assert (
        softmax(margins(X, y, None, objective(label_smoothing=0.5))).max()
        < softmax(plain).max() - 0.1
    )
    pulled = margins(X, y, None, objective(z_loss=0.3))
    assert np.log(np.exp(pulled).sum(1)).mean() < np.log(np.exp(plain).sum(1)).mean() - 0.1


@pytest.mark.parametrize("name", ["wine", "breast_cancer"])
@pytest.mark.parametrize("weighted", [False, True])
def test_in_the_scikit_learn_wrappers(name, weighted):
    X, y, weights = data(name, weighted)
    ours, theirs = (
        xgboost.XGBClassifier(n_estimators=5, base_score=0.5, **change)
        .fit(X, y, sample_weight=weights)
        .predict_proba(X)
        for change in ({"objective": xgboost_objective()}, {})
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    ours, theirs = (
        lightgbm.LGBMClassifier(n_estimators=5, **LIGHTGBM, **change)
        .fit(X, y, sample_weight=weights)
        .booster_.predict(X, raw_score=True)
        for change in ({"objective": lightgbm_objective()}, {})
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_bad_input():
    with pytest.raises(ValueError, match="label_smoothing"):
        xgboost_objective(label_smoothing=2)
    with pytest.raises(LabelError):
        lightgbm_objective()(np.array([-100.0]), np.zeros((1, 3)))


@pytest.mark.parametrize("label", [-1, 1.5, np.nan])
def test_a_binary_label_out_of_range(label):
    with pytest.raises(LabelError, match=r"y\[1\] is .* from 0 to 1"):
        lightgbm_objective()(np.array([0.5, label]), np.zeros(2))


def test_multilabel_is_refused():
    X, y, _ = data("wine", False)
    labels = np.stack([y > 0, y > 1], 1).astype(int)
    with pytest.raises(ValueError, match="multilabel"):
        xgboost.XGBClassifier(objective=xgboost_objective()).fit(X, labels)
    with pytest.raises(ValueError, match="multilabel"):
        xgboost.train({}, xgboost.DMatrix(X, labels), obj=xgboost_objective())


@pytest.mark.parametrize("z_loss", [0, 0.3])
@pytest.mark.parametrize("labels", [[0, 1, 1, 0, 1], [0.1, 1, 0.7, 0, 0.5]])
def test_binary_derivatives(z_loss, labels):
    labels, margins = np.array(labels), np.array([-6, -1, 0, 0.5, 9])
    rows, classes = np.array([1, 2, 0.5, 3, 1.5]), np.array([0.7, 2])
    objective = xgboost_objective(weight=classes, label_smoothing=0.2, z_loss=z_loss)
    negative, positive = classes[:, None] * (0.8 * np.stack([1 - labels, labels]) + 0.1)
    p, lse = 1 / (1 + np.exp(-margins)), np.log(2 * np.cosh(margins / 2))
    grad = negative * p - positive * (1 - p) + 2 * z_loss * lse * (p - 0.5)
    hessian = (negative + positive + 2 * z_loss * lse) * p * (1 - p) + 2 * z_loss * (p - 0.5) ** 2
    np.testing.assert_allclose(
        objective(labels, margins, rows), (rows * grad, rows * hessian), 1e-12
    )


def test_a_binary_z_loss_favours_no_class():
    X, y, _ = data("breast_cancer", False)
    settings = {"objective": lightgbm_objective(z_loss=0.3), **LIGHTGBM}
    straight, swapped = (
        lightgbm.train(settings, lightgbm.Dataset(X, labels), 8).predict(X) for labels in (y, 1 - y)
    )
    np.testing.assert_allclose(straight, -swapped, atol=1e-9)


def test_soft_binary_labels():
    X, y, _ = data("breast_cancer", False)
    matrix = xgboost.DMatrix(X, 0.1 + 0.7 * y)
    settings = {"objective": "binary:logistic", "base_score": 0.5, "max_depth": 2}
    ours, theirs = (
        xgboost.train(settings, matrix, 5, obj=objective).predict(matrix)
        for objective in (xgboost_objective(), None)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("name", ["wine", "breast_cancer"])
def test_early_stopping_on_the_log_loss(name):
    X, y, weights = data(name, True)
    y[::7] = 0
    built_in, classes = ("multiclass", 3) if name == "wine" else ("binary", 1)

    def stop(objective, metric):
        settings = {"objective": objective, "num_class": classes, "early_stopping_round": 3}
        even, odd = (lightgbm.Dataset(X[i::2], y[i::2], weight=weights[i::2]) for i in (0, 1))
        trees = lightgbm.train(settings | LIGHTGBM, even, 200, [odd], feval=metric)
        return trees.best_iteration, dict(trees.best_score["valid_0"])

    iteration, score = stop(built_in, None)
    assert 1 < iteration < 190
    assert stop(lightgbm_objective(), lightgbm_log_loss) == (iteration, pytest.approx(score))


@pytest.mark.parametrize("make", [xgboost_objective, lightgbm_objective])
@pytest.mark.parametrize("shape", [(400,), (400, 3)], ids=["binary", "multiclass"])
@pytest.mark.parametrize("gamma", [0.5, 2])
def test_the_focal_hessian_is_positive_and_bounds_the_true_one(make, shape, gamma):
    margins, step = 4 * np.random.default_rng(0).standard_normal(shape), np.zeros(shape)
    labels, objective = np.arange(400) % (1 + len(shape)), make(focal_gamma=gamma)
    first = (slice(None), 0)[: len(shape)]
    step[first] = 1e-5

    def losses(margins):
        logits = margins if margins.ndim == 2 else np.stack([0 * margins, margins], 1)
        return cross_entropy(logits, labels, focal_gamma=gamma, reduction="none")

    grad, hessian = objective(labels, margins)
    slope = (losses(margins + step) - losses(margins - step)) / 2e-5
    np.testing.assert_allclose(grad[first], slope, rtol=1e-6, atol=1e-9)
    up, down = (objective(labels, margins + d)[0][first] for d in (step, -step))
    assert (hessian > 0).all()
    assert (hessian[first] >= (up - down) / 2e-5 * (1 - 1e-6) - 1e-9).all()
