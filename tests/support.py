"""Data and comparisons that the tests share."""

import contextlib
import os
import subprocess
import sys
import textwrap
from typing import NamedTuple

import ml_dtypes
import numpy as np

import fused_xent
from fused_xent import _backends

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_TYPES = [np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")]
EXTRAS = ("logsumexp", "entropy", "prediction", "hessian")
# One width for each way through the C++ kernels: lanes, a band, a block, several blocks.
WIDTHS = [3, 17, 37, 131, 9001]

ENGINES = ["numpy", "numba"]
if "cpp" in _backends.present():
    from fused_xent import _xent_core

    ENGINES += _xent_core.instruction_sets()


@contextlib.contextmanager
def use_engine(engine):
    if engine in ("numpy", "numba"):
        yield engine
        return
    before = _xent_core.instruction_set()
    _xent_core.use_instruction_set(engine)
    try:
        yield "cpp"
    finally:
        _xent_core.use_instruction_set(before)


def batch(rows, classes, dtype="float32", spread=3.0, seed=0):
    rng = np.random.default_rng(seed)
    logits = (spread * rng.standard_normal((rows, classes), np.float32)).astype(dtype)
    return logits, rng.integers(classes, size=rows)


def soft_targets(shape, seed=1, axis=-1):
    q = np.random.default_rng(seed).random(shape)
    return q / q.sum(axis, keepdims=True)


def assert_same_bits(a, b):
    a, b = np.asarray(a), np.asarray(b)
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    assert a.tobytes() == b.tobytes()


def run_python(code, timeout=300, **environment):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def _split_off_specials(got, want):
    """Asserts that NaN and infinities agree, and returns both with 0 in their place."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    special = ~(np.isfinite(got) & np.isfinite(want))
    np.testing.assert_array_equal(got[special], want[special])
    return np.where(special, 0, got), np.where(special, 0, want)


def _exceeds(errors, sizes, relative, allowance):
    """A bound that is NaN or infinite would let any value through."""
    bound = relative * sizes + allowance
    assert np.isfinite(bound).all(), f"the bound is not finite: {relative} and {allowance}"
    assert np.shape(bound) == np.shape(errors)
    return ~(errors <= bound)


def assert_values_close(got, want, relative, allowance=0.0):
    got, want = _split_off_specials(got, want)
    failed = _exceeds(np.abs(got - want), np.abs(want), relative, allowance)
    assert not failed.any(), f"got {got[failed][:4]}, want {want[failed][:4]}"


def _norms(matrix, axis):
    size = np.abs(matrix).max(axis, keepdims=True, initial=0)
    return np.linalg.norm(matrix / np.where(size, size, 1), axis=axis) * size.squeeze(axis)


def assert_rows_close(got, want, relative, allowance=0.0, axis=-1):
    """The accuracy table's bound on each row's norm. A half type adds one rounding an element."""
    dtype = got.dtype
    got, want = _split_off_specials(got, want)
    error = np.abs(got - want)
    if dtype.itemsize == 2:
        info = ml_dtypes.finfo(dtype)
        spacing = np.maximum(np.abs(want) * float(info.eps), float(info.smallest_subnormal))
        error = np.maximum(error - spacing / 2, 0)
    errors, sizes = _norms(error, axis), _norms(want, axis)
    failed = _exceeds(errors, sizes, relative, allowance)
    assert not failed.any(), f"errors {errors[failed][:4]} in rows of norm {sizes[failed][:4]}"


def bounds(dtype):
    """The relative bound, and the size below which a term may be flushed."""
    if dtype.itemsize == 8:
        return 1e-13, np.finfo(np.float64).tiny
    return 1e-5, float(np.finfo(np.float32).tiny)


def numpy_reference(logits, targets, **options):
    return fused_xent.fused_softmax_xent(logits, targets, **options, backend="numpy")


class Allowances(NamedTuple):
    """The accuracy table's relative bound, and what cancelling and flushed terms add to it."""

    relative: float
    loss: np.ndarray
    grad: np.ndarray
    hessian: np.ndarray
    logsumexp: np.ndarray
    entropy: float


@np.errstate(all="ignore")
def allowances(logits, targets, options):
    exact, temperature = np.asarray(logits, np.float64), options.get("temperature", 1)
    relative, flushed = bounds(logits.dtype)
    flushed *= exact.shape[options.get("axis", -1)]
    if options.get("softcap"):
        relative += 8 * np.finfo(loss_type(logits.dtype)).eps * options["softcap"] / temperature
    loss_terms, gradient_terms, lse_terms = _term_sizes(exact, targets, options)
    gradient_terms = relative * gradient_terms / temperature
    # A term is flushed before it is scaled.
    flushed_gradient = flushed * _row_scales(exact, targets, options)
    return Allowances(
        relative,
        loss=relative * loss_terms + flushed,
        grad=gradient_terms * abs(options.get("grad_scale", 1)) + flushed_gradient,
        hessian=gradient_terms / temperature + flushed_gradient / min(temperature, 1),
        logsumexp=relative * lse_terms + flushed,
        entropy=flushed * 1000,
    )


def loss_type(dtype):
    return np.float64 if dtype.itemsize == 8 else np.float32


def assert_matches_reference(result, logits, targets, reference=numpy_reference, **options):
    """Holds a result to the accuracy table, against the reference on the same stored values."""
    options = {name: value for name, value in options.items() if name not in ("out", "backend")}
    axis, extras = options.get("axis", -1), options.get("extras", ())
    want = reference(np.asarray(logits, np.float64), targets, **options)
    allowed = allowances(logits, targets, options)
    relative = allowed.relative
    assert result.grad.dtype == logits.dtype.newbyteorder("=")
    assert result.loss.dtype == loss_type(logits.dtype)

    with np.errstate(all="ignore"):
        assert_values_close(result.loss, want.loss, relative, allowed.loss)
        assert_rows_close(result.grad, want.grad, relative, allowed.grad, axis)
        if "hessian" in extras:
            assert_rows_close(result.hessian, want.hessian, relative, allowed.hessian, axis)
        if "logsumexp" in extras:
            assert_values_close(result.logsumexp, want.logsumexp, relative, allowed.logsumexp)
    if "entropy" in extras:
        assert_values_close(result.entropy, want.entropy, relative, allowed.entropy)
    if "prediction" in extras:
        assert_same_bits(result.prediction, want.prediction)


@np.errstate(all="ignore")
def assert_linear_matches_reference(result, x, linear_weight, linear_bias, targets, **options):
    """Holds the loss and the three gradients of a layer whose logits are exact to the table.

    Each row of the logits' gradient has its bound, and the chain rule carries that onwards.
    """
    options.pop("chunk_size", None)
    loss, grad_x, grad_weight, grad_bias = result
    dtype, (classes, features) = x.dtype, linear_weight.shape
    x, w = x.astype(np.float64), linear_weight.astype(np.float64)
    logits = x @ w.T + (0 if linear_bias is None else linear_bias.astype(np.float64))
    np.testing.assert_array_equal(logits.astype(dtype).astype(np.float64), logits)
    want = numpy_reference(logits, targets, **options)
    allowed = allowances(logits.astype(dtype), targets, options)
    assert loss.dtype == loss_type(dtype)
    assert_values_close(loss, want.loss, allowed.relative, allowed.loss)

    sizes = _norms(np.nan_to_num(want.grad), -1)  # A row of NaN is compared by position.
    errors = allowed.relative * sizes + allowed.grad
    if dtype.itemsize == 2:
        # A product in a half type rounds its operand once, and its result once.
        info = ml_dtypes.finfo(dtype)
        errors = errors + float(info.eps) * sizes + classes**0.5 * float(info.smallest_subnormal)
    # NaN in a row's input spreads only through that row's gradient, and so only if it is counted.
    rows, grad = np.nan_to_num(x).reshape(-1, features), want.grad.reshape(-1, classes)
    assert grad_x.dtype == grad_weight.dtype == dtype
    assert_rows_close(grad_x, want.grad @ w, 0, errors * np.linalg.norm(w, 2))
    assert grad_weight.shape == w.shape
    assert_rows_close(
        grad_weight.ravel(), (grad.T @ rows).ravel(), 0, errors.ravel() @ _norms(rows, -1)
    )
    if linear_bias is None:
        assert grad_bias is None
    else:
        assert grad_bias.dtype == dtype
        assert_rows_close(grad_bias, grad.sum(0), 0, errors.sum())


def _row_scales(x, targets, options):
    """The most that the weights and options multiply a term of the gradient by, if above 1."""
    scale = max(1, abs(options.get("grad_scale", 1))) / options.get("temperature", 1)
    for name in "weight", "sample_weight":
        if options.get(name) is not None:
            scale *= np.abs(np.asarray(options[name], float)).max(initial=0)
    return np.fmax(1, scale / np.float64(abs(_divisor(x, targets, options)) or 1))


def _term_sizes(x, targets, options):
    """The size of the terms that can cancel in the loss, each gradient row and each logsumexp.

    With hard labels and weights of one sign nothing cancels, and the first two are 0.
    """
    axis, temperature = options.get("axis", -1), options.get("temperature", 1)
    top = np.abs(x.max(axis))
    lse = np.nan_to_num(top / temperature, posinf=0) + np.log(x.shape[axis])
    weights = {
        k: np.asarray(options[k], float)
        for k in ("weight", "sample_weight")
        if options.get(k) is not None
    }
    signed = any((w < 0).any() for w in weights.values())
    soft = np.shape(targets) == x.shape or options.get("label_smoothing") or options.get("z_loss")
    divisor = abs(_divisor(x, targets, options))
    # Without a denominator, the loss is NaN and the gradient exactly 0.
    if not (signed or soft) or not divisor:
        return 0, 0, lse

    def losses(**changes):
        kept = {k: v for k, v in options.items() if k not in ("extras", "grad_scale")}
        return fused_xent.cross_entropy(x, targets, **kept | changes, backend="numpy")

    positive = {name: np.abs(w) for name, w in weights.items()}
    rows = losses(**positive, reduction="none", normalizer=None)
    s = positive.get("sample_weight", np.ones(lse.shape)).reshape(lse.shape)
    z_loss = options.get("z_loss", 0)
    rows = np.nan_to_num(rows * signed + s * z_loss * lse**2, posinf=0)
    mass = positive.get("weight", np.ones(1)).max()
    if np.shape(targets) == x.shape:
        mass = mass * np.maximum(np.abs(np.asarray(targets, float)).sum(axis), 1)
    loss = rows if options.get("reduction") == "none" else rows.sum() / divisor
    return loss, s * (mass + 2 * z_loss * lse) / divisor, lse


def _divisor(x, targets, options):
    if options.get("reduction", "mean") != "mean":
        return 1
    if options.get("normalizer") is not None:
        return options["normalizer"]
    shares = np.ones(x.size // x.shape[options.get("axis", -1)])
    if options.get("sample_weight") is not None:
        shares = np.ravel(options["sample_weight"]).astype(float)
    if np.shape(targets) == x.shape and x.shape[options.get("axis", -1)] > 1:
        return shares.sum()
    labels = np.ravel(targets).astype(np.int64)
    counted = labels != options.get("ignore_index", -100)
    if options.get("weight") is not None and np.shape(targets) != x.shape:
        return (shares[counted] * np.asarray(options["weight"])[labels[counted]]).sum()
    return shares[counted].sum()


def check(xent, logits, targets, reference=numpy_reference, **options):
    """Runs a call and holds it to the reference."""
    before = logits.copy()
    result = xent(logits, targets, **options)
    assert_matches_reference(result, before, targets, reference, **options)
    return result
