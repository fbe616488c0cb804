import pickle
import runpy
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_info, threadpool_limits

from fused_xent import set_num_threads
from fused_xent.sklearn import SoftmaxRegression
from fused_xent.sklearn._objective import Objective

# Deprecations that LogisticRegression raises in some versions of scikit-learn.
pytestmark = pytest.mark.filterwarnings(
    "ignore:'C' was deprecated", "ignore:scipy.optimize. The `disp`"
)

TIGHT = {"tol": 1e-9, "max_iter": 5000}


def data(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return scale(X), y


@pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning",
    "ignore::sklearn.exceptions.SkipTestWarning",
    "ignore:Can't check dok",
)
def test_check_estimator():
    results = check_estimator(SoftmaxRegression(tol=1e-10, max_iter=300))
    assert sum(result["status"] == "passed" for result in results) > 55


@pytest.mark.parametrize("name", ["digits", "wine", "breast_cancer"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"C": 0.05, "fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {0: 4}},
    ],
    ids=str,
)
@pytest.mark.parametrize("weighted", [False, True])
def test_same_optimum_as_logistic_regression(name, options, weighted):
    X, y = data(name)
    weights = np.arange(len(y)) % 4 if weighted else None
    # Beside other tests, the spinning threads of the BLAS would slow these small fits down.
    with threadpool_limits(1):
        ours, theirs = (
            model(**options, **TIGHT).fit(X, y, weights)
            for model in (SoftmaxRegression, LogisticRegression)
        )
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-3, strict=True)
    np.testing.assert_allclose(
        ours.decision_function(X), theirs.decision_function(X), atol=1e-2, strict=True
    )


def test_smoothing_is_a_weighted_copy_of_each_row_for_each_class():
    X, y = data("wine")
    shares = (0.8 * np.eye(3)[y] + 0.2 / 3).ravel()
    theirs = LogisticRegression(**TIGHT).fit(X.repeat(3, 0), np.tile([0, 1, 2], len(y)), shares)
    ours = SoftmaxRegression(label_smoothing=0.2, **TIGHT).fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize(
    "hold", [scipy.sparse.csr_array, scipy.sparse.coo_matrix, pd.DataFrame, np.asfortranarray]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_containers_and_text_labels(hold, dtype):
    X, y = data("wine")
    names = np.array(["red", "rosé", "white"])
    want = SoftmaxRegression(**TIGHT).fit(X, y)
    got = pickle.loads(
        pickle.dumps(SoftmaxRegression(tol=1e-5).fit(hold(X.astype(dtype)), names[y]))
    )
    probabilities = got.predict_proba(hold(X.astype(dtype)))
    assert got.coef_.dtype == probabilities.dtype == dtype
    np.testing.assert_allclose(probabilities, want.predict_proba(X), atol=2e-3)
    assert list(got.predict(hold(X))) == list(names[want.predict(X)])


@pytest.mark.parametrize("hold", [np.asarray, scipy.sparse.csr_array])
def test_threads_share_the_rows(hold):
    X, y = data("digits")
    X, y = hold(X.repeat(12, 0)), y.repeat(12)
    curves = []
    for threads in 1, 3:
        set_num_threads(threads)
        curves.append(SoftmaxRegression(tol=1e-2).fit(X, y, np.arange(len(y)) % 5).loss_curve_)
    np.testing.assert_allclose(*curves, rtol=1e-9)


def test_in_a_pipeline_and_a_search():
    X, y = datasets.load_wine(return_X_y=True)
    search = GridSearchCV(
        make_pipeline(StandardScaler(), SoftmaxRegression()), {"softmaxregression__C": [1e-5, 1]}
    ).fit(X, y)
    assert search.best_params_ == {"softmaxregression__C": 1}
    assert search.best_score_ > 0.97


def test_warm_start_warning_and_progress(capsys):
    X, y = data("digits")
    model = SoftmaxRegression(max_iter=3, warm_start=True, verbose=1)
    with pytest.warns(ConvergenceWarning, match="3 iterations"):
        first = model.fit(X, y).loss_curve_
    assert "loss=" in capsys.readouterr().err
    second = model.set_params(max_iter=200).fit(X, y).loss_curve_
    assert len(first) == 3
    assert len(second) == model.n_iter_[0]
    assert (np.diff(first + second) <= 0).all()


@pytest.mark.parametrize("name", ["digits", "breast_cancer"])
@pytest.mark.parametrize("C", [1, 1e-7])
def test_partial_fit_learns(name, C):
    X, y = data(name)
    model = SoftmaxRegression(C=C, batch_size=32)
    for _ in range(5):
        for part in range(4):
            model.partial_fit(X[part::4], y[part::4], classes=np.unique(y))
    assert np.isfinite(model.coef_).all()
    assert model.score(X, y) > 0.95 if C == 1 else abs(model.coef_).max() < 0.01
    with pytest.raises(ValueError, match=r"got \[77\]"):
        model.partial_fit(X[:1], [77])


def test_fit_never_holds_all_the_logits():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40_000, 3)), rng.integers(300, size=40_000)
    tracemalloc.start()
    SoftmaxRegression(tol=1e-2).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40_000 * 300 * 8 / 8


def test_the_digits_example(capsys):
    found = runpy.run_path(str(Path(__file__).parents[1] / "examples/train_digits.py"))
    assert found["accuracy"] >= 0.95
    assert "instruction set" in capsys.readouterr().out


def test_random_state_shuffles_partial_fit_repeatably():
    X, y = data("wine")
    plain, first, again, other = (
        SoftmaxRegression(batch_size=16, random_state=seed).partial_fit(X, y, classes=range(3))
        for seed in (None, 0, 0, 1)
    )
    np.testing.assert_array_equal(first.coef_, again.coef_)
    assert not np.allclose(first.coef_, plain.coef_)
    assert not np.allclose(first.coef_, other.coef_)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_overlapping_fits_leave_the_blas_threads_as_they_were(monkeypatch):
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    first_began, second_began, first_ended = (threading.Event() for _ in range(3))
    evaluate, seen = Objective._evaluate, []

    def in_turn(*args):
        """The first fit to begin is the first to end."""
        is_first = not first_began.is_set()
        seen.append(blas_threads())
        if is_first or not second_began.is_set():
            (first_began if is_first else second_began).set()
            assert (second_began if is_first else first_ended).wait(60)
        return evaluate(*args)

    monkeypatch.setattr(Objective, "_evaluate", in_turn)
    set_num_threads(2)
    X, y = np.random.default_rng(0).random((4000, 2)), np.arange(4000) % 40
    before = blas_threads()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(SoftmaxRegression(max_iter=1).fit, X, y)
        assert first_began.wait(60)
        second = pool.submit(SoftmaxRegression(max_iter=1).fit, X, y)
        first.result()
        first_ended.set()
        second.result()
    assert seen[0] == seen[-1] == {1}
    assert blas_threads() == before


def test_the_private_helpers_of_scikit_learn_still_check_for_us():
    X, y = np.eye(2), [0, 1]
    with pytest.raises(ValueError, match="'C' parameter"):
        SoftmaxRegression(C=0).fit(X, y)
    with pytest.raises(ValueError, match="'class_weight' parameter"):
        SoftmaxRegression(class_weight="even").fit(X, y)
    with pytest.raises(ValueError, match="sample_weight"):
        SoftmaxRegression().fit(X, y, [1])
    with pytest.raises(ValueError, match="classes must be passed"):
        SoftmaxRegression().partial_fit(X, y)
