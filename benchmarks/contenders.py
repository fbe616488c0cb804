"""Each contender takes NumPy logits and targets, and returns a call that gives (loss, gradient)."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fused_xent
from fused_xent._inputs.tensors import to_library_of, view_of_torch

THREADS = fused_xent.get_num_threads()
TORCH_EAGER = "torch, huge pages" if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" else "torch"


def ours(logits, targets, **options):
    return functools.partial(fused_xent.fused_softmax_xent, logits, targets, **options)


def torch_step(logits, targets, compiled=False, loss_function=None):
    torch = pytest.importorskip("torch")
    torch.set_num_threads(THREADS)
    x, y = (to_library_of(torch.empty(0), array) for array in (logits, targets))
    x.requires_grad_()
    loss_function = loss_function or torch.nn.functional.cross_entropy
    if compiled:
        torch.compiler.reset()
        loss_function = torch.compile(loss_function, dynamic=False)

    def step():
        loss = loss_function(x, y)
        return loss.detach(), view_of_torch(*torch.autograd.grad(loss, x))

    return step


def jax_step(logits, targets, module="optax"):
    jax, losses = pytest.importorskip("jax"), pytest.importorskip(module)
    soft = logits.shape == targets.shape
    loss = (
        losses.softmax_cross_entropy if soft else losses.softmax_cross_entropy_with_integer_labels
    )
    with jax.enable_x64(logits.dtype == np.float64):
        operands = jax.numpy.array(logits), jax.numpy.array(targets)
        step = (
            jax.jit(jax.value_and_grad(lambda x, y: loss(x, y).mean())).lower(*operands).compile()
        )
    return lambda: jax.block_until_ready(step(*operands))


def _labels_and_whole_floats(logits, targets):
    if logits.itemsize == 2 or logits.shape == targets.shape:
        pytest.skip("takes only labels, and float32 or float64")


def sklearn_step(logits, targets):
    _labels_and_whole_floats(logits, targets)
    loss = pytest.importorskip("sklearn._loss").HalfMultinomialLoss(n_classes=logits.shape[1])
    # It has no mean, so it is timed without one, and scaled only to be checked.
    return functools.partial(
        loss.loss_gradient, targets.astype(logits.dtype), logits, n_threads=THREADS
    )


def scipy_step(logits, targets):
    _labels_and_whole_floats(logits, targets)
    log_softmax, rows = pytest.importorskip("scipy.special").log_softmax, np.arange(len(logits))

    def step():
        values = log_softmax(logits, axis=1)
        loss = -values[rows, targets].mean()
        np.exp(values, out=values)
        values[rows, targets] -= 1
        values /= len(rows)
        return loss, values

    return step


_copiers = ThreadPoolExecutor(THREADS)


def copy_step(logits, out=None):
    """A copy on all threads, into `out` or into new memory."""

    def step():
        target = np.empty_like(logits) if out is None else out
        if logits.nbytes < 1 << 22:  # too small to repay a thread
            np.copyto(target, logits)
            return target
        (mine, *others) = zip(
            *(np.array_split(a.reshape(-1), THREADS) for a in (target, logits)), strict=True
        )
        waiting = [_copiers.submit(np.copyto, *pair) for pair in others]
        np.copyto(*mine)
        for copy in waiting:
            copy.result()
        return target

    return step


CONTENDERS = {
    "fused-xent": ours,
    "numba": functools.partial(ours, backend="numba"),
    "numpy": functools.partial(ours, backend="numpy"),
    TORCH_EAGER: torch_step,
    "torch.compile": functools.partial(torch_step, compiled=True),
    "optax": jax_step,
    "scikit-learn": sklearn_step,
    "SciPy": scipy_step,
}
