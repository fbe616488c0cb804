"""Run by test_keras.py for each backend, because Keras fixes that when it is imported."""

import copy
import itertools
import pickle

import keras
import numpy as np
import pytest

import fused_xent
import fused_xent.keras as ours
from support import run_python
from test_docs import run_docstrings

BACKEND = keras.backend.backend()
SPARSE, DENSE = NAMES = "SparseCategoricalCrossentropy", "CategoricalCrossentropy"
OPTIONS = {"temperature": 0.7, "softcap": 3.0, "z_loss": 0.01}
RNG = np.random.default_rng(0)
LOGITS, LABELS = RNG.normal(size=(6, 4, 9)).astype("f4"), RNG.integers(9, size=(6, 4))
WEIGHTS = RNG.choice([0, 0.5, 2], (6, 4)).astype("f4")
TOKENS = RNG.integers(5, size=(6, 4))


def targets_for(name, labels=LABELS):
    return labels if name == SPARSE else np.eye(9, dtype="f4")[labels]


def close(got, want, tolerance=1e-5):
    got, want = map(keras.ops.convert_to_numpy, (got, want))
    np.testing.assert_allclose(got, want, tolerance, tolerance / 10, strict=True)


def both(name, **arguments):
    return [getattr(module, name)(**arguments) for module in (ours, keras.losses)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "reduction", ["sum_over_batch_size", "sum", "mean", "mean_with_sample_weight", "none", None]
)
def test_every_reduction_with_weights_and_masks(name, reduction):
    extras = [{}, {"ignore_class": 3} if name == SPARSE else {"label_smoothing": 0.1}]
    cases = itertools.product(extras, [None, WEIGHTS, WEIGHTS[..., None]], [False, True])
    # Keras 3.10 cannot broadcast weights against a mask.
    for extra, weight, masked in [*cases, ({}, 2.0, False), ({}, WEIGHTS[:, :1], False)]:
        logits = keras.ops.convert_to_tensor(LOGITS * (TOKENS > 0)[..., None].astype("f4"))
        logits = keras.layers.Masking()(logits) if masked else logits
        losses = both(name, from_logits=True, reduction=reduction, **extra)
        close(*(loss(targets_for(name), logits, copy.copy(weight)) for loss in losses))


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        (SPARSE, LABELS.astype("f4")),
        (SPARSE, LABELS.astype("u1")[..., None]),
        (DENSE, targets_for(DENSE).astype(bool)),
        (DENSE, targets_for(DENSE)[..., None]),
    ],
)
def test_targets_of_other_types_and_shapes(name, targets):
    close(*(loss(targets, LOGITS) for loss in both(name, from_logits=True)))


@pytest.mark.parametrize("name", NAMES)
def test_another_axis_and_probabilities(name):
    targets = LABELS if name == SPARSE else targets_for(name).swapaxes(1, 2)
    loss = getattr(ours, name)(from_logits=True, axis=1, reduction=None, **OPTIONS)
    want = fused_xent.cross_entropy(LOGITS, LABELS, reduction="none", **OPTIONS)
    close(loss(targets, LOGITS.swapaxes(1, 2)), want)
    close(*(loss(targets_for(name), fused_xent.softmax(LOGITS)) for loss in both(name)))


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        (SPARSE, {"label_smoothing": 0.1}),
        (SPARSE, {"focal_gamma": 2}),
        (DENSE, {"label_smoothing": 0.1}),
    ],
)
def test_our_options_also_in_copies(name, extra):
    loss = getattr(ours, name)(from_logits=True, **OPTIONS, **extra)
    want = fused_xent.cross_entropy(LOGITS, LABELS, **OPTIONS, **extra)
    stored = keras.losses.deserialize(keras.losses.serialize(loss))
    for twin in loss, stored, copy.deepcopy(loss), pickle.loads(pickle.dumps(loss)):
        assert type(twin) is type(loss)
        close(twin(targets_for(name), LOGITS), want)


def test_a_subclass_gets_the_type_that_keras_gives_it():
    class Penalised(ours.SparseCategoricalCrossentropy):
        def call(self, y_true, y_pred):
            return super().call(y_true, y_pred) + keras.ops.max(y_pred, -1) ** 2

    loss, logits = Penalised(True, z_loss=0.1), (300 * LOGITS).astype("f2")
    close(loss(LABELS, logits), loss(LABELS, logits.astype("f4")))


def test_rows_that_do_not_count_with_our_options():
    loss = ours.SparseCategoricalCrossentropy(True, ignore_class=-1, z_loss=0.1)
    logits = np.where(WEIGHTS[..., None] == 2, np.nan, LOGITS)
    labels = np.select([WEIGHTS == 2, WEIGHTS == 0], [-1, 0 if BACKEND == "torch" else -7], LABELS)
    want = loss(np.where(WEIGHTS == 2, -1, LABELS), LOGITS, WEIGHTS.copy())
    close(loss(labels, logits, WEIGHTS.copy()), want)


