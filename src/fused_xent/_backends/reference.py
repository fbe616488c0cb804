"""The formulas in plain float64 NumPy, to check the other backends against."""

import math

import numpy as np

from fused_xent._backends.protocol import (
    FLOAT64,
    LOSS_TYPES,
    STATISTICS,
    Array,
    BadRowError,
    DivergenceProblem,
    Problem,
    Shard,
)
from fused_xent._formulas.cross_entropy import LONE_TOP_REST
from fused_xent._formulas.divergence import divergence_rows
from fused_xent._runtime.float_mode import default_float_mode


def _as_rows(matrix: Array) -> Array:
    return np.array(matrix, FLOAT64, order="C").reshape(-1, matrix.shape[-1])


def _sum(terms: Array) -> Array:
    return terms.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]


def _product(mass: Array, value: Array) -> Array:
    """No mass on a masked class costs nothing."""
    return np.where(mass == 0, 0, mass * value)


class _Targets:
    """Each row's weight s, which is 0 if the row is ignored, its label, and that label's weight."""

    def __init__(self, problem: Problem) -> None:
        rows, classes = math.prod(problem.logits.shape[:-1]), problem.logits.shape[-1]
        self.shard = problem.shard or Shard(0, classes)
        s = np.ones(rows) if problem.sample_weight is None else problem.sample_weight
        labels, self.label_weight = np.full(rows, -1), np.ones((rows, 1))
        if problem.labels is not None:
            labels = problem.labels.astype(np.int64)
            whole = labels == problem.labels
            ignored = whole & (labels == problem.ignore_index)
            bad = ~ignored & ~(whole & (labels >= 0) & (labels < self.shard.all_classes))
            if bad.any():
                raise BadRowError(int(bad.argmax()))
            s, labels = np.where(ignored, 0, s), np.where(ignored, 0, labels)
            if problem.weight is not None:
                self.label_weight = problem.weight[labels, None]
        self.s, self.labels = s.astype(FLOAT64)[:, None], labels[:, None]
        self.denominator = float(_product(self.s, self.label_weight).sum())


