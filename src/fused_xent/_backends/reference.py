"""The formulas in plain float64 NumPy, to check the other backends against."""

import math

import numpy as np

from fused_xent._float_mode import default_float_mode
from fused_xent._problem import (
    FLOAT64,
    GRADIENT,
    LOG_SOFTMAX,
    LOSS_TYPES,
    MEAN,
    Array,
    BadRowError,
    Problem,
)


def _rows(matrix: Array) -> Array:
    return np.array(matrix, FLOAT64, order="C").reshape(-1, matrix.shape[-1])


def _sum(terms: Array) -> Array:
    return terms.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]


def _row_weights(problem: Problem) -> tuple[Array, Array]:
    """Each row's weight s, which is 0 if the row is ignored, and its label."""
    rows, classes = math.prod(problem.logits.shape[:-1]), problem.logits.shape[-1]
    s = np.ones(rows) if problem.sample_weight is None else problem.sample_weight.astype(FLOAT64)
    if problem.labels is None:
        return s, np.zeros(rows, np.int64)
    labels = problem.labels.astype(np.int64)
    whole = labels == problem.labels
    ignored = whole & (labels == problem.options.ignore_index)
    bad = ~ignored & ~(whole & (labels >= 0) & (labels < classes))
    if bad.any():
        raise BadRowError(int(bad.argmax()))
    return np.where(ignored, 0, s), np.where(ignored, 0, labels)


@default_float_mode
def denominator(problem: Problem, threads: int, /) -> float:
    s, labels = _row_weights(problem)
    if problem.labels is not None and problem.weight is not None:
        s = np.where(s == 0, 0, s * problem.weight[labels])
    return float(s.sum())


def _target_mass(problem: Problem, labels: Array) -> Array:
    """a = w * ((1 - smoothing) * q + smoothing / C)"""
    classes, smoothing = problem.logits.shape[-1], problem.options.label_smoothing
    if problem.probabilities is not None:
        q = _rows(problem.probabilities)
    else:
        q = (labels[:, None] == np.arange(classes)).astype(FLOAT64)
    a: Array = (1 - smoothing) * q + smoothing / classes
    if problem.weight is None:
        return a
    # A hard label does not involve the other classes' weights, even if they are not finite.
    return np.where((a == 0) & (problem.labels is not None), 0, problem.weight * a)


@default_float_mode
def evaluate(problem: Problem, threads: int, /) -> float:
    options, temperature = problem.options, problem.options.temperature
    weights, labels = _row_weights(problem)
    s = weights[:, None]
    divisor = 1.0
    if options.reduction == MEAN:
        divisor = (
            denominator(problem, threads) if options.normalizer is None else options.normalizer
        )

    def emit(output: Array | None, values: Array, keep: Array = s != 0, blank: int = 0) -> None:
        if output is not None:
            output[...] = np.where(keep, values, blank).reshape(output.shape)

    x = z = _rows(problem.logits)
    slope: Array | float = 1.0
    if (cap := options.softcap) is not None:
        z = np.where(np.isinf(x), x, cap * np.tanh(x / cap))
        slope = np.where(np.isinf(x), 1, (1 / np.cosh(x / cap)) ** 2)

    # The top class's exponential is exactly 1. Keeping it out of the sum saves the small ones.
    peak = z.max(axis=1, keepdims=True)
    top = np.arange(z.shape[1]) == z.argmax(axis=1, keepdims=True)
    # Near exp's limit, a second rounding of its argument would use up float64's error bound.
    exact = np.longdouble if problem.logits.dtype == FLOAT64 and temperature != 1 else FLOAT64
    shifted = np.subtract(z, peak, dtype=exact) / temperature
    e, shifted = np.exp(shifted).astype(FLOAT64, copy=False), shifted.astype(FLOAT64, copy=False)
    rest = np.where(np.isfinite(peak), _sum(np.where(top, 0, e)), np.nan)
    p, log_p = e / (1 + rest), shifted - np.log1p(rest)
    lse = peak / temperature + np.log1p(rest)

    emit(problem.logsumexp, lse)
    if problem.entropy is not None:
        emit(problem.entropy, 0 - _sum(np.where(p == 0, 0, p * log_p)))
    emit(problem.prediction, x.argmax(axis=1, keepdims=True), blank=-1)
    if problem.output != GRADIENT:
        emit(problem.out, log_p if problem.output == LOG_SOFTMAX else p)
        return 0.0

    a = _target_mass(problem, labels)
    pull = options.z_loss * lse if options.z_loss else 0 * rest
    z_term = pull * lse if options.z_loss else pull
    loss = s * (z_term - _sum(np.where(a == 0, 0, a * log_p)))
    emit(problem.row_loss, loss)

    differentiable = (s != 0) & (divisor != 0)
    mass = _sum(a) + 2 * pull
    one_minus_p = np.where(top, rest / (1 + rest), 1 - p)
    if problem.out is not None:
        # p * mass - a, rearranged at the top class so that nothing cancels.
        at_top = p * (_sum(np.where(top, 0, a)) + 2 * pull) - a * one_minus_p
        dz = np.where(top, at_top, p * mass - a)
        emit(
            problem.out,
            dz * slope * (s / divisor * options.grad_scale / temperature),
            differentiable,
        )
    if problem.hessian is not None:
        d2z = p * one_minus_p * mass + 2 * options.z_loss * p**2
        emit(problem.hessian, d2z * (s / divisor / temperature / temperature), differentiable)
    reduced = np.where(s != 0, loss, 0).sum() / divisor if divisor else math.nan
    return float(LOSS_TYPES[problem.logits.dtype].type(reduced))
