import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.utils.validation import has_fit_parameter

xgboost = pytest.importorskip("xgboost")
lightgbm = pytest.importorskip("lightgbm")

from fused_xent import logsumexp
from fused_xent.boosting import lightgbm_objective
from fused_xent.lightgbm import LGBMClassifier
from fused_xent.xgboost import XGBClassifier
from support import run_python
from test_docs import run_page

SMALL = {"n_estimators": 8, "max_depth": 3, "n_jobs": 1, "verbosity": 0}
# This is enough to train through our objective, and too little to change the model.
TINY = {"label_smoothing": 1e-12}

rng = np.random.default_rng(0)
X, X_NEW = rng.standard_normal((2, 600, 4))
WEIGHTS = rng.uniform(0.5, 2, 600)
SCORES = {2: rng.standard_normal(600), 3: rng.standard_normal((600, 3))}

each_classifier = pytest.mark.parametrize("ours", [XGBClassifier, LGBMClassifier])
each_problem = pytest.mark.parametrize("classes", [2, 3])


def labels(features, classes):
    noise = np.random.default_rng(1).gumbel(size=(len(features), classes))
    return (features[:, :classes] - np.arange(classes) + noise).argmax(1)


def make(kind, **params):
    quiet = {"verbosity": -1} if issubclass(kind, lightgbm.LGBMModel) else {}
    return kind(**SMALL | quiet | params)


def both(ours, **params):
    return make(ours, **TINY, **params), make(ours.__bases__[0], **params)


def assert_same(ours, theirs, features=X_NEW):
    np.testing.assert_allclose(
        ours.predict_proba(features), theirs.predict_proba(features), atol=1e-6
    )
    np.testing.assert_array_equal(ours.predict(features), theirs.predict(features))


def assert_same_history(ours, theirs):
    def flat(model):
        sets = model.evals_result_.items()
        return {(data, name): values for data, metrics in sets for name, values in metrics.items()}

    ours, theirs = flat(ours), flat(theirs)
    assert list(ours) == list(theirs)
    np.testing.assert_allclose(list(ours.values()), list(theirs.values()), atol=2e-6)


def margins(model):
    return model.predict(
        X_NEW, **{"raw_score" if isinstance(model, lightgbm.LGBMModel) else "output_margin": True}
    )


@each_classifier
@each_problem
def test_defaults_are_the_built_in(ours, classes):
    ours, theirs = (make(kind).fit(X, labels(X, classes)) for kind in (ours, ours.__bases__[0]))
    np.testing.assert_array_equal(ours.predict_proba(X_NEW), theirs.predict_proba(X_NEW))


