"""The torch modules and the patched model that a release stored."""

import numpy as np
import pytest

from test_stored import load

torch = pytest.importorskip("torch")


def assert_as_stored(loss, source, then):
    np.testing.assert_allclose(loss.detach(), then["loss"], 1e-5)
    np.testing.assert_allclose(torch.autograd.grad(loss, source)[0], then["grad"], 1e-5, 1e-7)


@pytest.mark.parametrize("name", ["cross_entropy_loss", "linear_cross_entropy_loss"])
def test_loss_modules(name):
    module, then = load(name)
    x = torch.tensor(then["x"], requires_grad=True)
    assert_as_stored(module(x, torch.tensor(then["y"])), x, then)


def test_a_patched_model():
    pytest.importorskip("transformers")
    model, then = load("patched_model")
    tokens = torch.tensor(then["tokens"])
    output = model(tokens, labels=tokens)
    assert output.logits is None
    assert_as_stored(output.loss, model.lm_head.weight, then)
