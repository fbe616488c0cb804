"""The common calls of torch and JAX reach the core by the shortest way."""

import re
from unittest import mock

import pytest

from fused_xent._host.batch import Batch
from support import batch, soft_targets


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("classes", [10, 5000], ids=["early gradient", "late gradient"])
def test_dense_tensors_go_straight_to_the_core(dtype, reduction, classes):
    torch = pytest.importorskip("torch")
    from fused_xent.torch import CrossEntropyLoss, cross_entropy

    x, labels = map(torch.from_numpy, batch(8, classes))
    x = x.to(getattr(torch, dtype)).requires_grad_()
    module = CrossEntropyLoss(torch.ones(classes), reduction=reduction, label_smoothing=0.1)
    steps = [
        lambda: cross_entropy(x, labels, reduction=reduction),
        lambda: cross_entropy(x, x.detach().softmax(1), reduction=reduction),
        lambda: cross_entropy(x.view(2, classes, 4), labels.view(2, 4), reduction=reduction),
        lambda: module(x, labels),
    ]
    with mock.patch.object(Batch, "evaluate", autospec=True, side_effect=Batch.evaluate) as general:
        for step in steps:
            # Torch's operations are the other way around the dense call, and they need an exp.
            with torch.profiler.profile(acc_events=True) as profile:
                step().sum().backward()
            assert not general.called
            assert not {"aten::exp", "aten::exp_"} & {event.name for event in profile.events()}
        cross_entropy(x[:, ::2], labels // 2, reduction=reduction)
        assert general.called


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "z_loss": 1e-4}], ids=str)
def test_a_compiled_jax_step_leaves_all_arithmetic_to_the_handler(dtype, soft, options):
    jax = pytest.importorskip("jax")
    import fused_xent.jax as ours
    from fused_xent.jax._custom_call import _TARGET, Step

    x, labels = batch(64, 100, dtype)
    targets = soft_targets(x.shape) if soft else labels
    loss = ours.softmax_cross_entropy if soft else ours.softmax_cross_entropy_with_integer_labels

    def mean(x, targets):
        return loss(x, targets, **options).mean()

    backward = Step.RESCALE if dtype == "float32" else Step.GRADIENT
    for function, steps in (mean, [Step.LOSS]), (jax.value_and_grad(mean), [Step.LOSS, backward]):
        text = jax.jit(function).lower(x, targets).compile().as_text()
        # The step is the first of a call's options.
        found = re.findall(rf"{re.escape(_TARGET)}.*options = \w+<(?:f64: |\[)(\d)", text)
        assert sorted(map(int, found)) == steps
        assert "exponential" not in text
