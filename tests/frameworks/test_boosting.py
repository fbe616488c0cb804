import pickle

import numpy as np
import pytest
from sklearn import datasets

from fused_xent import LabelError, softmax
from fused_xent.boosting import lightgbm_objective, xgboost_objective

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
