"""What a release stored still loads, and gives the results that it gave then."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

each_format = pytest.mark.parametrize("folder", ["format1", "format2"])


def load(folder, name):
    path = Path(__file__).parent / "stored" / folder / name
    with np.load(path.with_suffix(".npz")) as arrays:
        return pickle.loads(path.with_suffix(".pickle").read_bytes()), dict(arrays)


@each_format
def test_softmax_regression(folder):
    model, then = load(folder, "softmax_regression")
    X, y = then["X"], then["y"]
    np.testing.assert_allclose(model.predict_proba(X), then["probabilities"], 1e-12)
    np.testing.assert_allclose(clone(model).fit(X, y).coef_, model.coef_, 1e-9)
    np.testing.assert_allclose(model.partial_fit(X, y).coef_, then["next_coef"], 1e-12)


@pytest.mark.parametrize("name", ["xgboost_objective", "lightgbm_objective"])
@each_format
def test_boosting_objectives(folder, name):
    objective, then = load(folder, name)
    got = objective(then["y"], then["margins"])
    np.testing.assert_allclose(got, (then["grad"], then["hessian"]), 1e-12)
