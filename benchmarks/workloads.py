"""Seeded inputs, and the check of a result against the reference."""

import functools

import numpy as np

import fused_xent


def label(shape):
    return " × ".join(map(str, shape))  # noqa: RUF001


@functools.lru_cache(maxsize=1)
def workload(shape, dtype="float32", spread=3, soft=False, axis=-1, order="C"):
    rng = np.random.default_rng(0)
    logits = np.asarray(spread * rng.standard_normal(shape, np.float32), dtype, order)
    if soft:
        return logits, fused_xent.softmax(rng.standard_normal(shape, np.float32), axis)
    return logits, rng.integers(shape[axis], size=np.delete(shape, axis))


def checker(logits, targets, tolerance=1e-4, **options):
    """Returns a check of (loss, gradient). The gradient is held to a sample of the rows.

    The tolerance tells a right result from a wrong one, for the peers too; the tests hold the
    accuracy table.
    """
    if logits.itemsize == 2:
        tolerance = 2e-2
    axis = options.pop("axis", -1)
    loss = fused_xent.cross_entropy(logits, targets, axis=axis, **options)
    sample = slice(None, None, 1 + logits.size // 2_000_000)
    part = logits[sample].astype(np.float64), targets[sample]
    reference = functools.partial(
        fused_xent.fused_softmax_xent, axis=axis, backend="numpy", **options
    )
    part_loss, direction = reference(*part)
    # Two means share their gradients' rows up to the ratio of their denominators.
    share = _denominator(logits[sample], targets[sample], axis, options) / _denominator(
        logits, targets, axis, options
    )
    ours = fused_xent.cross_entropy(logits[sample], targets[sample], axis=axis, **options)
    np.testing.assert_allclose(ours, part_loss, 1e-5)

    def check(result):
        got_loss, grad = result
        np.testing.assert_allclose(float(got_loss), loss, tolerance)
        if grad is not None:
            error = np.asarray(grad)[sample].astype(np.float64) - share * direction
            assert np.linalg.norm(error) <= tolerance * share * np.linalg.norm(direction)

    return check


def _denominator(logits, targets, axis, options):
    if targets.shape == logits.shape:
        return logits.size / logits.shape[axis]
    return options.get("weight", np.ones(logits.shape[axis]))[targets[targets >= 0]].sum()


def bare_products(x, w, *other_layers):
    """Returns a call of a layer's three products and one of each other layer, and a check."""
    import torch

    x, w = x.detach(), w.detach()
    logits, grad_x, grad_w = x.new_empty(len(x), len(w)), torch.empty_like(x), torch.empty_like(w)

    def call():
        for hidden, weight in *other_layers, (x, w):
            torch.mm(hidden, weight.T, out=logits)
        return torch.mm(logits, w, out=grad_x), torch.mm(logits.T, x, out=grad_w)

    return call, lambda grads: np.testing.assert_array_equal(grads[0].isfinite(), True)
