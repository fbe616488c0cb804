"""The torch modules and the patched model that a release stored."""

import numpy as np
import pytest

from test_stored import each_format, load

torch = pytest.importorskip("torch")


def assert_as_stored(loss, source, then):
    np.testing.assert_allclose(loss.detach(), then["loss"], 1e-5)
    np.testing.assert_allclose(torch.autograd.grad(loss, source)[0], then["grad"], 1e-5, 1e-7)


@pytest.mark.parametrize("name", ["cross_entropy_loss", "linear_cross_entropy_loss"])
@each_format
def test_loss_modules(folder, name):
    module, then = load(folder, name)
    x = torch.tensor(then["x"], requires_grad=True)
    assert_as_stored(module(x, torch.tensor(then["y"])), x, then)


@each_format
def test_a_patched_model(folder):
    pytest.importorskip("transformers")
    model, then = load(folder, "patched_model")
    tokens = torch.tensor(then["tokens"])
    output = model(tokens, labels=tokens)
    assert not output.logits.is_computed()
    assert_as_stored(output.loss, model.lm_head.weight, then)
