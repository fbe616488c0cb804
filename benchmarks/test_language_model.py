"""The linear form at hidden size 768 and 50257 classes, and distilgpt2."""

import functools
from pydoc_data.topics import topics

import numpy as np
import pytest

import fused_xent
from common import bare_products

torch = pytest.importorskip("torch")
F, checkpoint = torch.nn.functional, pytest.importorskip("torch.utils.checkpoint").checkpoint
MODEL = "distilbert/distilgpt2"


@functools.lru_cache(maxsize=1)
def layer(tokens, dtype, ignored):
    """Inputs, and the exact loss and input gradient of the first 16 rows."""
    torch.manual_seed(0)
    x, w = torch.randn(tokens, 768).to(dtype), (0.1 * torch.randn(50257, 768)).to(dtype)
    y = torch.randint(50257, (tokens,))
    if ignored:
        y[1::2] = -100
    arrays = x[:16].double().numpy(), w.double().numpy(), y[:16].numpy()
    exact = fused_xent.fused_linear_xent(*arrays, normalizer=(y >= 0).sum().item(), backend="numpy")
    return x.requires_grad_(), w.requires_grad_(), y, exact.grad_x


def loss_function(name):
    if name == "fused-xent":
        return pytest.importorskip("fused_xent.torch").linear_cross_entropy
    if name == "torch, chunked":
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=256, chunking_method=None)
        return functools.partial(F.linear_cross_entropy, options=options)
    return lambda x, w, y: F.cross_entropy(F.linear(x, w), y)


PEERS = ["fused-xent", "three products", "torch", "torch, chunked"]
CASES = [
    *((2048, torch.float32, False, name) for name in PEERS),
    (2048, torch.float32, True, "fused-xent"),
    (20480, torch.float32, False, "fused-xent"),
    (2048, torch.bfloat16, False, "fused-xent"),
    # Without bfloat16 hardware, torch needs minutes for each call at the full size.
    *((64, torch.bfloat16, False, name) for name in PEERS),
]


@pytest.mark.parametrize(("tokens", "dtype", "ignored", "name"), CASES, ids=str)
def test_linear(measure, tokens, dtype, ignored, name):
    x, w, y, exact = layer(tokens, dtype, ignored)
    row = f"{tokens} tokens, {str(dtype).removeprefix('torch.')}{', half ignored' * ignored}"
    if name == "three products":
        return measure("linear", row, name, *bare_products(x, w), rounds=3)

    def check(grads):
        error = np.linalg.norm(grads[0][:16].double().numpy() - exact) / np.linalg.norm(exact)
        assert error < (1e-4 if dtype == torch.float32 else 5e-2)

    function = loss_function(name)
    return measure(
        "linear",
        row,
        name,
        lambda: torch.autograd.grad(function(x, w, y), (x, w)),
        check,
        rounds=1 if tokens > 2048 else 3,
        large=True,
    )


@pytest.mark.parametrize("name", ["fused-xent", "torch"])
@pytest.mark.parametrize("wrapping", ["plain", "checkpoint"])
def test_many_small_calls(measure, wrapping, name):
    x, w = torch.randn(30, 16, 256), (0.1 * torch.randn(16000, 256)).requires_grad_()
    y, function = torch.randint(16000, (30, 16)), loss_function(name)
    if wrapping == "checkpoint":
        function = functools.partial(checkpoint, function, use_reentrant=False)
    want = torch.autograd.grad(30 * loss_function("torch")(x.flatten(0, 1), w, y.flatten()), w)
    measure(
        "calls",
        wrapping,
        name,
        lambda: torch.autograd.grad(sum(function(x[i], w, y[i]) for i in range(30)), w),
        lambda grads: torch.testing.assert_close(grads, want),
        large=True,
    )


def distilgpt2(tokens):
    transformers = pytest.importorskip("transformers")
    text = " ".join(topics[name] for name in ("execmodel", "specialnames"))
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL), torch.tensor(ids[:tokens])


@pytest.mark.parametrize("name", ["stock", "causal_lm_loss", "patch"])
def test_training_step(measure, name):
    model, tokens = distilgpt2(2048)
    from fused_xent.transformers import causal_lm_loss, patch

    def step():
        torch.manual_seed(0)
        loss = model(tokens.view(8, 256), labels=tokens.view(8, 256)).loss
        torch.autograd.grad(loss, list(model.parameters()))
        return loss.item()

    model.train()
    stock = step()
    if name == "patch":
        patch(model)
    elif name == "causal_lm_loss":
        model.loss_function = causal_lm_loss
    measure(
        "distilgpt2",
        "8 × 256 tokens",  # noqa: RUF001
        name,
        step,
        lambda loss: np.testing.assert_allclose(loss, stock, 1e-5),
        rounds=3,
        large=True,
    )


@pytest.mark.parametrize("name", ["fused-xent", "torch", "optax"])
def test_accuracy_on_real_logits(measure, name):
    model, tokens = distilgpt2(1025)
    with torch.no_grad():
        x, y = model(tokens[None, :-1]).logits[0].numpy(), tokens[1:].numpy()

    def call():
        if name == "fused-xent":
            return fused_xent.fused_softmax_xent(x, y, reduction="none")
        if name == "torch":
            logits = torch.from_numpy(x).requires_grad_()
            loss = F.cross_entropy(logits, torch.from_numpy(y), reduction="none")
            return loss.detach(), torch.autograd.grad(loss.sum(), logits)[0]
        jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
        loss, pull_back = jax.vjp(
            lambda x: optax.softmax_cross_entropy_with_integer_labels(x, y), x
        )
        return loss, pull_back(np.ones(len(y), np.float32))[0]

    loss, grad = map(np.asarray, call())
    exact = fused_xent.fused_softmax_xent(
        x.astype(np.float64), y, reduction="none", backend="numpy"
    )
    errors = {
        "loss_error": float(np.max(abs(loss / exact.loss - 1))),
        "gradient_error": float(
            np.max(np.linalg.norm(grad - exact.grad, axis=1) / np.linalg.norm(exact.grad, axis=1))
        ),
    }
    measure(
        "accuracy",
        name,
        "time",
        call,
        lambda got: np.testing.assert_allclose(got[0], exact.loss, atol=1e-3),
        rounds=1,
        **errors,
    )