def test_bad_arguments():
    with pytest.raises(ValueError, match="softcap needs from_logits=True"):
        ours.CategoricalCrossentropy(softcap=30)
    with pytest.raises(ValueError, match="temperature must be finite and > 0"):
        ours.SparseCategoricalCrossentropy(True, temperature=0)
    for name in NAMES:
        with pytest.raises(ValueError, match="y_true must have shape"):
            getattr(ours, name)(True, z_loss=0.1)(targets_for(name)[:1], LOGITS)


class TestOnOurLoss:
    """For JAX and torch."""

    def test_the_docstrings(self):
        run_docstrings("fused_xent.keras")

    def test_a_label_that_is_no_class(self):
        (loss, own), labels = both(SPARSE, from_logits=True), np.where(WEIGHTS, LABELS, -100)
        close(loss(labels, LOGITS), own(labels, LOGITS))
        labels = np.where(WEIGHTS, LABELS, 255)
        if BACKEND == "torch":
            with pytest.raises(fused_xent.LabelError, match="255"):
                loss(labels, LOGITS)
        else:
            assert np.isnan(loss(labels, LOGITS))
            close(loss(labels, LOGITS, WEIGHTS), own(labels, LOGITS, WEIGHTS))

    def test_a_half_typed_loss_does_not_round_the_labels(self):
        loss = ours.SparseCategoricalCrossentropy(True, dtype="mixed_bfloat16")
        value = loss(np.array([999]), 9 * np.eye(1000, dtype="f4")[999:])
        assert keras.backend.standardize_dtype(value.dtype) == "bfloat16"
        assert float(value) == pytest.approx(np.log1p(999 / np.exp(9)), 0.01)

    def test_symbolic_tensors(self):
        inputs = keras.Input((4,), dtype="int32"), keras.Input((4, 9))
        loss = ours.SparseCategoricalCrossentropy(True, reduction=None)
        close(keras.Model(inputs, loss.call(*inputs))((LABELS, LOGITS)), loss(LABELS, LOGITS))

    @staticmethod
    def model(loss, policy="float32", shape=(4,)):
        keras.utils.set_random_seed(0)
        layers = [
            keras.Input(shape, dtype="int32"),
            keras.layers.Embedding(5, 8, mask_zero=True, dtype=policy),
            keras.layers.Dense(9, dtype=policy),
        ]
        model, optimizer = keras.Sequential(layers), keras.optimizers.SGD(1.0)
        if policy == "mixed_float16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        model.compile(optimizer, loss, metrics=["accuracy"])
        return model

    @pytest.mark.parametrize(
        ("name", "policy", "arguments", "weighting"),
        [
            (SPARSE, "float32", {"ignore_class": 3}, {"sample_weight": WEIGHTS}),
            (
                SPARSE,
                "mixed_bfloat16",
                {},
                {"class_weight": dict(enumerate(np.linspace(0.2, 2, 9)))},
            ),
            (DENSE, "mixed_float16", {"label_smoothing": 0.1}, {}),
        ],
    )
    def test_training_gives_the_weights_of_keras(self, name, policy, arguments, weighting):
        x, y = TOKENS, targets_for(name)
        if "class_weight" in weighting:  # Keras takes those only for one label a sample.
            x, y = x.ravel(), y.ravel()
        losses = both(name, from_logits=True, **arguments)
        models = [self.model(loss, policy, x.shape[1:]) for loss in losses]
        got, want = (
            model.fit(x, y, len(x) // 2, 4, 0, shuffle=False, **weighting).history["loss"]
            for model in models
        )
        tolerance = 1e-5 if policy == "float32" else 1e-2
        assert got[-1] < 0.95 * got[0]
        close(np.array(got), np.array(want), tolerance)
        for pair in zip(*(model.get_weights() for model in models), strict=True):
            close(*pair, tolerance)

    def test_a_saved_model_loads(self, tmp_path):
        model = self.model(ours.SparseCategoricalCrossentropy(True, 3, **OPTIONS, focal_gamma=2))
        model.save(path := str(tmp_path / "model.keras"))
        done = run_python(f"""
            import keras, numpy, fused_xent.keras
            model = keras.saving.load_model({path!r})
            print(model.test_on_batch(*numpy.array({[TOKENS.tolist(), LABELS.tolist()]}))[0])
        """)
        assert done.returncode == 0, done.stderr
        assert float(done.stdout) == pytest.approx(model.test_on_batch(TOKENS, LABELS)[0])