class _Rows(_Targets):
    """The capped logits z and their slope; the mass a on each class, and `label_mass` beside it."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.problem, smoothing = problem, problem.loss.label_smoothing
        self.x = self.z = x = _as_rows(problem.logits)
        self.slope: Array | float = 1.0
        if (cap := problem.loss.softcap) is not None:
            self.z = np.where(np.isinf(x), x, cap * np.tanh(x / cap))
            self.slope = np.where(np.isinf(x), 1, (1 / np.cosh(x / cap)) ** 2)

        classes = self.shard.first_class + np.arange(x.shape[1])
        self.is_label = self.labels == classes
        self.a = np.full(x.shape, smoothing / self.shard.all_classes)
        self.label_mass = (1 - smoothing) * self.label_weight * (problem.labels is not None)
        if problem.probabilities is not None:
            self.a += (1 - smoothing) * _as_rows(problem.probabilities)
        # A hard label does not involve the other classes' weights, even if they are not finite.
        if problem.weight is not None and (smoothing or problem.labels is None):
            self.a *= problem.weight[classes]

    def exponentiate(self, top: Array) -> None:
        temperature = self.problem.loss.temperature
        # Near exp's limit, a second rounding of its argument would use up float64's error bound.
        wide = self.problem.logits.dtype == FLOAT64 and temperature != 1
        shifted = np.subtract(self.z, top, dtype=np.longdouble if wide else FLOAT64) / temperature
        self.e, self.shifted = np.exp(shifted).astype(FLOAT64), shifted.astype(FLOAT64)

    def measure(self) -> Array:
        statistics = np.empty((len(self.z), 1), STATISTICS)
        statistics["max"] = top = self.z.max(axis=1, keepdims=True, initial=np.finfo(FLOAT64).min)
        self.exponentiate(top)
        # The top class's exponential is exactly 1. Keeping it out of the sum saves the small ones.
        is_top = np.arange(self.z.shape[1]) == self.z.argmax(axis=1, keepdims=True)
        statistics["rest"] = _sum(self.e - is_top)
        statistics["mass"], statistics["gap"] = _sum(self.a), _sum(_product(self.a, top - self.z))
        statistics["low_mass"] = _sum(np.where(is_top, 0, self.a))
        statistics["top_mass"] = _sum(np.where(is_top, self.a, 0))
        statistics["label_logit"] = np.where(self.is_label, self.z, -np.inf).max(
            axis=1, keepdims=True
        )
        return statistics


@default_float_mode
def scan(problem: Problem, row_weights: Array | None, /) -> float:
    targets = _Targets(problem)
    if row_weights is not None:
        row_weights[:] = targets.s[:, 0]
    return targets.denominator


@default_float_mode
def measure(problem: Problem, statistics: Array, /) -> None:
    statistics[:] = _Rows(problem).measure()[:, 0]


@default_float_mode
def evaluate(problem: Problem, /) -> float:
    rows, temperature, z_loss = _Rows(problem), problem.loss.temperature, problem.loss.z_loss
    s, label_mass = rows.s, rows.label_mass
    divisor = rows.denominator if problem.divisor is None else problem.divisor
    statistics = rows.measure() if problem.statistics is None else problem.statistics[:, None]
    if problem.statistics is not None:
        rows.exponentiate(statistics["max"])

    def emit(output: Array | None, values: Array, keep: Array = s != 0, blank: int = 0) -> None:
        if output is not None:
            output[...] = np.where(keep, values, blank).reshape(output.shape)

    rest = np.where(statistics["rest"] >= 0, statistics["rest"], np.nan)
    log_total = np.log1p(rest)
    p, log_p = rows.e / (1 + rest), rows.shifted - log_total
    lse = statistics["max"] / temperature + log_total
    emit(problem.logsumexp, lse)
    if problem.entropy is not None:
        emit(problem.entropy, 0 - _sum(_product(p, log_p)))
    emit(problem.prediction, rows.x.argmax(axis=1, keepdims=True), blank=-1)
    if problem.softmax_form is not None:
        emit(problem.out, log_p if problem.softmax_form == "log_softmax" else p)
        return 0.0

    label_loss = (statistics["max"] - statistics["label_logit"]) / temperature + log_total
    loss = statistics["mass"] * log_total + statistics["gap"] / temperature
    if gamma := problem.loss.focal_gamma:
        # The odds are p / (1 - p) at the label. The gradient is that of a larger or smaller mass.
        e = np.exp((statistics["label_logit"] - statistics["max"]) / temperature)
        odds = e / np.maximum(rest + (1 - e), np.finfo(FLOAT64).tiny)
        label_mass = label_mass * (1 + odds) ** -gamma
        loss = loss + _product(label_mass, label_loss)
        label_mass = label_mass * (1 + gamma * _product(odds, label_loss))
    else:
        loss = loss + _product(label_mass, label_loss)
    loss = s * (loss + z_loss * lse * lse if z_loss else loss)
    emit(problem.row_loss, loss)

    differentiable = (s != 0) & (divisor != 0)
    z_mass = 2 * z_loss * lse if z_loss else 0
    mass = statistics["mass"] + label_mass + z_mass
    is_lone_top = (rows.z == statistics["max"]) & (rest < LONE_TOP_REST)
    one_minus_p = np.where(is_lone_top, rest / (1 + rest), 1 - p)
    if problem.out is not None:
        a = rows.a + np.where(rows.is_label, label_mass, 0)
        other_mass = statistics["low_mass"] + np.where(rows.is_label, 0, label_mass) + z_mass
        # At a top class that is alone, p * mass - a is rearranged so that nothing cancels.
        dz = np.where(is_lone_top, p * other_mass - a * one_minus_p, p * mass - a)
        scale = s / divisor * problem.grad_scale / temperature
        emit(problem.out, dz * rows.slope * scale, differentiable)
    if problem.hessian is not None:
        d2z = p * one_minus_p * mass + 2 * z_loss * p**2
        emit(problem.hessian, d2z * (s / divisor / temperature / temperature), differentiable)
    reduced = np.where(s != 0, loss, 0).sum() / divisor if divisor else math.nan
    return float(LOSS_TYPES[problem.logits.dtype].type(reduced))


@default_float_mode
def evaluate_divergence(problem: DivergenceProblem, /) -> float:
    x, teacher, loss = _as_rows(problem.logits), _as_rows(problem.teacher), problem.loss
    if problem.logits.dtype == FLOAT64 and loss.temperature != 1:
        x, teacher = x.astype(np.longdouble), teacher.astype(np.longdouble)  # See `exponentiate`.
    s = np.ones(len(x)) if problem.sample_weight is None else problem.sample_weight.astype(FLOAT64)
    divisor = s.sum() if problem.divisor is None else problem.divisor
    losses, grad = divergence_rows(np, x, teacher, loss, problem.out is not None)
    losses = _product(s, losses[:, 0])
    if problem.row_loss is not None:
        problem.row_loss[...] = losses
    if problem.out is not None:
        grad = grad * (s / divisor * problem.grad_scale)[:, None]
        grad = np.where((s != 0)[:, None] & (divisor != 0), grad, 0).astype(FLOAT64)
        problem.out[...] = grad.reshape(problem.out.shape)
    return float(
        LOSS_TYPES[problem.logits.dtype].type(losses.sum() / divisor if divisor else math.nan)
    )


@default_float_mode
def entropy(weights: Array, entropies: Array, threads: int, /) -> None:
    # Relative to the largest value no sum overflows, and without that value none loses the rest.
    p = _as_rows(weights)
    top = np.arange(len(p)), p.argmax(axis=1)
    ratios = np.where(p < 0, np.nan, p) / p[top][:, None]
    ratios[top] -= 1
    rest = _sum(ratios)
    entropies[:] = (np.log1p(rest) - _sum(_product(ratios, np.log(ratios))) / (1 + rest))[:, 0]