@each_problem
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("ours", "params"),
    [
        (XGBClassifier, {}),
        (XGBClassifier, {"scale_pos_weight": 4}),
        (XGBClassifier, {"base_score": 0.3}),
        (XGBClassifier, {"objective": "reg:logistic"}),
        (XGBClassifier, {"subsample": 0.7, "colsample_bytree": 0.5}),
        (XGBClassifier, {"booster": "gblinear", "max_depth": None}),
        (XGBClassifier, {"multi_strategy": "multi_output_tree"}),
        (LGBMClassifier, {}),
        (LGBMClassifier, {"scale_pos_weight": 4}),
        (LGBMClassifier, {"is_unbalance": True}),
        (LGBMClassifier, {"unbalanced_sets": "true"}),
        (LGBMClassifier, {"class_weight": "balanced"}),
        (LGBMClassifier, {"class_weight": {0: 1, 1: 3}, "scale_pos_weight": 2}),
        (LGBMClassifier, {"sigmoid": 0.7}),
        (LGBMClassifier, {"boost_from_average": False}),
        (LGBMClassifier, {"subsample": 0.7, "subsample_freq": 1, "extra_trees": True}),
        (LGBMClassifier, {"data_sample_strategy": "goss", "learning_rate": 0.5}),
        (LGBMClassifier, {"linear_tree": True}),
        (
            LGBMClassifier,
            {"boosting_type": "dart", "drop_rate": 1, "skip_drop": 0, "uniform_drop": True},
        ),
        (LGBMClassifier, {"min_child_samples": 600}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_matches_the_built_in(ours, params, weights, classes):
    ours, theirs = (
        model.fit(X, labels(X, classes), sample_weight=weights) for model in both(ours, **params)
    )
    assert_same(ours, theirs)
    np.testing.assert_allclose(margins(ours), margins(theirs), atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "objective"),
    [
        (XGBClassifier, {"objective": "multi:softmax"}),
        (LGBMClassifier, {"objective": "multiclass"}),
        (LGBMClassifier, {"application": "softmax"}),
    ],
)
@each_problem
@pytest.mark.filterwarnings("ignore:Found 'application' in params")
def test_a_softmax_asked_for_by_name(ours, objective, classes):
    models = both(ours, num_class=classes, **objective)
    assert_same(*(model.fit(X, labels(X, classes)) for model in models))


@each_classifier
@each_problem
def test_initial_scores_and_continued_training(ours, classes):
    y, scores = labels(X, classes), SCORES[classes]
    start, resume = (
        ("base_margin", "xgb_model") if ours is XGBClassifier else ("init_score", "init_model")
    )
    assert_same(*(model.fit(X, y, **{start: scores}) for model in both(ours)))
    assert_same(*(clone(model).fit(X, y, **{resume: model.fit(X, y)}) for model in both(ours)))


def test_xgboost_refreshes_a_model():
    first = make(xgboost.XGBClassifier).fit(X, labels(X, 3))
    models = both(XGBClassifier, process_type="update", updater="refresh", tree_method="approx")
    assert_same(*(model.fit(X_NEW, labels(X_NEW, 3), xgb_model=first) for model in models))


@each_problem
def test_xgboost_metrics_and_early_stopping(classes):
    y = labels(X, classes)
    sets = {"eval_set": [(X, y), (X_NEW, labels(X_NEW, classes))], "verbose": False}

    def sharpness(_, probabilities, sample_weight=None):
        return np.square(probabilities).mean()

    for metric in None, ["auc", sharpness]:
        models = both(XGBClassifier, eval_metric=metric, n_estimators=60, early_stopping_rounds=3)
        ours, theirs = (m.fit(X, y, sample_weight_eval_set=[None, WEIGHTS], **sets) for m in models)
        assert ours.best_iteration == theirs.best_iteration < 50
        assert_same_history(ours, theirs)
        assert_same(ours, theirs)


def sharpness(_, probabilities):
    return "sharpness", np.square(probabilities).mean(), True


def weighted_loss(y, probabilities, weight):
    return "weighted_loss", log_loss(y, probabilities, sample_weight=weight), False


@pytest.mark.parametrize(
    ("classes", "params", "metric"),
    [
        (2, {}, None),
        (3, {}, None),
        (2, {"sigmoid": 0.7, "metrics": "l2,auc"}, ["error", sharpness, "average_precision"]),
        (3, {"multi_error_top_k": 2}, ["logloss", "error", "auc_mu", sharpness]),
        (3, {"metric": "None"}, weighted_loss),
    ],
)
def test_lightgbm_metrics_and_early_stopping(classes, params, metric):
    y = labels(X, classes)
    ours, theirs = (
        model.fit(
            X,
            y,
            eval_X=(X, X_NEW),
            eval_y=(y, labels(X_NEW, classes)),
            eval_sample_weight=[None, WEIGHTS],
            eval_metric=copy.copy(metric),
            callbacks=[lightgbm.early_stopping(3, verbose=False)],
        )
        for model in both(LGBMClassifier, n_estimators=60, learning_rate=0.3, **params)
    )
    assert ours.best_iteration_ == theirs.best_iteration_ < 50
    assert ours.best_score_["valid_1"] == pytest.approx(theirs.best_score_["valid_1"])
    assert_same_history(ours, theirs)
    assert_same(ours, theirs)


def frame(features):
    return pd.DataFrame(features, columns=list("abcd")).assign(
        a=pd.Categorical(np.where(features[:, 0] > 0, "high", "low"))
    )


@each_problem
def test_lightgbm_with_text_labels_and_a_data_frame(classes):
    y = np.array(["z", "y", "x"])[labels(X, classes)]
    train, new = frame(X), frame(X_NEW)
    ours, theirs = (
        model.fit(train, y, eval_set=[(train, y), (new, y)], eval_init_score={1: SCORES[classes]})
        for model in both(LGBMClassifier, class_weight={"z": 1, "y": 3})
    )
    assert_same(ours, theirs, new)
    assert_same_history(ours, theirs)
    np.testing.assert_allclose(
        *(model.predict(new, pred_contrib=True) for model in (ours, theirs)), atol=1e-6
    )


def test_xgboost_with_several_labels_and_a_data_frame():
    y = pd.DataFrame((X[:, :3] + X_NEW[:, :3] > 1).astype(int))
    models = both(XGBClassifier, enable_categorical=True, scale_pos_weight=2)
    assert_same(*(m.fit(frame(X), y, sample_weight=WEIGHTS) for m in models), frame(X_NEW))


@each_classifier
@each_problem
def test_smoothing_moves_the_start_and_the_optimum(ours, classes):
    y = np.digitize(X[:, 0], [1, 1.5][: classes - 1])
    start = make(ours, label_smoothing=0.3, learning_rate=1e-9).fit(X, y).predict_proba(X)[0]
    np.testing.assert_allclose(start, 0.7 * np.bincount(y) / len(y) + 0.3 / classes, atol=1e-5)
    model = make(ours, label_smoothing=0.3, learning_rate=0.5, n_estimators=30).fit(X, y)
    confidence = np.median(model.predict_proba(X).max(1))
    assert confidence == pytest.approx(0.7 + 0.3 / classes, abs=1e-3)


@each_classifier
def test_z_loss(ours):
    y = labels(X, 3)
    plain, pulled = (
        np.square(logsumexp(margins(make(ours, z_loss=z_loss, n_estimators=30).fit(X, y)))).mean()
        for z_loss in (0, 1)
    )
    assert pulled < plain / 4
    y = labels(X, 2)
    straight, swapped = (margins(make(ours, z_loss=0.3).fit(X, each)) for each in (y, 1 - y))
    np.testing.assert_allclose(straight, -swapped, atol=1e-5)
    assert straight.std() < margins(make(ours).fit(X, y)).std()


@each_classifier
@each_problem
def test_saved_models_need_only_the_plain_library(ours, classes, tmp_path):
    model = make(ours, label_smoothing=0.2, z_loss=0.01).fit(X, labels(X, classes))
    expected, path = model.predict_proba(X_NEW), tmp_path / "model.json"
    if ours is XGBClassifier:
        model.save_model(path)
        for loaded in xgboost.XGBClassifier(), XGBClassifier():
            loaded.load_model(path)
            assert_same(loaded, model)
    else:
        model.booster_.save_model(path)
        got = lightgbm.Booster(model_file=path).predict(X_NEW)
        np.testing.assert_array_equal(got, expected if classes > 2 else expected[:, 1])
    for copied in pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        np.testing.assert_array_equal(copied.predict_proba(X_NEW), expected)


def test_xgboost_checkpoints_hold_nothing_of_ours(tmp_path):
    callbacks = [xgboost.callback.TrainingCheckPoint(tmp_path, as_pickle=True, interval=4)]
    model = make(XGBClassifier, label_smoothing=0.1, callbacks=callbacks).fit(X, labels(X, 2))
    assert model.callbacks is callbacks
    (checkpoint,) = tmp_path.iterdir()
    assert b"fused_xent" not in checkpoint.read_bytes()


@each_classifier
def test_as_an_estimator(ours):
    model = make(ours, label_smoothing=0.2, z_loss=0.1)
    assert has_fit_parameter(model, "sample_weight")
    assert clone(model).get_params() == model.get_params()
    model.fit(X, labels(X, 2))
    for options in {"label_smoothing": 0, "z_loss": 0}, {"label_smoothing": 0.3}:
        model.set_params(**options).fit(X, labels(X, 3))
        assert_same(model, make(ours, **options).fit(X, labels(X, 3)))
    grid = {"label_smoothing": [0.9, 0.01]}
    search = GridSearchCV(make(ours), grid, scoring="neg_log_loss", cv=2).fit(X, labels(X, 3))
    assert search.best_params_ == {"label_smoothing": 0.01}


@each_classifier
def test_a_random_state_is_drawn_from_as_often(ours):
    models = both(ours, colsample_bytree=0.5)
    for model in models:
        model.set_params(random_state=np.random.RandomState(0)).fit(X, labels(X, 2))
    assert_same(*models)


def test_lightgbm_logs_no_more_and_no_less(capsys):
    def log(model):
        model.set_params(verbosity=1, force_col_wise=True, min_child_samples=200, num_leaves=8)
        model.fit(X, labels(X, 3), eval_X=X_NEW, eval_y=labels(X_NEW, 3)).predict(X)
        return [line for line in capsys.readouterr().out.splitlines() if "[Warning]" in line]

    ours, theirs = map(log, both(LGBMClassifier))
    assert theirs
    assert ours == theirs


@pytest.mark.parametrize(
    ("ours", "params", "message"),
    [
        (XGBClassifier, {"label_smoothing": 2}, "label_smoothing must be"),
        (XGBClassifier, {"objective": "binary:hinge"}, "objective must be .*hinge"),
        (XGBClassifier, {"objective": lambda y, p: (p - y, p * 0 + 1)}, "objective must be"),
        (LGBMClassifier, {"z_loss": -1}, "z_loss must be"),
        (LGBMClassifier, {"objective": "cross_entropy"}, "objective must be .*cross_entropy"),
        (LGBMClassifier, {"objective": lightgbm_objective()}, "objective must be"),
        (LGBMClassifier, {"neg_bagging": 0.5, "subsample_freq": 1}, "neg_bagging_fraction"),
        (LGBMClassifier, {"is_unbalance": True, "scale_pos_weight": 2}, "both"),
    ],
)
def test_what_cannot_take_effect_is_refused(ours, params, message):
    with pytest.raises(ValueError, match=message):
        make(ours, **TINY | params).fit(X, labels(X, 2))


def test_dart_is_scored_on_a_copy_of_the_training_set():
    y = labels(X, 3)
    models = both(LGBMClassifier, boosting_type="dart", drop_rate=1, skip_drop=0, uniform_drop=True)
    with pytest.raises(ValueError, match="a copy of X"):
        models[0].fit(X, y, eval_set=[(X, y)])
    assert_same_history(*(model.fit(X, y, eval_set=[(X.copy(), y)]) for model in models))
    assert_same(*models)


@pytest.mark.parametrize(
    ("ours", "objective"), [(XGBClassifier, "binary:hinge"), (LGBMClassifier, "cross_entropy")]
)
def test_any_objective_serves_without_options(ours, objective):
    models = (make(kind, objective=objective) for kind in (ours, ours.__bases__[0]))
    assert_same(*(model.fit(X, labels(X, 2)) for model in models))


def test_each_module_imports_only_its_own_library():
    code = """
import sys
for name in "boosting", "{}":
    __import__("fused_xent." + name)
    print(*sorted(sys.modules.keys() & ("xgboost", "lightgbm")))
"""
    for library in "xgboost", "lightgbm":
        assert run_python(code.format(library)).stdout == f"\n{library}\n"


def test_examples():
    run_page("docs/boosting.md")


@each_classifier
@each_problem
def test_a_focal_classifier_learns_and_is_less_confident(ours, classes):
    y = labels(X, classes)
    plain, focal = (
        clone(make(ours, focal_gamma=gamma, n_estimators=40)).fit(X, y) for gamma in (0, 2)
    )
    y_new = labels(X_NEW, classes)
    assert focal.score(X_NEW, y_new) > plain.score(X_NEW, y_new) - 0.03
    assert focal.predict_proba(X).max(1).mean() < plain.predict_proba(X).max(1).mean() - 0.05
